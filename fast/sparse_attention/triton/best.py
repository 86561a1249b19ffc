"""The mask of each row's highest scores, with no sort: a threshold is found a bit at a time."""

import triton
import triton.language as tl

from twinops.fast.common.launching import Kernel


@triton.jit
def _ranks(scores: tl.tensor, column: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Unsigned integers in the order of the scores, and 0 beyond the row."""
    score = tl.load(scores + column, mask=column < columns)
    bits = score.to(tl.uint32, bitcast=True)
    return tl.where(column < columns, tl.where(score < 0, bits ^ 0xFFFFFFFF, bits | 0x80000000), 0)


@triton.jit
def _count_above(scores: tl.tensor, columns: tl.tensor, rank: tl.tensor, AT_ONCE: tl.constexpr) -> tl.tensor:
    count = 0
    for first in range(0, columns, AT_ONCE):
        count += tl.sum((_ranks(scores, first + tl.arange(0, AT_ONCE), columns) > rank).to(tl.int32))
    return count


@Kernel
@triton.jit(do_not_specialize=["columns", "kept"])
def mark_best(scores: tl.tensor, mask: tl.tensor, columns: tl.tensor, kept: tl.tensor, AT_ONCE: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64) * columns
    lowest, bit = tl.zeros((), tl.uint32), tl.full((), 0x80000000, tl.uint32)
    while bit != 0:
        count = _count_above(scores + row, columns, (lowest | bit) - 1, AT_ONCE)
        lowest, bit = tl.where(count >= kept, lowest | bit, lowest), tl.where(count == kept, 0, bit >> 1)
    ties_left = kept - _count_above(scores + row, columns, lowest, AT_ONCE)
    for first in range(0, columns, AT_ONCE):
        column = first + tl.arange(0, AT_ONCE)
        rank = _ranks(scores + row, column, columns)
        tied = (rank == lowest).to(tl.int32)
        is_kept = (rank > lowest) | ((tied != 0) & (tl.cumsum(tied, 0) <= ties_left))
        tl.store(mask + row + column, is_kept, mask=column < columns)
        ties_left -= tl.sum(tied)
