"""What the loop asks of a recipe: build the models, assemble a batch, compute a loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from twinops.models.layers import Linear
from twinops.ops import Ops
from twinops.train.config import OptimizerConfig
from twinops.train.parallel.mesh import Mesh

__all__ = ["Batch", "Objective", "Parts", "Preview", "Recipe"]

Weights = nn.Module | Mapping[str, Tensor]


@dataclass(frozen=True)
class Batch:
    """One micro-batch. The step's loss is the sum of the losses over the sum of the weights."""

    tensors: Mapping[str, Tensor]
    weight: float
    tokens: int  # for the rate of work
    ragged: Collection[str] = ()  # tensors whose length follows the data, and makes no new batch shape
    on_host: Collection[str] = ()  # tensors that stay on the CPU, such as a sparsity
    reaches_all: bool = True  # false where some parameters rightly get no gradient, as under a dropped caption

    @property
    def shapes(self) -> Hashable:
        return tuple((key, x.shape, x.dtype) for key, x in self.tensors.items() if key not in self.ragged)


@dataclass(frozen=True)
class Objective:
    """One loss and the optimizer that follows it, on the parameters of `module` that require gradients."""

    name: str
    module: nn.Module
    optimizer: OptimizerConfig
    no_weight_decay: Collection[str] = ()
    every: int = 1  # updated on the steps that are a multiple of this
    may_be_silent: Collection[str] = ()  # how the names start of parameters that may rightly get no gradient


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

    def _layers(self) -> dict[str, nn.Module]:
        """The modules by their names. With several models, those start with the model's.

        Plain projections are left out, since a hook on one would keep it from `shared_projections`.
        """
        models = (
            {objective.name: objective.module for objective in self.objectives}
            | self._saved_modules
            | dict(self.frozen)
        )
        layers: dict[nn.Module, str] = {}
        for prefix, model in models.items():
            for name, module in model.named_modules(prefix=prefix if len(set(models.values())) > 1 else ""):
                layers.setdefault(module, name)
        return {name: module for module, name in layers.items() if name and type(module) is not Linear}


@dataclass(frozen=True)
class Preview:
    """A clip that was sampled during training."""

    caption: str
    frames: Tensor  # uint8 [T, H, W, 3]
    fps: float


class Recipe(ABC):
    """A kind of training. Its constructor reads and checks the user's input, so that bad input costs no compiling."""

    _mesh = Mesh()  # set by the trainer

    @property
    def _is_built_in(self) -> bool:
        """Others are only data parallel: a subclass that did not cut its model would get a multiple of its gradient."""
        return type(self).__module__.startswith("twinops.")

    @property
    def _data_as_read(self) -> str:
        """All ranks must have the same."""
        return self.fingerprint

    @property
    def _reads_weights_after_update(self) -> bool:
        return type(self).after_update is not Recipe.after_update

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Names the data by its content. A run resumes only on the same fingerprint."""

    @abstractmethod
    def build(self, ops: Ops, device: torch.device, *, resuming: bool) -> Parts:
        """Make the models, in fp32 on `device`. When `resuming`, a checkpoint is about to overwrite `Parts.saved`."""

    @abstractmethod
    def batch(self, step: int, samples: range) -> Batch:
        """CPU tensors for these samples, which are numbered from the start of the run. A pure function."""

    @abstractmethod
    def loss(self, objective: str, tensors: Mapping[str, Tensor]) -> Tensor:
        """The loss of one micro-batch, summed and not averaged. It must not wait for the GPU."""

    def validation_batches(self, samples: int, batch_size: int) -> Iterable[Batch]:
        """At most `samples` held-out samples, the same at every call, in batches of the training shape."""
        return ()

    def previews(self, checked: Callable[[], AbstractContextManager[None]]) -> Iterable[Preview]:
        """Clips to look at, on each validation. The models run inside `checked()`."""
        return ()

    def after_update(self, step: int) -> None:  # noqa: B027
        """Called after each step that was applied: the place for an EMA."""

    def save_extras(self, folder: Path) -> None:  # noqa: B027
        """Add to a checkpoint whatever makes it usable by itself, such as a tokenizer."""

    def describe(self) -> str | None:
        """A line about the data, printed at the start."""
        return None

    def sample(self, checked: Callable[[], AbstractContextManager[None]]) -> str | None:
        """Text to print at the end. Calls on the training ops with new shapes belong inside `checked()`."""
        return None
