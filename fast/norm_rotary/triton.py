"""An RMS norm across a token's heads, and then the rotary embedding. In fp32, with means over all heads:

    rstd   = (mean(x^2) + eps)^-1/2
    normed = x * rstd
    y      = rotate(normed * weight, cos, sin)

    upstream = rotate(dy, cos, -sin)
    dnormed  = upstream * weight
    dx       = rstd * (dnormed - normed * mean(dnormed * normed))
    dweight  = sum over tokens of upstream * normed

A token is one flat row, so that only its end is padded. Each pair reads its angle from the token's row of the tables.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinops.fast.common.configs import for_device, for_size
from twinops.fast.common.kernels import sum_partials
from twinops.fast.common.launching import Kernel, aligned, next_power_of_2, sm_count
from twinops.fast.norm_rotary.configs import TABLE


@triton.jit
def _load(row: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.load(row + tl.arange(0, COLUMNS), mask=tl.arange(0, COLUMNS) < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def _store(row: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr) -> None:
    tl.store(row + tl.arange(0, x.shape[0]), x.to(row.dtype.element_ty), mask=tl.arange(0, x.shape[0]) < WIDTH)


@triton.jit
def _angles(
    cos: tl.tensor, sin: tl.tensor, token: tl.tensor, PAIRS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    at = token.to(tl.int64) * PAIRS + tl.arange(0, COLUMNS // 2) % PAIRS
    return tl.load(cos + at).to(tl.float32), tl.load(sin + at).to(tl.float32)


@triton.jit
def _rotated(x: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    a, b = tl.split(tl.reshape(x, (cos.shape[0], 2)))
    return tl.reshape(tl.join(a * cos - b * sin, b * cos + a * sin), x.shape)


@Kernel
@triton.jit(do_not_specialize=["tokens"])
def _norm_rotate_forward(
    x: tl.tensor,
    weight: tl.tensor,
    cos_table: tl.tensor,
    sin_table: tl.tensor,
    y: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * WIDTH
    row = _load(x + at, WIDTH, COLUMNS)
    cos, sin = _angles(cos_table, sin_table, tl.program_id(0) % tokens, PAIRS, COLUMNS)
    rotated = _rotated(row * _load(weight, WIDTH, COLUMNS), cos, sin)
    _store(y + at, rotated * tl.rsqrt(tl.sum(row * row) * (1.0 / WIDTH) + eps), WIDTH)


@Kernel
@triton.jit(do_not_specialize=["rows", "tokens"])
def _norm_rotate_backward(
    dy: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    cos_table: tl.tensor,
    sin_table: tl.tensor,
    dx: tl.tensor,
    dweight_partial: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    gain, dweight = _load(weight, WIDTH, COLUMNS), tl.zeros((COLUMNS,), tl.float32)
    for number in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=STAGES):
        at = tl.cast(number, tl.int64) * WIDTH
        row = _load(x + at, WIDTH, COLUMNS)
        cos, sin = _angles(cos_table, sin_table, number % tokens, PAIRS, COLUMNS)
        upstream = _rotated(_load(dy + at, WIDTH, COLUMNS), cos, -sin)
        rstd = tl.rsqrt(tl.sum(row * row) * (1.0 / WIDTH) + eps)
        normed, dnormed = row * rstd, upstream * gain
        dweight += upstream * normed
        _store(dx + at, rstd * (dnormed - normed * (tl.sum(dnormed * normed) * (1.0 / WIDTH))), WIDTH)
    _store(dweight_partial + tl.program_id(0) * WIDTH, dweight, WIDTH)


def forward(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, eps: float) -> Tensor:
    (batch, tokens, _, size), width = x.shape, len(weight)
    tile, y = for_size(for_device(TABLE, x.device), width).forward, x.new_empty(*x.shape)
    _norm_rotate_forward[(batch * tokens,)](
        x=aligned(x), weight=aligned(weight), cos_table=aligned(cos), sin_table=aligned(sin), y=y, tokens=tokens,
        eps=eps, WIDTH=width, PAIRS=size // 2, COLUMNS=next_power_of_2(width), num_warps=tile.warps,
        num_stages=tile.stages,
    )  # fmt: skip
    return y


def backward(dy: Tensor, x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return (dx, dweight)."""
    (batch, tokens, _, size), width = x.shape, len(weight)
    config = for_size(for_device(TABLE, x.device), width)
    programs = min(batch * tokens, config.backward_programs_per_sm * sm_count(x.device))
    dx, dweight_partial = x.new_empty(*x.shape), x.new_empty(programs, width, dtype=torch.float32)
    _norm_rotate_backward[(programs,)](
        dy=aligned(dy), x=aligned(x), weight=aligned(weight), cos_table=aligned(cos), sin_table=aligned(sin), dx=dx,
        dweight_partial=dweight_partial, rows=batch * tokens, tokens=tokens, eps=eps, WIDTH=width, PAIRS=size // 2,
        COLUMNS=next_power_of_2(width), STAGES=config.backward.stages, num_warps=config.backward.warps,
    )  # fmt: skip
    return dx, sum_partials(dweight_partial, weight.dtype)
