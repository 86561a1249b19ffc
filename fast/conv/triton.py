"""Depthwise causal convolution. With w[s] = weight[:, TAPS - 1 - s], and position[t] that of t in its sequence:

    z[t]  = bias + sum over s <= position[t] of w[s] * x[t - s]
    y[t]  = silu(z[t])

    dz[t] = dy[t] * silu'(z[t])
    dw[s] = sum over t with s <= position[t] of dz[t] * x[t - s]
    dx[t] = sum over s <= position[t + s] of w[s] * dz[t + s]

A program takes ROWS tokens of a block of channels. The forward loads its few rows all at once, so that programs
that run together read one stretch of memory. The backward has a sum of dw to write, so it loops over many, with a
window of the latest inputs in registers. A token in no segment has position -1, and gives zeros.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinops.fast.common.configs import Tile, for_device
from twinops.fast.common.kernels import segment_positions, sigmoid, silu_slope, sum_partials
from twinops.fast.common.launching import Kernel, aligned, aligned_or_none, as_rows, ceil_div
from twinops.fast.conv.configs import TABLE


@triton.jit
def _locate(CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's first row (64-bit) and its channels."""
    channel_blocks: tl.constexpr = (CHANNELS + COLUMNS - 1) // COLUMNS
    channel = tl.program_id(0) % channel_blocks * COLUMNS + tl.arange(0, COLUMNS)
    return (tl.program_id(0) // channel_blocks).to(tl.int64) * ROWS, channel


@triton.jit
def _read(at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(at, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _load_taps(weight: tl.tensor, channel: tl.tensor, in_bounds: tl.tensor, TAPS: tl.constexpr) -> tl.tuple:
    w = ()  # type: tl.tuple
    for s in tl.static_range(TAPS):
        w += (_read(weight + channel * TAPS + (TAPS - 1 - s), in_bounds),)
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
    """Return the position of row start + step, or -1 if it is not `wanted`.

    It may be wrong in a sequence that ends before `start`.
    """
    if positions is None:
        position = tl.where(wanted, ((start % tokens).to(tokens.dtype) + step) % tokens, -1)
    else:
        position = tl.load(positions + start + step, mask=wanted, other=-1)
    return position


@triton.jit
def _advance(window: tl.tuple, x: tl.tensor, position: tl.tensor, TAPS: tl.constexpr) -> tl.tuple:
    """Shift x into the window: window[s] is x[t - s], or zero where that lies outside the sequence of t."""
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
    x, y, in_bounds = x + start * stride + channel, y + start * CHANNELS + channel, channel < CHANNELS
    inputs, position = (), ()  # type: tl.tuple, tl.tuple
    for i in tl.static_range(1 - TAPS, ROWS):
        inputs += (_read(x + i * tl.cast(stride, tl.int64), in_bounds & (count > i if i >= 0 else before >= -i)),)
    for i in tl.static_range(ROWS):
        position += (_position(positions, start, i, count > i, tokens),)
    w = _load_taps(weight, channel, in_bounds, TAPS)
    b = tl.zeros((COLUMNS,), tl.float32) if bias is None else _read(bias + channel, in_bounds)
    for i in tl.static_range(ROWS):
        z = b if bias is None else tl.where(position[i] >= 0, b, 0.0)
        for s in tl.static_range(TAPS):
            z = tl.where(position[i] >= s, tl.fma(w[s], inputs[TAPS - 1 + i - s], z), z)
        if SILU:
            z *= sigmoid(z)
        tl.store(y + i * CHANNELS, z.to(y.dtype.element_ty), mask=in_bounds & (count > i))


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
    in_bounds = channel < CHANNELS
    w, window = _load_taps(weight, channel, in_bounds, TAPS), _zeros(TAPS, COLUMNS)
    dw, dbias = _zeros(TAPS, COLUMNS), tl.zeros((COLUMNS,), tl.float32)
    b = dbias if bias is None else _read(bias + channel, in_bounds)
    pending = _zeros(TAPS, COLUMNS)  # pending[s] is dx[t - s] so far
    for step in tl.range(1 - TAPS, ROWS + TAPS - 1, num_stages=STAGES):
        row = start + step
        exists = (row >= 0) & (row < rows)
        position = _position(positions, start, step, exists, tokens)
        window = _advance(window, _read(x + row * stride + channel, in_bounds & exists), position, TAPS)
        dz = tl.where(position >= 0, _read(dy + row * dy_stride + channel, in_bounds & (exists & (step >= 0))), 0.0)
        if SILU:
            dz *= silu_slope(_filter(window, w, b, TAPS))
        own = tl.where(step < ROWS, dz, 0.0)
        dbias += own
        sums = (dw[0] + own * window[0],)  # type: tl.tuple
        moved = (w[0] * dz,)  # type: tl.tuple
        for s in tl.static_range(1, TAPS):
            sums += (dw[s] + own * window[s],)
            moved += (tl.where(position >= s, pending[s - 1] + w[s] * dz, pending[s - 1]),)
        dw, pending = sums, moved
        finished = row - (TAPS - 1)
        mask = in_bounds & ((finished >= start) & (finished < rows))
        tl.store(dx + finished * CHANNELS + channel, pending[TAPS - 1].to(dx.dtype.element_ty), mask=mask)
    for s in tl.static_range(TAPS):
        tl.store(dweight_partial + (start // ROWS * TAPS + TAPS - 1 - s) * CHANNELS + channel, dw[s], mask=in_bounds)
    if bias is not None:
        tl.store(dbias_partial + start // ROWS * CHANNELS + channel, dbias, mask=in_bounds)


def _grid(x: Tensor, tile: Tile) -> tuple[int]:
    return (ceil_div(x.shape[0], tile.rows) * ceil_div(x.shape[1], tile.columns),)


def locate(cu_seqlens: Tensor, tokens: int) -> Tensor:
    return segment_positions(aligned(cu_seqlens), tokens)


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None, silu: bool) -> Tensor:
    tile = for_device(TABLE, x.device).forward
    rows, y = as_rows(x), x.new_empty(*x.shape)
    _conv_forward[_grid(rows, tile)](
        x=rows, weight=aligned(weight), bias=aligned_or_none(bias), positions=positions, y=y, stride=rows.stride(0),
        rows=rows.shape[0], tokens=x.shape[1], SILU=silu, TAPS=weight.shape[1], CHANNELS=x.shape[2], ROWS=tile.rows,
        COLUMNS=tile.columns, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return y


def backward(
    dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None, silu: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return (dx, dweight, dbias)."""
    tile, (channels, taps) = for_device(TABLE, x.device).backward, weight.shape
    rows, dy, dx = as_rows(x), as_rows(dy), x.new_empty(*x.shape)
    blocks = ceil_div(rows.shape[0], tile.rows)
    dweight = x.new_empty(blocks, taps * channels, dtype=torch.float32)
    dbias = None if bias is None else dweight.new_empty(blocks, channels)
    _conv_backward[_grid(rows, tile)](
        dy=dy, x=rows, weight=aligned(weight), bias=aligned_or_none(bias), positions=positions, dx=dx,
        dweight_partial=dweight, dbias_partial=dbias, dy_stride=dy.stride(0), stride=rows.stride(0), rows=rows.shape[0],
        tokens=x.shape[1], SILU=silu, TAPS=taps, CHANNELS=channels, ROWS=tile.rows, COLUMNS=tile.columns,
        STAGES=tile.stages, num_warps=tile.warps,
    )  # fmt: skip
    dweight = sum_partials(dweight, weight.dtype).view(taps, channels).T
    return dx, dweight, None if bias is None or dbias is None else sum_partials(dbias, bias.dtype)
