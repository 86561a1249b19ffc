"""The backends of the fast ops: which one a device gets, and how an op's body runs on one.

A backend is a file in the op's folder. `triton` is triton.py; `compiled` and `uncompiled` are both torch.py.
`gluon` has Hopper's kernels for the usual sizes, and runs those of `triton` on the others.
"""

import os
import shutil
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from twinops.fast.builds import current_ticket, swap_ticket
from twinops.fast.common.configs import is_tuned
from twinops.fast.common.steps import compiling_steps

TRITON, COMPILED, UNCOMPILED, TORCH = "triton", "compiled", "uncompiled", "torch"
GLUON = "gluon"
KERNELS = TRITON, GLUON
# Triton reads this when a kernel is defined, so a later change would have no effect.
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"


def _cpp_compiler_name() -> str:
    return os.environ.get("CXX", {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++"))


def cpp_compiler() -> str | None:
    """Return the path of the compiler that Inductor uses on a CPU."""
    return shutil.which(_cpp_compiler_name())


@cache
def _has_cpp_compiler() -> bool:
    return cpp_compiler() is not None


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


@cache
def older_architecture(device: torch.device) -> str | None:
    """Return the architecture of an NVIDIA card that has no bf16 matmuls, such as sm_75. Otherwise return None."""
    if device.type != "cuda" or torch.version.hip:
        return None
    try:
        major, minor = torch.cuda.get_device_capability(device)
    except (AssertionError, RuntimeError):  # there is no card, as when a run is only planned or traced
        return None
    return f"sm_{major}{minor}" if major < 8 else None


def why_no_compiler(device: torch.device) -> str | None:
    """Return why torch.compile cannot serve the device, or None if it can."""
    if device.type == "cpu" and not _has_cpp_compiler():
        return f"no C++ compiler was found ({_cpp_compiler_name()})"
    if device.type == "mps":
        return "torch.compile is only a prototype on mps"
    if architecture := older_architecture(device):
        return f"this card is {architecture}, and Triton needs sm_80 or later"
    if device.type == "cuda" and not _has_triton():
        return "Triton is not installed" + (
            ", and has no official build for Windows" if sys.platform == "win32" else ""
        )
    return None


def why_no_kernels(device: torch.device) -> str | None:
    """Return why the Triton kernels cannot run on a GPU, or None if they can or it is no GPU."""
    if device.type != "cuda":
        return None
    return why_no_compiler(device) or (
        "the kernels are for NVIDIA's cards, and this is AMD's" if torch.version.hip else None
    )


def why_no_pin(backend: str, device: torch.device) -> str | None:
    """Return why an op that is pinned to this backend cannot run on the device, or None if it can."""
    if backend not in KERNELS:
        return None
    if backend == GLUON and not runs_gluon(device):
        return "Gluon's kernels need a Hopper GPU (sm_90)"
    return why_no_kernels(device) if device.type == "cuda" or INTERPRETING else "Triton's kernels need a GPU"


def explain_backend(backend: str, device: torch.device) -> str | None:
    """Return why the device gets this backend and not a faster one, if that is so."""
    return why_no_compiler(device) if backend == UNCOMPILED else why_no_kernels(device) if backend == COMPILED else None


@cache
def _warn_once(backend: str, device_type: str, reason: str) -> str:
    warnings.warn(f"{reason}, so the fast ops run {backend} on {device_type}", stacklevel=1)
    return backend


@torch.compiler.assume_constant_result
def compiled_backend(device: torch.device) -> str:
    reason = why_no_compiler(device)
    return _warn_once(UNCOMPILED, device.type, reason) if reason else COMPILED


@torch.compiler.assume_constant_result
def default_backend(device: torch.device) -> str:
    reason = why_no_kernels(device)
    if reason is None and (device.type == "cuda" or INTERPRETING):
        return TRITON
    backend = compiled_backend(device)
    return _warn_once(backend, device.type, reason) if reason else backend


@torch.compiler.assume_constant_result
def _kernel_refusal(device: torch.device) -> str:
    return why_no_kernels(device) or ""


@torch.compiler.assume_constant_result
def runs_gluon(device: torch.device) -> bool:
    """Return whether the device is a Hopper, on which an op takes its Gluon kernels."""
    is_there = device.type != "cuda" or torch.cuda.is_available()  # a run may be only planned or traced
    return is_there and why_no_kernels(device) is None and is_tuned(device)


class SizeLimit(NamedTuple):
    """The one size that an op's kernels bound."""

    name: str
    size: int
    most: int


def check_triton_limits(op: str, x: Tensor, *others: Tensor | None, limit: SizeLimit | None = None) -> None:
    """Raise ValueError for a card, a dtype or a size that the Triton kernels cannot take."""
    way_out = f"use twinops.fast.compiled.{op} (--ops fast,{op}=compiled)"
    if reason := _kernel_refusal(x.device):
        raise ValueError(f"the Triton {op} cannot run, since {reason}: {way_out}")
    dtypes = {one.dtype for one in (x, *others) if one is not None}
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
    if backend in KERNELS and not _has_triton():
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


class running:
    """Give the backend's module in an op's folder, under its ticket, on the device of `x` and outside autocast.

    It is on every call's path, so it enters only the contexts that would change something.
    """

    def __init__(self, backend: str, folder: str, x: Tensor) -> None:
        name, _, self._ticket = backend.partition("@")
        self._module = _module(name, folder)
        self._contexts: list[AbstractContextManager[Any]] = []
        if x.is_cuda and x.get_device() != torch.cuda.current_device():
            self._contexts.append(torch.cuda.device(x.device))
        if torch.is_autocast_enabled(device_type := "cuda" if x.is_cuda else x.device.type):
            self._contexts.append(torch.autocast(device_type, enabled=False))
        if name in (COMPILED, UNCOMPILED):
            self._contexts.append(compiling_steps(name == COMPILED))

    def __enter__(self) -> ModuleType:
        for context in self._contexts:
            context.__enter__()
        self._before = swap_ticket(self._ticket or current_ticket())
        return self._module

    def __exit__(self, *error: Any) -> None:
        swap_ticket(self._before)
        for context in reversed(self._contexts):
            context.__exit__(None, None, None)
