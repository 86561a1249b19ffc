"""RMSNorm, with an optional residual before it and an optional gate after it. For each row, in fp32:

    total  = x + residual
    rstd   = (mean(total^2) + eps)^-1/2
    normed = total * rstd
    y      = normed * gain * silu(gate),  gain = offset + weight

    dnormed = dy * gain * silu(gate)
    dx      = rstd * (dnormed - normed * mean(dnormed * normed)) + dtotal
    dgate   = dy * normed * gain * silu'(gate)
    dweight = sum over rows of dy * normed * silu(gate)

A sigmoid can take the place of silu.
The backward reads the row anyway, so it recomputes rstd. Each of its programs sums dweight over its own rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinops.fast.common.configs import for_device, for_size
from twinops.fast.common.kernels import load_tile, sigmoid, silu_slope, store_tile, sum_partials
from twinops.fast.common.launching import Kernel, aligned_or_none, as_rows, ceil_div, next_power_of_2, sm_count
from twinops.fast.norm.configs import TABLE


@triton.jit
def _gain(weight: tl.tensor, offset: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return offset + load_tile(weight, 0, 1, WIDTH, 1, COLUMNS).to(tl.float32)


@triton.jit
def _rstd(total: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) * (1.0 / WIDTH) + eps)


@Kernel
@triton.jit(do_not_specialize=["rows"])
def _norm_forward(
    x: tl.tensor,
    residual: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    total_out: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    gate_stride: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    ROUND_FIRST: tl.constexpr,
    SIGMOID_GATE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS
    count = tl.minimum(rows - row, ROWS).to(tl.int32)
    total = load_tile(x + row * x_stride, x_stride, count, WIDTH, ROWS, COLUMNS).to(tl.float32)
    if gate is not None:
        z = load_tile(gate + row * gate_stride, gate_stride, count, WIDTH, ROWS, COLUMNS).to(tl.float32)
    if residual is not None:
        total += load_tile(residual + row * residual_stride, residual_stride, count, WIDTH, ROWS, COLUMNS)
        store_tile(total_out + row * WIDTH, WIDTH, count, WIDTH, total)
    result = total * _rstd(total, eps, WIDTH)
    if weight is not None:
        if ROUND_FIRST:
            result = result.to(y.dtype.element_ty).to(tl.float32)
        result *= _gain(weight, offset, WIDTH, COLUMNS)
    if gate is not None:
        result *= sigmoid(z) if SIGMOID_GATE else z * sigmoid(z)
    store_tile(y + row * WIDTH, WIDTH, count, WIDTH, result)


@Kernel
@triton.jit(do_not_specialize=["rows"])
def _norm_backward(
    dy: tl.tensor,
    dtotal: tl.tensor,
    total_in: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    dresidual: tl.tensor,
    dgate: tl.tensor,
    dweight_partial: tl.tensor,
    dy_stride: tl.tensor,
    dtotal_stride: tl.tensor,
    total_stride: tl.tensor,
    gate_stride: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    ROUND_FIRST: tl.constexpr,
    SIGMOID_GATE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    if weight is not None:
        gain = _gain(weight, offset, WIDTH, COLUMNS)
        dweight = tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in tl.range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0), num_stages=STAGES):
        row = tl.cast(block, tl.int64) * ROWS
        count = tl.minimum(rows - row, ROWS).to(tl.int32)
        total = load_tile(total_in + row * total_stride, total_stride, count, WIDTH, ROWS, COLUMNS).to(tl.float32)
        dnormed = load_tile(dy + row * dy_stride, dy_stride, count, WIDTH, ROWS, COLUMNS).to(tl.float32)
        if gate is not None:
            z = load_tile(gate + row * gate_stride, gate_stride, count, WIDTH, ROWS, COLUMNS).to(tl.float32)
        if dtotal is not None:
            dtotal_tile = load_tile(dtotal + row * dtotal_stride, dtotal_stride, count, WIDTH, ROWS, COLUMNS)
        # With eps = 0 a row of padding has an infinite rstd, which must not reach dweight.
        rstd = tl.where(tl.arange(0, ROWS)[:, None] < count, _rstd(total, eps, WIDTH), 0.0)
        normed = total * rstd
        if gate is not None:
            dz = dnormed * normed * (sigmoid(z) * sigmoid(-z) if SIGMOID_GATE else silu_slope(z))
            if weight is not None:
                dz *= gain
            store_tile(dgate + row * WIDTH, WIDTH, count, WIDTH, dz)
            dnormed *= sigmoid(z) if SIGMOID_GATE else z * sigmoid(z)
        if weight is not None:
            if ROUND_FIRST:
                dweight += dnormed * normed.to(dx.dtype.element_ty).to(tl.float32)
            else:
                dweight += dnormed * normed
            dnormed *= gain
        result = rstd * (dnormed - normed * (tl.sum(dnormed * normed, 1, keep_dims=True) * (1.0 / WIDTH)))
        if dtotal is not None:
            result += dtotal_tile
        store_tile(dx + row * WIDTH, WIDTH, count, WIDTH, result)
        if dresidual is not None:
            store_tile(dresidual + row * WIDTH, WIDTH, count, WIDTH, result)
    if weight is not None:
        store_tile(dweight_partial + tl.program_id(0) * WIDTH, 0, 1, WIDTH, tl.sum(dweight, 0, keep_dims=True))


def _strided_rows(x: Tensor | None) -> tuple[Tensor | None, int]:
    """Return x as a kernel takes it, and its row stride."""
    return (None, 0) if x is None else (rows := as_rows(x), rows.stride(0))


def forward(
    x: Tensor,
    residual: Tensor | None,
    gate: Tensor | None,
    weight: Tensor | None,
    eps: float,
    offset: float,
    round_first: bool,
    sigmoid_gate: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Return (y, total or None)."""
    rows, width = x.shape
    tile = for_size(for_device(TABLE, x.device), width).forward
    y = x.new_empty(*x.shape)
    total = None if residual is None else x.new_empty(*x.shape, dtype=torch.promote_types(x.dtype, residual.dtype))
    (x_rows, x_stride), (residual, residual_stride), (gate, gate_stride) = map(_strided_rows, (x, residual, gate))
    _norm_forward[(ceil_div(rows, tile.rows),)](
        x=x_rows, residual=residual, gate=gate, weight=aligned_or_none(weight), y=y, total_out=total, x_stride=x_stride,
        residual_stride=residual_stride, gate_stride=gate_stride, rows=rows, eps=eps, offset=offset,
        ROUND_FIRST=round_first, SIGMOID_GATE=sigmoid_gate, WIDTH=width, ROWS=tile.rows, COLUMNS=next_power_of_2(width),
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return y, total


def backward(
    dy: Tensor,
    dtotal: Tensor | None,
    total: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    eps: float,
    offset: float,
    round_first: bool,
    dresidual_dtype: torch.dtype | None,
    sigmoid_gate: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Return (dx, dresidual, dgate, dweight)."""
    rows, width = dy.shape
    config = for_size(for_device(TABLE, dy.device), width)
    tile = config.backward
    programs = min(ceil_div(rows, tile.rows), config.backward_programs_per_sm * sm_count(dy.device))
    dx = dy.new_empty(*dy.shape)
    dresidual = None if dresidual_dtype is None else dy.new_empty(*dy.shape, dtype=dresidual_dtype)
    dgate = None if gate is None else gate.new_empty(*gate.shape)
    dweight_partial = None if weight is None else dy.new_empty(programs, width, dtype=torch.float32)
    (dy_rows, dy_stride), (dtotal, dtotal_stride) = _strided_rows(dy), _strided_rows(dtotal)
    (total_rows, total_stride), (gate, gate_stride) = _strided_rows(total), _strided_rows(gate)
    _norm_backward[(programs,)](
        dy=dy_rows, dtotal=dtotal, total_in=total_rows, gate=gate, weight=aligned_or_none(weight), dx=dx,
        dresidual=dresidual, dgate=dgate, dweight_partial=dweight_partial, dy_stride=dy_stride,
        dtotal_stride=dtotal_stride, total_stride=total_stride, gate_stride=gate_stride, rows=rows, eps=eps,
        offset=offset, ROUND_FIRST=round_first, SIGMOID_GATE=sigmoid_gate, WIDTH=width, ROWS=tile.rows,
        COLUMNS=next_power_of_2(width), STAGES=tile.stages, num_warps=tile.warps,
    )  # fmt: skip
    dweight = None if weight is None or dweight_partial is None else sum_partials(dweight_partial, weight.dtype)
    return dx, dresidual, dgate, dweight
