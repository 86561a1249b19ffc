"""Bringing tensors that the ranks hold in pieces to rank 0, a bucket at a time."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from twinops.models.weights import Box, StoredTensor
from twinops.train.parallel.ranks import Ranks
from twinops.train.parallel.shards import box_of, local

_BUCKET_ELEMENTS = 2**23


def gather_shards(tensors: Mapping[str, Tensor], ranks: Ranks) -> Iterator[tuple[str, list[tuple[Box, Tensor]]]]:
    """Rank 0 gets copies of each rank's piece, on the CPU. All ranks give the same names, and run it to its end."""
    bucket, elements = {}, 0
    for number, (name, x) in enumerate(tensors.items(), 1):
        bucket[name], elements = (box_of(x), local(x).to("cpu", copy=True)), elements + x.numel()
        if elements >= _BUCKET_ELEMENTS or number == len(tensors):
            if by_rank := ranks.gather(bucket):
                yield from ((name, [held[name] for held in by_rank]) for name in bucket)
            bucket, elements = {}, 0


def joined(pieces: list[tuple[Box, Tensor]]) -> Tensor:
    """Of replicas, the first rank's."""
    held = {box: x for box, x in reversed(pieces) if box.numel}
    return StoredTensor(pieces[0][1].dtype, held).read() if held else torch.empty_like(pieces[0][1])


def gather_tensors(tensors: Mapping[str, Tensor], ranks: Ranks) -> Iterator[tuple[str, Tensor]]:
    return ((name, joined(pieces)) for name, pieces in gather_shards(tensors, ranks))
