"""This rank's shard of a DTensor, and gathering or saving all shards. A plain tensor is its own only shard.

The files are safetensors, with the names and headers that torch's distributed checkpoint reads.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from twinops._compat import local_tensor
from twinops.files import flush_to_disk, usual_mode
from twinops.models.weights import Box, StoredTensor
from twinops.train.parallel.ranks import Ranks

_BUCKET_ELEMENTS = 2**23


class _Split(NamedTuple):
    dim: int
    ranks: int
    rank: int


def _is_distributed(x: Tensor) -> bool:
    """Return whether `x` is a DTensor, without the import, which takes a second."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def local(x: Tensor) -> Tensor:
    """Return this rank's shard, detached. It shares its memory with `x`."""
    x = local_tensor(x) if _is_distributed(x) else x
    return x.detach() if x.requires_grad else x


def on_host(x: Tensor) -> Tensor:
    """Return this rank's shard, contiguous and on the CPU. It is copied only if it is not both already."""
    return local(x).contiguous().cpu()


def _splits(x: Any) -> Iterator[_Split]:
    """Yield how each mesh axis shards `x`. Tensor parallelism shards first, and its axis is the last."""
    if _is_distributed(x):
        mesh = x.device_mesh
        for axis, placement in reversed(list(enumerate(x.placements))):
            if (dim := getattr(placement, "dim", None)) is not None:
                yield _Split(dim, mesh.size(axis), mesh.get_coordinate()[axis])


def box_of(x: Tensor) -> Box:
    """Return where this rank's shard lies in the full tensor."""
    offsets, sizes = [0] * x.ndim, list(x.shape)
    for dim, ranks, rank in _splits(x):
        step = -(-sizes[dim] // ranks)
        start = min(rank * step, sizes[dim])
        offsets[dim], sizes[dim] = offsets[dim] + start, min(step, sizes[dim] - start)
    assert tuple(sizes) == local(x).shape, f"torch has sharded a tensor of {list(x.shape)} in an unknown way"
    return Box(tuple(offsets), tuple(sizes))


def count_shards(x: Tensor) -> int:
    """Return how many distinct shards the ranks hold."""
    return prod(split.ranks for split in _splits(x))


def is_sharded_along(x: Any, axis: str) -> bool:
    if not _is_distributed(x) or axis not in (names := x.device_mesh.mesh_dim_names):
        return False
    return hasattr(x.placements[names.index(axis)], "dim")


def gather_shards(tensors: Mapping[str, Tensor], ranks: Ranks) -> Iterator[tuple[str, list[tuple[Box, Tensor]]]]:
    """Yield on rank 0 a CPU copy of each rank's shard. All ranks pass the same names, and exhaust the iterator."""
    bucket, elements = {}, 0
    for number, (name, x) in enumerate(tensors.items(), 1):
        bucket[name], elements = (box_of(x), local(x).to("cpu", copy=True)), elements + x.numel()
        if elements >= _BUCKET_ELEMENTS or number == len(tensors):
            if by_rank := ranks.gather(bucket):
                yield from ((name, [held[name] for held in by_rank]) for name in bucket)
            bucket, elements = {}, 0


def merge_shards(shards: list[tuple[Box, Tensor]]) -> Tensor:
    """Return the full tensor. Of replicated shards, the lowest rank's is used."""
    held = {box: x for box, x in reversed(shards) if box.numel}
    return StoredTensor(shards[0][1].dtype, held).read() if held else torch.empty_like(shards[0][1])


def gather_tensors(tensors: Mapping[str, Tensor], ranks: Ranks) -> Iterator[tuple[str, Tensor]]:
    """Yield each full tensor on rank 0, on the CPU. All ranks must exhaust the iterator."""
    return ((name, merge_shards(shards)) for name, shards in gather_shards(tensors, ranks))


def assign_writers(boxes_by_rank: Sequence[Mapping[str, Box]]) -> list[list[str]]:
    """Return the names that each rank writes. A replicated shard goes to the holder that has the least to write."""
    holders = defaultdict(list)
    for rank, boxes in enumerate(boxes_by_rank):
        for name, box in boxes.items():
            holders[name, box].append(rank)
    names, elements = [list[str]() for _ in boxes_by_rank], [0] * len(boxes_by_rank)
    for (name, box), ranks in sorted(holders.items(), key=lambda item: len(item[1])):
        writer = min(ranks, key=elements.__getitem__)
        names[writer].append(name)
        elements[writer] += box.numel
    return names


def save_shards(tensors: Mapping[str, Tensor], folder: Path, ranks: Ranks) -> None:
    """Write this rank's shards. All ranks call it, and may hold different tensors, as Muon's owners do.

    torch's own writer would build the file in memory, twice over, and wait for the other ranks with a timeout.
    """
    boxes = {name: box for name, x in tensors.items() if (box := box_of(x)).numel or not x.numel()}
    names = assign_writers(ranks.all_gather(boxes, patient=True))[ranks.rank]
    folder.mkdir(exist_ok=True)
    if names:
        path = folder / f"shard-{ranks.rank + 1:05d}-model-00001-of-00001.safetensors"
        offsets = json.dumps({name: {"saved_offsets": boxes[name].offsets} for name in names})
        header = {"DCP_SHARDING_INFO": offsets, "DCP_VERSION": "1.0", "format": "pt"}
        with usual_mode(path):
            save_file({name: on_host(tensors[name]) for name in names}, path, header)
        flush_to_disk(path)
