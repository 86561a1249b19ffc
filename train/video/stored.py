"""A video model on disk: a diffusers folder, a pipeline, a hub name, or a run, checkpoint or snapshot of twinops."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from twinops.errors import UsageError
from twinops.files import fingerprint_files
from twinops.models.hub import PIPELINE_INDEX, absolute, locate
from twinops.models.video.base import GATE
from twinops.models.video.folders import Description, is_diffusers_folder, transformer_folder
from twinops.models.weights import read_json_object, read_weights, reading_safetensors, weight_files
from twinops.train.checkpoints import MANIFEST
from twinops.train.runs import model_folder
from twinops.train.video.families import family_of

# What a checkpoint calls its files.
MODEL, LORA, BASE, EMA = "model", "lora", "base", "ema"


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
        return fingerprint_files([self.folder / f"{LORA}.safetensors"] if is_lora else weight_files(self.folder))

    def weights(
        self, *, ema: bool = False, base: str | None = None, dtype: torch.dtype | None = None
    ) -> dict[str, Tensor]:
        """Under diffusers' names, with any LoRA merged in fp32. `base` says where a LoRA's base has moved to."""
        if ema and not (self.folder / f"{EMA}.safetensors").is_file():
            raise UsageError(f"{self.place} has no EMA weights: train with ema.decay above 0")
        if (lora := self.description.notes.get(LORA)) is None:
            if base is not None:
                raise UsageError(f"--base is for a LoRA, and {self.place} holds whole weights")
            weights = self._read(EMA) if ema else read_weights(self.folder)
            return {name: x.to(dtype or x.dtype) for name, x in weights.items()}
        weights, factors, merged = self._base(lora["base"], base), self._read(EMA if ema else LORA), {}
        for name, down in factors.items():
            if (layer := name.removesuffix(".lora_A.weight")) != name:
                change = lora["scale"] * factors[f"{layer}.lora_B.weight"] @ down
                if GATE in layer:  # the base may have no gates
                    weights.setdefault(f"{layer}.bias", torch.zeros(len(change)))
                merged[f"{layer}.weight"] = change.add_(weights.pop(f"{layer}.weight", 0)).to(dtype)
        return {name: x.to(dtype or torch.float32) for name, x in weights.items()} | merged

    def _base(self, recorded: dict[str, str] | None, moved_to: str | None) -> dict[str, Tensor]:
        if recorded is None:
            return self._read(BASE)
        try:
            base = StoredModel.open(moved_to or recorded["place"])
            if base.fingerprint != recorded["fingerprint"]:
                raise UsageError(f"{base.place} holds other weights than it was trained on")
        except UsageError as error:
            raise UsageError(f"{self.place} is a LoRA, and needs its base: {error}. Name it with --base") from error
        return base.weights()

    def _read(self, name: str) -> dict[str, Tensor]:
        with reading_safetensors(path := self.folder / f"{name}.safetensors"):
            return load_file(path)
