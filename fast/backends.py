"""The backends of the fast ops: which one a device gets, and how an op's body runs on one.

A backend is a file in the op's folder. `triton` is triton.py; `compiled` and `uncompiled` are both torch.py.
"""

import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from twinops.fast.builds import current_ticket, swap_ticket
from twinops.fast.common.steps import compiling_steps

TRITON, COMPILED, UNCOMPILED, TORCH = "triton", "compiled", "uncompiled", "torch"
# Triton reads this when a kernel is defined, so a later change would have no effect.
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"


def _cpp_compiler_names() -> list[str]:
    return [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]


def cpp_compiler() -> str | None:
    """Return the path of the compiler that Inductor uses on a CPU."""
    return next(filter(None, map(shutil.which, _cpp_compiler_names())), None)


@cache
def _has_cpp_compiler() -> bool:
    if cpp_compiler() is not None:
        return True
    names = ", ".join(_cpp_compiler_names())
    warnings.warn(f"no C++ compiler was found ({names}), so the fast ops run uncompiled on the CPU", stacklevel=1)
    return False


@torch.compiler.assume_constant_result
def compiled_backend(device_type: str) -> str:
    return UNCOMPILED if device_type == "cpu" and not _has_cpp_compiler() else COMPILED


def default_backend(device_type: str) -> str:
    return TRITON if device_type == "cuda" or INTERPRETING else compiled_backend(device_type)


class SizeLimit(NamedTuple):
    """The one size that an op's kernels bound."""

    name: str
    size: int
    most: int


def check_triton_limits(op: str, *tensors: Tensor | None, limit: SizeLimit | None = None) -> None:
    """Raise ValueError for a dtype or a size that the Triton kernels cannot take."""
    way_out = f"use twinops.fast.compiled.{op} (--ops fast,{op}=compiled)"
    dtypes = {x.dtype for x in tensors if x is not None}
    if other := dtypes - {torch.float32, torch.bfloat16, torch.float16}:
        raise ValueError(f"the Triton {op} takes fp32, bf16 and fp16, got {other.pop()}: {way_out}")
    if INTERPRETING and torch.bfloat16 in dtypes:
        raise ValueError(f"Triton's interpreter computes bf16 wrongly: unset TRITON_INTERPRET, or {way_out}")
    if limit is not None and limit.size > limit.most:
        raise ValueError(f"the Triton {op} takes {limit.name} up to {limit.most}, got {limit.size}: {way_out}")


def backend_name(backend: str) -> str:
    return backend.partition("@")[0]


@cache
def _module(backend: str, folder: str) -> ModuleType:
    if backend == TRITON and find_spec("triton") is None:
        raise ModuleNotFoundError("the kernels need Triton: run `pip install triton`, or pass --ops compiled")
    return import_module(f"twinops.fast.{folder}.{TORCH if backend in (COMPILED, UNCOMPILED) else backend}")


def compiling_ahead(device: torch.device) -> AbstractContextManager[None]:
    """Compile the kernels that are launched in here, side by side. They do not run, so results are garbage."""
    return import_module("twinops.fast.common.launching").compiling_ahead(device)


@contextmanager
def under_ticket(backend: str) -> Iterator[str]:
    """Yield the backend's name. A graph that broke inside a gated call holds no ticket, and keeps its caller's."""
    name, _, ticket = backend.partition("@")
    before = swap_ticket(ticket or current_ticket())
    try:
        yield name
    finally:
        swap_ticket(before)


@contextmanager
def running(backend: str, folder: str, x: Tensor) -> Iterator[ModuleType]:
    """Yield the backend's module in an op's folder, on the device of `x` and outside autocast."""
    autocasting = torch.is_autocast_enabled(x.device.type)
    with (
        under_ticket(backend) as name,
        torch.cuda.device(x.device) if x.is_cuda else nullcontext(),
        torch.autocast(x.device.type, enabled=False) if autocasting else nullcontext(),
        nullcontext() if name == TRITON else compiling_steps(name == COMPILED),
    ):
        yield _module(name, folder)
