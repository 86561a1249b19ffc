"""A layer norm with a gated residual add before it and a modulation after it. For each token, in fp32:

    total  = x + gate * update
    rstd   = (variance(total) + eps)^-1/2
    normed = (total - mean(total)) * rstd
    y      = normed * scale + shift

    dnormed = dy * scale
    dx      = rstd * (dnormed - mean(dnormed) - normed * mean(dnormed * normed)) + dtotal
    dupdate = dx * gate
    dscale, dshift, dgate = sums over a sample's tokens of dy * normed, dy and dx * update

A program stays within one sample. The backward recomputes mean and rstd, and each program sums over its own tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinops.fast.common.configs import for_device, for_size
from twinops.fast.common.kernels import load_tile, store_tile
from twinops.fast.common.launching import Kernel, aligned, aligned_or_none, ceil_div, next_power_of_2, sm_count
from twinops.fast.layer_norm.configs import TABLE


@triton.jit
def _mean(x: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True) * (1.0 / WIDTH)


@triton.jit
def _normalise(total: tl.tensor, count: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return normed and rstd, which are zero in the padding. With eps = 0, its rstd would be infinite."""
    centred = tl.where(tl.arange(0, total.shape[1])[None, :] < WIDTH, total - _mean(total, WIDTH), 0.0)
    rstd = tl.where(tl.arange(0, total.shape[0])[:, None] < count, tl.rsqrt(_mean(centred * centred, WIDTH) + eps), 0.0)
    return centred * rstd, rstd


@triton.jit
def _load(
    base: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    return load_tile(base, WIDTH, count, WIDTH, ROWS, COLUMNS).to(tl.float32)


@Kernel
@triton.jit(do_not_specialize=["tokens"])
def _modulate_forward(
    x: tl.tensor,
    update: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    gate: tl.tensor,
    y: tl.tensor,
    total_out: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    blocks = tl.cdiv(tokens, ROWS)
    sample, token = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * ROWS
    at, count = (sample * tokens + token) * WIDTH, tokens - token
    total = _load(x + at, count, WIDTH, ROWS, COLUMNS)
    if update is not None:
        added = _load(update + at, count, WIDTH, ROWS, COLUMNS)
        if gate is not None:
            added *= _load(gate + sample * WIDTH, 1, WIDTH, 1, COLUMNS)
        total += added
        store_tile(total_out + at, WIDTH, count, WIDTH, total)
    normed, _ = _normalise(total, count, eps, WIDTH)
    result = normed * _load(scale + sample * WIDTH, 1, WIDTH, 1, COLUMNS)
    store_tile(y + at, WIDTH, count, WIDTH, result + _load(shift + sample * WIDTH, 1, WIDTH, 1, COLUMNS))


@Kernel
@triton.jit(do_not_specialize=["batch", "tokens"])
def _modulate_backward(
    dy: tl.tensor,
    dtotal: tl.tensor,
    total_in: tl.tensor,
    update: tl.tensor,
    scale: tl.tensor,
    gate: tl.tensor,
    dx: tl.tensor,
    dupdate: tl.tensor,
    partial: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    sample, part = (tl.program_id(0) % batch).to(tl.int64), tl.program_id(0) // batch
    gain = _load(scale + sample * WIDTH, 1, WIDTH, 1, COLUMNS)
    dscale, dshift = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    if gate is not None:
        opened, dgate = _load(gate + sample * WIDTH, 1, WIDTH, 1, COLUMNS), tl.zeros((ROWS, COLUMNS), tl.float32)
    for token in tl.range(part * ROWS, tokens, tl.num_programs(0) // batch * ROWS, num_stages=STAGES):
        at, count = (sample * tokens + token) * WIDTH, tokens - token
        total, upstream = _load(total_in + at, count, WIDTH, ROWS, COLUMNS), _load(dy + at, count, WIDTH, ROWS, COLUMNS)
        normed, rstd = _normalise(total, count, eps, WIDTH)
        dscale += upstream * normed
        dshift += upstream
        dnormed = upstream * gain
        result = rstd * (dnormed - _mean(dnormed, WIDTH) - normed * _mean(dnormed * normed, WIDTH))
        if dtotal is not None:
            result += _load(dtotal + at, count, WIDTH, ROWS, COLUMNS)
        if gate is not None:
            dgate += result * _load(update + at, count, WIDTH, ROWS, COLUMNS)
            store_tile(dupdate + at, WIDTH, count, WIDTH, result * opened)
        store_tile(dx + at, WIDTH, count, WIDTH, result)
    stride = batch.to(tl.int64) * WIDTH
    partial += part * stride * (2 if gate is None else 3) + sample * WIDTH
    store_tile(partial, 0, 1, WIDTH, tl.sum(dscale, 0, keep_dims=True))
    store_tile(partial + stride, 0, 1, WIDTH, tl.sum(dshift, 0, keep_dims=True))
    if gate is not None:
        store_tile(partial + 2 * stride, 0, 1, WIDTH, tl.sum(dgate, 0, keep_dims=True))


def forward(
    x: Tensor, update: Tensor | None, scale: Tensor, shift: Tensor, gate: Tensor | None, eps: float
) -> tuple[Tensor, Tensor | None]:
    """Return (y, total or None)."""
    batch, tokens, width = x.shape
    tile = for_size(for_device(TABLE, x.device), width).forward
    y, total = x.new_empty(*x.shape), None if update is None else x.new_empty(*x.shape)
    _modulate_forward[(batch * ceil_div(tokens, tile.rows),)](
        x=aligned(x), update=aligned_or_none(update), scale=aligned_or_none(scale), shift=aligned_or_none(shift),
        gate=aligned_or_none(gate), y=y, total_out=total, tokens=tokens, eps=eps, WIDTH=width, ROWS=tile.rows,
        COLUMNS=next_power_of_2(width), num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return y, total


def backward(
    dy: Tensor,
    dtotal: Tensor | None,
    total: Tensor,
    update: Tensor | None,
    scale: Tensor,
    gate: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return (dx, dupdate or None, the sums)."""
    batch, tokens, width = dy.shape
    config = for_size(for_device(TABLE, dy.device), width)
    tile = config.backward
    parts = max(1, min(ceil_div(tokens, tile.rows), config.backward_programs_per_sm * sm_count(dy.device) // batch))
    dx, dupdate = dy.new_empty(*dy.shape), None if update is None else update.new_empty(*dy.shape)
    partial = dy.new_empty(parts, 2 if gate is None else 3, batch, width, dtype=torch.float32)
    _modulate_backward[(parts * batch,)](
        dy=aligned(dy), dtotal=aligned_or_none(dtotal), total_in=aligned_or_none(total), update=aligned_or_none(update),
        scale=aligned_or_none(scale), gate=aligned_or_none(gate), dx=dx, dupdate=dupdate, partial=partial, batch=batch,
        tokens=tokens, eps=eps, WIDTH=width, ROWS=tile.rows, COLUMNS=next_power_of_2(width), STAGES=tile.stages,
        num_warps=tile.warps,
    )  # fmt: skip
    return dx, dupdate, partial.sum(0)
