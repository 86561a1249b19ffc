"""Safetensors files in a model folder: one file, or shards under an index."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from twinops.errors import UsageError
from twinops.files import read_text, replacing
from twinops.models.shards import StoredTensor, add_shards

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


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
def naming(place: object) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from error


@contextmanager
def reading_safetensors(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise UsageError(f"{path} is cut short or is not a safetensors file: {error}") from error


def open_tensors(folder: Path, name: str) -> dict[str, StoredTensor]:
    """From `name`.safetensors, or from the shards in the folder `name`."""
    return _opened(tensor_files(folder, name) or [folder / f"{name}.safetensors"])


def open_weights(folder: Path) -> dict[str, StoredTensor]:
    return _opened(weight_files(folder))


def read_weights(folder: Path) -> dict[str, Tensor]:
    return {name: stored.read() for name, stored in open_weights(folder).items()}


def _opened(paths: list[Path]) -> dict[str, StoredTensor]:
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
    """After a crash at any moment, the folder holds either its old weights or all of the new."""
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
            return _shards(index)
    if shards := tensor_files(folder, Path(WEIGHTS).stem):
        return shards
    for pickled in sorted(folder.glob("*pytorch_model*.bin")):
        raise UsageError(f"{pickled} is a pickle, which could run code and is never opened: convert it to {WEIGHTS}")
    raise UsageError(f"{folder} has no {WEIGHTS} or {DIFFUSERS_WEIGHTS}")


def _shards(index: Path) -> list[Path]:
    names = read_json_object(index).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(n, str) and Path(n).name == n for n in names.values()):
        raise UsageError(f"{index} must have a weight_map from tensor names to files in the same folder")
    shards = [index.parent / name for name in sorted(set(names.values()))]
    for path in shards:
        if not path.is_file():
            raise UsageError(f"{path} is missing, though {index.name} lists it")
    return shards
