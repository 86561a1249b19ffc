"""How the attention kernels find their tokens: strided rows, the list of work for a mask's row, and the loop on it.

A strided tensor reaches a kernel as the tuple of its pointer and its first three strides.

A run is the BLOCK_N slots that one step of a kernel could take. If its tokens fill a box of the video in raster order,
TMA loads it. The other runs are split into pieces of PIECE slots, and a step gathers as many as fit, from any blocks.
So padding costs little. A list is

    [number of TMA runs, number of pieces, the first token of each TMA run ..., (index << 8) + tokens of each piece ...]

A kernel loops over the TMA runs, and then over the pieces. It prefetches its list, so that the compiler can load the
next tiles during the matmuls on these. A column with no token repeats another of its step, and its weight is then set
to zero, which is cheaper than a mask on every load.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from twinops.fast.common.launching import Kernel, aligned


def with_strides(x: Tensor) -> tuple:
    """Return x and its first three strides. An axis of size 1 gets a stride of 0, and so broadcasts."""
    shape, strides = x.shape, x.stride()
    return x, strides[0] * (shape[0] != 1), strides[1] * (shape[1] != 1), strides[2] * (shape[2] != 1)


def by_token(x: Tensor) -> tuple:
    """Return x [B, T, H, D] with its strides, copied if its layout would select another build than a contiguous one."""
    is_aligned = all(number % 16 == 0 for number in (*with_strides(x)[1:], x.shape[3], x.data_ptr()))
    near = x.shape[1] * x.stride(1) < 2**36 and x.shape[2] * x.stride(2) < 2**31
    return with_strides(x if is_aligned and near and x.stride(3) == 1 else aligned(x))


def as_boxes(strided: tuple, box: Sequence[int], strides: Sequence[int]) -> tuple[Tensor, list, list, list]:
    """Describe x to TMA as [sample, a box's frame, its row, token, channel]. `strides` are the grid's, in tokens."""
    x, sample, token, head = strided
    shape = [x.shape[0], *box[:2], x.shape[1], (x.shape[2] - 1) * head + x.shape[3]]
    return x, shape, [sample, *(n * token for n in strides), token, 1], [1, *box, x.shape[3]]


@triton.jit
def locate(order: tl.tensor, heads: tl.tensor, blocks: tl.tensor, PARTS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return this program's (sample, head, block, part of it). With no order the last go first: text takes longest."""
    if order is None:
        index = tl.num_programs(0) - 1 - tl.program_id(0)
    else:
        index = tl.load(order + tl.program_id(0) // PARTS).to(tl.int32) * PARTS + tl.program_id(0) % PARTS
    pair = index // PARTS // blocks
    return (pair // heads).to(tl.int64), (pair % heads).to(tl.int64), index // PARTS % blocks, index % PARTS


@triton.jit
def head_of(x: tl.tuple, sample: tl.tensor, head: tl.tensor) -> tl.tensor:
    return x[0] + sample * x[1] + head * x[3]


@triton.jit
def gather(
    base: tl.tensor, stride: tl.tensor, token: tl.tensor, D: tl.constexpr, BLOCK_D: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tensor:
    """Load [tokens, BLOCK_D], with zeros for an empty slot and beyond column D."""
    column = tl.arange(0, BLOCK_D)[None, :]
    if D % 16 == 0:  # in units of 16, an offset fits in 32 bits, which saves three instructions a load
        at = (base + column) + (token * (stride // 16)).to(tl.uint32).to(tl.int64)[:, None] * 16
    else:
        at = (base + column) + token.to(tl.int64)[:, None] * stride
    if D < BLOCK_D:
        tile = tl.load(at, mask=(token[:, None] >= 0) & (column < D), other=0.0)
    elif RAGGED:
        tile = tl.load(at, mask=token[:, None] >= 0, other=0.0)
    else:
        tile = tl.load(at)
    return tile


@triton.jit
def in_registers(tile: tl.tensor) -> tl.tensor:
    """Return the tile as the result of a matmul. Triton keeps such an operand in registers, not in shared memory."""
    nothing = tl.zeros((tile.shape[0], 16), tile.dtype), tl.zeros((16, tile.shape[1]), tile.dtype)
    return tl.dot(*nothing, tile.to(tl.float32)).to(tile.dtype)


@triton.jit
def scatter(base: tl.tensor, stride: tl.tensor, token: tl.tensor, tile: tl.tensor, D: tl.constexpr) -> None:
    """Store a tile's rows at their tokens, leaving out empty slots."""
    column = tl.arange(0, tile.shape[1])[None, :]
    at = base + token.to(tl.int64)[:, None] * stride + column
    tl.store(at, tile.to(base.dtype.element_ty), mask=(token[:, None] >= 0) & (column < D))


@triton.jit
def block_vector(vectors: tl.tensor, block: tl.tensor, D: tl.constexpr, BLOCK_D: tl.constexpr) -> tl.tensor:
    """Load [1, BLOCK_D] from [B * H * blocks, D]."""
    column = tl.arange(0, BLOCK_D)[None, :]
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
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """Return gate * coarse for these tokens of a block."""
    added = block_vector(coarse, block, D, BLOCK_D)
    if gate is not None:
        added *= gather(head_of(gate, sample, head), gate[2], token, D, BLOCK_D, True).to(tl.float32)
    return added


TMA_RUN = tl.constexpr(-1)
_SIZES = ["sample_stride", "head_stride", "row_stride", "column_stride", "heads", "rows", "runs", "length"]


@triton.jit
def box_pattern(strides: tl.tuple, BOX: tl.constexpr) -> tl.tensor:
    """Return the offsets of the tokens in a box of (frames, rows, columns) from its first."""
    slot = tl.arange(0, BOX[0] * BOX[1] * BOX[2])
    return slot // (BOX[1] * BOX[2]) * strides[0] + slot // BOX[2] % BOX[1] * strides[1] + slot % BOX[2]


@Kernel
@triton.jit(do_not_specialize=["frame_stride", "line_stride"])
def measure_runs(
    slots: tl.tensor,
    run_sizes: tl.tensor,
    padded_slots: tl.tensor,
    frame_stride: tl.tensor,
    line_stride: tl.tensor,
    BOX: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Write each run's count of tokens, or TMA_RUN; and the slot table with a run's first token in its empty slots."""
    run = slots + tl.program_id(0).to(tl.int64) * BLOCK_N
    token = tl.load(run + tl.arange(0, BLOCK_N))
    size = tl.sum((token >= 0).to(tl.int32))
    if BOX is not None:
        in_place = (token >= 0) & (token == tl.load(run) + box_pattern((frame_stride, line_stride), BOX))
        size = tl.where(tl.sum(in_place.to(tl.int32)) == BLOCK_N, TMA_RUN, size)
    tl.store(run_sizes + tl.program_id(0), size)
    at = padded_slots + tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    tl.store(at, tl.where(token >= 0, token, tl.load(run)))


@triton.jit
def _chosen_sizes(
    mask: tl.tensor, stride: tl.tensor, run_sizes: tl.tensor, run: tl.tensor, runs: tl.tensor, IN_A_BLOCK: tl.constexpr
) -> tl.tensor:
    """Return the size of each run, or 0 where the mask leaves its block out."""
    is_chosen = tl.load(mask + (run // IN_A_BLOCK).to(tl.int64) * stride, mask=run < runs, other=0) != 0
    return tl.where(is_chosen, tl.load(run_sizes + run, mask=run < runs, other=0), 0)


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
    run_sizes: tl.tensor,
    lists: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    runs: tl.tensor,
    length: tl.tensor,
    SLOTS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PIECE: tl.constexpr,
    TMA: tl.constexpr,
    GATHER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the list of one row of the mask."""
    index = tl.program_id(0).to(tl.int64)
    sample, head, row = index // rows // heads, index // rows % heads, index % rows
    mask += sample * sample_stride + head * head_stride + row * row_stride
    run_sizes += sample * (column_slots[1] // BLOCK_N)
    lists += index * length
    # A block's tokens come first, so a first slot tells whether there are any.
    runs = tl.where(tl.load(row_slots[0] + sample * row_slots[1] + row * SLOTS) >= 0, runs, 0)
    tma_runs, pieces = 0, 0
    if TMA:
        for first in range(0, runs, BLOCK):
            run = first + tl.arange(0, BLOCK)
            kept = _chosen_sizes(mask, column_stride, run_sizes, run, runs, SLOTS // BLOCK_N) == TMA_RUN
            token = tl.load(column_slots[0] + sample * column_slots[1] + run * BLOCK_N, mask=kept)
            tl.store(lists + 1 + tma_runs + tl.cumsum(kept.to(tl.int32), 0), token, mask=kept)
            tma_runs += tl.sum(kept.to(tl.int32))
    if GATHER:
        for first in range(0, runs, BLOCK):
            run = first + tl.arange(0, BLOCK)
            size = tl.maximum(_chosen_sizes(mask, column_stride, run_sizes, run, runs, SLOTS // BLOCK_N), 0)
            count = tl.cdiv(size, PIECE)
            at = lists + 2 + tma_runs + pieces + (tl.cumsum(count, 0) - count)
            for part in tl.static_range(BLOCK_N // PIECE):
                entry = ((run * (BLOCK_N // PIECE) + part) << 8) + tl.minimum(size - part * PIECE, PIECE)
                tl.store(at + part, entry, mask=part < count)
            pieces += tl.sum(count)
    tl.store(lists, tma_runs)
    tl.store(lists + 1, pieces)


@triton.jit
def list_of(lists: tl.tuple, sample: tl.tensor, head: tl.tensor, block: tl.tensor) -> tl.tensor:
    """Return the pointer to a block's list."""
    return lists[0] + sample * lists[1] + head * lists[2] + block.to(tl.int64) * lists[3]


@triton.jit
def _entries(listed: tl.tensor, count: tl.tensor, step: tl.tensor, EACH: tl.constexpr) -> tl.tuple:
    """Load a step's entries. Beyond the list its last entry comes again, which as a piece has no tokens."""
    entries = ()  # type: tl.tuple
    for part in tl.static_range(EACH):
        entry = tl.load(listed + tl.minimum(step * EACH + part, count - 1), mask=count > 0, other=0)
        entries += (entry if part == 0 else tl.where(step * EACH + part < count, entry, entry & ~255),)
    return entries


@triton.jit
def _is_real(counts: tl.tensor, PIECE: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Return whether each column has a token, from the pieces' counts."""
    column = tl.arange(0, BLOCK_N)
    return column % PIECE < (counts >> column // PIECE * 8) & 255


@triton.jit
def _lookup_tokens(table: tl.tensor, entries: tl.tuple, BLOCK_N: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return each column's token, and the pieces' counts in a byte each."""
    PIECE: tl.constexpr = BLOCK_N // len(entries)
    column = tl.arange(0, BLOCK_N)
    piece, counts = entries[0] >> 8, 0
    for part in tl.static_range(len(entries)):
        piece = tl.where(column // PIECE == part, entries[part] >> 8, piece)
        counts |= (entries[part] & 255) << 8 * part
    return tl.load(table + (piece * PIECE + column % PIECE)), counts


@triton.jit
def start_loop(
    listed: tl.tensor, table: tl.tensor, GATHER: tl.constexpr, PIECE: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tuple, tl.tuple]:
    """Return (the number of steps, the loop's invariants, what is prefetched)."""
    EACH: tl.constexpr = BLOCK_N // PIECE if GATHER else 1
    count, first = tl.load(listed + GATHER), listed + 2 + (tl.load(listed) if GATHER else 0)
    prefetched = _entries(first, count, 0, EACH)
    if GATHER:
        prefetched = _lookup_tokens(table, prefetched, BLOCK_N), _entries(first, count, 1, EACH)
    return tl.cdiv(count, EACH), (first, count, table), prefetched


@triton.jit
def next_step(
    loop: tl.tuple, prefetched: tl.tuple, step: tl.tensor, GATHER: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tuple]:
    """Return (a TMA run's first token, or each column's token; whether each column has one; what is prefetched)."""
    first, count, table = loop
    if GATHER:
        token, counts, next_entries = prefetched[0][0], prefetched[0][1], prefetched[1]
        # `token >= 0` would need a second layout of it.
        is_real = _is_real(counts, BLOCK_N // len(next_entries), BLOCK_N)
        prefetched = _lookup_tokens(table, next_entries, BLOCK_N), _entries(first, count, step + 2, len(next_entries))
    else:
        token, is_real, prefetched = prefetched[0], True, _entries(first, count, step + 1, 1)
    return token, is_real, prefetched


@triton.jit
def load_step(
    x: tl.tuple,
    tma: tl.tensor_descriptor,
    sample: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Load the [BLOCK_N, BLOCK_D] rows of a step, by TMA if `token` is a scalar."""
    if len(token.shape) == 0:
        tile = tma.load([sample.to(tl.int32), 0, 0, token, (head * x[3]).to(tl.int32)]).reshape(BLOCK_N, BLOCK_D)
    else:
        tile = gather(head_of(x, sample, head), x[2], token, D, BLOCK_D, False)
    return tile
