"""A layout beside one process, which rank 0 also runs.

Both take each step on the same weights and the same global batch, and their raw gradients are compared. The one
process then updates with the layout's gradients, and the weights are compared. So rounding never builds up, and a late
step is held to the same bound as the first.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from twinops.errors import RunError
from twinops.models.shards import Box
from twinops.train import execution
from twinops.train.config import LoopConfig, ParallelConfig
from twinops.train.parallel.collecting import joined, pieces_on_lead
from twinops.train.parallel.ranks import ALONE, Ranks
from twinops.train.recipe import Recipe
from twinops.train.trainer import StepResult, Trainer

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 5e-2}
# A gradient that is zero but for rounding, as a key bias's is, is measured against this share of the largest.
_FLOOR = 1e-2
# Two updates from the same gradient differ only where a vector unit rounds otherwise than a scalar one.
_UPDATE_TOLERANCE, _ULPS = 1e-4, 2

Pieces = list[tuple[Box, Tensor]]  # by rank
Collected = dict[str, tuple[Tensor, Pieces]]


@dataclass(frozen=True, order=True)
class Difference:
    error: float  # relative to the one process's tensor, or for a weight to its update
    what: str
    rank: int = 0  # where it is largest
    ratio: float = math.nan  # of the layout's norm to the one process's


@dataclass(frozen=True)
class Compared:
    """A step's gradients, or with no `results` the weights after it. Step 0 has the first weights."""

    step: int
    worst: Difference
    parting: Difference | None  # the first tensor beyond the bound
    results: tuple[StepResult, StepResult] | None = None  # the layout's, and the one process's

    @classmethod
    def of(
        cls, step: int, found: list[Difference], bound: float, results: tuple[StepResult, StepResult] | None = None
    ) -> "Compared":
        return cls(step, max(found), next((one for one in found if one.error > bound), None), results)


class LayoutComparison:
    def __init__(
        self, config: LoopConfig, open_recipe: Callable[[], Recipe], ranks: Ranks, tolerance: float | None = None
    ) -> None:
        with ranks.together(patient=True):
            recipe = open_recipe()
        self.trainer, self._ranks = Trainer(config, recipe, ranks=ranks), ranks
        self.tolerance = tolerance or TOLERANCES[execution.compute_dtype(self.trainer.device.type)]
        self._before: dict[str, Tensor] = {}
        # The same micro-batches, so that dropout is the same too.
        alone = replace(config, parallel=ParallelConfig(), micro_batch_size=self.trainer.execution.micro_batch_size)
        with ranks.together(patient=True):
            if ranks.leads:
                self._alone = Trainer(alone, open_recipe(), ranks=ALONE)

    def steps(self, count: int) -> Iterator[Compared]:
        """On all ranks, up to where they part."""
        for compared in self._every_step(count):
            yield compared
            if compared.parting is not None:
                return

    def _every_step(self, count: int) -> Iterator[Compared]:
        for _ in range(count):
            # Weights are read only after the next step's passes, so that an overlapped gather does overlap them.
            ours = self.trainer.step(before_update=self._collect_step)
            yield self._ranks.on_lead(self._compare_weights)
            yield self._ranks.on_lead(partial(self._compare_gradients, ours))
        self._collect_step([])
        yield self._ranks.on_lead(self._compare_weights)

    def _collect_step(self, norms: Sequence[Tensor]) -> None:
        self.trainer.settle()
        weights, self._norms = _trained(self.trainer), [norm.to("cpu", copy=True) for norm in norms]
        self._weights = self._collect(weights)
        self._gradients = self._collect({name: x.grad for name, x in weights.items() if x.grad is not None})

    def _collect(self, tensors: Mapping[str, Tensor]) -> Collected:
        """Each tensor whole, and its pieces. A replica that has the same bits takes no memory."""
        collected = {}
        for name, pieces in pieces_on_lead(tensors, self._ranks):
            whole = joined(pieces)
            collected[name] = (
                whole,
                [(box, whole[box.slices] if whole[box.slices].equal(x) else x) for box, x in pieces],
            )
        return collected

    def _compare_weights(self) -> Compared:
        found = []
        for name, x in _trained(self._alone).items():
            (whole, pieces), x = self._weights[name], x.detach()
            update = float((x.cpu() - self._before.get(name, x.cpu())).norm())
            rounding = _ULPS * torch.finfo(x.dtype).eps * float(x.norm()) / _UPDATE_TOLERANCE
            found.append(_difference(name, pieces, x, update + rounding))
            x.copy_(whole)
            self._before[name] = whole
        return Compared.of(self._alone.steps_done, found, _UPDATE_TOLERANCE)

    def _compare_gradients(self, ours: StepResult) -> Compared:
        found = list[Difference]()

        def exchange(norms: Sequence[Tensor]) -> None:
            own = {name: x.grad for name, x in _trained(self._alone).items() if x.grad is not None}
            if not all(norm.isfinite() for norm in norms):
                raise RunError(f"step {ours.step}'s gradient is not finite in one process, so it can show nothing")
            floor = _FLOOR * max((float(x.norm()) for x in own.values()), default=0.0)
            for name in sorted(own.keys() ^ self._gradients.keys()):
                found.append(Difference(math.inf, f"the gradient of {name}, which only one of them has"))
            for name in (name for name in own if name in self._gradients):
                (whole, pieces), size = self._gradients[name], max(float(own[name].norm()), floor)
                found.append(_difference(f"the gradient of {name}", pieces, own[name], size))
                own[name].copy_(whole)
            for norm, theirs in zip(norms, self._norms, strict=True):
                found.append(_difference("the gradient norm", [(Box((), ()), theirs)], norm, float(norm)))
                norm.copy_(theirs)

        alone = self._alone.step(before_update=exchange)
        for key in (key for key in alone.scalars if key.endswith("loss")):
            got, wanted = (torch.tensor(result.scalars[key]) for result in (ours, alone))
            found.append(_difference(f"the {key}", [(Box((), ()), got)], wanted, abs(float(wanted))))
        return Compared.of(ours.step, found, self.tolerance, (ours, alone))


def _trained(trainer: Trainer) -> dict[str, Tensor]:
    several = len(trainer.optimizers) > 1
    return {
        f"{one.objective.name}/" * several + name: x
        for one in trainer.optimizers
        for name, x in one.objective.module.named_parameters()
        if x.requires_grad
    }


def _difference(what: str, pieces: Pieces, wanted: Tensor, size: float) -> Difference:
    """Relative to `size`, with the worst of the replicas in each place."""
    wanted, worst = wanted.cpu().double(), dict[Box, float]()
    squares = [float((x - wanted[box.slices]).square().sum().nan_to_num(math.inf, math.inf)) for box, x in pieces]
    for (box, _), square in zip(pieces, squares, strict=True):
        worst[box] = max(worst.get(box, 0.0), square)
    error, ratio = math.sqrt(sum(worst.values())), float(joined(pieces).double().norm() / wanted.norm())
    return Difference(error and (error / size if size else math.inf), what, squares.index(max(squares)), ratio)
