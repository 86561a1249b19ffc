"""How tensors are handed to kernels, and the small device functions that every kernel uses."""

from functools import cache
from math import prod

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinops.fast.common.launching import Kernel

# Kernels add a 64-bit base to 32-bit offsets within a tile of at most 128 rows.
_LARGEST_ROW_STRIDE = 2**31 // 128
LOG2_E = tl.constexpr(1.4426950408889634)


def dense(x: Tensor) -> Tensor:
    """`x`, contiguous and 16-byte aligned, so that its address never selects another build of a kernel."""
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


def as_rows(x: Tensor, inner_axes: int = 1) -> Tensor:
    """`x` as [rows, width] with unit stride along a row. An aligned slice of a wider buffer is not copied."""
    width = prod(x.shape[-inner_axes:])
    rows = x.reshape(-1, width)
    stride = rows.stride(0)
    aligned = stride % 16 == 0 and width % 16 == 0 and rows.data_ptr() % 16 == 0
    if rows.stride(1) == 1 and aligned and stride < _LARGEST_ROW_STRIDE:
        return rows
    return dense(rows).as_strided(rows.shape, (width, 1))


def optional(x: Tensor | None) -> Tensor | None:
    return None if x is None else dense(x)


def ceil_div(count: int, block: int) -> int:
    return -(-count // block)


def power_of_two(size: int, at_least: int = 1) -> int:
    return max(at_least, 1 << (size - 1).bit_length())


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


@triton.jit
def load_tile(
    base: tl.tensor, stride: tl.tensor, rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """[ROWS, COLUMNS] from `base`, with zeros beyond the first `rows` and `columns`."""
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return tl.load(base + (row * stride + column), mask=(row < rows) & (column < columns), other=0.0)


@triton.jit
def store_tile(base: tl.tensor, stride: tl.tensor, rows: tl.tensor, columns: tl.tensor, tile: tl.tensor) -> None:
    row, column = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    tl.store(base + (row * stride + column), tile.to(base.dtype.element_ty), mask=(row < rows) & (column < columns))


@triton.jit
def product(a: tl.tensor, b: tl.tensor, running: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """running + a @ b, with operands in DTYPE. Three TF32 products stand in for one in fp32."""
    if tl.float32 == DTYPE:
        running = tl.dot(a.to(DTYPE), b.to(DTYPE), running, input_precision="tf32x3")
    else:
        running = tl.dot(a.to(DTYPE), b.to(DTYPE), running)
    return running


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """`tl.sigmoid` spends three more instructions on subnormal powers, which adding 1 then loses."""
    return 1.0 / (1.0 + tl.exp2(x * -LOG2_E))


@triton.jit
def silu_slope(x: tl.tensor) -> tl.tensor:
    share = sigmoid(x)
    return share * (1.0 + x * (1.0 - share))


@Kernel
@triton.jit(do_not_specialize=["rows"])
def _sum_rows(
    partial: tl.tensor, total: tl.tensor, rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    first = tl.program_id(0) * COLUMNS
    running = tl.zeros((ROWS, COLUMNS), tl.float32)
    partial += first
    for row in tl.range(0, rows, ROWS):
        running += load_tile(partial, width, rows - row, width - first, ROWS, COLUMNS)
        partial += ROWS * width
    column = first + tl.arange(0, COLUMNS)
    tl.store(total + column, tl.sum(running, 0).to(total.dtype.element_ty), mask=column < width)


def sum_partials(partial: Tensor, dtype: torch.dtype) -> Tensor:
    """Sum fp32 [programs, width] over programs, in a fixed order, so that results repeat bit for bit."""
    rows, width = partial.shape
    total = partial.new_empty(width, dtype=dtype)
    _sum_rows[(ceil_div(width, 16),)](partial, total, rows, width, 512, 16, num_warps=8)
    return total
