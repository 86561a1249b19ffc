"""Measure how far a layout's tensor is from one process's, and how small a fault its bound could show.

A fault is told from bf16 rounding by repeating a step's passes so that they round differently each time.
The layout and the one process are perturbed alike before each repeat. Their difference is then rounding, which is new
each time and averages out, plus any fault, which stays. So the noise is measured on the layout, and needs no model.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from statistics import median

import torch
from torch import Tensor

from twinops.models.weights import Box
from twinops.train.parallel.shards import local, merge_shards
from twinops.train.trainer import Trainer

TOLERANCE = 1e-5
# A tensor whose bound could hide a fault of this share of its norm is inconclusive.
FAULT = 0.02
# A gradient that is zero but for rounding, as a key bias's is, is measured against this share of its model's largest.
_FLOOR = 1e-2

Shards = list[tuple[Box, Tensor]]  # by rank

# It may stop after these passes. A mean beyond its bound counts only at the last, when the variance is well known.
_STOPPING_POINTS = (4, 8, 16)
MOST_PASSES = _STOPPING_POINTS[-1]
_ULP = torch.finfo(torch.bfloat16).eps
# What one rounding can cost. It is always allowed, since some roundings may fall alike on every pass.
SLACK = _ULP / 2
# The mean difference may be this many standard errors. A tensor of one element has Student's tails, so it is not 3.
_STANDARD_ERRORS = 5
# Beside a large variance the slack no longer guards against those tails, and the tensor is inconclusive in any case.
_SWAMPED_ERRORS = 8
# A single pass may differ by this many times what new roundings do to the one process.
_ROUNDINGS = 3
# Each repeat scales the vectors, and the loss, by this much more than the one before.
_VECTOR_STEP, _LOSS_STEP = _ULP / 3, 0.047

Losses = Mapping[str, tuple[Tensor, Tensor]]  # by name: the layout's, and the one process's


@dataclass(frozen=True, order=True)
class Difference:
    error: float  # relative to the one process's tensor, or for a weight to its update
    what: str
    _: KW_ONLY
    allowed: float
    rank: int = 0  # where it is largest
    ratio: float = math.nan  # of the layout's norm to the one process's
    resolution: float = 0.0  # the smallest fault that would have shown, relative to any shard's own norm
    passes: int = 1  # that the error is measured over

    @property
    def exceeds(self) -> bool:
        return not self.error <= self.allowed

    @property
    def is_inconclusive(self) -> bool:
        return not self.resolution < FAULT


def difference(what: str, shards: Shards, wanted: Tensor, size: float, allowed: float) -> Difference:
    """Return the error relative to `size`, counting the worst replica of each shard."""
    wanted, worst = wanted.cpu().double(), dict[Box, float]()
    squares = [float((x - wanted[box.slices]).square().sum().nan_to_num(math.inf, math.inf)) for box, x in shards]
    for (box, _), square in zip(shards, squares, strict=True):
        worst[box] = max(worst.get(box, 0.0), square)
    error, ratio = math.sqrt(sum(worst.values())), float(merge_shards(shards).double().norm() / wanted.norm())
    return Difference(relative(error, size), what, allowed=allowed, rank=squares.index(max(squares)), ratio=ratio)


def norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x, dtype=torch.float64))


def relative(error: float, size: float) -> float:
    """Return error / size, where 0 / 0 is 0."""
    return error and (error / size if size else math.inf)


def floored_norms(gradients: Mapping[str, Tensor]) -> dict[str, float]:
    """Return each gradient's norm, raised to a fixed share of the largest in its model."""
    norms = {name: float(x.norm()) for name, x in gradients.items()}
    largest = by_model(norms, max)
    return {name: max(size, _FLOOR * largest[name]) for name, size in norms.items()}


def by_model(values: Mapping[str, float], statistic: Callable[[list[float]], float]) -> dict[str, float]:
    """Return for each name the `statistic` of all values of the same model."""
    models = defaultdict(list)
    for name, value in values.items():
        models[name.rpartition("/")[0]].append(value)
    summaries = {model: statistic(its) for model, its in models.items()}
    return {name: summaries[name.rpartition("/")[0]] for name in values}


def weights_of(trainer: Trainer) -> list[Tensor]:
    """Return this rank's shard of every parameter, frozen ones too. Those that share memory come once."""
    parts = trainer.parts
    models = [*(one.module for one in parts.objectives), *parts._saved_modules.values(), *parts.frozen.values()]
    return list({local(x).data_ptr(): local(x) for model in models for x in model.parameters()}.values())


@contextmanager
def perturbed(trainer: Trainer, repeat: int, *, forward: bool = True) -> Iterator[float]:
    """Make the backward pass, and the forward pass if asked, round differently. Yield the factor on the loss.

    Only biases and norm weights move. A matrix would itself round differently, as it does under no sound layout.
    """
    vectors = [x for x in weights_of(trainer) if x.ndim == 1 and forward]
    before, loss, scale = [x.clone() for x in vectors], trainer.recipe.loss, 1 + repeat * _LOSS_STEP
    for x in vectors:
        x.mul_(1 + repeat * _VECTOR_STEP)
    vars(trainer.recipe)["loss"] = lambda *args: scale * loss(*args)
    try:
        yield scale
    finally:
        del vars(trainer.recipe)["loss"]
        for x, kept in zip(vectors, before, strict=True):
            x.copy_(kept)


class _ShardStatistics:
    """Running sums for one shard of one gradient, or for a loss."""

    def __init__(self, rank: int, like: Tensor, floor: float) -> None:
        self.rank, self._floor = rank, floor
        self._wanted, self._error = torch.zeros_like(like), torch.zeros_like(like)
        self._recent: list[Tensor] = []
        self._errors: list[float] = []
        self._roundings: list[float] = []

    def add(self, got: Tensor, wanted: Tensor) -> None:
        self._wanted += wanted
        self._error += (error := got - wanted)
        self._errors.append(norm(error))
        if len(self._recent) == 2:
            # Perturbations grow evenly, so a second difference cancels their true effect and leaves the rounding.
            self._roundings.append(norm(self._recent[0] - 2 * self._recent[1] + wanted) / math.sqrt(3))
        self._recent = [*self._recent[-1:], wanted]

    @property
    def usual_error(self) -> float:
        """The median error of one pass, relative to the shard's norm."""
        return relative(median(self._errors), norm(self._wanted) / len(self._errors))

    def judge(self, what: str, bias: float = SLACK) -> tuple[Difference, bool]:
        """Return the verdict so far, and whether more passes could change it. Rounding may shift the mean by `bias`."""
        passes = len(self._errors)
        size, mean = norm(self._wanted) / passes, norm(self._error) / passes
        std = math.sqrt(max(0.0, sum(x * x for x in self._errors) - passes * mean**2) / (passes - 1))
        # The floor is for a gradient that is zero but for rounding. One that is merely small does not need it.
        floor, errors = (self._floor, _SWAMPED_ERRORS) if std > FAULT * size else (0.0, _STANDARD_ERRORS)
        slack, ratio = bias * size + floor, relative(norm(self._wanted + self._error) / passes, size)
        allowed, at_best = (math.hypot(slack, errors * std / math.sqrt(n)) for n in (passes, MOST_PASSES))
        # A fault of `allowed + mean` cannot be cancelled. One that only the real pass has is within that pass's error.
        resolution = relative(max(allowed + mean, self._errors[0]), size) if size or any(self._errors) else 0.0
        found = Difference(
            relative(mean, size),
            what,
            allowed=relative(allowed, size),
            rank=self.rank,
            ratio=ratio,
            resolution=resolution,
            passes=passes,
        )
        if mean > allowed:
            return (found if size else replace(found, allowed=0.0)), True

        # A fault that is itself like rounding averages out too. The median ignores the odd pass on which VSA flips.
        usual, explained = median(self._errors), math.hypot(slack, _ROUNDINGS * _root_mean_square(self._roundings))
        if usual > explained:
            error, bound = relative(usual, size), size and explained / size
            return replace(found, error=error, allowed=bound, what=f"{what}, which is too noisy"), True
        could_resolve = max(at_best + mean * math.sqrt(passes / MOST_PASSES), self._errors[0]) < FAULT * size
        return found, mean > at_best or (found.is_inconclusive and could_resolve)


class Repeats:
    """One step's gradients and losses over its passes, on rank 0. It starts with the real pass."""

    def __init__(self, got: Mapping[str, Shards], wanted: Mapping[str, Tensor], losses: Losses) -> None:
        self._first, self._sizes, self._passes = (got, wanted), floored_norms(wanted), 0
        self._shards: dict[str, dict[Box, _ShardStatistics]] = {name: {} for name in wanted}
        self._losses = {name: _ShardStatistics(0, x, 0.0) for name, (x, _) in losses.items()}
        self._faults: dict[str, Difference] = {}
        for name, shards in self._shards.items():
            for rank, (box, x) in enumerate(got[name]):
                if box not in shards:
                    shards[box] = _ShardStatistics(rank, x, TOLERANCE * self._sizes[name])
        self.add(got, wanted, losses, 1.0)

    def add(self, got: Mapping[str, Shards], wanted: Mapping[str, Tensor], losses: Losses, scale: float) -> None:
        self._passes += 1
        for name, (ours, theirs) in losses.items():
            self._losses[name].add(ours / scale, theirs / scale)
        for name, shards in self._shards.items():
            for rank, (box, x) in enumerate(got[name]):
                first = got[name][shards[box].rank][1]
                if rank == shards[box].rank:
                    shards[box].add(x / scale, wanted[name][box.slices] / scale)
                elif not (error := relative(norm(x - first), norm(first))) <= TOLERANCE:
                    # Replicas receive one sum, so rounding cannot set them apart.
                    what = f"the gradient of {name}, whose replicas differ"
                    self._faults.setdefault(name, Difference(error, what, allowed=TOLERANCE, rank=rank))

    def check_rerun(self, again: Mapping[str, Tensor], rescaled: Mapping[str, Tensor], scale: float) -> None:
        """Find faults that come and go, as a race or a stale buffer does.

        `again` is the layout's real pass once more, where only the order of atomic adds may differ. `rescaled` is the
        one process's with new roundings in the backward pass, which is the most that such an order can bring about.
        """
        got, wanted = self._first
        norms = {name: norm(x) + TOLERANCE * self._sizes[name] / SLACK for name, x in wanted.items()}
        moved = {name: relative(norm(rescaled[name] / scale - x), norms[name]) for name, x in wanted.items()}
        usual = by_model(moved, median)  # a tensor of few elements may move little by chance
        for name, x in again.items():
            what = f"the gradient of {name}, which changes when the layout repeats the pass"
            allowed = math.hypot(SLACK, _ROUNDINGS * max(moved[name], usual[name]))
            found = difference(what, got[name], x, norms[name], allowed)
            if found.exceeds:
                self._faults.setdefault(name, replace(found, ratio=math.nan))

    def conclude(self) -> list[Difference] | None:
        """Return one verdict for each gradient and loss, or None while more passes are needed."""
        if self._faults:
            return list(self._faults.values())
        if self._passes not in _STOPPING_POINTS:
            return None
        judged = [[x.judge(f"the gradient of {name}") for x in its.values()] for name, its in self._shards.items()]
        judged += [[x.judge(f"the {name}", self._bias_of_loss(name))] for name, x in self._losses.items()]
        found = [max((one for one, _ in its), key=lambda one: (one.exceeds, one.resolution)) for its in judged]
        is_open = any(is_open for its in judged for _, is_open in its)
        return None if is_open and self._passes < MOST_PASSES else found

    def _bias_of_loss(self, name: str) -> float:
        """Return the bias allowed in a loss. Noise raises a mean square, so more roundings mean a higher loss."""
        model = name.rpartition("/")[0] or next(iter(self._shards)).rpartition("/")[0]
        shards = [x for key, its in self._shards.items() if key.rpartition("/")[0] == model for x in its.values()]
        return max(SLACK, _ROUNDINGS * median([x.usual_error for x in shards if x.usual_error] or [0.0]))


def _root_mean_square(values: Sequence[float]) -> float:
    return math.sqrt(sum(x * x for x in values) / len(values))
