"""Triton code that several ops share: tile loads and stores, matmul, a deterministic sum, and packed sequences.

The scan splits each sequence into chunks, and gives each chunk a slot in its buffers. Sequence n starts at slot
cu_seqlens[n] // CHUNK + n. That leaves room for all its chunks, needs no table, and bounds the slots by T // CHUNK + N,
so the host never reads `cu_seqlens`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinops.fast.common.launching import Kernel, ceil_div

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def load_tile(
    base: tl.tensor, stride: tl.tensor, rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Load [ROWS, COLUMNS] from `base`, with zeros beyond the first `rows` and `columns`."""
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return tl.load(base + (row * stride + column), mask=(row < rows) & (column < columns), other=0.0)


@triton.jit
def store_tile(base: tl.tensor, stride: tl.tensor, rows: tl.tensor, columns: tl.tensor, tile: tl.tensor) -> None:
    """Store the first `rows` and `columns` of a tile at `base`."""
    row, column = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    tl.store(base + (row * stride + column), tile.to(base.dtype.element_ty), mask=(row < rows) & (column < columns))


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, acc: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return acc + a @ b, with operands in DTYPE. Three TF32 matmuls stand in for one in fp32."""
    if tl.float32 == DTYPE:
        acc = tl.dot(a.to(DTYPE), b.to(DTYPE), acc, input_precision="tf32x3")
    else:
        acc = tl.dot(a.to(DTYPE), b.to(DTYPE), acc)
    return acc


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Return the sigmoid. `tl.sigmoid` spends three more instructions on subnormals, which adding 1 then loses."""
    return 1.0 / (1.0 + tl.exp2(x * -LOG2_E))


@triton.jit
def silu_slope(x: tl.tensor) -> tl.tensor:
    """Return the derivative of SiLU."""
    s = sigmoid(x)
    return s * (1.0 + x * (1.0 - s))


@Kernel
@triton.jit(do_not_specialize=["rows"])
def _sum_rows(
    partial: tl.tensor, total: tl.tensor, rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    first = tl.program_id(0) * COLUMNS
    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    partial += first
    for row in tl.range(0, rows, ROWS):
        acc += load_tile(partial, width, rows - row, width - first, ROWS, COLUMNS)
        partial += ROWS * width
    column = first + tl.arange(0, COLUMNS)
    tl.store(total + column, tl.sum(acc, 0).to(total.dtype.element_ty), mask=column < width)


def sum_partials(partial: Tensor, dtype: torch.dtype) -> Tensor:
    """Sum fp32 [programs, width] over programs, in a fixed order, so that results repeat bit for bit."""
    rows, width = partial.shape
    total = partial.new_empty(width, dtype=dtype)
    _sum_rows[(ceil_div(width, 16),)](partial, total, rows, width, ROWS=512, COLUMNS=16, num_warps=8)
    return total


_LOCATE_BLOCK = 256


@Kernel
@triton.jit(debug=True, do_not_specialize=["segments", "tokens"])
def _check_and_locate(
    cu_seqlens: tl.tensor,
    positions: tl.tensor,
    order: tl.tensor,
    segments: tl.tensor,
    tokens: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Assert that `cu_seqlens` is in order, and write `positions` or `order`, whichever is given."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    start = tl.load(cu_seqlens + index, mask=index < segments, other=0)
    end = tl.load(cu_seqlens + index + 1, mask=index < segments, other=0)
    tl.device_assert(
        (start >= 0) & (start <= end) & (end <= tokens),
        "cu_seqlens must not decrease, and must lie between 0 and the number of tokens",
    )
    if order is not None:
        rank = tl.zeros((BLOCK,), tl.int32)
        for first in range(0, segments, 32):
            other = first + tl.arange(0, 32)[:, None]
            exists = other < segments
            length = tl.load(cu_seqlens + other + 1, mask=exists, other=0) - tl.load(
                cu_seqlens + other, mask=exists, other=0
            )
            longer = (length > (end - start)[None, :]) | ((length == (end - start)[None, :]) & (other < index[None, :]))
            rank += tl.sum((longer & exists).to(tl.int32), 0)
        tl.store(order + rank, index, mask=index < segments)
    if positions is not None:
        # Binary search for the last segment that starts at or before each token.
        low = tl.zeros((BLOCK,), tl.int32)
        remaining = segments
        while remaining > 1:
            half = remaining // 2
            low = tl.where(tl.load(cu_seqlens + low + half) <= index, low + half, low)
            remaining -= half
        position = index - tl.load(cu_seqlens + low)
        inside = (position >= 0) & (index < tl.load(cu_seqlens + segments))
        tl.store(positions + index, tl.where(inside, position, -1).to(tl.int32), mask=index < tokens)


def longest_first(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """Check `cu_seqlens`, and return the segments by falling length: a long one that starts late stalls the GPU."""
    segments = cu_seqlens.shape[0] - 1
    order = cu_seqlens.new_empty(segments, dtype=torch.int32)
    _check_and_locate[(ceil_div(segments, _LOCATE_BLOCK),)](
        cu_seqlens, positions=None, order=order, segments=segments, tokens=tokens, BLOCK=_LOCATE_BLOCK
    )
    return order


def segment_positions(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """Check `cu_seqlens`, and return each token's position in its segment, or -1 for a token in none."""
    segments = cu_seqlens.shape[0] - 1
    positions = cu_seqlens.new_empty(tokens, dtype=torch.int32)
    _check_and_locate[(ceil_div(max(segments, tokens), _LOCATE_BLOCK),)](
        cu_seqlens, positions, order=None, segments=segments, tokens=tokens, BLOCK=_LOCATE_BLOCK
    )
    return positions


@triton.jit
def sequence_span(
    cu_seqlens: tl.tensor, sequence: tl.tensor, tokens: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a sequence's first row (64-bit), its length and its first slot (64-bit)."""
    if cu_seqlens is None:
        start = sequence.to(tl.int64) * tokens
        length = tokens
        slot = sequence.to(tl.int64) * tl.cdiv(tokens, CHUNK)
    else:
        start = tl.load(cu_seqlens + sequence).to(tl.int64)
        length = (tl.load(cu_seqlens + sequence + 1) - start).to(tl.int32)
        slot = start // CHUNK + sequence
    return start, length, slot


@triton.jit
def sequence_at(cu_seqlens: tl.tensor, row: tl.tensor, sequences: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Return the last sequence that starts at or before a row, or else the first."""
    if cu_seqlens is None:
        sequence = (row // tokens).to(tl.int32)
    else:
        sequence = sequences * 0
        remaining = sequences
        while remaining > 1:
            half = remaining // 2
            sequence = tl.where(tl.load(cu_seqlens + sequence + half) <= row, sequence + half, sequence)
            remaining -= half
    return sequence


@triton.jit
def chunk_span(
    cu_seqlens: tl.tensor, slot: tl.tensor, sequences: tl.tensor, tokens: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the first row (64-bit) and the length of the chunk in a slot. An unused slot's length is at most 0."""
    if cu_seqlens is None:
        sequence = slot // tl.cdiv(tokens, CHUNK)
    else:
        sequence = slot * 0
        remaining = sequences
        while remaining > 1:
            half = remaining // 2
            middle = sequence + half
            sequence = tl.where(tl.load(cu_seqlens + middle) // CHUNK + middle <= slot, middle, sequence)
            remaining -= half
    start, length, first_slot = sequence_span(cu_seqlens, sequence, tokens, CHUNK)
    done = (slot - first_slot).to(tl.int32) * CHUNK
    return start + done, tl.where(done < 0, 0, tl.minimum(length - done, CHUNK))


@triton.jit
def zero_padding(
    x: tl.tensor,
    cu_seqlens: tl.tensor,
    slot: tl.tensor,
    head: tl.tensor,
    heads: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """In x [T, heads, WIDTH], zero the tokens in no segment among the CHUNK rows from slot * CHUNK on."""
    first, last = tl.load(cu_seqlens), tl.load(cu_seqlens + sequences)
    start = slot.to(tl.int64) * CHUNK
    if (start < tokens) & ((start < first) | (start + CHUNK > last)):
        row = start + tl.arange(0, CHUNK)[:, None]
        is_padding = (row < tokens) & ((row < first) | (row >= last))
        for block in range(0, WIDTH, 16):
            column = block + tl.arange(0, 16)[None, :]
            tl.store(x + (row * heads + head) * WIDTH + column, 0.0, mask=is_padding & (column < WIDTH))


@triton.jit
def locate_block(program: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return a program's number down (64-bit) and its first column, where programs go across a matrix first."""
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    return (program // across).to(tl.int64), program % across * COLUMNS
