"""From each row of a mask to its count and the list of its blocks, in rising order."""

import triton
import triton.language as tl

_SIZES = ["sample_stride", "head_stride", "row_stride", "column_stride", "heads", "rows", "columns", "length"]


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["mask"])
def list_blocks(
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
    columns: tl.tensor,
    length: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64)
    sample, head, row = place // rows // heads, place // rows % heads, place % rows
    mask += sample * sample_stride + head * head_stride + row * row_stride
    lists += place * length
    # A block's tokens come first, so its first slot tells whether it has any.
    has_tokens = tl.load(row_slots[0] + sample * row_slots[1] + row * row_slots[2]) >= 0
    count = 0
    for first in range(0, columns, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        inside, wide = (column < columns) & has_tokens, column.to(tl.int64)
        token = tl.load(column_slots[0] + sample * column_slots[1] + wide * column_slots[2], mask=inside, other=-1)
        kept = ((tl.load(mask + wide * column_stride, mask=inside, other=0) != 0) & (token >= 0)).to(tl.int32)
        tl.store(lists + count + tl.cumsum(kept, 0), column, mask=kept != 0)
        count += tl.sum(kept)
    tl.store(lists, count)
