"""Gather sharded tensors on rank 0, a bucket at a time."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from twinops.models.weights import Box, StoredTensor
from twinops.train.parallel.ranks import Ranks
from twinops.train.parallel.shards import box_of, local

_BUCKET_ELEMENTS = 2**23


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
