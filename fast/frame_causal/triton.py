"""The softmax steps of frame_causal_attention, on one slice of fp32 scores [heads, queries, keys]. For each row:

    E = exp(scale (scores - row_max))      row_sum = sum(E)
    P = E / row_sum                        dS = P * (dP - delta)

over the keys of its own and earlier frames. Scaling last keeps a dominant key's E at exactly 1, and needs a positive
scale. Where row_sum is 1, dS is set to zero: its formula would give only rounding errors. The forward gives E, since P
may be too small for fp16. `first` is the index of the slice's first query.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinops.fast.common.configs import for_device
from twinops.fast.common.kernels import LOG2_E
from twinops.fast.common.launching import Kernel, aligned, ceil_div
from twinops.fast.frame_causal.configs import TABLE


@triton.jit
def _visible(scores: tl.tensor, column: tl.tensor, keys: tl.tensor, seen: tl.tensor) -> tl.tensor:
    return tl.where(column < seen, tl.load(scores + column, mask=column < keys), float("-inf"))


@Kernel
@triton.jit(do_not_specialize=["queries", "first", "frame"])
def _exponentiate(
    scores: tl.tensor,
    exponentials: tl.tensor,
    stats: tl.tensor,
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
    maxima = tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(0, seen, BLOCK):
        maxima = tl.maximum(maxima, _visible(scores, start + tl.arange(0, BLOCK), keys, seen))
    row_max, sums = tl.max(maxima), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, keys, BLOCK):
        column = start + tl.arange(0, BLOCK)
        block = tl.exp2((_visible(scores, column, keys, seen) - row_max) * (scale * LOG2_E))
        tl.store(exponentials + row * keys + column, block.to(exponentials.dtype.element_ty), mask=column < keys)
        sums += block
    tl.store(stats + 2 * row, row_max)
    tl.store(stats + 2 * row + 1, tl.sum(sums))


@Kernel
@triton.jit(do_not_specialize=["queries", "first", "frame"])
def _score_gradients(
    scores: tl.tensor,
    dp: tl.tensor,
    stats: tl.tensor,
    p_out: tl.tensor,
    ds_out: tl.tensor,
    scale: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    first: tl.tensor,
    frame: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    key_blocks = tl.cdiv(keys, BLOCK)
    row, column = tl.program_id(0) // key_blocks, tl.program_id(0) % key_blocks * BLOCK + tl.arange(0, BLOCK)
    seen, at = ((first + row % queries) // frame + 1) * frame, row.to(tl.int64) * keys
    row_max, row_sum = tl.load(stats + 3 * row), tl.load(stats + 3 * row + 1)
    delta = tl.load(stats + 3 * row + 2)
    p = tl.exp2((_visible(scores + at, column, keys, seen) - row_max) * (scale * LOG2_E)) * (1 / row_sum)
    ds = tl.where(
        column < tl.where(row_sum == 1, 0, seen), p * (tl.load(dp + at + column, mask=column < keys) - delta), 0.0
    )
    tl.store(p_out + at + column, p.to(p_out.dtype.element_ty), mask=column < keys)
    tl.store(ds_out + at + column, ds.to(ds_out.dtype.element_ty), mask=column < keys)


def forward(scores: Tensor, first: int, frame: int, scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return E, and the softmax stats [heads, queries, 2]: row_max and row_sum."""
    tile, (heads, queries, keys) = for_device(TABLE, scores.device), scores.shape
    exponentials, stats = torch.empty_like(scores, dtype=dtype), scores.new_empty(heads, queries, 2)
    _exponentiate[(heads * queries,)](
        scores=scores, exponentials=exponentials, stats=stats, scale=scale, queries=queries, keys=keys, first=first,
        frame=frame, BLOCK=tile.columns, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return exponentials, stats


def backward(
    scores: Tensor, dp: Tensor, stats: Tensor, first: int, frame: int, scale: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return (P, dS), for `stats` [heads, queries, 3]: row_max, row_sum and delta."""
    tile, (heads, queries, keys) = for_device(TABLE, scores.device), scores.shape
    p, ds = torch.empty_like(scores, dtype=dtype), torch.empty_like(scores, dtype=dtype)
    _score_gradients[(heads * queries * ceil_div(keys, tile.columns),)](
        scores=scores, dp=dp, stats=aligned(stats), p_out=p, ds_out=ds, scale=scale, queries=queries, keys=keys,
        first=first, frame=frame, BLOCK=tile.columns, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return p, ds
