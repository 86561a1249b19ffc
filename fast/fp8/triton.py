"""A cast to FP8 in two passes, neither of which writes the values in a wider dtype. In fp32:

    values = x, or gelu(up), or x * gelu'(up), by which of the two are given
    scale  = MOST / max(max |values|, 1e-12)
    data   = values * scale, rounded to the nearest finite FP8 number

The first pass finds the maximum, and can sum the rows. The second writes the data, and can write them transposed too.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinops.fast.common.configs import for_device
from twinops.fast.common.kernels import LOG2_E, load_tile, locate_block, store_tile, sum_partials
from twinops.fast.common.launching import Kernel, aligned_or_none, ceil_div
from twinops.fast.fp8.configs import TABLE
from twinops.fast.gelu_mlp.triton import CUBIC, LINEAR


@triton.jit
def _values(
    x: tl.tensor,
    up_in: tl.tensor,
    at: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Return the tile of values at an offset, with zeros beyond the first `rows` and `columns`."""
    if x is not None:
        values = load_tile(x + at, stride, rows, columns, ROWS, COLUMNS).to(tl.float32)
    if up_in is not None:
        up = load_tile(up_in + at, stride, rows, columns, ROWS, COLUMNS).to(tl.float32)
        square = up * up
        # The sigmoid, in fewer instructions than a division takes: these passes are short of them.
        root = tl.rsqrt(1.0 + tl.exp2(up * (-LOG2_E * LINEAR - LOG2_E * CUBIC * square)))
        s = root * root
        if x is None:
            values = up * s
        else:
            inner = up * (LINEAR + 3.0 * CUBIC * square)
            values *= s + s * (inner - inner * s)
    return values


@Kernel
@triton.jit(do_not_specialize=["rows"])
def _fp8_amax(
    x: tl.tensor,
    up: tl.tensor,
    amax: tl.tensor,
    partial: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    # From the end: what was written last is still in L2, and so will the start be for the second pass.
    down, column = locate_block(tl.num_programs(0) - 1 - tl.program_id(0), WIDTH, COLUMNS)
    largest, sums = tl.zeros((COLUMNS,), tl.int32), tl.zeros((1, COLUMNS), tl.float32)
    first = down * (STEPS * ROWS)
    own = tl.minimum(rows - first, STEPS * ROWS).to(tl.int32)
    for row in tl.range(0, own, ROWS, num_stages=STAGES):
        values = _values(x, up, (first + row) * WIDTH + column, WIDTH, own - row, WIDTH - column, ROWS, COLUMNS)
        # Magnitudes order as their bits do, with NaN on top.
        largest = tl.maximum(largest, tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0))
        sums += tl.sum(values, 0, keep_dims=True)
    tl.atomic_max(amax, tl.max(largest), sem="relaxed")  # which is the same in any order
    if partial is not None:
        store_tile(partial + down * WIDTH + column, 0, 1, WIDTH - column, sums)


@Kernel
@triton.jit(do_not_specialize=["rows"])
def _fp8_cast(
    x: tl.tensor,
    up: tl.tensor,
    amax: tl.tensor,
    data: tl.tensor,
    transposed: tl.tensor,
    inverse_scale: tl.tensor,
    rows: tl.tensor,
    MOST: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    down, column = locate_block(tl.program_id(0), WIDTH, COLUMNS)
    row = down * ROWS
    at, own = row * WIDTH + column, tl.minimum(rows - row, ROWS).to(tl.int32)
    largest = tl.load(amax).to(tl.float32, bitcast=True)
    even = _values(x, up, at, 2 * WIDTH, (own + 1) // 2, WIDTH - column, ROWS // 2, COLUMNS)
    odd = _values(x, up, at + WIDTH, 2 * WIDTH, own // 2, WIDTH - column, ROWS // 2, COLUMNS)
    scale = tl.div_rn(MOST, tl.maximum(largest, 1e-12, propagate_nan=tl.PropagateNan.ALL))
    even, odd = even * scale, odd * scale
    store_tile(data + at, 2 * WIDTH, (own + 1) // 2, WIDTH - column, even)
    store_tile(data + at + WIDTH, 2 * WIDTH, own // 2, WIDTH - column, odd)
    if transposed is not None:
        # A conversion takes two numbers. These are other pairs than above, since ptxas 12 reads a register before it
        # is written if both layouts use one conversion's result.
        pairs = tl.join(even, odd).to(transposed.dtype.element_ty)
        padded, tile = tl.cdiv(rows, 16).to(tl.int64) * 16, pairs.permute(1, 0, 2).reshape(COLUMNS, ROWS)
        store_tile(transposed + column * padded + row, padded, WIDTH - column, padded - row, tile)
    if tl.program_id(0) == 0:
        tl.store(inverse_scale, tl.div_rn(1.0, scale))


def cast(
    like: Tensor, x: Tensor | None, up: Tensor | None, dtype: torch.dtype, transposed: bool, sums: bool
) -> list[Tensor]:
    """Return those fields of a `Cast` that are asked for. `like` is x or up."""
    (rows, width), config = like.shape, for_device(TABLE, like.device)
    x, up, amax = aligned_or_none(x), aligned_or_none(up), like.new_zeros((), dtype=torch.int32)
    tile, steps = config.amax, config.amax_steps
    down = ceil_div(rows, steps * tile.rows)
    partial = like.new_empty(down, width, dtype=torch.float32) if sums else None
    _fp8_amax[(down * ceil_div(width, tile.columns),)](
        x, up, amax, partial, rows, WIDTH=width, ROWS=tile.rows, COLUMNS=tile.columns, STEPS=steps,
        STAGES=tile.stages, num_warps=tile.warps,
    )  # fmt: skip
    tile, inverse_scale = config.cast, like.new_empty((), dtype=torch.float32)
    data = like.new_empty(rows, width, dtype=dtype)
    data_t = like.new_empty(width, rows + -rows % 16, dtype=dtype) if transposed else None
    _fp8_cast[(ceil_div(rows, tile.rows) * ceil_div(width, tile.columns),)](
        x, up, amax, data, data_t, inverse_scale, rows, MOST=torch.finfo(dtype).max, WIDTH=width, ROWS=tile.rows,
        COLUMNS=tile.columns, num_warps=tile.warps,
    )  # fmt: skip
    total = None if partial is None else sum_partials(partial, torch.float32)
    return [one for one in (data, inverse_scale, data_t, total) if one is not None]
