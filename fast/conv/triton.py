"""Depthwise causal convolution. With w[s] = weight[:, TAPS - 1 - s], and position[t] the place of t in its sequence:

    z[t]  = bias + sum over s <= position[t] of w[s] * x[t - s]
    y[t]  = silu(z[t])

    dz[t] = dy[t] * silu'(z[t])
    dw[s] = sum over t with s <= position[t] of dz[t] * x[t - s]
    dx[t] = sum over s <= position[t + s] of w[s] * dz[t + s]

A program takes ROWS tokens of a block of channels. The forward asks for its few rows all at once, so that programs
that run together read one stretch of memory. The backward has a sum of dw to write, so it walks through many, with a
window of the latest inputs in registers. A token in no segment has position -1, and gives zeros.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinops.fast.common.configs import Tile, table_for
from twinops.fast.common.kernels import segment_positions, sigmoid, silu_slope, sum_partials
from twinops.fast.common.launching import Kernel, as_rows, ceil_div, dense, optional


@triton.jit
def _locate(CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first row (64-bit) and the channels of this program."""
    across: tl.constexpr = (CHANNELS + COLUMNS - 1) // COLUMNS
    channel = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    return (tl.program_id(0) // across).to(tl.int64) * ROWS, channel


@triton.jit
def _read(at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(at, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _load_taps(weight: tl.tensor, channel: tl.tensor, real: tl.tensor, TAPS: tl.constexpr) -> tl.tuple:
    w = ()  # type: tl.tuple
    for s in tl.static_range(TAPS):
        w += (_read(weight + channel * TAPS + (TAPS - 1 - s), real),)
    return w


@triton.jit
def _zeros(COUNT: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    zeros = ()  # type: tl.tuple
    for _ in tl.static_range(COUNT):
        zeros += (tl.zeros((COLUMNS,), tl.float32),)
    return zeros


@triton.jit
def _position(
    positions: tl.tensor, start: tl.tensor, step: tl.tensor, wanted: tl.tensor, tokens: tl.tensor
) -> tl.tensor:
    """Of the row start + step, or -1 if it is not wanted. It may be wrong in a sequence that ends before `start`."""
    if positions is None:
        position = tl.where(wanted, ((start % tokens).to(tokens.dtype) + step) % tokens, -1)
    else:
        position = tl.load(positions + start + step, mask=wanted, other=-1)
    return position


@triton.jit
def _advance(window: tl.tuple, x: tl.tensor, position: tl.tensor, TAPS: tl.constexpr) -> tl.tuple:
    """window[s] is x[t - s], or zero where that lies outside the sequence of t."""
    moved = (tl.where(position >= 0, x, 0.0),)  # type: tl.tuple
    for s in tl.static_range(1, TAPS):
        moved += (tl.where(position >= s, window[s - 1], 0.0),)
    return moved


@triton.jit
def _filter(window: tl.tuple, w: tl.tuple, z: tl.tensor, TAPS: tl.constexpr) -> tl.tensor:
    for s in tl.static_range(TAPS):
        z += w[s] * window[s]
    return z


@Kernel
@triton.jit(do_not_specialize=["rows", "tokens"])
def _conv_forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    positions: tl.tensor,
    y: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    SILU: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    start, channel = _locate(CHANNELS, ROWS, COLUMNS)
    before, count = tl.minimum(start, TAPS).to(tl.int32), tl.minimum(rows - start, ROWS).to(tl.int32)
    x, y, real = x + start * stride + channel, y + start * CHANNELS + channel, channel < CHANNELS
    inputs, position = (), ()  # type: tl.tuple, tl.tuple
    for i in tl.static_range(1 - TAPS, ROWS):
        inputs += (_read(x + i * tl.cast(stride, tl.int64), real & (count > i if i >= 0 else before >= -i)),)
    for i in tl.static_range(ROWS):
        position += (_position(positions, start, i, count > i, tokens),)
    w = _load_taps(weight, channel, real, TAPS)
    offset = tl.zeros((COLUMNS,), tl.float32) if bias is None else _read(bias + channel, real)
    for i in tl.static_range(ROWS):
        z = offset if bias is None else tl.where(position[i] >= 0, offset, 0.0)
        for s in tl.static_range(TAPS):
            z = tl.where(position[i] >= s, tl.fma(w[s], inputs[TAPS - 1 + i - s], z), z)
        if SILU:
            z *= sigmoid(z)
        tl.store(y + i * CHANNELS, z.to(y.dtype.element_ty), mask=real & (count > i))


@Kernel
@triton.jit(do_not_specialize=["rows", "tokens"])
def _conv_backward(
    dy: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    positions: tl.tensor,
    dx: tl.tensor,
    dweight_partial: tl.tensor,
    dbias_partial: tl.tensor,
    dy_stride: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    SILU: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    start, channel = _locate(CHANNELS, ROWS, COLUMNS)
    real = channel < CHANNELS
    w, window = _load_taps(weight, channel, real, TAPS), _zeros(TAPS, COLUMNS)
    dw, dbias = _zeros(TAPS, COLUMNS), tl.zeros((COLUMNS,), tl.float32)
    offset = dbias if bias is None else _read(bias + channel, real)
    pending = _zeros(TAPS, COLUMNS)  # pending[s] is dx[t - s] so far
    for step in tl.range(1 - TAPS, ROWS + TAPS - 1, num_stages=STAGES):
        row = start + step
        exists = (row >= 0) & (row < rows)
        position = _position(positions, start, step, exists, tokens)
        window = _advance(window, _read(x + row * stride + channel, real & exists), position, TAPS)
        dz = tl.where(position >= 0, _read(dy + row * dy_stride + channel, real & (exists & (step >= 0))), 0.0)
        if SILU:
            dz *= silu_slope(_filter(window, w, offset, TAPS))
        own = tl.where(step < ROWS, dz, 0.0)
        dbias += own
        sums = (dw[0] + own * window[0],)  # type: tl.tuple
        moved = (w[0] * dz,)  # type: tl.tuple
        for s in tl.static_range(1, TAPS):
            sums += (dw[s] + own * window[s],)
            moved += (tl.where(position >= s, pending[s - 1] + w[s] * dz, pending[s - 1]),)
        dw, pending = sums, moved
        finished = row - (TAPS - 1)
        mask = real & ((finished >= start) & (finished < rows))
        tl.store(dx + finished * CHANNELS + channel, pending[TAPS - 1].to(dx.dtype.element_ty), mask=mask)
    for s in tl.static_range(TAPS):
        tl.store(dweight_partial + (start // ROWS * TAPS + TAPS - 1 - s) * CHANNELS + channel, dw[s], mask=real)
    if bias is not None:
        tl.store(dbias_partial + start // ROWS * CHANNELS + channel, dbias, mask=real)


def _grid(x: Tensor, tile: Tile) -> tuple[int]:
    return (ceil_div(x.shape[0], tile.rows) * ceil_div(x.shape[1], tile.columns),)


def locate(cu_seqlens: Tensor, tokens: int) -> Tensor:
    return segment_positions(dense(cu_seqlens), tokens)


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None, silu: bool) -> Tensor:
    tile = table_for(x.device).conv.forward
    rows, y = as_rows(x), x.new_empty(x.shape)
    _conv_forward[_grid(rows, tile)](
        rows, dense(weight), optional(bias), positions, y, rows.stride(0), rows.shape[0], x.shape[1],
        silu, weight.shape[1], x.shape[2], tile.rows, tile.columns, **tile.options,
    )  # fmt: skip
    return y


def backward(
    dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None, silu: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    tile, (channels, taps) = table_for(x.device).conv.backward, weight.shape
    rows, dy, dx = as_rows(x), as_rows(dy), x.new_empty(x.shape)
    blocks = ceil_div(rows.shape[0], tile.rows)
    dweight = x.new_empty(blocks, taps * channels, dtype=torch.float32)
    dbias = None if bias is None else dweight.new_empty(blocks, channels)
    _conv_backward[_grid(rows, tile)](
        dy, rows, dense(weight), optional(bias), positions, dx, dweight, dbias, dy.stride(0), rows.stride(0),
        rows.shape[0], x.shape[1], silu, taps, channels, tile.rows, tile.columns, tile.stages, num_warps=tile.warps,
    )  # fmt: skip
    dweight = sum_partials(dweight, weight.dtype).view(taps, channels).T
    return dx, dweight, None if bias is None or dbias is None else sum_partials(dbias, bias.dtype)
