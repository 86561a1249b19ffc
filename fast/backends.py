"""The three ways to run a fast op, and which of them a device gets.

`triton` is the modules in `kernels`. `compiled` and `uncompiled` are their namesakes in `plain`.
"""

import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

from twinops.fast.builds import current_ticket, swap_ticket
from twinops.fast.common.steps import compiling_steps

TRITON, COMPILED, UNCOMPILED = "triton", "compiled", "uncompiled"
# Triton reads this when a kernel is defined, so a later change would have no effect.
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"


def _cpp_compiler_names() -> list[str]:
    return [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]


def cpp_compiler() -> str | None:
    """The path of the compiler that Inductor uses on a CPU."""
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


def check_triton_limits(op: str, *tensors: Tensor | None, size: tuple[str, int, int] | None = None) -> None:
    """`size` is the name, the value and the limit of the one size that the op's kernels bound."""
    way_out = f"use twinops.fast.compiled.{op} (--ops fast,{op}=compiled)"
    dtypes = {x.dtype for x in tensors if x is not None}
    if other := dtypes - {torch.float32, torch.bfloat16, torch.float16}:
        raise ValueError(f"the Triton {op} takes fp32, bf16 and fp16, got {other.pop()}: {way_out}")
    if INTERPRETING and torch.bfloat16 in dtypes:
        raise ValueError(f"Triton's interpreter computes bf16 wrongly: unset TRITON_INTERPRET, or {way_out}")
    if size is not None and size[1] > size[2]:
        raise ValueError(f"the Triton {op} takes {size[0]} up to {size[2]}, got {size[1]}: {way_out}")


class Dispatch:
    """Names the backend of each call, and refuses a call that it cannot take."""

    def __init__(self, choose: Callable[[str], str]) -> None:
        self._choose = choose

    def backend(self, device: torch.device) -> str:
        """What runs on `device`: triton, compiled or uncompiled."""
        return self._choose(device.type)

    def _admit(self, op: str, x: Tensor, *others: Tensor | None, size: tuple[str, int, int] | None = None) -> str:
        """The `backend` argument of the library ops: its name, and after an @ the ticket of any gate."""
        backend = self.backend(x.device)
        if backend == TRITON:
            check_triton_limits(op, x, *others, size=size)
        return f"{backend}@{current_ticket()}"


def backend_name(backend: str) -> str:
    return backend.partition("@")[0]


@cache
def _module(backend: str, family: str) -> ModuleType:
    if backend == TRITON and find_spec("triton") is None:
        raise ModuleNotFoundError("the kernels need Triton: run `pip install triton`, or pass --ops compiled")
    return import_module(f"twinops.fast.{family}.{'triton' if backend == TRITON else 'torch'}")


def compiling_ahead(device: torch.device) -> AbstractContextManager[None]:
    """In here a kernel's launch runs nothing, so results are garbage. On leaving, all have compiled, side by side."""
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
def running(backend: str, family: str, x: Tensor) -> Iterator[ModuleType]:
    """The module that serves a family of ops, on the device of `x` and outside autocast."""
    autocasting = torch.is_autocast_enabled(x.device.type)
    with (
        under_ticket(backend) as name,
        torch.cuda.device(x.device) if x.is_cuda else nullcontext(),
        torch.autocast(x.device.type, enabled=False) if autocasting else nullcontext(),
        nullcontext() if name == TRITON else compiling_steps(name == COMPILED),
    ):
        yield _module(name, family)
