"""The part of a tensor that this rank holds. A plain tensor is held whole."""

import sys
from collections.abc import Iterator
from math import prod
from typing import Any

from torch import Tensor

from twinops._compat import local_tensor
from twinops.models.weights import Box


def _is_distributed(x: Tensor) -> bool:
    """Without the import, which takes a second that one process need not spend."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def local(x: Tensor) -> Tensor:
    """It shares its memory with `x`."""
    x = local_tensor(x) if _is_distributed(x) else x
    return x.detach() if x.requires_grad else x


def _cuts(x: Any) -> Iterator[tuple[int, int, int]]:
    """(dimension, parts, this rank's part). Tensor parallelism cuts first, and its mesh axis is the last."""
    if _is_distributed(x):
        mesh = x.device_mesh
        for axis, placement in reversed(list(enumerate(x.placements))):
            if (dim := getattr(placement, "dim", None)) is not None:
                yield dim, mesh.size(axis), mesh.get_coordinate()[axis]


def box_of(x: Tensor) -> Box:
    offsets, sizes = [0] * x.ndim, list(x.shape)
    for dim, parts, part in _cuts(x):
        step = -(-sizes[dim] // parts)
        start = min(part * step, sizes[dim])
        offsets[dim], sizes[dim] = offsets[dim] + start, min(step, sizes[dim] - start)
    assert tuple(sizes) == local(x).shape, f"torch has cut a tensor of {list(x.shape)} in an unknown way"
    return Box(tuple(offsets), tuple(sizes))


def count_shards(x: Tensor) -> int:
    """How many different ones the ranks hold."""
    return prod(parts for _, parts, _ in _cuts(x))


def is_sharded_along(x: Any, axis: str) -> bool:
    if not _is_distributed(x) or axis not in (names := x.device_mesh.mesh_dim_names):
        return False
    return hasattr(x.placements[names.index(axis)], "dim")
