"""Finding a program's place, and reading and writing the rows of its tokens.

A strided tensor reaches a kernel as the tuple of its address and its first three strides.

From each row of a mask to a list of the work in it.

A run is the COLUMNS slots that one step of a kernel could take. It is whole if its tokens fill a box of the video in
raster order, so that the copy engine can fetch it. The other runs are cut into pieces of PIECE slots, and a step takes
as many as fit, from any blocks. So padding costs little.

A list is the number of its whole runs, the number of its pieces, the first token of each whole run, and then for each
piece its number, with its count of tokens in the lowest byte.

A kernel's walk along its list: first the whole runs, and then the loose pieces.

A walk reads its list ahead, so that the compiler can load the next tiles while it multiplies these. A column with
no token repeats another of its step, and its weight is then set to zero. That is cheaper than a mask on every load.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from twinops.fast.common.launching import Kernel, dense


def with_strides(x: Tensor) -> tuple:
    """An axis of size 1 gets a stride of 0, and so broadcasts."""
    return x, *(0 if size == 1 else stride for size, stride in zip(x.shape[:3], x.stride(), strict=False))


def by_token(x: Tensor) -> tuple:
    """x [B, T, H, D]. It is copied if its layout would select another build of a kernel than a contiguous one's."""
    aligned = all(number % 16 == 0 for number in (*with_strides(x)[1:], x.shape[3], x.data_ptr()))
    near = x.shape[1] * x.stride(1) < 2**36 and x.shape[2] * x.stride(2) < 2**31
    return with_strides(x if aligned and near and x.stride(3) == 1 else dense(x))


def in_boxes(strided: tuple, box: Sequence[int], strides: Sequence[int]) -> TensorDescriptor:
    """For the copy engine: [sample, a box's frame, its row, token, channel]. `strides` are the grid's, in tokens."""
    x, sample, token, head = strided
    shape = [x.shape[0], *box[:2], x.shape[1], (x.shape[2] - 1) * head + x.shape[3]]
    return TensorDescriptor(x, shape, [sample, *(n * token for n in strides), token, 1], [1, *box, x.shape[3]])


@triton.jit
def locate(order: tl.tensor, heads: tl.tensor, blocks: tl.tensor, PARTS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's sample, head, block and part of it. With no order, the last go first, since text takes longest."""
    if order is None:
        place = tl.num_programs(0) - 1 - tl.program_id(0)
    else:
        place = tl.load(order + tl.program_id(0) // PARTS).to(tl.int32) * PARTS + tl.program_id(0) % PARTS
    pair = place // PARTS // blocks
    return (pair // heads).to(tl.int64), (pair % heads).to(tl.int64), place // PARTS % blocks, place % PARTS


@triton.jit
def head_of(x: tl.tuple, sample: tl.tensor, head: tl.tensor) -> tl.tensor:
    return x[0] + sample * x[1] + head * x[3]


@triton.jit
def gather(
    base: tl.tensor, stride: tl.tensor, token: tl.tensor, D: tl.constexpr, WIDTH: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tensor:
    """[tokens, WIDTH], with zeros for an empty slot and beyond column D."""
    column = tl.arange(0, WIDTH)[None, :]
    if D % 16 == 0:  # counted in runs of 16, an offset fits in 32 bits, which saves three instructions a load
        at = (base + column) + (token * (stride // 16)).to(tl.uint32).to(tl.int64)[:, None] * 16
    else:
        at = (base + column) + token.to(tl.int64)[:, None] * stride
    if D < WIDTH:
        tile = tl.load(at, mask=(token[:, None] >= 0) & (column < D), other=0.0)
    elif RAGGED:
        tile = tl.load(at, mask=token[:, None] >= 0, other=0.0)
    else:
        tile = tl.load(at)
    return tile


@triton.jit
def in_registers(tile: tl.tensor) -> tl.tensor:
    """The same tile, as the result of a product. Triton keeps such an operand in registers, not in shared memory."""
    nothing = tl.zeros((tile.shape[0], 16), tile.dtype), tl.zeros((16, tile.shape[1]), tile.dtype)
    return tl.dot(*nothing, tile.to(tl.float32)).to(tile.dtype)


@triton.jit
def scatter(base: tl.tensor, stride: tl.tensor, token: tl.tensor, tile: tl.tensor, D: tl.constexpr) -> None:
    column = tl.arange(0, tile.shape[1])[None, :]
    at = base + token.to(tl.int64)[:, None] * stride + column
    tl.store(at, tile.to(base.dtype.element_ty), mask=(token[:, None] >= 0) & (column < D))


@triton.jit
def block_vector(vectors: tl.tensor, block: tl.tensor, D: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """[1, WIDTH] from [B * H * blocks, D]."""
    column = tl.arange(0, WIDTH)[None, :]
    return tl.load(vectors + block * D + column, mask=column < D, other=0.0)


@triton.jit
def gated_coarse(
    gate: tl.tuple,
    coarse: tl.tensor,
    sample: tl.tensor,
    head: tl.tensor,
    block: tl.tensor,
    token: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    added = block_vector(coarse, block, D, WIDTH)
    if gate is not None:
        added *= gather(head_of(gate, sample, head), gate[2], token, D, WIDTH, True).to(tl.float32)
    return added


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


@triton.jit
def list_of(lists: tl.tuple, sample: tl.tensor, head: tl.tensor, block: tl.tensor) -> tl.tensor:
    return lists[0] + sample * lists[1] + head * lists[2] + block.to(tl.int64) * lists[3]


@triton.jit
def _entries(listed: tl.tensor, count: tl.tensor, step: tl.tensor, EACH: tl.constexpr) -> tl.tuple:
    """Beyond the list, its last entry comes again. As a piece, it then has no tokens."""
    entries = ()  # type: tl.tuple
    for part in tl.static_range(EACH):
        entry = tl.load(listed + tl.minimum(step * EACH + part, count - 1), mask=count > 0, other=0)
        entries += (entry if part == 0 else tl.where(step * EACH + part < count, entry, entry & ~255),)
    return entries


@triton.jit
def _is_real(counts: tl.tensor, PIECE: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, COLUMNS)
    return column % PIECE < (counts >> column // PIECE * 8) & 255


@triton.jit
def _look_up(table: tl.tensor, entries: tl.tuple, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """(each column's token, the pieces' counts in a byte each)"""
    PIECE: tl.constexpr = COLUMNS // len(entries)
    column = tl.arange(0, COLUMNS)
    piece, counts = entries[0] >> 8, 0
    for part in tl.static_range(len(entries)):
        piece = tl.where(column // PIECE == part, entries[part] >> 8, piece)
        counts |= (entries[part] & 255) << 8 * part
    return tl.load(table + (piece * PIECE + column % PIECE)), counts


@triton.jit
def start_walk(
    listed: tl.tensor, table: tl.tensor, LOOSE: tl.constexpr, PIECE: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tuple, tl.tuple]:
    """(the number of steps, what stays the same, what is read ahead)"""
    EACH: tl.constexpr = COLUMNS // PIECE if LOOSE else 1
    count, first = tl.load(listed + LOOSE), listed + 2 + (tl.load(listed) if LOOSE else 0)
    ahead = _entries(first, count, 0, EACH)
    if LOOSE:
        ahead = _look_up(table, ahead, COLUMNS), _entries(first, count, 1, EACH)
    return tl.cdiv(count, EACH), (first, count, table), ahead


@triton.jit
def take_step(
    walk: tl.tuple, ahead: tl.tuple, step: tl.tensor, LOOSE: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tuple]:
    """(a whole run's first token, or each column's token; whether each column has one; what is read ahead)"""
    first, count, table = walk
    if LOOSE:
        token, counts, coming = ahead[0][0], ahead[0][1], ahead[1]
        is_real = _is_real(counts, COLUMNS // len(coming), COLUMNS)  # `token >= 0` would need a second layout of it
        ahead = _look_up(table, coming, COLUMNS), _entries(first, count, step + 2, len(coming))
    else:
        token, is_real, ahead = ahead[0], True, _entries(first, count, step + 1, 1)
    return token, is_real, ahead


@triton.jit
def fetch(
    x: tl.tuple,
    boxes: tl.tensor_descriptor,
    sample: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """[COLUMNS, WIDTH]: the rows of a step."""
    if len(token.shape) == 0:
        tile = boxes.load([sample.to(tl.int32), 0, 0, token, (head * x[3]).to(tl.int32)]).reshape(COLUMNS, WIDTH)
    else:
        tile = gather(head_of(x, sample, head), x[2], token, D, WIDTH, False)
    return tile
