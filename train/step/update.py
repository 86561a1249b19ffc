"""The update of a step: measure the gradients, and step every optimizer that is due or none of them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from twinops.parity.guard.gradients import SpikeDetector, ZeroGradients
from twinops.parity.guard.step import Rerun
from twinops.train.config import LoopConfig
from twinops.train.optim.optimizer import Optimizer
from twinops.train.optim.schedule import learning_rate
from twinops.train.parallel.layout import Mesh
from twinops.train.recipe import Parts

Value = TypeVar("Value")


class Update(NamedTuple):
    applied: bool
    scalars: dict[str, float]
    problem: str | None  # with a loss or a gradient norm
    max_abs: dict[str, float]  # of each gradient


class Updater:
    """Holds an optimizer for each objective, and the history by which their gradients are judged."""

    def __init__(
        self,
        config: LoopConfig,
        parts: Parts,
        mesh: Mesh,
        device: torch.device,
        submodule_at: Callable[[str, int], str],
        compile: bool,
    ) -> None:
        self._submodule_at = submodule_at
        self.optimizers = [
            Optimizer(objective, parts.blocks, mesh, device, config.parallel.overlap, compile)
            for objective in parts.objectives
        ]
        self.is_updating = False  # from the first change to a weight, until the caller has finished the step
        if all(objective.every != 1 for objective in parts.objectives):
            raise ValueError("a recipe needs an objective that is updated on every step")
        self.spikes = SpikeDetector(config.guard.spike_factor)
        self._zero_gradients = ZeroGradients(period=math.lcm(*(objective.every for objective in parts.objectives)))

    def due(self, step: int) -> list[Optimizer]:
        return [optimizer for optimizer in self.optimizers if step % optimizer.objective.every == 0]

    def by_name(self, step: int, **columns: Sequence[Value]) -> dict[str, Value]:
        """Return values of each objective that is due, under their names in a step's scalars."""
        due = enumerate(self.due(step))
        return {self._prefix(one) + key: values[place] for place, one in due for key, values in columns.items()}

    def problem(self, step: int, scalars: Mapping[str, float]) -> str | None:
        """Return what is wrong with the first bad loss or gradient norm among a step's scalars."""
        for optimizer in self.due(step):
            prefix = self._prefix(optimizer)
            loss, norm = scalars[f"{prefix}loss"], scalars[f"{prefix}grad_norm"]
            if problem := self.spikes.problem(loss, norm, self._history_of(optimizer, step), prefix=prefix):
                return problem
        return None

    def _history_of(self, optimizer: Optimizer, step: int) -> str:
        """Return the key of the norms that this step's is compared with. Each expert has its own."""
        child = self._submodule_at(objective := optimizer.objective.name, step)
        return f"{objective}.{child}" if child else objective

    def clear_gradients(self) -> None:
        for optimizer in self.optimizers:
            optimizer.clear_gradients()

    def update(
        self,
        step: int,
        losses: Sequence[Tensor],
        *,
        total_steps: int,
        veto: bool,
        before_update: Callable[[Sequence[Tensor]], None] | None,
        while_waiting: Callable[[], None],
    ) -> Update:
        """Apply the gradients in `.grad`, unless a loss or norm is not finite, a norm spikes, or `veto` is set.

        The device decides, so the host queues the whole update, runs `while_waiting`, and then waits only once.
        """
        due = self.due(step)
        norms, max_abs = self._measure(due)
        if before_update is not None:
            before_update(norms)
        limits = [self.spikes.limit(self._history_of(one, step)) for one in due]
        spiked = [norm > limit for limit, norm in zip(limits, norms, strict=True)]
        is_bad = torch.stack([*losses, *norms]).isfinite().all().logical_not() | torch.stack(spiked).any()
        skip = (is_bad | veto).float()
        read = _copy_to_host(torch.stack([skip, *losses, *norms, *max_abs.values()]))
        rates = [learning_rate(optimizer.objective.optimizer, step, total_steps) for optimizer in due]
        self.is_updating = True
        for optimizer, rate, norm in zip(due, rates, norms, strict=True):
            optimizer.update(rate, norm, skip)
            optimizer.clear_gradients()

        while_waiting()
        values = iter(read())
        applied = not next(values)
        loss_values, norm_values = ([next(values) for _ in due] for _ in range(2))
        scalars = self.by_name(step, loss=loss_values, grad_norm=norm_values, lr=rates)
        if applied:
            for optimizer, size in zip(due, norm_values, strict=True):
                self.spikes.record(size, self._history_of(optimizer, step))
        problem = None if applied else self.problem(step, scalars)
        return Update(applied, scalars, problem, dict(zip(max_abs, values, strict=True)))

    def assess(self, step: int, losses: list[float]) -> Rerun:
        """Judge `losses` and the gradients in `.grad` as `update` would, and change nothing."""
        due = self.due(step)
        norms, max_abs = self._measure(due)
        finite = torch.stack(list(max_abs.values())).isfinite().tolist() if max_abs else []
        not_finite = [name for name, is_finite in zip(max_abs, finite, strict=True) if not is_finite]
        problem = self.problem(step, self.by_name(step, loss=losses, grad_norm=[norm.item() for norm in norms]))
        return Rerun(problem, all(map(math.isfinite, losses)) and not not_finite, not_finite)

    def find_zero_gradients(self, step: int, max_abs: Mapping[str, float]) -> dict[str, str]:
        """Return the parameters whose gradient is newly "missing" or "all zero", but for those that may be."""
        due, names = self.due(step), list[str]()
        for one in due:
            child = self._submodule_at(one.objective.name, step)
            names += [self._prefix(one) + name for name in one.names if not child or name.startswith(f"{child}.")]
        excused = tuple(self._prefix(one) + name for one in due for name in one.objective.may_be_silent)
        return self._zero_gradients.check(
            step, {name: max_abs.get(name) for name in names if not name.startswith(excused)}
        )

    def _measure(self, due: list[Optimizer]) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Return each objective's gradient norm, and each gradient's max abs."""
        max_abs = {self._prefix(one) + name: x for one in due for name, x in one.gradient_max_abs().items()}
        return [optimizer.gradient_norm() for optimizer in due], max_abs

    def _prefix(self, optimizer: Optimizer) -> str:
        return "" if optimizer is self.optimizers[0] else f"{optimizer.objective.name}/"


def _copy_to_host(numbers: Tensor) -> Callable[[], list[float]]:
    """Start a copy, and return a function that waits for it but not for work that is queued later."""
    if not numbers.is_cuda:
        return numbers.tolist
    copy, copied = numbers.to("cpu", non_blocking=True), torch.cuda.current_stream(numbers.device).record_event()

    def read() -> list[float]:
        copied.synchronize()
        return copy.tolist()

    return read
