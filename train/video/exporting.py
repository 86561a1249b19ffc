"""Writing a stored model as a folder that diffusers opens."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from twinops.errors import UsageError
from twinops.models.hub import PIPELINE_INDEX
from twinops.models.video.folders import Description, assemble
from twinops.models.video.vae import load_vae
from twinops.models.weights import CONFIG, DIFFUSERS_WEIGHTS, naming, write_weights
from twinops.ops import Ops
from twinops.train.language.data.staging import require_unused, staged_folder
from twinops.train.video.encoders import EncoderOptions
from twinops.train.video.families import family_of
from twinops.train.video.pipeline import PipelineEncoders
from twinops.train.video.stored import LORA, StoredModel


def export_model(
    stored: StoredModel,
    out: Path,
    *,
    dtype: torch.dtype | None = None,
    ema: bool = False,
    base: str | None = None,
    pipeline: bool = False,
    encoders: str | None = None,
) -> None:
    """The transformer, or with `pipeline` a whole pipeline around it."""
    require_unused(out)
    config, attention, place = stored.description.config, stored.description.attention, encoders or stored.encoders
    parts = family_of(config).encoders(place, EncoderOptions(torch.device("cpu"))) if pipeline and place else None
    if pipeline and not isinstance(parts, PipelineEncoders):
        raise UsageError(f"--pipeline needs pretrained encoders, and {stored.place} names none: give --encoders")
    stored_weights = stored.weights(ema=ema, base=base, dtype=dtype)
    with naming(stored.folder):
        weights = assemble(config, stored_weights, Ops(), attention).state_dict()
    _require_finite(weights)
    notes = {key: value for key, value in stored.description.notes.items() if key not in (LORA, "encoders")}
    description: Description = replace(stored.description, notes=notes if pipeline else notes | {"encoders": place})
    with staged_folder(out, last=PIPELINE_INDEX if pipeline else CONFIG) as stage:
        (folder := stage / "transformer" if pipeline else stage).mkdir(exist_ok=True)
        write_weights(weights, folder, DIFFUSERS_WEIGHTS)
        description.write(folder)
        if isinstance(parts, PipelineEncoders):
            _copy_parts(parts, stage, config.class_name)


def export_vae(folder: Path, out: Path, dtype: torch.dtype | None = None) -> None:
    weights = {name: x.to(dtype or x.dtype) for name, x in load_vae(folder, Ops()).state_dict().items()}
    _require_finite(weights)
    with staged_folder(out, last=CONFIG) as stage:
        write_weights(weights, stage, DIFFUSERS_WEIGHTS)
        shutil.copyfile(folder / CONFIG, stage / CONFIG)


def _require_finite(weights: Mapping[str, torch.Tensor]) -> None:
    for name, x in weights.items():
        if not x.isfinite().all():
            raise UsageError(
                f"{name} is not finite in {x.dtype}" + ": export in another --dtype" * (x.dtype == torch.float16)
            )


def _copy_parts(parts: PipelineEncoders, stage: Path, class_name: str) -> None:
    for name in parts.index:
        if parts.has(name) and name.isidentifier() and name != "transformer":
            shutil.copytree(parts.fetch(name), stage / name, copy_function=shutil.copyfile)
    index = {key: value for key, value in parts.index.items() if key != "_name_or_path"}
    index["transformer"] = ["diffusers", class_name]
    (stage / PIPELINE_INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
