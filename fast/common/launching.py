"""The host's side of a Triton launch: the `Kernel` decorator, and the layouts in which kernels take tensors."""

import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial, wraps
from math import prod
from typing import Any, TypeVar

import torch
from torch import Tensor

from twinops._compat import AsyncCompileMode, FutureKernel, has_launch_hooks, launch_compiled, specialize
from twinops.fast.builds import build_name, report_build

Descriptor = TypeVar("Descriptor")

_MOST_GEOMETRIES = 1024
# Kernels add a 64-bit base to 32-bit offsets within a tile of at most 128 rows.
_LARGEST_ROW_STRIDE = 2**31 // 128


class _Ahead(threading.local):
    builds: dict[int, Any] | None = None


_ahead = _Ahead()


class Kernel:
    """A `triton.jit` or `gluon.jit` function that the host launches. Each launch reports the build that ran.

    Triton's `run` finds a build once. Later launches that it would specialise alike go straight to that build.
    """

    def __init__(self, function: Any) -> None:
        self.function, self.name = function, function.fn.__name__
        self._builds: dict[Any, tuple[Any, str]] = {}

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self._launch, grid)

    def _launch(self, grid: tuple[int, ...], /, *arguments: Any, **options: Any) -> None:
        if self._builds and _ahead.builds is None and not has_launch_hooks():
            device, key, values = specialize(self.function, arguments, options)
            if (found := self._builds.get(key)) is not None:
                launch_compiled(found[0], grid, device, values)
                return report_build(found[1])
        # Left out, fusion follows Triton's version and TRITON_DEFAULT_FP_FUSION. The kernels were tuned with it.
        settings = {"enable_fp_fusion": True, **options}
        compiled = self.function.run(*arguments, grid=grid, warmup=_ahead.builds is not None, **settings)
        if _ahead.builds is not None:
            _ahead.builds[id(compiled)] = compiled
        elif compiled is None:
            report_build(build_name(self.name, "interpreted"))
        else:
            # The hash is Triton's cache key: source, specialisation, options, compiler and assembler.
            build = build_name(self.name, compiled.hash)
            self._builds[specialize(self.function, arguments, options)[1]] = compiled, build
            report_build(build)


def by_geometry(describe: Callable[..., Descriptor]) -> Callable[..., Descriptor]:
    """Make a function of (a tensor, *options) build and validate its TMA descriptor once for each shape and strides."""
    known: dict[Any, tuple[Any, dict[str, Any]]] = {}

    @wraps(describe)
    def described(x: Tensor, *options: Hashable) -> Descriptor:
        if (found := known.get(key := (x.shape, x.stride(), x.dtype, options))) is None:
            if len(known) >= _MOST_GEOMETRIES:
                known.clear()
            first = describe(x, *options)
            known[key] = type(first), vars(first) | {"base": None}  # which keeps no tensor alive
            return first
        descriptor = object.__new__(found[0])
        vars(descriptor).update(found[1], base=x)
        return descriptor

    return described


@contextmanager
def compiling_ahead(device: torch.device) -> Iterator[None]:
    """Compile and load, in parallel, the kernels launched in here. One that fails raises at its real launch."""

    def load(compiled: Any) -> None:
        with torch.cuda.device(device):
            (compiled.result() if isinstance(compiled, FutureKernel) else compiled)[1, 1, 1]

    _ahead.builds = builds = dict[int, Any]()
    try:
        with (
            ThreadPoolExecutor() as compilers,
            ThreadPoolExecutor() as loaders,
            AsyncCompileMode(compilers, ignore_errors=True),
        ):
            yield
            for compiled in builds.values():  # Triton 3.6 calls the C compiler for each
                loaders.submit(load, compiled)
    finally:
        _ahead.builds = None


def aligned(x: Tensor) -> Tensor:
    """Return x contiguous and 16-byte aligned, so that its address never selects another build of a kernel."""
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


def as_rows(x: Tensor, inner_axes: int = 1) -> Tensor:
    """Return x as [rows, width] with unit stride along a row. An aligned slice of a larger buffer is not copied."""
    rows = x if x.ndim == 2 and inner_axes == 1 else x.reshape(-1, prod(x.shape[-inner_axes:]))
    width, (stride, step) = rows.shape[1], rows.stride()
    is_aligned = stride % 16 == 0 and width % 16 == 0 and rows.data_ptr() % 16 == 0
    if step == 1 and is_aligned and stride < _LARGEST_ROW_STRIDE:
        return rows
    return aligned(rows).as_strided(rows.shape, (width, 1))


def aligned_or_none(x: Tensor | None) -> Tensor | None:
    return None if x is None else aligned(x)


def ceil_div(count: int, block: int) -> int:
    return -(-count // block)


def next_power_of_2(size: int, at_least: int = 1) -> int:
    return max(at_least, 1 << (size - 1).bit_length())


@cache
def sm_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
