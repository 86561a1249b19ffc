"""Triton kernels that lay out a pass: the order of the runs, a copy of the loose ones, and each program's list.

A run is 64 slots, and a piece is 16. A run is a box if TMA can load it from token order, and loose if not. Pieces are
put in a new order: the boxes', then those of the loose runs from the longest to the shortest, and then the empty ones.
So short blocks share a run, and none is split. A program's list is

    a header with its numbers of boxes, steps and pieces; room for every run as a box; the pieces

    box     (run << 15) + (is_taken << 12) + skipped
    piece   (piece << 8) + (its empty slots << 4) + skipped

`skipped` has a bit for each piece of the program's own run whose block does not meet this one.
"""

import triton
import triton.language as tl

from twinops.fast.common.launching import Kernel
from twinops.fast.sparse_attention.triton.indexing import TMA_RUN, gather, head_of

RUN, PIECE, PIECES, WIDTH = tl.constexpr(64), tl.constexpr(16), tl.constexpr(4), tl.constexpr(128)
MOST_RUNS = 2**15 - 1  # so that a list's entries fit in 32 bits
STEPS_AT, PIECES_AT, HEADER = tl.constexpr(1), tl.constexpr(4), tl.constexpr(8)


@triton.jit
def _kind_and_pieces(size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return a run's rank in the new order, and the pieces that it takes there: 4, 2, 1 or none."""
    pieces = tl.where((size == TMA_RUN) | (size > 2 * PIECE), PIECES, tl.cdiv(size, PIECE))
    return tl.where(size == TMA_RUN, -1, PIECES - pieces), pieces


@Kernel
@triton.jit(do_not_specialize=["runs", "parts"])
def arrange_runs(
    slots: tl.tensor,
    run_sizes: tl.tensor,
    tokens: tl.tensor,
    origins: tl.tensor,
    corners: tl.tensor,
    counts: tl.tensor,
    runs: tl.tensor,
    parts: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Move one run's pieces to their new places. A block has `parts` runs. For each slot table, this writes

    tokens    [runs, RUN]      the table in the new order
    origins   [runs, PIECES]   (each piece's block << 5) + its number of tokens
    corners   [runs]           each box's first token
    counts    [2]              the number of boxes, and of the pieces before the empty ones
    """
    table, run = tl.program_id(0).to(tl.int64) // runs, tl.program_id(0) % runs
    run_sizes += table * runs
    kind, pieces = _kind_and_pieces(tl.load(run_sizes + run))
    before, empty_before, taken, boxes = 0, 0, 0, 0
    for first in range(0, runs, BLOCK):
        other = first + tl.arange(0, BLOCK)
        kinds, others = _kind_and_pieces(tl.load(run_sizes + other, mask=other < runs, other=0))
        before += tl.sum(tl.where(kinds < kind + (other < run), others, 0))
        empty_before += tl.sum(tl.where(other < run, PIECES - others, 0))
        taken, boxes = taken + tl.sum(others), boxes + tl.sum((kinds < 0).to(tl.int32))
    part, slot = tl.arange(0, PIECES), tl.arange(0, PIECE)
    place = table * runs * PIECES + part + tl.where(part < pieces, before, taken + empty_before - pieces)
    slots += tl.program_id(0).to(tl.int64) * RUN
    token = tl.load(slots + part[:, None] * PIECE + slot)
    tl.store(tokens + place[:, None] * PIECE + slot, token)
    tl.store(origins + place, (run // parts << 5) + tl.sum((token >= 0).to(tl.int32), 1))
    tl.store(corners + table * runs + before // PIECES, tl.load(slots), mask=kind < 0)
    tl.store(counts + 2 * table + tl.arange(0, 2), tl.where(tl.arange(0, 2) == 0, boxes, taken), mask=run == 0)


@triton.jit
def count_runs(side: tl.tuple) -> tl.tensor:
    """Return the runs of a side, which is ((tokens, origins, corners, counts), 2 runs + 1, 2 slot tables + 1)."""
    return side[1] >> 1


@triton.jit
def of_sample(side: tl.tuple, sample: tl.tensor) -> tl.tuple:
    """Return a sample's (tokens, origins, corners, counts), and the number of runs."""
    tokens, origins, corners, counts = side[0]
    runs, table = count_runs(side), (sample % (side[2] >> 1)).to(tl.int64)
    return (
        tokens + table * runs * RUN,
        origins + table * runs * PIECES,
        corners + table * runs,
        counts + 2 * table,
        runs,
    )


@Kernel
@triton.jit(do_not_specialize=["heads", "loose"])
def pack_runs(
    first: tl.tuple, second: tl.tuple, side: tl.tuple, packed: tl.tensor, heads: tl.tensor, loose: tl.tensor
) -> None:
    """Copy a loose run of two tensors into `packed` [B, H, loose, 2, RUN, WIDTH], which is for the last runs."""
    index = tl.program_id(0).to(tl.int64)
    sample, place, head = index // heads // loose, index // heads % loose, index % heads
    tokens, _, _, counts, runs = of_sample(side, sample)
    run, slot = runs - loose + place, tl.arange(0, RUN)
    if (run >= tl.load(counts)) & (run * PIECES < tl.load(counts + 1)):
        token = tl.load(tokens + run * RUN + slot)
        at = packed + ((sample * heads + head) * loose + place) * 2 * RUN * WIDTH
        at += slot[:, None] * WIDTH + tl.arange(0, WIDTH)
        tl.store(at, gather(head_of(first, sample, head), first[2], token, WIDTH, WIDTH, True))
        tl.store(at + RUN * WIDTH, gather(head_of(second, sample, head), second[2], token, WIDTH, WIDTH, True))


@triton.jit
def _choices(mask: tl.tuple, own: tl.tensor, origin: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return whether a run whose pieces have the origins `own` takes each piece, and its bits `skipped`."""
    pointer, row_stride, column_stride = mask
    is_there = (own & 31)[:, None] > 0
    at = pointer + (own >> 5).to(tl.int64)[:, None] * row_stride + (origin >> 5).to(tl.int64)[None, :] * column_stride
    is_chosen = tl.load(at, mask=is_there & ((origin & 31)[None, :] > 0), other=0) != 0
    skipped = (is_there & ~is_chosen).to(tl.int32) << tl.arange(0, own.shape[0])[:, None]
    return tl.max(is_chosen.to(tl.int32), 0), tl.sum(skipped, 0)


@triton.jit
def _list_boxes(
    listed: tl.tensor, mask: tl.tuple, own: tl.tensor, origins: tl.tensor, boxes: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """List the boxes that a run takes, and return their number."""
    count = 0
    for first in range(0, boxes, BLOCK):
        run = first + tl.arange(0, BLOCK)
        origin, entry = tl.load(origins + run * PIECES, mask=run < boxes, other=0), run << 15
        is_taken, skipped = _choices(mask, own, origin)
        entry |= (is_taken << 12) + skipped
        is_taken = entry >> 12 & 1
        tl.store(listed + HEADER - 1 + count + tl.cumsum(is_taken, 0), entry, mask=is_taken != 0)
        count += tl.sum(is_taken)
    tl.store(listed, count)
    return count


@triton.jit
def _list_pieces(
    listed: tl.tensor,
    mask: tl.tuple,
    own: tl.tensor,
    origins: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """List the pieces of loose runs that a run takes, as whole steps, and return their number."""
    count, last = 0, 0
    for first in range(start, end, BLOCK):
        piece = first + tl.arange(0, BLOCK)
        origin = tl.load(origins + piece, mask=piece < end, other=0)
        is_taken, skipped = _choices(mask, own, origin)
        entry = (piece << 8) + ((PIECE - (origin & 31)) << 4) + skipped
        tl.store(listed - 1 + count + tl.cumsum(is_taken, 0), entry, mask=is_taken != 0)
        count, last = count + tl.sum(is_taken), tl.maximum(last, tl.max(piece * is_taken))
    # The last step is filled up with its last piece, which all skip.
    whole, place = tl.cdiv(count, PIECES) * PIECES, count + tl.arange(0, PIECES)
    tl.store(listed + place, (last << 8) + 15, mask=place < whole)
    return whole


_SIZES = ["sample_stride", "head_stride", "row_stride", "column_stride", "heads", "loose", "length"]


@Kernel
@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["mask"])
def list_steps(
    mask: tl.tensor,
    sample_stride: tl.tensor,
    head_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    own_side: tl.tuple,
    other_side: tl.tuple,
    lists: tl.tensor,
    heads: tl.tensor,
    loose: tl.tensor,
    length: tl.tensor,
    RAGGED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the list of one run."""
    index = tl.program_id(0).to(tl.int64)
    pair, run = index // count_runs(own_side), index % count_runs(own_side)
    sample, head = pair // heads, pair % heads
    _, own_origins, _, _, own_runs = of_sample(own_side, sample)
    _, origins, _, counts, runs = of_sample(other_side, sample)
    choices = mask + sample * sample_stride + head * head_stride, row_stride, column_stride
    lists += index * length
    own = tl.load(own_origins + run * PIECES + tl.arange(0, PIECES if RAGGED else 1), mask=run < own_runs, other=0)
    boxes = tl.load(counts)
    taken, pieces = _list_boxes(lists, choices, own, origins, boxes, BLOCK), 0
    if RAGGED:
        pieces = _list_pieces(lists + HEADER + runs, choices, own, origins, boxes * PIECES, tl.load(counts + 1), BLOCK)
    tl.store(lists + STEPS_AT, taken + pieces // PIECES)
    tl.store(lists + PIECES_AT, pieces)
