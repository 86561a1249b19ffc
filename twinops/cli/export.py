"""`twinops export`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from twinops.cli import video_options as video
from twinops.cli.options import chosen
from twinops.errors import UsageError


def export(
    model: Annotated[str, Option(help="A run, a checkpoint, a snapshot or a model folder.")],
    out: Annotated[Path, Option(help="A new or empty folder.")],
    dtype: Annotated[str | None, Option(help="fp32, bf16 or fp16. By default, as stored.")] = None,
    weights: video.Weights = None,
    base: video.Base = None,
    pipeline: Annotated[bool, video.option("Write a whole pipeline, with copies of its encoders.")] = False,
    encoders: video.Encoders = None,
) -> None:
    """Write a model as a folder that fla and transformers, or diffusers, load."""
    from twinops.models.hub import locate
    from twinops.models.video.folders import is_diffusers_folder
    from twinops.models.video.vae import is_vae_folder
    from twinops.parity.check.plan import DTYPES
    from twinops.train.language.loading import model_folder
    from twinops.train.video.stored import StoredModel, export_model, export_vae

    folder = model_folder(locate(model))
    precision = None if dtype is None else DTYPES[chosen("dtype", [dtype], DTYPES)[0]]
    flags = {"--weights": weights, "--base": base, "--pipeline": pipeline or None, "--encoders": encoders}
    if is_vae_folder(folder):
        video.refuse(flags, "a video transformer")
        export_vae(folder, out.expanduser(), precision)
    elif is_diffusers_folder(folder):
        stored, ema = StoredModel.open(model, folder), video.wants_ema(weights)
        export_model(
            stored, out.expanduser(), dtype=precision, ema=ema, base=base, pipeline=pipeline, encoders=encoders
        )
    else:
        _export_language_model(folder, out.expanduser(), dtype, flags)
    print(f"exported {folder} to {out}")


def _export_language_model(folder: Path, out: Path, dtype: str | None, video_flags: dict[str, Any]) -> None:
    from twinops import models
    from twinops.files import staged_folder
    from twinops.models.weights import CONFIG
    from twinops.parity.check.plan import DTYPES
    from twinops.train.language.data import load_tokenizer
    from twinops.train.language.data.tokenizer import TOKENIZER

    network = models.load(folder)
    video.refuse(video_flags, "a video model")
    if dtype is not None:
        for name, parameter in network.to(DTYPES[dtype]).named_parameters():
            if not parameter.isfinite().all():
                raise UsageError(f"{name} is not finite in {dtype}: export in another --dtype")
    with staged_folder(out, last=CONFIG) as stage:
        models.save(network, stage)
        if (folder / TOKENIZER).is_file():
            load_tokenizer(folder).save(stage)
