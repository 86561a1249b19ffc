"""What the guard needs from a training loop: its model, its ranks, and a way to run a step again."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from twinops._compat import tensor_tables
from twinops.ops import UNHOOKED, Ops, describe_choice
from twinops.parity.guard.capture import Capture
from twinops.parity.guard.gradients import stored_values
from twinops.parity.guard.tracing import HoldingBack, Observer, Taps

Value = TypeVar("Value")
MicroBatches = Callable[[], Iterable[Mapping[str, Tensor]]]


class Collectives(Protocol):
    """The collectives of a job. All ranks make the same calls in the same order. `patient` lifts the timeout."""

    rank: int
    size: int

    def all_gather(self, value: Value, *, patient: bool = False) -> list[Value]:
        """Return every rank's value."""

    def broadcast(self, rank: int, value: Value) -> Value:
        """Return the value that `rank` gave."""

    def together(self, *, patient: bool = False) -> AbstractContextManager[None]:
        """Wrap work that needs no other rank. If it fails on one, all raise the same error."""

    def all_raised(self, error: BaseException) -> bool:
        """Return whether all ranks raised `error`, so that they are still in step."""


class SingleProcess:
    """The `Collectives` of a job without a launcher."""

    rank, size = 0, 1

    def all_gather(self, value: Value, *, patient: bool = False) -> list[Value]:
        return [value]

    def broadcast(self, rank: int, value: Value) -> Value:
        return value

    def together(self, *, patient: bool = False) -> AbstractContextManager[None]:
        return nullcontext()

    def all_raised(self, error: BaseException) -> bool:
        return True


SINGLE_PROCESS = SingleProcess()


class SavedBuffers:
    """A copy of the buffers that `layers` hold themselves, but for those with more than `most` elements."""

    def __init__(self, layers: Iterable[nn.Module], most: float = math.inf) -> None:
        tables = (tensor_tables(layer)[1] for layer in layers)
        self._saved = [
            (table, name, x, x.detach().clone())
            for table in tables
            for name, x in table.items()
            if x is not None and not nn.parameter.is_lazy(x) and x.numel() <= most
        ]

    def restore(self, where: Callable[[Tensor], bool] = lambda present: True, *, replaced: bool = False) -> None:
        """Put back their values, and with `replaced` also each buffer that a pass has replaced with one of its shape.

        A new buffer may be a cache, which must stay in step with an attribute that says what it holds.
        """
        for table, name, x, before in self._saved:
            if (present := table.get(name)) is not None and present.shape == before.shape and where(present):
                table[name] = x if replaced else present
                if x.is_meta or x.is_sparse or not torch.equal(stored_values(x), stored_values(before)):
                    x.detach().copy_(before)


@dataclass(frozen=True)
class Rerun:
    """How a step came out when it was run again."""

    problem: str | None  # why it could not be applied
    is_finite: bool  # its losses and all its gradients
    not_finite: list[str]  # the parameters whose gradient is not finite
    loss: float = 0.0  # from a loop whose steps might not repeat


@dataclass(frozen=True)
class TrainingStep:
    """A training step that can be run again on the present weights. It must repeat its data and its random draws."""

    model: "TappedModel"
    number: int
    rerun: Callable[[Observer], Rerun]
    micro_batches: MicroBatches = tuple  # returns this rank's inputs, which are searched for bad data
    samples: str = "the batch's samples"  # how a finding names them
    repeat: Callable[[], Rerun] | None = None  # runs it again as it first ran: untraced, and compiled if it was
    began_on: int | None = None  # the one rank on which it went wrong, if the loop knows
    captures_on_host: bool = False  # the device has no room for an audit's copies beside the passes


@dataclass(frozen=True)
class TappedModel:
    """One or more modules that call their ops through `taps`."""

    modules: Mapping[str, nn.Module]
    taps: Taps
    choice: str  # the backends that serve `taps`, in the syntax of --ops
    device: torch.device
    ranks: Collectives = SINGLE_PROCESS
    stateful: Collection[nn.Module] | None = None  # the modules whose buffers a pass may change; None is all
    unhooked: Collection[type[nn.Module]] = ()  # the types of layer that must get no hook

    @property
    def layers(self) -> dict[str, nn.Module]:
        """Return the submodules by name. With several modules, each name starts with its module's."""
        names: dict[nn.Module, str] = {}  # the first that each has
        several = len(set(self.modules.values())) > 1
        for prefix, module in self.modules.items():
            for name, layer in module.named_modules(prefix=prefix if several else ""):
                names.setdefault(layer, name)
        hooked = {name: layer for layer, name in names.items() if name and UNHOOKED not in vars(layer)}
        return {name: layer for name, layer in hooked.items() if type(layer) not in self.unhooked}

    def backend(self, op: str) -> str:
        return describe_choice(self.choice, self.device)[op]

    def backend_of(self, capture: Capture) -> str:
        if capture.kernel:
            return capture.kernel.source
        return describe_choice(self._choice_of(capture), self.device)[capture.op]

    def function_of(self, capture: Capture) -> Callable[..., Any]:
        """Return the function that served a call, without the gate or the taps."""
        return capture.kernel or getattr(Ops.parse(self._choice_of(capture)), capture.op)

    def _choice_of(self, capture: Capture) -> str:
        """Return the choice of ops under which a call was made."""
        return self.choice

    def received(self, capture: Capture) -> Capture:
        """Return a capture that another rank has sent, ready to run here."""
        return capture

    @contextmanager
    def restoring_buffers(self) -> Iterator[None]:
        """Undo what the passes in here do to buffers, such as a batch norm's statistics."""
        modules = self.modules.values() if self.stateful is None else self.stateful
        before = SavedBuffers(layer for module in modules for layer in module.modules())
        try:
            yield
        finally:
            before.restore()

    def trace(self, passes: Callable[[], Value], observer: Observer) -> Value:
        """Run `passes` uncompiled, showing each op call to `observer`, and restore the buffers."""
        deferred = HoldingBack(observer)
        with self.restoring_buffers(), self.taps.tracing(self.layers, deferred if self.ranks.size > 1 else observer):
            result = passes()
        with self.ranks.together():
            if deferred.error is not None:
                raise deferred.error
        return result
