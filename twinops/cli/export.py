"""`twinops export`."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from twinops.cli import options
from twinops.cli.options import video_option
from twinops.terminal import say


def export(
    context: Context,
    model: Annotated[str, Option(help="A run, a checkpoint, a snapshot, a model folder or a single Wan file.")],
    out: Annotated[Path, Option(help="A new or empty folder; for --adapter, also a .safetensors file.")],
    dtype: Annotated[str | None, Option(help="fp32, bf16 or fp16. By default, as stored.")] = None,
    weights: options.Weights = None,
    base: options.Base = None,
    pipeline: Annotated[bool, video_option("Write a whole pipeline, with copies of its encoders.")] = False,
    encoders: options.Encoders = None,
    tokenizer: Annotated[
        str | None, Option(help="For a language model: its tokenizer, if the folder lacks it or its chat template.")
    ] = None,
    other_expert: options.OtherExpert = None,
    adapter: Annotated[bool, video_option("Write the LoRA alone, as one file for each transformer.")] = False,
    file_format: Annotated[
        str | None,
        Option(
            "--format", help="The adapter's names: diffusers, comfyui or kohya.", rich_help_panel=options.VIDEO_PANEL
        ),
    ] = None,
) -> None:
    """Write a model as a folder that fla and transformers, or diffusers, load; or a video LoRA as a file."""
    from twinops.models.folders import read_config
    from twinops.models.hub import locate
    from twinops.models.video.folders import is_diffusers_folder
    from twinops.models.video.single_file import is_single_file
    from twinops.models.video.vae import is_vae_folder
    from twinops.parity.check.plan import DTYPES
    from twinops.train.language.exporting import export_language_model
    from twinops.train.language.loading import model_folder
    from twinops.train.video.adapters import DIFFUSERS, FORMATS
    from twinops.train.video.exporting import export_adapter, export_model, export_vae
    from twinops.train.video.stored import StoredModel

    folder, target = model_folder(locate(model)), out.expanduser()
    precision = None if dtype is None else DTYPES[options.chosen("dtype", [dtype], DTYPES)[0]]
    flags = options.given_in(context, options.VIDEO_PANEL)
    if not adapter:
        options.refuse({"--format": file_format}, "--adapter")
    if is_video := is_diffusers_folder(folder) or is_single_file(folder):
        options.refuse({"--tokenizer": tokenizer}, "a language model")
    if is_vae_folder(folder):
        options.refuse(flags, "a video transformer")
        export_vae(folder, target, precision)
    elif is_video and adapter:
        options.refuse(
            flags | dict.fromkeys(("--weights", "--adapter", "--format")), "a whole model, and not for --adapter"
        )
        names = options.chosen("format", [file_format or DIFFUSERS], FORMATS)[0]
        export_adapter(StoredModel.open(model, folder), target, names, precision, ema=options.wants_ema(weights))
        return
    elif is_video:
        stored, ema = StoredModel.open(model, folder), options.wants_ema(weights)
        export_model(
            stored,
            target,
            dtype=precision,
            ema=ema,
            base=base,
            pipeline=pipeline,
            encoders=encoders,
            other_expert=other_expert,
        )
    else:
        read_config(folder)  # so that a folder with no model at all is refused as that
        options.refuse(flags, "a video model")
        export_language_model(folder, target, precision, tokenizer)
    say(f"exported {folder} to {out}")
