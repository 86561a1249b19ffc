"""Open and export a video model: a diffusers folder, a pipeline, a hub name, or a run, checkpoint or snapshot."""

import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from twinops.errors import UsageError
from twinops.files import fingerprint_files, require_unused, staged_folder
from twinops.models.hub import PIPELINE_INDEX, absolute, locate
from twinops.models.video.folders import Description, assemble, is_diffusers_folder, transformer_folder
from twinops.models.video.vae import load_vae
from twinops.models.weights import (
    CONFIG,
    DIFFUSERS_WEIGHTS,
    open_tensors,
    open_weights,
    prefix_errors,
    read_json_object,
    tensor_files,
    weight_files,
    write_weights,
)
from twinops.ops import Ops
from twinops.train.checkpoint.checkpoints import MANIFEST
from twinops.train.language.loading import model_folder
from twinops.train.video.encoders import EncoderOptions
from twinops.train.video.families import family_of

# What a checkpoint calls its files.
MODEL, LORA, BASE, EMA_WEIGHTS = "model", "lora", "base", "ema"


@dataclass(frozen=True)
class StoredModel:
    place: str
    folder: Path  # with config.json
    description: Description
    encoders: str | None

    @classmethod
    def open(cls, place: str, located: Path | None = None) -> "StoredModel":
        place = absolute(place)
        root = located or model_folder(locate(place))
        if not root.exists():
            raise UsageError(f"{place} does not exist")
        if not is_diffusers_folder(root):
            raise UsageError(f"{place} is not a video model: give a folder that diffusers saved, or a video run")
        description = Description.read(folder := transformer_folder(root))
        encoders = description.notes.get("encoders")
        if (index := root / PIPELINE_INDEX).is_file():
            config = family_of(description.config).in_pipeline(description.config, read_json_object(index))
            description, encoders = replace(description, config=config), place
        if encoders is None and (Path(place).parent / PIPELINE_INDEX).is_file():
            encoders = str(Path(place).parent)
        return cls(place, folder, description, encoders)

    @property
    def is_checkpoint(self) -> bool:
        return (self.folder / MANIFEST).is_file()

    @property
    def fingerprint(self) -> str:
        is_lora = LORA in self.description.notes
        return fingerprint_files(tensor_files(self.folder, LORA) if is_lora else weight_files(self.folder))

    def weights(
        self, *, ema: bool = False, base: str | None = None, dtype: torch.dtype | None = None
    ) -> dict[str, Tensor]:
        return dict(self.each_weight(ema=ema, base=base, dtype=dtype))

    def each_weight(
        self, *, ema: bool = False, base: str | None = None, dtype: torch.dtype | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield tensors under diffusers' names, with any LoRA merged in fp32. `base` is where its base has moved."""
        if ema and not tensor_files(self.folder, EMA_WEIGHTS):
            raise UsageError(f"{self.place} has no EMA weights: train with ema.decay above 0")
        if (lora := self.description.notes.get(LORA)) is None:
            if base is not None:
                raise UsageError(f"--base is for a LoRA, and {self.place} holds whole weights")
            weights = open_tensors(self.folder, EMA_WEIGHTS) if ema else open_weights(self.folder)
            yield from ((name, x.read().to(dtype or x.dtype)) for name, x in weights.items())
            return
        factors = open_tensors(self.folder, EMA_WEIGHTS if ema else LORA)
        layers = {layer for name in factors if (layer := name.removesuffix(".lora_A.weight")) != name}

        def delta(layer: str) -> Tensor:
            return lora["scale"] * factors[f"{layer}.lora_B.weight"].read() @ factors[f"{layer}.lora_A.weight"].read()

        for name, x in self._base(lora["base"], base):
            if (layer := name.removesuffix(".weight")) in layers:
                layers.remove(layer)
                x = delta(layer).add_(x)
            yield name, x.to(dtype or torch.float32)
        for layer in sorted(layers):  # gates, which the base may lack
            yield f"{layer}.weight", (weight := delta(layer).to(dtype))
            yield f"{layer}.bias", weight.new_zeros(len(weight))

    def _base(self, recorded: dict[str, str] | None, moved_to: str | None) -> Iterator[tuple[str, Tensor]]:
        if recorded is None:
            return ((name, x.read()) for name, x in open_tensors(self.folder, BASE).items())
        try:
            base = StoredModel.open(moved_to or recorded["place"])
            if base.fingerprint != recorded["fingerprint"]:
                raise UsageError(f"{base.place} holds other weights than it was trained on")
        except UsageError as error:
            raise UsageError(f"{self.place} is a LoRA, and needs its base: {error}. Name it with --base") from error
        return base.each_weight()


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
    """Write the transformer as a diffusers folder, or with `pipeline` a whole pipeline around it."""
    require_unused(out)
    config, attention, place = stored.description.config, stored.description.attention, encoders or stored.encoders
    parts = family_of(config).encoders(place, EncoderOptions(torch.device("cpu"))) if pipeline and place else None
    if pipeline and not (parts and parts.pretrained):
        raise UsageError(f"--pipeline needs pretrained encoders, and {stored.place} names none: give --encoders")
    stored_weights = stored.weights(ema=ema, base=base, dtype=dtype)
    with prefix_errors(stored.folder):
        weights = assemble(config, stored_weights, Ops(), attention).state_dict()
    _require_finite(weights)
    notes = {key: value for key, value in stored.description.notes.items() if key not in (LORA, "encoders")}
    description = replace(stored.description, notes=notes if pipeline else notes | {"encoders": place})
    with staged_folder(out, last=PIPELINE_INDEX if pipeline else CONFIG) as stage:
        (folder := stage / "transformer" if pipeline else stage).mkdir(exist_ok=True)
        write_weights(weights, folder, DIFFUSERS_WEIGHTS)
        description.write(folder)
        if parts is not None:
            parts.save_pipeline(stage, config.class_name)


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
