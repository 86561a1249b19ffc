"""What the guard needs from a training loop: its model, its ranks, and a way to run a step again."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import get_total_norm

from twinops.ops import Ops, describe_choice
from twinops.parity.guard.gradients import SpikeDetector
from twinops.parity.guard.tracing import HoldingBack, Observer, Taps

Value = TypeVar("Value")
MicroBatches = Callable[[], Iterable[Mapping[str, Tensor]]]


class Ranks(Protocol):
    """The processes of a job. All of them make the same calls in the same order. `patient` lifts the timeout."""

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
    """The `Ranks` of a job without a launcher."""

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


@dataclass(frozen=True)
class Rerun:
    """How a step came out when it was run again."""

    problem: str | None  # why it could not be applied
    is_finite: bool  # its losses and all its gradients
    not_finite: list[str]  # the parameters whose gradient is not finite


@dataclass(frozen=True)
class Step:
    """A training step that can be run again on the present weights. It must repeat its data and its random draws."""

    model: "TappedModel"
    number: int
    rerun: Callable[[Observer], Rerun]
    micro_batches: MicroBatches = tuple  # returns this rank's inputs, which are searched for bad data
    samples: str = "the batch's samples"  # how a finding names them


@dataclass(frozen=True)
class TappedModel:
    """One or more modules that call their ops through `taps`."""

    modules: Mapping[str, nn.Module]
    taps: Taps
    choice: str  # the backends that serve `taps`, in the syntax of --ops
    device: torch.device
    ranks: Ranks = SINGLE_PROCESS
    stateful: Collection[nn.Module] | None = None  # the modules whose buffers a pass may change; None is all
    unhooked: Collection[type[nn.Module]] = ()  # the types of layer that must get no hook

    @property
    def layers(self) -> dict[str, nn.Module]:
        """Return the submodules by name. With several modules, each name starts with its module's."""
        layers = self._named(lambda module, prefix: module.named_modules(prefix=prefix))
        return {name: layer for name, layer in layers.items() if name and type(layer) not in self.unhooked}

    def _named(self, members: Callable[[nn.Module, str], Iterable[tuple[str, Value]]]) -> dict[str, Value]:
        """Return the layers or parameters of all modules, each under the first name that it has."""
        names: dict[Value, str] = {}
        several = len(set(self.modules.values())) > 1
        for prefix, module in self.modules.items():
            for name, member in members(module, prefix if several else ""):
                names.setdefault(member, name)
        return {name: member for member, name in names.items()}

    def backend(self, op: str) -> str:
        return describe_choice(self.choice, self.device)[op]

    def function(self, op: str) -> Callable[..., Any]:
        """Return what serves `op`, without the gate or the taps."""
        return getattr(Ops.parse(self.choice), op)

    @contextmanager
    def restoring_buffers(self) -> Iterator[None]:
        """Undo what the passes in here do to buffers, such as a batch norm's statistics."""
        modules = self.modules.values() if self.stateful is None else self.stateful
        buffers = [(buffer, buffer.clone()) for module in modules for buffer in module.buffers()]
        try:
            yield
        finally:
            for buffer, before in buffers:
                buffer.copy_(before)

    def trace(self, passes: Callable[[], Value], observer: Observer) -> Value:
        """Run `passes` uncompiled, showing each op call to `observer`, and restore the buffers."""
        deferred = HoldingBack(observer)
        with self.restoring_buffers(), self.taps.tracing(self.layers, deferred if self.ranks.size > 1 else observer):
            result = passes()
        with self.ranks.together():
            if deferred.error is not None:
                raise deferred.error
        return result

    def step(
        self,
        number: int,
        closure: Callable[[], Tensor],
        *,
        spikes: SpikeDetector | None = None,
        micro_batches: MicroBatches = tuple,
    ) -> Step:
        """Return the step of a closure that runs forward and backward and returns the loss, as for `optimizer.step`.

        A rerun leaves `.grad` as it was. A loop that shards its gradients builds its `Step` on `trace` instead.
        """
        passes = partial(self._measure, closure, spikes or SpikeDetector(factor=0))
        return Step(self, number, partial(self.trace, passes), micro_batches)

    def _measure(self, closure: Callable[[], Tensor], spikes: SpikeDetector) -> Rerun:
        parameters = self._named(lambda module, prefix: module.named_parameters(prefix))
        before = {x: x.grad for x in parameters.values()}
        try:
            for x in before:
                x.grad = None
            loss = closure().detach()
            gradients = {name: x.grad for name, x in parameters.items() if x.grad is not None}
        finally:
            for x, gradient in before.items():
                x.grad = gradient
        not_finite = [name for name, x in gradients.items() if not x.isfinite().all()]
        problem = spikes.problem(loss.item(), get_total_norm(gradients.values()).item())
        return Rerun(problem, bool(loss.isfinite()) and not not_finite, not_finite)
