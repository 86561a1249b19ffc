"""The host's side of a Triton launch: the `Kernel` decorator, and the layouts in which kernels take tensors."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from twinops._compat import AsyncCompileMode, FutureKernel
from twinops.fast.builds import build_name, report_build

# Kernels add a 64-bit base to 32-bit offsets within a tile of at most 128 rows.
_LARGEST_ROW_STRIDE = 2**31 // 128


class _Ahead(threading.local):
    builds: dict[int, Any] | None = None


_ahead = _Ahead()


class Kernel:
    """A `triton.jit` function that the host launches. Each launch reports the build that ran."""

    def __init__(self, function: Any) -> None:
        self.function, self.name = function, function.fn.__name__

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        def launch(*arguments: Any, **options: Any) -> None:
            # Left out, fusion follows Triton's version and TRITON_DEFAULT_FP_FUSION. The kernels were tuned with it.
            compiled = self.function.run(
                *arguments, grid=grid, warmup=_ahead.builds is not None, enable_fp_fusion=True, **options
            )
            if _ahead.builds is not None:
                _ahead.builds[id(compiled)] = compiled
            else:
                # The hash is Triton's cache key: source, specialisation, options, compiler and assembler.
                report_build(build_name(self.name, "interpreted" if compiled is None else compiled.hash))

        return launch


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
    width = prod(x.shape[-inner_axes:])
    rows = x.reshape(-1, width)
    stride = rows.stride(0)
    is_aligned = stride % 16 == 0 and width % 16 == 0 and rows.data_ptr() % 16 == 0
    if rows.stride(1) == 1 and is_aligned and stride < _LARGEST_ROW_STRIDE:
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
