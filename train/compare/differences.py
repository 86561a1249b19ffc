"""Measure how far a layout's tensor is from one process's, and how small a fault its bound could show."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from twinops.models.weights import Box
from twinops.train.parallel.shards import merge_shards

TOLERANCE = 1e-5
# A tensor whose bound could hide a fault of this share of its norm is inconclusive.
FAULT = 0.02
# A gradient that is zero but for rounding, as a key bias's is, is measured against this share of its model's largest.
_FLOOR = 1e-2

Shards = list[tuple[Box, Tensor]]  # by rank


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
