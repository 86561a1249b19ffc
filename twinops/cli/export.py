"""`twinops export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from twinops.cli import video_options as video
from twinops.cli.options import chosen
from twinops.terminal import say


def export(
    model: Annotated[str, Option(help="A run, a checkpoint, a snapshot, a model folder or a single Wan file.")],
    out: Annotated[Path, Option(help="A new or empty folder; for --adapter, also a .safetensors file.")],
    dtype: Annotated[str | None, Option(help="fp32, bf16 or fp16. By default, as stored.")] = None,
    weights: video.Weights = None,
    base: video.Base = None,
    pipeline: Annotated[bool, video.option("Write a whole pipeline, with copies of its encoders.")] = False,
    encoders: video.Encoders = None,
    tokenizer: Annotated[
        str | None, Option(help="For a language model: its tokenizer, if the folder lacks it or its chat template.")
    ] = None,
    other_expert: video.OtherExpert = None,
    adapter: Annotated[bool, video.option("Write the LoRA alone, as one file for each transformer.")] = False,
    file_format: Annotated[
        str | None,
        Option("--format", help="The adapter's names: diffusers, comfyui or kohya.", rich_help_panel=video.PANEL),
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

    folder = model_folder(locate(model))
    precision = None if dtype is None else DTYPES[chosen("dtype", [dtype], DTYPES)[0]]
    flags = {"--weights": weights, "--base": base, "--pipeline": pipeline or None, "--encoders": encoders}
    flags |= {"--other-expert": other_expert, "--adapter": adapter or None}
    if not adapter:
        video.refuse({"--format": file_format}, "--adapter")
    if is_video := is_diffusers_folder(folder) or is_single_file(folder):
        video.refuse({"--tokenizer": tokenizer}, "a language model")
    if is_vae_folder(folder):
        video.refuse(flags, "a video transformer")
        export_vae(folder, out.expanduser(), precision)
    elif is_video and adapter:
        video.refuse(flags | {"--weights": None, "--adapter": None}, "a whole model, and not for --adapter")
        names = chosen("format", [file_format or DIFFUSERS], FORMATS)[0]
        export_adapter(
            StoredModel.open(model, folder), out.expanduser(), names, precision, ema=video.wants_ema(weights)
        )
        return
    elif is_video:
        stored, ema = StoredModel.open(model, folder), video.wants_ema(weights)
        export_model(
            stored,
            out.expanduser(),
            dtype=precision,
            ema=ema,
            base=base,
            pipeline=pipeline,
            encoders=encoders,
            other_expert=other_expert,
        )
    else:
        read_config(folder)  # so that a folder with no model at all is refused as that
        video.refuse(flags, "a video model")
        export_language_model(folder, out.expanduser(), precision, tokenizer)
    say(f"exported {folder} to {out}")
