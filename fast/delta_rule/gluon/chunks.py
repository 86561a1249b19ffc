"""What the scan's Gluon kernels share: a program's piece, and a chunk's factors and triangles in shared memory.

They are stored in global memory as ../triton/chunks.py lays them out, so either backend can read the other's.
"""

from typing import NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from twinops.fast.common.hopper import COLUMNS, COPY, MMA, ROWS, TILE, Shared, async_load, positions
from twinops.fast.delta_rule.triton.chunks import A_RESIDUAL, FACTORS, HIGH, LOW, A, P
from twinops.fast.delta_rule.triton.scans import locate_piece

SIZES = ["sequences", "tokens", "piece_len", "boundaries", "heads", "group"]
WIDTH = gl.constexpr(128)  # of keys and values
PARTS = gl.constexpr(3)
_TRIANGLE = gl.constexpr(64 * 72 // 2)
_ALL_FACTORS = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))


class Piece(NamedTuple):
    """One value head of a run of chunks. `before` and `after` are the boundaries at its ends, or -1."""

    sequence: gl.tensor
    row: gl.tensor
    length: gl.tensor
    slot: gl.tensor
    before: gl.tensor
    after: gl.tensor
    head: gl.tensor
    heads: gl.tensor
    key_column: gl.tensor


@gluon.jit
def own_piece(
    program: gl.tensor,
    cu_seqlens: gl.tensor,
    order: gl.tensor,
    split: gl.tuple,
    heads: gl.tensor,
    group: gl.tensor,
    ENDS_AT_BOUNDARY: gl.constexpr,
) -> Piece:
    index, head = program // heads, program % heads
    sequence, row, length, slot, before, after = locate_piece(cu_seqlens, order, split, index, ENDS_AT_BOUNDARY, TILE)
    return Piece(sequence, row, length, slot, before, after, head, heads, head // group * WIDTH)


@gluon.jit
def chunk_rows(piece: Piece, chunk: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Return a chunk's first row, and how many of the piece's rows start there."""
    return piece.row + chunk * TILE, piece.length - chunk * TILE


@gluon.jit
def block_of(piece: Piece, chunk: gl.tensor) -> gl.tensor:
    """Return the index of a chunk's (slot, head) pair."""
    return (piece.slot + chunk) * piece.heads + piece.head


@gluon.jit
def _state_pointers(states: gl.tensor, index: gl.tensor, piece: Piece, value_half: gl.tensor) -> gl.tensor:
    """Return pointers to the left tile of 64 rows of S^T, in fp32 [N, HV, K, V]. The right one is 64 keys on."""
    value, key = positions()
    return (
        states
        + ((index.to(gl.int64) * piece.heads + piece.head) * (WIDTH * WIDTH) + value_half * TILE)
        + (key * WIDTH + value)
    )


@gluon.jit
def add_state(
    state: gl.tuple, states: gl.tensor, index: gl.tensor, piece: Piece, value_half: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    """Add 64 rows of the transpose of states[index], unless the index is negative."""
    left, right = state
    if index >= 0:
        at = _state_pointers(states, index, piece, value_half)
        left += gl.load(at).to(gl.float32)
        right += gl.load(at + TILE * WIDTH).to(gl.float32)
    return left, right


@gluon.jit
def store_state(state: gl.tuple, states: gl.tensor, index: gl.tensor, piece: Piece, value_half: gl.tensor) -> None:
    """Store 64 rows of the transpose of states[index], unless the index is negative."""
    if index >= 0:
        at = _state_pointers(states, index, piece, value_half)
        gl.store(at, state[0])
        gl.store(at + TILE * WIDTH, state[1])


@gluon.jit
def zero_state() -> tuple[gl.tensor, gl.tensor]:
    return gl.zeros([TILE, TILE], gl.float32, MMA), gl.zeros([TILE, TILE], gl.float32, MMA)


@gluon.jit
def allocate_factors(STAGES: gl.constexpr) -> Shared:
    return gl.allocate_shared_memory(gl.float32, [STAGES, FACTORS * TILE], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def factor(factors: Shared, FACTOR: gl.constexpr) -> Shared:
    return factors.slice(FACTOR * TILE, TILE)


@gluon.jit
def for_rows(factors: Shared, FACTOR: gl.constexpr) -> gl.tensor:
    return factor(factors, FACTOR).load(ROWS)


@gluon.jit
def for_columns(factors: Shared, FACTOR: gl.constexpr) -> gl.tensor:
    return factor(factors, FACTOR).load(COLUMNS)[None, :]


@gluon.jit
def _last(factors: Shared, FACTOR: gl.constexpr) -> gl.tensor:
    return factors.slice((FACTOR + 1) * TILE - 1, 1).load(ROWS)


@gluon.jit
def chunk_decay(factors: Shared) -> gl.tensor:
    """Return gamma_last, to be broadcast over a tile."""
    return gl.exp2(_last(factors, HIGH))[:, None]


@gluon.jit
def decay_to_end(factors: Shared) -> gl.tensor:
    """Return rho, the decay from each row to the chunk's end."""
    return gl.exp2((_last(factors, HIGH) - for_rows(factors, HIGH)) + (_last(factors, LOW) - for_rows(factors, LOW)))


@gluon.jit
def decay_mask(factors: Shared, is_causal: gl.tensor) -> gl.tensor:
    """Return Gamma, the decay from token j to token i of a chunk."""
    gap = (for_rows(factors, HIGH)[:, None] - for_columns(factors, HIGH)) + (
        for_rows(factors, LOW)[:, None] - for_columns(factors, LOW)
    )
    return gl.exp2(gl.where(is_causal, gap, float("-inf")))


@gluon.jit
def triangles_at(tiles: Shared, stage: gl.tensor) -> tuple[Shared, Shared, Shared]:
    return tiles.index(stage * PARTS + P), tiles.index(stage * PARTS + A), tiles.index(stage * PARTS + A_RESIDUAL)


@gluon.jit
def _triangle(triangles: gl.tensor, block: gl.tensor, PART: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    row, column = positions(COPY)
    width = (row // 8 + 1) * 8
    return triangles + (block * PARTS + PART) * _TRIANGLE + (width * (row // 8 * 4 + row % 8) + column), column < width


@gluon.jit
def _all_factors(factors: gl.tensor, block: gl.tensor) -> gl.tensor:
    return factors + block * (FACTORS * TILE) + gl.arange(0, FACTORS * TILE, _ALL_FACTORS)


@gluon.jit
def fetch_triangle(triangles: gl.tensor, block: gl.tensor, PART: gl.constexpr, tile: Shared) -> None:
    at, is_stored = _triangle(triangles, block, PART)
    async_load(tile, at, mask=is_stored)


@gluon.jit
def fetch_factors(factors: gl.tensor, block: gl.tensor, shared: Shared) -> None:
    async_load(shared, _all_factors(factors, block))


@gluon.jit
def save_triangle(triangles: gl.tensor, block: gl.tensor, PART: gl.constexpr, tile: Shared) -> None:
    at, is_stored = _triangle(triangles, block, PART)
    gl.store(at, tile.load(COPY), mask=is_stored)


@gluon.jit
def save_factors(factors: gl.tensor, block: gl.tensor, shared: Shared) -> None:
    gl.store(_all_factors(factors, block), shared.load(_ALL_FACTORS))
