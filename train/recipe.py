"""What the loop asks of a recipe: build the models, assemble a batch, compute a loss."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from twinops.errors import UsageError
from twinops.ops import Ops
from twinops.train.config import LoopConfig, OptimizerConfig
from twinops.train.parallel.layout import Mesh
from twinops.train.parallel.ranks import Ranks
from twinops.train.settings import override

__all__ = ["Batch", "Objective", "Parts", "Preview", "Recipe", "ValidationSet"]

Weights = nn.Module | Mapping[str, Tensor]


@dataclass(frozen=True)
class Batch:
    """One micro-batch. The step's loss is the sum of the losses over the sum of the weights."""

    tensors: Mapping[str, Tensor]
    weight: float
    tokens: int  # for tokens per second
    ragged: Collection[str] = ()  # tensors whose length follows the data, and makes no new batch shape
    on_host: Collection[str] = ()  # tensors that stay on the CPU, such as a sparsity
    reaches_all: bool = True  # false where some parameters rightly get no gradient, as under a dropped caption

    @property
    def shapes(self) -> Hashable:
        """Return the names, shapes and dtypes of the tensors that are not ragged."""
        return tuple((key, x.shape, x.dtype) for key, x in self.tensors.items() if key not in self.ragged)


@dataclass(frozen=True)
class Objective:
    """One loss and the optimizer that follows it, on the parameters of `module` that require gradients."""

    name: str
    module: nn.Module
    optimizer: OptimizerConfig
    no_weight_decay: Collection[str] = ()
    every: int = 1  # updated on the steps that are a multiple of this
    may_be_silent: Collection[str] = ()  # name prefixes of parameters that may rightly get no gradient


@dataclass(frozen=True)
class Parts:
    """What a recipe builds. The first objective is the one that the metrics call `loss`, and that is validated."""

    objectives: Sequence[Objective]
    saved: Mapping[str, Weights]  # what a checkpoint holds: all that training changes, and so no frozen teacher
    blocks: Sequence[nn.Module] = ()  # the units of activation checkpointing and compiling
    frozen: Mapping[str, nn.Module] = field(default_factory=dict)  # so that a fault in their layers can be named
    training_only: Collection[str] = ()  # those of `saved` that a snapshot leaves out
    pure_blocks: bool = False  # has no effect: every compiled block is checked

    @property
    def _saved_modules(self) -> dict[str, nn.Module]:
        return {name: module for name, module in self.saved.items() if isinstance(module, nn.Module)}


@dataclass(frozen=True)
class Preview:
    """A clip that was sampled during training."""

    caption: str
    frames: Tensor  # uint8 [T, H, W, 3]
    fps: float


@dataclass(frozen=True)
class ValidationSet:
    """Held-out data with a loss of its own."""

    batches: Callable[[int, int], Iterable[Batch]]  # as `Recipe.validation_batches`
    share: float = 0.0  # its weight in the one `validation_loss` of a recipe that has no `validation_batches`


@dataclass(frozen=True)
class Progress:
    """How far a checkpoint's run had come, and under which settings."""

    checkpoint: Path
    step: int
    samples: int
    data_fingerprint: str
    place: Mapping[str, Any]  # the recipe's `_place`
    config: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a recipe supports beyond data parallelism."""

    sharding: bool = False  # `build` shards its models over the mesh, for FSDP, offload and tensor parallelism
    sequence_parallel: bool = False  # `build` gives its models the mesh's sequence group
    cuda_graphs: bool = False  # it has one objective, whose loss depends on nothing that the host holds
    compile_ahead: bool = False  # its loss can run on ops that return garbage, and keeps nothing of that pass


class Recipe(ABC):
    """A kind of training. Its constructor reads and checks the user's input, so that bad input costs no compiling.

    `capabilities` is not inherited: a subclass that replaced `build` and did not shard its model would silently get a
    multiple of its gradient. One that keeps its parent's promises says `capabilities = Parent.capabilities`.
    """

    capabilities: ClassVar[Capabilities] = Capabilities()
    _mesh = Mesh()  # set by the trainer
    _budget = math.inf  # also set by it: the device's bytes, if frozen matrices in blocks may be left on the host

    @property
    def _data_as_read(self) -> str:
        """Return a fingerprint of the data as this rank has read it. All ranks must have the same."""
        return self.fingerprint

    def _has_fingerprint(self, fingerprint: str) -> bool:
        """Return whether this is the data of a run that recorded `fingerprint`, perhaps under an earlier release."""
        return fingerprint == self.fingerprint

    @property
    def _place(self) -> Mapping[str, Any]:
        """Return, in JSON's types, what the order of the data depends on beyond the settings and a sample's number."""
        return {}

    def _continue_from(self, progress: Progress) -> list[str]:
        """Take up the data where a checkpoint of this run, or the one that it branches from, left it. Return notes."""
        if self.fingerprint != progress.data_fingerprint:
            raise UsageError(
                f"the data is not what {progress.checkpoint} was trained on, and only a language model's branch may "
                "change it: start a new run from those weights with --model"
            )
        return []

    def _submodule_at(self, objective: str, step: int) -> str:
        """Return the one child of the objective's module that this step trains, such as an expert, or "" for all."""
        return ""

    def _stored_in_fp8(self, parts: Parts) -> Collection[Tensor]:
        """Return the frozen matrices of the blocks that the user has asked to store in FP8."""
        return ()

    @property
    def _reads_weights_after_update(self) -> bool:
        return type(self).after_update is not Recipe.after_update

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Return a name for the content of the data. A run resumes only on the same fingerprint."""

    @abstractmethod
    def build(self, ops: Ops, device: torch.device, *, resuming: bool) -> Parts:
        """Make the models, in fp32 on `device`. When `resuming`, a checkpoint is about to overwrite `Parts.saved`."""

    @abstractmethod
    def batch(self, step: int, samples: range) -> Batch:
        """Return CPU tensors for these samples, numbered from the start of the run. It must be a pure function."""

    @abstractmethod
    def loss(self, objective: str, tensors: Mapping[str, Tensor]) -> Tensor:
        """Return the loss of one micro-batch, summed and not averaged. It must not wait for the GPU."""

    def validation_batches(self, samples: int, batch_size: int) -> Iterable[Batch]:
        """Return at most `samples` held-out samples, the same at every call, in batches of the training shape."""
        return ()

    def validation_sets(self) -> Mapping[str, ValidationSet]:
        """Return further held-out data by name. Each one's loss is logged as `validation_loss/NAME`."""
        return {}

    def previews(self, checked: Callable[[], AbstractContextManager[None]]) -> Iterable[Preview]:
        """Return clips to write on each validation. The models run inside `checked()`."""
        return ()

    def _previews_at_start(self, checked: Callable[[], AbstractContextManager[None]]) -> Iterable[Preview]:
        """Return the clips to write before the first step, with which the later ones are compared."""
        return ()

    def after_update(self, step: int) -> None:  # noqa: B027
        """Do what must follow each applied step, such as updating an EMA."""

    def save_extras(self, folder: Path) -> None:  # noqa: B027
        """Add to a checkpoint whatever makes it usable by itself, such as a tokenizer."""

    def describe(self) -> str | None:
        """Return a line about the data, which is printed at the start."""
        return None

    def sample(self, checked: Callable[[], AbstractContextManager[None]]) -> str | None:
        """Return text to print at the end. Calls on the training ops with new shapes belong inside `checked()`."""
        return None


def capabilities_of(recipe: Recipe) -> Capabilities:
    """Return what the recipe's own class declares, and nothing that it inherits."""
    return vars(type(recipe)).get("capabilities", Recipe.capabilities)


class Resumed(NamedTuple):
    """The run that is being continued, or branched from."""

    config: Any  # its stored settings, of the class that the recipe's `defaults` gives
    checkpoint: Path  # its latest, or the one that a branch starts from


class Plan(NamedTuple):
    """A run that is ready to start."""

    config: Any  # as the run records it, with what a starting model decides filled in
    open_recipe: Callable[[], Recipe]


@dataclass(frozen=True, kw_only=True)
class Preparation:
    """What `twinops prepare` was asked for, beyond a config's settings."""

    data: Path
    out: Path
    ranks: Ranks
    config_name: str | None
    model: str | None
    offload_text_encoder: bool


@dataclass(frozen=True, kw_only=True)
class RecipeEntry:
    """A row of `registry.RECIPES`: all that the commands need to know of a recipe."""

    plan: Callable[[Any, Resumed | None], Plan]  # from a config
    # The config on which a table of settings is laid. Recipes that share a config class share this function.
    defaults: Callable[[Mapping[str, Any]], LoopConfig]
    with_flags: Callable[[Any, Mapping[str, Any]], Any] = override  # lays a command's settings over a config
    families: Collection[str] = ()  # the values of the `family` setting, if the config has one
    presets: Mapping[str, LoopConfig] = field(default_factory=dict)
    prepare: Callable[[Any, Preparation], None] | None = None  # does `twinops prepare` for a config, on all ranks
