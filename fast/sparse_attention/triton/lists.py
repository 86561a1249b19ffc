"""From each row of a mask to a list of the work in it.

A run is the COLUMNS slots that one step of a kernel could take. It is whole if its tokens fill a box of the video in
raster order, so that the copy engine can fetch it. The other runs are cut into pieces of PIECE slots, and a step takes
as many as fit, from any blocks. So padding costs little.

A list is the number of its whole runs, the number of its pieces, the first token of each whole run, and then for each
piece its number, with its count of tokens in the lowest byte.
"""

import triton
import triton.language as tl

from twinops.fast.common.launching import Kernel

_WHOLE = tl.constexpr(-1)
_SIZES = ["sample_stride", "head_stride", "row_stride", "column_stride", "heads", "rows", "runs", "length"]


@triton.jit
def box_pattern(strides: tl.tuple, BOX: tl.constexpr) -> tl.tensor:
    """The tokens of a box of (frames, rows, columns), less its first."""
    slot = tl.arange(0, BOX[0] * BOX[1] * BOX[2])
    return slot // (BOX[1] * BOX[2]) * strides[0] + slot // BOX[2] % BOX[1] * strides[1] + slot % BOX[2]


@Kernel
@triton.jit(do_not_specialize=["frame_stride", "line_stride"])
def measure_runs(
    slots: tl.tensor,
    fills: tl.tensor,
    repeating: tl.tensor,
    frame_stride: tl.tensor,
    line_stride: tl.tensor,
    BOX: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The tokens in each run, or _WHOLE; and the slot table, with a run's first token in its empty slots."""
    run = slots + tl.program_id(0).to(tl.int64) * COLUMNS
    token = tl.load(run + tl.arange(0, COLUMNS))
    fill = tl.sum((token >= 0).to(tl.int32))
    if BOX is not None:
        in_place = (token >= 0) & (token == tl.load(run) + box_pattern((frame_stride, line_stride), BOX))
        fill = tl.where(tl.sum(in_place.to(tl.int32)) == COLUMNS, _WHOLE, fill)
    tl.store(fills + tl.program_id(0), fill)
    at = repeating + tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    tl.store(at, tl.where(token >= 0, token, tl.load(run)))


@triton.jit
def _chosen_fills(
    mask: tl.tensor, stride: tl.tensor, fills: tl.tensor, run: tl.tensor, runs: tl.tensor, IN_A_BLOCK: tl.constexpr
) -> tl.tensor:
    is_chosen = tl.load(mask + (run // IN_A_BLOCK).to(tl.int64) * stride, mask=run < runs, other=0) != 0
    return tl.where(is_chosen, tl.load(fills + run, mask=run < runs, other=0), 0)


@Kernel
@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["mask"])
def list_work(
    mask: tl.tensor,
    sample_stride: tl.tensor,
    head_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    row_slots: tl.tuple,
    column_slots: tl.tuple,
    fills: tl.tensor,
    lists: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    runs: tl.tensor,
    length: tl.tensor,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PIECE: tl.constexpr,
    BOXED: tl.constexpr,
    LOOSE: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64)
    sample, head, row = place // rows // heads, place // rows % heads, place % rows
    mask += sample * sample_stride + head * head_stride + row * row_stride
    fills += sample * (column_slots[1] // COLUMNS)
    lists += place * length
    # A block's tokens come first, so a first slot tells whether there are any.
    runs = tl.where(tl.load(row_slots[0] + sample * row_slots[1] + row * SLOTS) >= 0, runs, 0)
    whole, pieces = 0, 0
    if BOXED:
        for first in range(0, runs, AT_ONCE):
            run = first + tl.arange(0, AT_ONCE)
            kept = _chosen_fills(mask, column_stride, fills, run, runs, SLOTS // COLUMNS) == _WHOLE
            token = tl.load(column_slots[0] + sample * column_slots[1] + run * COLUMNS, mask=kept)
            tl.store(lists + 1 + whole + tl.cumsum(kept.to(tl.int32), 0), token, mask=kept)
            whole += tl.sum(kept.to(tl.int32))
    if LOOSE:
        for first in range(0, runs, AT_ONCE):
            run = first + tl.arange(0, AT_ONCE)
            fill = tl.maximum(_chosen_fills(mask, column_stride, fills, run, runs, SLOTS // COLUMNS), 0)
            count = tl.cdiv(fill, PIECE)
            at = lists + 2 + whole + pieces + (tl.cumsum(count, 0) - count)
            for part in tl.static_range(COLUMNS // PIECE):
                entry = ((run * (COLUMNS // PIECE) + part) << 8) + tl.minimum(fill - part * PIECE, PIECE)
                tl.store(at + part, entry, mask=part < count)
            pieces += tl.sum(count)
    tl.store(lists, whole)
    tl.store(lists + 1, pieces)
