"""Depthwise causal convolution. With w[s] = weight[:, TAPS - 1 - s], and position[t] the place of t in its sequence:

    z[t]  = bias + sum over s <= position[t] of w[s] * x[t - s]
    y[t]  = silu(z[t])

    dz[t] = dy[t] * silu'(z[t])
    dw[s] = sum over t with s <= position[t] of dz[t] * x[t - s]
    dx[t] = sum over s <= position[t + s] of w[s] * dz[t + s]

So dx is the forward kernel, run backwards in time on dz. A token in no segment has position -1, and gives zeros.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinops.fast.kernels.layout import as_rows, ceil_div, dense, load_tile, silu_slope, store_tile, sum_partials
from twinops.fast.kernels.segments import segment_positions
from twinops.fast.launch import Tile, table_for


@triton.jit
def _locate(CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first row (64-bit) and the first channel of this program's tile."""
    across: tl.constexpr = (CHANNELS + COLUMNS - 1) // COLUMNS
    return (tl.program_id(0) // across).to(tl.int64) * ROWS, tl.program_id(0) % across * COLUMNS


@triton.jit
def _positions(
    positions: tl.tensor, start: tl.tensor, rows: tl.tensor, tokens: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    row = start.to(tl.int32) + tl.arange(0, ROWS)[:, None]
    if positions is None:
        position = tl.where(row < rows, row % tokens, -1)
    else:
        position = tl.load(positions + row, mask=row < rows, other=-1)
    return position


@triton.jit
def _shifted(
    x: tl.tensor, stride: tl.tensor, visible: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return tl.load(x + (row * stride + column), mask=visible & (column < columns), other=0.0).to(tl.float32)


@triton.jit
def _filter(
    x: tl.tensor,
    taps: tl.tensor,
    positions: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    REVERSE: tl.constexpr,
    BIAS: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """This program's tile of z, or of dx when REVERSE. `taps` is [TAPS + BIAS, CHANNELS], the bias last."""
    start, channel = _locate(CHANNELS, ROWS, COLUMNS)
    columns = CHANNELS - channel
    z = tl.zeros((ROWS, COLUMNS), tl.float32)
    for s in tl.static_range(TAPS):
        if REVERSE:
            source, visible = start + s, _positions(positions, start + s, rows, tokens, ROWS) >= s
        else:
            source, visible = start - s, _positions(positions, start, rows, tokens, ROWS) >= s
        w = load_tile(taps + (TAPS - 1 - s) * CHANNELS + channel, 0, 1, columns, 1, COLUMNS)
        z += w * _shifted(x + source * stride + channel, stride, visible, columns, ROWS, COLUMNS)
    if BIAS:
        bias = load_tile(taps + TAPS * CHANNELS + channel, 0, 1, columns, 1, COLUMNS)
        z += tl.where(_positions(positions, start, rows, tokens, ROWS) >= 0, bias, 0.0)
    return z


@triton.jit(do_not_specialize=["rows", "tokens"])
def _convolve(
    x: tl.tensor,
    taps: tl.tensor,
    positions: tl.tensor,
    y: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    REVERSE: tl.constexpr,
    SILU: tl.constexpr,
    BIAS: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    start, channel = _locate(CHANNELS, ROWS, COLUMNS)
    z = _filter(x, taps, positions, stride, rows, tokens, REVERSE, BIAS, TAPS, CHANNELS, ROWS, COLUMNS)
    if SILU:
        z *= tl.sigmoid(z)
    store_tile(y + start * CHANNELS + channel, CHANNELS, (rows - start).to(tl.int32), CHANNELS - channel, z)


@triton.jit(do_not_specialize=["rows", "tokens"])
def _tap_gradients(
    dy: tl.tensor,
    x: tl.tensor,
    taps: tl.tensor,
    positions: tl.tensor,
    dz_out: tl.tensor,
    partial: tl.tensor,
    dy_stride: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    SILU: tl.constexpr,
    BIAS: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    start, channel = _locate(CHANNELS, ROWS, COLUMNS)
    columns = CHANNELS - channel
    position = _positions(positions, start, rows, tokens, ROWS)
    dz = _shifted(dy + start * dy_stride + channel, dy_stride, position >= 0, columns, ROWS, COLUMNS)
    if SILU:
        dz *= silu_slope(_filter(x, taps, positions, stride, rows, tokens, False, BIAS, TAPS, CHANNELS, ROWS, COLUMNS))
        store_tile(dz_out + start * CHANNELS + channel, CHANNELS, (rows - start).to(tl.int32), columns, dz)
    partial += start // ROWS * ((TAPS + BIAS) * CHANNELS) + channel
    for s in tl.static_range(TAPS):
        earlier = _shifted(x + (start - s) * stride + channel, stride, position >= s, columns, ROWS, COLUMNS)
        store_tile(partial + (TAPS - 1 - s) * CHANNELS, 0, 1, columns, tl.sum(dz * earlier, 0, keep_dims=True))
    if BIAS:
        store_tile(partial + TAPS * CHANNELS, 0, 1, columns, tl.sum(dz, 0, keep_dims=True))


def _taps(weight: Tensor, bias: Tensor | None) -> Tensor:
    """fp32 [TAPS + BIAS, CHANNELS], so that a kernel reads each tap as one contiguous row."""
    taps = weight.T if bias is None else torch.cat([weight.T.float(), bias[None].float()])
    return taps.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _grid(x: Tensor, tile: Tile) -> tuple[int]:
    return (ceil_div(x.shape[0], tile.rows) * ceil_div(x.shape[1], tile.columns),)


def locate(cu_seqlens: Tensor, tokens: int) -> Tensor:
    return segment_positions(dense(cu_seqlens), tokens)


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None, silu: bool) -> Tensor:
    tile = table_for(x.device).conv.forward
    rows, y = as_rows(x), x.new_empty(x.shape)
    _convolve[_grid(rows, tile)](
        rows, _taps(weight, bias), positions, y, rows.stride(0), rows.shape[0], x.shape[1],
        False, silu, int(bias is not None), weight.shape[1], x.shape[2], tile.rows, tile.columns, **tile.options,
    )  # fmt: skip
    return y


def backward(
    dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None, silu: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    launch = table_for(x.device).conv
    tokens, (channels, width) = x.shape[1], weight.shape
    taps, rows, dy = _taps(weight, bias), as_rows(x), as_rows(dy)
    dz = dy.new_empty(dy.shape) if silu else dy
    tile = launch.backward
    partial = taps.new_empty(ceil_div(rows.shape[0], tile.rows), taps.numel())
    _tap_gradients[_grid(rows, tile)](
        dy, rows, taps, positions, dz, partial, dy.stride(0), rows.stride(0), rows.shape[0], tokens,
        silu, int(bias is not None), width, channels, tile.rows, tile.columns, **tile.options,
    )  # fmt: skip
    dx, tile = x.new_empty(x.shape), launch.forward
    _convolve[_grid(rows, tile)](
        dz, taps, positions, dx, dz.stride(0), rows.shape[0], tokens,
        True, False, 0, width, channels, tile.rows, tile.columns, **tile.options,
    )  # fmt: skip
    dtaps = sum_partials(partial, torch.float32).view_as(taps)
    dweight = weight.new_empty(weight.shape).copy_(dtaps[:width].T)
    return dx, dweight, None if bias is None else dtaps[width].to(bias.dtype, copy=True)
