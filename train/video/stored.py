"""Open a video model: a diffusers folder, a pipeline, a hub name, a single file, or a run, checkpoint or snapshot."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from twinops.errors import UsageError
from twinops.files import fingerprint_files
from twinops.models import VideoAttention
from twinops.models.hub import PIPELINE_INDEX, absolute, commits_of, locate
from twinops.models.video.base import TransformerConfig, VideoTransformer
from twinops.models.video.experts import HIGH, LOW
from twinops.models.video.folders import EXPERTS, Description, build, is_diffusers_folder, transformer_folder
from twinops.models.video.single_file import describe_file, file_weights, is_single_file
from twinops.models.weights import (
    CONFIG,
    open_tensors,
    open_weights,
    prefix_errors,
    read_json_object,
    tensor_files,
    weight_files,
)
from twinops.ops import Ops
from twinops.train.checkpoint.checkpoints import MANIFEST
from twinops.train.language.loading import model_folder
from twinops.train.reporting.display import Display
from twinops.train.video.families import family_of

# What a checkpoint calls its files.
MODEL, LORA, BASE, EMA_WEIGHTS = "model", "lora", "base", "ema"
SECOND = "_2"  # ends the names of what belongs to the low-noise expert of two, as in diffusers
BOTH = "both"
_FOLDERS = {"transformer": HIGH, f"transformer{SECOND}": LOW}


@dataclass(frozen=True)
class StoredModel:
    """One transformer. Where there are two experts, it is one of them, and `sources` finds the other."""

    place: str
    folder: Path  # with config.json; or the single file
    description: Description
    encoders: str | None
    commits: Mapping[str, str] = field(default_factory=dict)  # of its own hub name, and of its encoders'
    expert: str | None = None
    boundary: float | None = None
    suffix: str = ""  # of its files and notes, in a checkpoint of both experts

    @classmethod
    def open(
        cls, place: str, located: Path | None = None, *, commit: str | None = None, expert: str | None = None
    ) -> "StoredModel":
        """Open the model at `place`. If it has experts, open `expert`, or else the first that `place` itself holds."""
        place = absolute(place)
        around = read_json_object(path) if (path := Path(place).parent / PIPELINE_INDEX).is_file() else {}
        if Path(place).name in _FOLDERS and _boundary(around, path) is not None:
            return cls.open(str(path.parent), expert=expert or _FOLDERS[Path(place).name])
        root = located or model_folder(locate(place, commit=commit))
        if not root.exists():
            raise UsageError(f"{place} does not exist")
        if is_single_file(root):
            return cls(place, root, describe_file(root), None)
        if not is_diffusers_folder(root):
            raise UsageError(f"{place} is not a video model: give a folder that diffusers saved, or a video run")
        if (root / PIPELINE_INDEX).is_file():
            return cls._in_pipeline(place, root, expert or HIGH)
        description = Description.read(root)
        if around.get("expand_timesteps"):
            description = _as_pipeline_has_it(description, around, place)
        encoders = description.notes.get("encoders") or (str(path.parent) if path.is_file() else None)
        stored = cls(place, root, description, encoders, description.commits | commits_of(place, root))
        if (noted := description.notes.get(EXPERTS)) is None:
            return stored
        if noted["holds"] == BOTH:
            return replace(stored, expert=expert or HIGH, boundary=noted["boundary"], suffix=SECOND * (expert == LOW))
        stored = replace(stored, expert=noted["holds"], boundary=noted["boundary"])
        return stored if expert in (None, stored.expert) else stored._other_expert(None)

    @classmethod
    def _in_pipeline(cls, place: str, root: Path, expert: str) -> "StoredModel":
        index, commits = read_json_object(root / PIPELINE_INDEX), commits_of(place, root)
        folder = transformer_folder(root)
        if (boundary := _boundary(index, root / PIPELINE_INDEX)) is not None and expert == LOW:
            name = folder.name + SECOND
            folder = locate(place, [f"{name}/*.json", f"{name}/*.safetensors"], commits.get(place)) / name
        description = _as_pipeline_has_it(Description.read(folder), index, place)
        # An expert that was exported alone may have been copied in. The index then says which the other one is.
        notes, role = dict(description.notes), None if boundary is None else expert
        if (holds := notes.pop(EXPERTS, {"holds": role})["holds"]) != role:
            raise UsageError(f"{folder} holds the expert for {holds} noise, and {PIPELINE_INDEX} has it run elsewhere")
        encoders = place if "vae" in index else notes.get("encoders") or place  # two exported experts have no encoders
        return cls(
            place, folder, replace(description, notes=notes), encoders, description.commits | commits, role, boundary
        )

    def sources(self, *, ema: bool = False, base: str | None = None, other: str | None = None) -> list["WeightSource"]:
        """Return this model, or its two experts with the high-noise one first.

        `other` is where to take the other expert from. One from elsewhere gives its EMA only if it has one.
        """
        own = WeightSource(self, ema, base)
        if self.expert is None:
            if other is not None:
                raise UsageError(
                    f"--other-expert is for a model with two experts, and {self.place} has one transformer"
                )
            return [own]
        wanted = other_of(self.expert)
        if other is None and not self.holds_one_expert:
            located = self.folder if EXPERTS in self.description.notes else None  # a run may have gone on since
            stored = StoredModel.open(self.place, located, commit=self.commits.get(self.place), expert=wanted)
            second = WeightSource(stored, ema, base)
        else:
            stored = self._other_expert(base) if other is None else StoredModel.open(other)
            if stored.expert == self.expert and stored.holds_one_expert:
                raise UsageError(f"{other} holds the expert for {self.expert} noise, and so does {self.place}")
            if stored.expert == self.expert:
                stored = StoredModel.open(stored.place, expert=wanted)
            self._say_if_untrained(stored)
            second = WeightSource(stored, ema and stored.has_ema, None)
        if second.stored.description.config != self.description.config:
            raise UsageError(f"the two experts differ in their {CONFIG}: {self.folder} and {second.stored.folder}")
        return [own, second] if wanted == LOW else [second, own]

    def _say_if_untrained(self, other: "StoredModel") -> None:
        """Say if this model's boundary gives the other expert sigmas that its own boundary kept from it."""
        if self.boundary is None or other.boundary is None:
            return
        low, high = (other.boundary, self.boundary) if self.expert == HIGH else (self.boundary, other.boundary)
        if low < high:
            Display().say(
                f"neither expert was trained on the sigmas from {low:g} to {high:g}, since their boundaries differ: "
                f"{other.place} takes them"
            )

    @property
    def is_single_file(self) -> bool:
        return is_single_file(self.folder)

    @property
    def holds_one_expert(self) -> bool:
        return self.expert is not None and self.description.notes.get(EXPERTS, {}).get("holds") == self.expert

    def _other_expert(self, base: str | None) -> "StoredModel":
        """Open the expert that a run of one expert started beside. It may have moved with a LoRA's `base`."""
        assert self.expert is not None
        notes, wanted = self.description.notes, other_of(self.expert)
        try:
            if (recorded := notes[EXPERTS]["other"]) is None:
                raise UsageError("it began with random weights, or with a single file")
            has_moved = (notes.get(LORA, {}).get("base") or {}).get("place") == recorded["place"]
            return replace(open_recorded(recorded, base if has_moved else None), expert=wanted, boundary=self.boundary)
        except UsageError as error:
            raise UsageError(
                f"{self.place} holds one expert, and needs the one for {wanted} noise: {error}. "
                "`generate` and `export` take it from --other-expert"
            ) from error

    @property
    def is_checkpoint(self) -> bool:
        return (self.folder / MANIFEST).is_file()

    @property
    def has_ema(self) -> bool:
        return bool(tensor_files(self.folder, EMA_WEIGHTS))

    @property
    def lacks_sparsity(self) -> bool:
        """Whether only its gates show that it is for VSA, as in FastWan's files."""
        attention, notes = self.description.attention, self.description.notes
        return attention.gated and attention.sparsity == 0 and notes.get("lacks_sparsity", "sampling" not in notes)

    @property
    def fingerprint(self) -> str:
        if self.is_single_file:
            return fingerprint_files([self.folder])
        if LORA in self.description.notes:
            return fingerprint_files(tensor_files(self.folder, LORA + self.suffix))
        return fingerprint_files(
            tensor_files(self.folder, MODEL + self.suffix) if self.suffix else weight_files(self.folder)
        )

    def _tensors(self, name: str) -> Iterator[tuple[str, Tensor]]:
        if name == EMA_WEIGHTS and not self.has_ema:
            raise UsageError(f"{self.place} has no EMA weights: train with ema.decay above 0")
        if self.is_single_file:
            return file_weights(self.folder)
        name += self.suffix
        stored = open_weights(self.folder) if name == MODEL else open_tensors(self.folder, name)
        return ((key, x.read()) for key, x in stored.items())

    def weights(self, *, ema: bool = False, base: str | None = None) -> dict[str, Tensor]:
        return dict(self.each_weight(ema=ema, base=base))

    def each_weight(self, *, ema: bool = False, base: str | None = None) -> Iterator[tuple[str, Tensor]]:
        """Yield tensors under diffusers' names, with any LoRA merged in fp32. `base` is where its base has moved."""
        if (lora := self.description.notes.get(LORA + self.suffix)) is None:
            if base is not None:
                raise UsageError(f"--base is for a LoRA, and {self.place} holds whole weights")
            yield from self._tensors(EMA_WEIGHTS if ema else MODEL)
            return
        factors = self.lora_factors(ema=ema)
        for name, x in self._base(lora["base"], base):
            if pair := factors.pop(name.removesuffix(".weight"), None):
                x = torch.mm(*pair).add_(x)
            yield name, x.float()
        for layer in sorted(factors):  # gates, which the base may lack
            yield f"{layer}.weight", (weight := torch.mm(*factors[layer]))
            yield f"{layer}.bias", weight.new_zeros(len(weight))

    def lora_factors(self, *, ema: bool = False) -> dict[str, tuple[Tensor, Tensor]]:
        """Return, for each layer with a LoRA, the two matrices whose product is added to its weight."""
        if (lora := self.description.notes.get(LORA)) is None:
            return {}
        stored = dict(self._tensors(EMA_WEIGHTS if ema else LORA))
        layers = [layer for name in stored if (layer := name.removesuffix(".lora_A.weight")) != name]
        return {one: (lora["scale"] * stored[f"{one}.lora_B.weight"], stored[f"{one}.lora_A.weight"]) for one in layers}

    def _base(self, recorded: dict[str, str] | None, moved_to: str | None) -> Iterator[tuple[str, Tensor]]:
        if recorded is None:
            return self._tensors(BASE)
        try:
            base = open_recorded(recorded, moved_to)
        except UsageError as error:
            raise UsageError(f"{self.place} is a LoRA, and needs its base: {error}. Name it with --base") from error
        return base.each_weight()


class WeightSource(NamedTuple):
    """A transformer, and the arguments with which its weights are read."""

    stored: StoredModel
    ema: bool
    base: str | None

    def weights(self) -> dict[str, Tensor]:
        return self.stored.weights(ema=self.ema, base=self.base)


def _as_pipeline_has_it(description: Description, index: Mapping[str, Any], place: str) -> Description:
    with prefix_errors(place):
        return replace(description, config=family_of(description.config).in_pipeline(description.config, index))


def empty_model(config: TransformerConfig, attention: VideoAttention | None = None) -> VideoTransformer:
    """Return a transformer on the meta device, for the names and shapes of its layers."""
    with torch.device("meta"):
        return build(config, Ops(), attention)


def other_of(expert: str) -> str:
    return LOW if expert == HIGH else HIGH


def open_recorded(recorded: Mapping[str, str], moved_to: str | None = None) -> StoredModel:
    """Open the weights that a run recorded, and refuse any others."""
    commit = None if moved_to else recorded.get("commit")
    stored = StoredModel.open(moved_to or recorded["place"], commit=commit, expert=recorded.get("expert"))
    if stored.fingerprint != recorded["fingerprint"]:
        raise UsageError(f"{stored.place} holds other weights than it was trained on")
    return stored


def _boundary(index: Mapping[str, Any], path: Path) -> float | None:
    """Return a pipeline's `boundary_ratio`. Without one, diffusers runs the first transformer alone."""
    if (ratio := index.get("boundary_ratio")) is None:
        return None
    if type(ratio) not in (int, float) or not 0 < ratio <= 1:
        raise UsageError(f"{path}: boundary_ratio must be above 0 and at most 1, not {ratio!r}")
    for name in _FOLDERS:
        if index.get(name) in (None, [None, None]):
            raise UsageError(f"{path} has a boundary_ratio, and so needs a {name}")
    return float(ratio)
