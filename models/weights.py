"""Read and write safetensors: one file, Hugging Face's shards under an index, or the shards of each rank.

A rank's file is that of torch's distributed checkpoint in safetensors storage, whose header gives each shard's offsets.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise, product
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from twinops.errors import UsageError
from twinops.files import read_text, replacing

_HEADER, _OFFSETS = "DCP_SHARDING_INFO", "saved_offsets"

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Box(NamedTuple):
    """Where a shard lies in its full tensor. An unsharded tensor is one box."""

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
        """Return the slices of this box that `other` covers."""
        return tuple(
            slice(max(theirs.start - ours.start, 0), max(min(theirs.stop, ours.stop) - ours.start, 0))
            for ours, theirs in zip(self.slices, other.slices, strict=True)
        )


@dataclass
class StoredTensor:
    """A tensor's stored shards. They are memory-mapped, so only what is read takes memory."""

    dtype: torch.dtype
    boxes: dict[Box, Tensor] = field(default_factory=dict)

    @property
    def shape(self) -> torch.Size:
        return torch.Size(max(one.stop for one in along) for along in zip(*(b.slices for b in self.boxes), strict=True))

    @property
    def is_whole(self) -> bool:
        """Whether the shards tile the tensor as a grid, with no gap and no overlap."""
        starts = zip(*(box.offsets for box in self.boxes), strict=True)
        edges = [[*sorted({0, *along}), length] for along, length in zip(starts, self.shape, strict=True)]
        if prod(len(along) - 1 for along in edges) != len(self.boxes):
            return False
        cells = product(*map(pairwise, edges))
        return all(Box(tuple(a for a, _ in cell), tuple(b - a for a, b in cell)) in self.boxes for cell in cells)

    def read(self, box: Box | None = None) -> Tensor:
        """Return the part of the tensor in `box`, by default all of it."""
        box = box or Box.whole(self.shape)
        if box in self.boxes:
            return self.boxes[box]
        wanted = torch.empty(box.sizes, dtype=self.dtype)
        for stored, x in self.boxes.items():
            if (part := x[stored.overlap(box)]).numel():
                wanted[box.overlap(stored)] = part
        return wanted


def add_shards(path: Path, tensors: dict[str, StoredTensor]) -> None:
    """Add the shards in the file at `path` to `tensors`."""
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


def read_json_object(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold a JSON object")
    return content


@contextmanager
def prefix_errors(place: object) -> Iterator[None]:
    """Put `place` in front of the message of any `UsageError`."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from error


@contextmanager
def reading_safetensors(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise UsageError(f"{path} is truncated or is not a safetensors file: {error}") from error


def open_tensors(folder: Path, name: str) -> dict[str, StoredTensor]:
    """Open `name`.safetensors, or the shards in the folder `name`."""
    return _open_files(tensor_files(folder, name) or [folder / f"{name}.safetensors"])


def open_weights(folder: Path) -> dict[str, StoredTensor]:
    return _open_files(weight_files(folder))


def read_weights(folder: Path) -> dict[str, Tensor]:
    return {name: stored.read() for name, stored in open_weights(folder).items()}


def _open_files(paths: list[Path]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        with reading_safetensors(path):
            add_shards(path, tensors)
    for name, stored in tensors.items():
        if not stored.is_whole:
            raise UsageError(f"{paths[0].parent} is damaged: its shards do not add up to all of {name}")
    return tensors


def check_weights(stored: Mapping[str, Tensor], expected: Mapping[str, Tensor], *, one_dtype: bool = True) -> None:
    """Require the names and shapes of `expected`, in dtypes that can run."""
    for names, problem in (
        (expected.keys() - stored.keys(), "lack {}, which config.json calls for"),
        (stored.keys() - expected.keys(), "hold {}, which config.json does not call for"),
    ):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise UsageError(f"the weights {problem.format(min(names) + more)}")
    for name, tensor in stored.items():
        if tensor.shape != expected[name].shape:
            raise UsageError(f"{name} is {list(tensor.shape)}, but config.json calls for {list(expected[name].shape)}")
        if tensor.dtype not in _DTYPES:
            raise UsageError(f"{name} is stored as {tensor.dtype}; quantised weights are not supported")
    matrices = {tensor.dtype: name for name, tensor in stored.items() if tensor.ndim == 2}
    if one_dtype and len(matrices) > 1:
        found = " and ".join(f"{name} is {dtype}" for dtype, name in matrices.items())
        raise UsageError(f"the matrices must share one dtype, but {found}")


def write_weights(tensors: Mapping[str, Tensor], folder: Path, file_name: str = WEIGHTS) -> None:
    """Write the file atomically: after a crash, the folder holds either its old weights or all of the new."""
    with replacing(folder / file_name) as partial:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, partial, metadata={"format": "pt"})


def tensor_files(folder: Path, name: str) -> list[Path]:
    whole = folder / f"{name}.safetensors"
    return [whole] if whole.is_file() else sorted((folder / name).glob("shard-*.safetensors"))


def weight_files(folder: Path) -> list[Path]:
    for file_name in (WEIGHTS, DIFFUSERS_WEIGHTS):
        if (folder / file_name).is_file():
            return [folder / file_name]
        if (index := folder / f"{file_name}.index.json").is_file():
            return _indexed_files(index)
    if shards := tensor_files(folder, Path(WEIGHTS).stem):
        return shards
    for pickled in sorted(folder.glob("*pytorch_model*.bin")):
        raise UsageError(f"{pickled} is a pickle, which could run code and is never opened: convert it to {WEIGHTS}")
    raise UsageError(f"{folder} has no {WEIGHTS} or {DIFFUSERS_WEIGHTS}")


def _indexed_files(index: Path) -> list[Path]:
    names = read_json_object(index).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(n, str) and Path(n).name == n for n in names.values()):
        raise UsageError(f"{index} must have a weight_map from tensor names to files in the same folder")
    shards = [index.parent / name for name in sorted(set(names.values()))]
    for path in shards:
        if not path.is_file():
            raise UsageError(f"{path} is missing, though {index.name} lists it")
    return shards
