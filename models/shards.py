"""Tensors that are stored in boxes, each in the file of the rank that held it. A whole tensor is one box.

The files are those of torch's distributed checkpoint in safetensors storage, whose headers give each box's offsets.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise, product
from math import prod
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from twinops.errors import UsageError

_HEADER, _OFFSETS = "DCP_SHARDING_INFO", "saved_offsets"


class Box(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return prod(self.sizes)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + size) for at, size in zip(self.offsets, self.sizes, strict=True))

    def overlap(self, other: "Box") -> tuple[slice, ...]:
        """Where `other` lies in this box."""
        return tuple(
            slice(max(theirs.start - ours.start, 0), max(min(theirs.stop, ours.stop) - ours.start, 0))
            for ours, theirs in zip(self.slices, other.slices, strict=True)
        )


@dataclass
class StoredTensor:
    """Its boxes are mapped from their files, so only what is read takes memory."""

    dtype: torch.dtype
    boxes: dict[Box, Tensor] = field(default_factory=dict)

    @property
    def shape(self) -> torch.Size:
        return torch.Size(max(one.stop for one in along) for along in zip(*(b.slices for b in self.boxes), strict=True))

    @property
    def is_whole(self) -> bool:
        """Whether the boxes are the cells of a grid, each once."""
        starts = zip(*(box.offsets for box in self.boxes), strict=True)
        edges = [[*sorted({0, *along}), length] for along, length in zip(starts, self.shape, strict=True)]
        if prod(len(along) - 1 for along in edges) != len(self.boxes):
            return False
        cells = product(*map(pairwise, edges))
        return all(Box(tuple(a for a, _ in cell), tuple(b - a for a, b in cell)) in self.boxes for cell in cells)

    def read(self, box: Box | None = None) -> Tensor:
        box = box or Box.whole(self.shape)
        if box in self.boxes:
            return self.boxes[box]
        wanted = torch.empty(box.sizes, dtype=self.dtype)
        for stored, x in self.boxes.items():
            if (part := x[stored.overlap(box)]).numel():
                wanted[box.overlap(stored)] = part
        return wanted


def add_shards(path: Path, tensors: dict[str, StoredTensor]) -> None:
    with safe_open(path, "pt") as file:
        header = (file.metadata() or {}).get(_HEADER)
    try:
        places = header and {name: tuple(place[_OFFSETS]) for name, place in json.loads(header).items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: its header does not say where its shards belong") from error
    for name, x in load_file(path).items():
        box = Box(places.get(name, ()), tuple(x.shape)) if places else Box.whole(x.shape)
        if len(box.offsets) != x.ndim or not all(type(at) is int and at >= 0 for at in box.offsets):
            raise UsageError(f"{path} is damaged: its header does not say where its shard of {name} belongs")
        stored = tensors.setdefault(name, StoredTensor(x.dtype))
        if any(other.offsets == box.offsets or len(other.sizes) != x.ndim for other in stored.boxes):
            raise UsageError(f"{path} repeats {name}, which another shard holds")
        if stored.dtype != x.dtype:
            raise UsageError(f"{path} holds {name} as {x.dtype}, and another shard holds it as {stored.dtype}")
        stored.boxes[box] = x
