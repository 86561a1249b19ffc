"""The softmax steps of frame_causal_attention, on one slice of fp32 scores [groups, queries, keys]. For each row:

    E = exp(scale (scores - peak))      total = sum(E)
    P = E / total                       dS = P * (dP - delta)

over the keys of its own and earlier frames. Scaling last keeps a dominant key's E at exactly 1, and needs a positive
scale. Where total is 1, dS is set to zero: its formula would give only rounding errors. The forward gives E, since P
may be too small for fp16. `first` is the number of the slice's first query.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinops.fast.common.configs import table_for
from twinops.fast.common.kernels import LOG2_E
from twinops.fast.common.launching import Kernel, ceil_div, dense


@triton.jit
def _visible(scores: tl.tensor, column: tl.tensor, keys: tl.tensor, seen: tl.tensor) -> tl.tensor:
    return tl.where(column < seen, tl.load(scores + column, mask=column < keys), float("-inf"))


@Kernel
@triton.jit(do_not_specialize=["queries", "first", "frame"])
def _exponentiate(
    scores: tl.tensor,
    exponentials: tl.tensor,
    summary: tl.tensor,
    scale: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    first: tl.tensor,
    frame: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    seen = ((first + tl.program_id(0) % queries) // frame + 1) * frame
    scores += row * keys
    peaks = tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(0, seen, BLOCK):
        peaks = tl.maximum(peaks, _visible(scores, start + tl.arange(0, BLOCK), keys, seen))
    peak, totals = tl.max(peaks), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, keys, BLOCK):
        column = start + tl.arange(0, BLOCK)
        block = tl.exp2((_visible(scores, column, keys, seen) - peak) * (scale * LOG2_E))
        tl.store(exponentials + row * keys + column, block.to(exponentials.dtype.element_ty), mask=column < keys)
        totals += block
    tl.store(summary + 2 * row, peak)
    tl.store(summary + 2 * row + 1, tl.sum(totals))


@Kernel
@triton.jit(do_not_specialize=["queries", "first", "frame"])
def _score_gradients(
    scores: tl.tensor,
    dp: tl.tensor,
    summary: tl.tensor,
    p_out: tl.tensor,
    ds_out: tl.tensor,
    scale: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    first: tl.tensor,
    frame: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    across = tl.cdiv(keys, BLOCK)
    row, column = tl.program_id(0) // across, tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)
    seen, at = ((first + row % queries) // frame + 1) * frame, row.to(tl.int64) * keys
    peak, total, delta = tl.load(summary + 3 * row), tl.load(summary + 3 * row + 1), tl.load(summary + 3 * row + 2)
    p = tl.exp2((_visible(scores + at, column, keys, seen) - peak) * (scale * LOG2_E)) * (1 / total)
    ds = tl.where(
        column < tl.where(total == 1, 0, seen), p * (tl.load(dp + at + column, mask=column < keys) - delta), 0.0
    )
    tl.store(p_out + at + column, p.to(p_out.dtype.element_ty), mask=column < keys)
    tl.store(ds_out + at + column, ds.to(ds_out.dtype.element_ty), mask=column < keys)


def forward(scores: Tensor, first: int, frame: int, scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """(E, [groups, queries, 2] of peak and total)"""
    tile, (groups, queries, keys) = table_for(scores.device).frame_softmax, scores.shape
    exponentials, summary = torch.empty_like(scores, dtype=dtype), scores.new_empty(groups, queries, 2)
    _exponentiate[(groups * queries,)](
        scores, exponentials, summary, scale, queries, keys, first, frame, tile.columns, **tile.options
    )
    return exponentials, summary


def backward(
    scores: Tensor, dp: Tensor, summary: Tensor, first: int, frame: int, scale: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """(P, dS), for a `summary` [groups, queries, 3] of peak, total and delta."""
    tile, (groups, queries, keys) = table_for(scores.device).frame_softmax, scores.shape
    p, ds = torch.empty_like(scores, dtype=dtype), torch.empty_like(scores, dtype=dtype)
    _score_gradients[(groups * queries * ceil_div(keys, tile.columns),)](
        scores, dp, dense(summary), p, ds, scale, queries, keys, first, frame, tile.columns, **tile.options
    )
    return p, ds
