"""A layout beside one process, which rank 0 also runs.

Both take each step on the same weights and the same global batch, and their raw gradients are compared. The one
process then updates with the layout's gradients, and the weights are compared. So rounding never builds up, and a late
step is held to the same bound as the first.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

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

TOLERANCE = 1e-5
# Beyond it, a gradient may be off by this many times what one ulp of noise on the weights does to the one process's.
_ROUNDINGS = 4
# Where that would allow this much, a pass shows nothing.
_SWAMPED = 0.5
# A gradient that is zero but for rounding, as a key bias's is, is measured against this share of its model's largest.
_FLOOR = 1e-2
# Two updates from the same gradient differ only where a vector unit rounds otherwise than a scalar one.
_UPDATE_TOLERANCE, _ULPS = 1e-4, 2
# A CPU may round an offloaded momentum otherwise than a GPU, and iterations in bf16 magnify one such bit.
_MUON_TOLERANCE = 0.05

Pieces = list[tuple[Box, Tensor]]  # by rank
Collected = dict[str, tuple[Tensor, Pieces]]


@dataclass(frozen=True, order=True)
class Difference:
    error: float  # relative to the one process's tensor, or for a weight to its update
    what: str
    allowed: float
    rank: int = 0  # where it is largest
    ratio: float = math.nan  # of the layout's norm to the one process's


@dataclass(frozen=True)
class Compared:
    """A step's gradients, or with no `results` the weights after it. Step 0 has the first weights."""

    step: int
    worst: Difference
    parting: Difference | None  # the first tensor beyond its bound
    swamped: int  # tensors that rounding alone moves too far to judge
    results: tuple[StepResult, StepResult] | None  # the layout's, and the one process's

    @classmethod
    def of(cls, step: int, found: list[Difference], results: tuple[StepResult, StepResult] | None = None) -> "Compared":
        parting = next((one for one in found if not one.error <= one.allowed), None)
        return cls(step, max(found), parting, sum(one.allowed > _SWAMPED for one in found), results)


class LayoutComparison:
    def __init__(self, config: LoopConfig, open_recipe: Callable[[], Recipe], ranks: Ranks) -> None:
        with ranks.together(patient=True):
            recipe = open_recipe()
        self.trainer, self._ranks = Trainer(config, recipe, ranks=ranks), ranks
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
        self._norms = [norm.to("cpu", copy=True) for norm in norms]
        self._weights = self._collect(_trained(self.trainer))
        self._gradients = self._collect(_gradients(self.trainer))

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
        found, on_two_devices = [], self.trainer.mesh.layout.offload and self.trainer.device.type != "cpu"
        magnified = {
            x for one in self._alone.optimizers if one.muon and on_two_devices for x in one.muon.matrices.values()
        }
        for name, x in _trained(self._alone).items():
            allowed = _MUON_TOLERANCE if x in magnified else _UPDATE_TOLERANCE
            (whole, pieces), x = self._weights[name], x.detach()
            update = float((x.cpu() - self._before.get(name, x.cpu())).norm())
            rounding = _ULPS * torch.finfo(x.dtype).eps * float(x.norm()) / _UPDATE_TOLERANCE
            found.append(_difference(name, pieces, x, update + rounding, allowed))
            x.copy_(whole)
            self._before[name] = whole
        return Compared.of(self._alone.steps_done, found)

    def _compare_gradients(self, ours: StepResult) -> Compared:
        found = list[Difference]()

        def exchange(norms: Sequence[Tensor]) -> None:
            if not all(norm.isfinite() for norm in norms):
                raise RunError(f"step {ours.step}'s gradient is not finite in one process, so it can show nothing")
            found.extend(self._judge_gradients())
            for name, x in _gradients(self._alone).items():
                x.copy_(self._gradients[name][0] if name in self._gradients else x)
            for norm, theirs in zip(norms, self._norms, strict=True):
                found.append(_scalar("the gradient norm", float(theirs), float(norm), found))
                norm.copy_(theirs)

        alone = self._alone.step(before_update=exchange)
        for key in (key for key in alone.scalars if key.endswith("loss")):
            found.append(_scalar(f"the {key}", ours.scalars[key], alone.scalars[key], found))
        return Compared.of(ours.step, found, (ours, alone))

    def _judge_gradients(self) -> list[Difference]:
        own = {name: x.cpu() for name, x in _gradients(self._alone).items()}
        if unmatched := sorted(own.keys() ^ self._gradients.keys()):
            return [Difference(math.inf, f"the gradient of {unmatched[0]}, which only one of them has", TOLERANCE)]
        sizes = {name: float(x.norm()) for name, x in own.items()}
        floors = _by_model(sizes, max)
        sizes = {name: max(size, _FLOOR * floors[name]) for name, size in sizes.items()}
        found = [
            _difference(f"the gradient of {name}", self._gradients[name][1], x, sizes[name], TOLERANCE)
            for name, x in own.items()
        ]
        if all(one.error <= TOLERANCE for one in found):
            return found
        with _shaken(self._alone):
            self._alone.accumulate_gradients()
        moved = {
            name: float((x.cpu() - own[name]).norm()) / (sizes[name] or 1.0)
            for name, x in _gradients(self._alone).items()
        }
        usual = _by_model(moved, median)  # a tensor of few elements may move little by chance
        return [
            replace(one, allowed=max(TOLERANCE, _ROUNDINGS * max(moved[name], usual[name])))
            for name, one in zip(own, found, strict=True)
        ]


@contextmanager
def _shaken(trainer: Trainer) -> Iterator[None]:
    """Every weight, frozen ones too, is off by up to one ulp of the dtype that the passes compute in."""
    ulp, generator = torch.finfo(execution.compute_dtype(trainer.device.type)).eps, torch.Generator().manual_seed(0)
    models = [*trainer.layers.values(), *(objective.module for objective in trainer.parts.objectives)]
    weights = {x.data_ptr(): x.detach() for model in models for x in model.parameters(recurse=False)}.values()
    before = [x.to("cpu", copy=True) for x in weights]
    for x, kept in zip(weights, before, strict=True):
        x.copy_(kept * (1 + ulp * (2 * torch.rand(x.shape, generator=generator) - 1)))
    try:
        yield
    finally:
        for x, kept in zip(weights, before, strict=True):
            x.copy_(kept)


def _trained(trainer: Trainer) -> dict[str, Tensor]:
    several = len(trainer.optimizers) > 1
    return {
        f"{one.objective.name}/" * several + name: x
        for one in trainer.optimizers
        for name, x in one.objective.module.named_parameters()
        if x.requires_grad
    }


def _gradients(trainer: Trainer) -> dict[str, Tensor]:
    return {name: x.grad for name, x in _trained(trainer).items() if x.grad is not None}


def _by_model(values: Mapping[str, float], summary: Callable[[list[float]], float]) -> dict[str, float]:
    """For each name, the summary of its own model's values."""
    models = defaultdict(list)
    for name, value in values.items():
        models[name.rpartition("/")[0]].append(value)
    summaries = {model: summary(its) for model, its in models.items()}
    return {name: summaries[name.rpartition("/")[0]] for name in values}


def _scalar(what: str, got: float, wanted: float, gradients: list[Difference]) -> Difference:
    """It may be as far off as any gradient."""
    pieces, allowed = [(Box((), ()), torch.tensor(got))], max((one.allowed for one in gradients), default=TOLERANCE)
    return _difference(what, pieces, torch.tensor(wanted), abs(wanted), allowed)


def _difference(what: str, pieces: Pieces, wanted: Tensor, size: float, allowed: float) -> Difference:
    """Relative to `size`, with the worst of the replicas in each place."""
    wanted, worst = wanted.cpu().double(), dict[Box, float]()
    squares = [float((x - wanted[box.slices]).square().sum().nan_to_num(math.inf, math.inf)) for box, x in pieces]
    for (box, _), square in zip(pieces, squares, strict=True):
        worst[box] = max(worst.get(box, 0.0), square)
    error, ratio = math.sqrt(sum(worst.values())), float(joined(pieces).double().norm() / wanted.norm())
    return Difference(error and (error / size if size else math.inf), what, allowed, squares.index(max(squares)), ratio)
