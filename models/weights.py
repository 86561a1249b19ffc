"""Safetensors files in a model folder: one file, or shards under an index."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from twinops.errors import UsageError

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MAX_JSON_BYTES = 16 * 2**20

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def read_json_object(path: Path) -> dict[str, Any]:
    """A small JSON file, in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise UsageError(f"{path} is over the limit of {MAX_JSON_BYTES >> 20} MiB for a settings file")
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold a JSON object")
    return content


def read_weights(folder: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in _weight_files(folder):
        if not path.is_file():
            raise UsageError(f"{path} is missing, though {INDEX} lists it")
        try:
            shard = load_file(path)
        except (SafetensorError, OSError) as error:
            raise UsageError(f"{path} is cut short or is not a safetensors file: {error}") from error
        if repeated := shard.keys() & tensors.keys():
            raise UsageError(f"{path} repeats {min(repeated)}, which another shard holds")
        tensors |= shard
    return tensors


def check_weights(stored: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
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
    if len(matrices) > 1:
        found = " and ".join(f"{name} is {dtype}" for dtype, name in matrices.items())
        raise UsageError(f"the matrices must share one dtype, but {found}")


def write_weights(tensors: dict[str, Tensor], folder: Path) -> None:
    """After a crash at any moment, the folder holds either its old weights or all of the new."""
    partial = folder / f".{WEIGHTS}.{os.getpid()}.partial"
    try:
        partial.touch()
        usual_mode = partial.stat().st_mode  # safetensors leaves its file readable by the owner alone
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, partial, metadata={"format": "pt"})
        partial.chmod(usual_mode)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(folder / WEIGHTS)
    finally:
        partial.unlink(missing_ok=True)


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if (folder / INDEX).is_file():
        shards = read_json_object(folder / INDEX).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(n, str) and Path(n).name == n for n in shards.values()):
            raise UsageError(f"{folder / INDEX} must have a weight_map from tensor names to files in the same folder")
        return [folder / name for name in sorted(set(shards.values()))]
    for pickled in sorted(folder.glob("pytorch_model*.bin")):
        raise UsageError(f"{pickled} is a pickle, which could run code and is never opened: convert it to {WEIGHTS}")
    raise UsageError(f"{folder} has no {WEIGHTS}")
