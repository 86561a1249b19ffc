"""Open a video model: a diffusers folder, a pipeline, a hub name, or a run, checkpoint or snapshot."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from twinops.errors import UsageError
from twinops.files import fingerprint_files
from twinops.models.hub import PIPELINE_INDEX, absolute, commits_of, locate
from twinops.models.video.folders import Description, is_diffusers_folder, transformer_folder
from twinops.models.weights import (
    open_tensors,
    open_weights,
    prefix_errors,
    read_json_object,
    tensor_files,
    weight_files,
)
from twinops.train.checkpoint.checkpoints import MANIFEST
from twinops.train.language.loading import model_folder
from twinops.train.video.families import family_of

# What a checkpoint calls its files.
MODEL, LORA, BASE, EMA_WEIGHTS = "model", "lora", "base", "ema"


@dataclass(frozen=True)
class StoredModel:
    place: str
    folder: Path  # with config.json
    description: Description
    encoders: str | None
    commits: Mapping[str, str] = field(default_factory=dict)  # of its own hub name, and of its encoders'

    @classmethod
    def open(cls, place: str, located: Path | None = None, *, commit: str | None = None) -> "StoredModel":
        place = absolute(place)
        root = located or model_folder(locate(place, commit=commit))
        if not root.exists():
            raise UsageError(f"{place} does not exist")
        if not is_diffusers_folder(root):
            raise UsageError(f"{place} is not a video model: give a folder that diffusers saved, or a video run")
        description = Description.read(folder := transformer_folder(root))
        encoders = description.notes.get("encoders")
        if (index := root / PIPELINE_INDEX).is_file():
            with prefix_errors(place):
                config = family_of(description.config).in_pipeline(description.config, read_json_object(index))
            description, encoders = replace(description, config=config), place
        if encoders is None and (Path(place).parent / PIPELINE_INDEX).is_file():
            encoders = str(Path(place).parent)
        return cls(place, folder, description, encoders, description.commits | commits_of(place, root))

    @property
    def is_checkpoint(self) -> bool:
        return (self.folder / MANIFEST).is_file()

    @property
    def lacks_sparsity(self) -> bool:
        """Whether only its gates show that it is for VSA, as in FastWan's files."""
        attention, notes = self.description.attention, self.description.notes
        return attention.gated and attention.sparsity == 0 and notes.get("lacks_sparsity", "sampling" not in notes)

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
        factors = self.lora_factors(ema=ema)
        layers = set(factors)

        def delta(layer: str) -> Tensor:
            return torch.mm(*factors[layer])

        for name, x in self._base(lora["base"], base):
            if (layer := name.removesuffix(".weight")) in layers:
                layers.remove(layer)
                x = delta(layer).add_(x)
            yield name, x.to(dtype or torch.float32)
        for layer in sorted(layers):  # gates, which the base may lack
            yield f"{layer}.weight", (weight := delta(layer).to(dtype))
            yield f"{layer}.bias", weight.new_zeros(len(weight))

    def lora_factors(self, *, ema: bool = False) -> dict[str, tuple[Tensor, Tensor]]:
        """Return, for each layer with a LoRA, the two matrices whose product is added to its weight."""
        if (lora := self.description.notes.get(LORA)) is None:
            return {}
        stored = {name: x.read() for name, x in open_tensors(self.folder, EMA_WEIGHTS if ema else LORA).items()}
        layers = [layer for name in stored if (layer := name.removesuffix(".lora_A.weight")) != name]
        return {one: (lora["scale"] * stored[f"{one}.lora_B.weight"], stored[f"{one}.lora_A.weight"]) for one in layers}

    def _base(self, recorded: dict[str, str] | None, moved_to: str | None) -> Iterator[tuple[str, Tensor]]:
        if recorded is None:
            return ((name, x.read()) for name, x in open_tensors(self.folder, BASE).items())
        try:
            base = StoredModel.open(moved_to or recorded["place"], commit=None if moved_to else recorded.get("commit"))
            if base.fingerprint != recorded["fingerprint"]:
                raise UsageError(f"{base.place} holds other weights than it was trained on")
        except UsageError as error:
            raise UsageError(f"{self.place} is a LoRA, and needs its base: {error}. Name it with --base") from error
        return base.each_weight()
