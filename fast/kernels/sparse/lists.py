"""From each row of a mask to a list, and a kernel's walk along it, COLUMNS slots a step.

A list is a count, and then the numbers of its pieces in rising order. A piece is a run of PIECE slots that holds a
token, so a short block takes less than a step. After the last piece, the list names an empty one, beyond the table's
blocks. A kernel reads a step ahead, so that the compiler can load the next tiles while it multiplies these.
"""

import triton
import triton.language as tl

_SIZES = ["sample_stride", "head_stride", "row_stride", "column_stride", "heads", "rows", "pieces", "length"]
# How often the empty piece follows: once to fill the last step, and twice for the step after it.
TAIL = tl.constexpr(3)


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["mask"])
def list_pieces(
    mask: tl.tensor,
    sample_stride: tl.tensor,
    head_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    row_slots: tl.tuple,
    column_slots: tl.tuple,
    lists: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    pieces: tl.tensor,
    length: tl.tensor,
    SLOTS: tl.constexpr,
    PIECE: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64)
    sample, head, row = place // rows // heads, place // rows % heads, place % rows
    mask += sample * sample_stride + head * head_stride + row * row_stride
    lists += place * length
    # A block's tokens come first, so a first slot tells whether there are any.
    has_tokens = tl.load(row_slots[0] + sample * row_slots[1] + row * SLOTS) >= 0
    count = 0
    for first in range(0, pieces, AT_ONCE):
        piece = first + tl.arange(0, AT_ONCE)
        inside, column = (piece < pieces) & has_tokens, (piece // (SLOTS // PIECE)).to(tl.int64)
        token = tl.load(column_slots[0] + sample * column_slots[1] + piece * PIECE, mask=inside, other=-1)
        kept = ((tl.load(mask + column * column_stride, mask=inside, other=0) != 0) & (token >= 0)).to(tl.int32)
        tl.store(lists + count + tl.cumsum(kept, 0), piece, mask=kept != 0)
        count += tl.sum(kept)
    after = tl.arange(0, 4)
    tl.store(lists + tl.where(after == TAIL, 0, count + 1 + after), tl.where(after == TAIL, count, pieces))


@triton.jit
def list_of(
    lists: tl.tuple, sample: tl.tensor, head: tl.tensor, block: tl.tensor, PIECE: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """(the address of a block's first piece, the number of its steps)"""
    listed = lists[0] + sample * lists[1] + head * lists[2] + block.to(tl.int64) * lists[3]
    return listed + 1, tl.cdiv(tl.load(listed) * PIECE, COLUMNS)


@triton.jit
def starts_of(listed: tl.tensor, step: tl.tensor, PIECE: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The first slot of each piece of a step."""
    if COLUMNS > PIECE:
        starts = tl.load(listed + 2 * step) * PIECE, tl.load(listed + 2 * step + 1) * PIECE
    else:
        parts: tl.constexpr = PIECE // COLUMNS
        starts = ((tl.load(listed + step // parts) * parts + step % parts) * COLUMNS,)  # type: ignore[assignment]
    return starts


@triton.jit
def slots_from(starts: tl.tuple, COLUMNS: tl.constexpr) -> tl.tensor:
    column, run = tl.arange(0, COLUMNS), COLUMNS // len(starts)
    start = starts[0] if len(starts) == 1 else tl.where(column < run, starts[0], starts[1] - run)
    return tl.max_contiguous(tl.multiple_of(start + column, 16), 16)


@triton.jit
def pattern_of(table: tl.tensor, COLUMNS: tl.constexpr, ALIKE: tl.constexpr) -> tl.tensor:
    """Where a step is a whole block and all blocks are ALIKE, its tokens are its first one plus those of block 0."""
    return tl.load(table + tl.arange(0, COLUMNS)) if ALIKE else 0


@triton.jit
def look_up(table: tl.tensor, starts: tl.tuple, COLUMNS: tl.constexpr, ALIKE: tl.constexpr) -> tl.tensor:
    """A step's tokens, less the pattern."""
    return tl.load(table + (starts[0] if ALIKE else slots_from(starts, COLUMNS)))
