"""The forward pass in one kernel. A program takes a piece of a sequence and a value head, on three warpgroups.

Two of them each keep 64 rows of S^T in registers, and compute, with every tile transposed,

    e = A (v - K_IN k state)        out = Q_IN q state + P e        state = gamma_last state + (K_OUT k)^T e

The third runs a chunk ahead of them. It makes the factors, P and A, so that q and k are read once. That is the longest
job, so the other two start the loads.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma_wait

from twinops.fast.common.hopper import (
    COPY,
    HAND_OVER,
    TILE,
    TILE_BYTES,
    Descriptor,
    allocate_barriers,
    allocate_tiles,
    fetch,
    finish_sending,
    hand_over,
    matmul,
    operand,
    pair,
    positions,
    publish,
    rounded,
    send,
    sync_threads,
    transposed,
)
from twinops.fast.common.launching import Kernel
from twinops.fast.delta_rule.gluon.chunks import (
    PARTS,
    SIZES,
    WIDTH,
    Piece,
    add_state,
    allocate_factors,
    block_of,
    chunk_decay,
    chunk_rows,
    for_columns,
    own_piece,
    save_factors,
    save_triangle,
    store_state,
    triangles_at,
    zero_state,
)
from twinops.fast.delta_rule.gluon.prepare import load_gates, prepare_chunk, store_gates
from twinops.fast.delta_rule.gluon.scans import LOWER, STAGES, UPPER, ChunkRing, start_errors, start_update, wait_for
from twinops.fast.delta_rule.triton.chunks import A_RESIDUAL, Q_IN, A, P

_PREPARED = gl.constexpr(2)  # chunks whose triangles are held at once


@gluon.jit
def _fetch_half(ring: ChunkRing, piece: Piece, chunk: gl.tensor, sources: gl.tuple, HALF: gl.constexpr) -> None:
    """Start loading half of a chunk's q, k and v. One warpgroup also sums the gates, before `loaded` can complete."""
    q_in, k_in, v_in, gates_in = sources
    row, rows = chunk_rows(piece, chunk)
    if rows > 0:
        loaded, tile = ring.loaded.index(chunk % STAGES), chunk % STAGES * 2 + HALF
        mbarrier.expect(loaded, 3 * TILE_BYTES)
        fetch(k_in, row, rows, piece.key_column + HALF * TILE, ring.k.index(tile), loaded)
        fetch(q_in, row, rows, piece.key_column + HALF * TILE, ring.q.index(tile), loaded)
        fetch(v_in, row, rows, piece.head * WIDTH + HALF * TILE, ring.v.index(tile), loaded)
        if HALF == LOWER:
            store_gates(load_gates(gates_in, piece, chunk), ring.factors.index(chunk % STAGES))
            sync_threads()
            hand_over(loaded)


@gluon.jit
def _prepare_chunks(ring: ChunkRing, piece: Piece, scale: gl.tensor, L2NORM: gl.constexpr) -> None:
    for chunk in range(gl.cdiv(piece.length, TILE)):
        if chunk >= _PREPARED:
            wait_for(ring.done, chunk - _PREPARED)
        stage = chunk % STAGES
        factors, triangles = ring.factors.index(stage), triangles_at(ring.triangles, chunk % _PREPARED)
        wait_for(ring.loaded, chunk)
        prepare_chunk(pair(ring.q, stage), pair(ring.k, stage), scale, factors, triangles, chunk, L2NORM)
        hand_over(ring.prepared.index(stage))


@gluon.jit
def _scan(
    ring: ChunkRing,
    piece: Piece,
    sources: gl.tuple,
    o_out: Descriptor,
    saved: gl.tuple,
    states: gl.tuple,
    HALF: gl.constexpr,
) -> None:
    for chunk in range(STAGES - 1):
        _fetch_half(ring, piece, chunk, sources, HALF)
    initial, boundary_states, final = states
    triangles_out, factors_out = saved
    left, right = add_state(zero_state(), boundary_states, piece.before, piece, HALF)
    if initial is not None:
        left, right = add_state((left, right), initial, gl.where(piece.before < 0, piece.sequence, -1), piece, HALF)
    for chunk in range(gl.cdiv(piece.length, TILE)):
        stage = chunk % STAGES
        q, k, v = pair(ring.q, stage), pair(ring.k, stage), ring.v.index(2 * stage + HALF)
        factors, triangles = ring.factors.index(stage), triangles_at(ring.triangles, chunk % _PREPARED)
        if chunk > 0:
            wait_for(ring.done, chunk - 1)
        _fetch_half(ring, piece, chunk + STAGES - 1, sources, HALF)
        held = operand(left)
        wait_for(ring.loaded, chunk)
        # There are no registers for both halves of the rounded state at once.
        k_state, out = warpgroup_mma_wait(0, [matmul(held, transposed(k[0])), matmul(held, transposed(q[0]))])
        held = operand(right)
        k_state, out = matmul(held, transposed(k[1]), k_state), matmul(held, transposed(q[1]), out)
        k_state, out = warpgroup_mma_wait(0, [k_state, out])
        wait_for(ring.prepared, chunk)
        e = start_errors(k_state, v, factors, triangles)
        decay = chunk_decay(factors)
        out, left, right = out * for_columns(factors, Q_IN), left * decay, right * decay
        e = warpgroup_mma_wait(0, [e])
        out = matmul(operand(e), transposed(triangles[P]), out)
        updating = start_update((left, right), e, k, factors)
        transposed(v).store(rounded(warpgroup_mma_wait(2, [out])))
        publish()
        row, rows = chunk_rows(piece, chunk)
        send(o_out, row, rows, piece.head * WIDTH + HALF * TILE, v)
        block = block_of(piece, chunk)
        if HALF == UPPER:
            save_triangle(triangles_out, block, P, triangles[P])
            save_factors(factors_out, block, factors)
        else:
            save_triangle(triangles_out, block, A, triangles[A])
            save_triangle(triangles_out, block, A_RESIDUAL, triangles[A_RESIDUAL])
        left, right = warpgroup_mma_wait(0, updating)
        finish_sending()
        hand_over(ring.done.index(stage))
    if final is not None:
        store_state((left, right), final, gl.where(piece.after < 0, piece.sequence, -1), piece, HALF)


@gluon.jit
def _zero_rows(o: gl.tensor, start: gl.tensor, end: gl.tensor, heads: gl.tensor) -> None:
    """Write this program's share of zeros to a run of tokens."""
    row, column = positions(COPY)
    end = end.to(gl.int64) * heads * (WIDTH // TILE)
    for first in range(
        start.to(gl.int64) * heads * (WIDTH // TILE) + gl.program_id(0) * TILE, end, gl.num_programs(0) * TILE
    ):
        gl.store(
            o + (first + row.to(gl.int64)) * TILE + column,
            gl.zeros([TILE, TILE], gl.bfloat16, COPY),
            mask=first + row < end,
        )


@Kernel
@gluon.jit(do_not_specialize=SIZES)
def hopper_forward(
    q_in: Descriptor,
    k_in: Descriptor,
    v_in: Descriptor,
    g_in: gl.tensor,
    beta_in: gl.tensor,
    cu_seqlens: gl.tensor,
    order: gl.tensor,
    initial: gl.tensor,
    boundary_states: gl.tensor,
    o_out: Descriptor,
    o: gl.tensor,
    final: gl.tensor,
    triangles: gl.tensor,
    factors: gl.tensor,
    scale: gl.tensor,
    sequences: gl.tensor,
    tokens: gl.tensor,
    piece_len: gl.tensor,
    boundaries: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    L2NORM: gl.constexpr,
) -> None:
    """Write O and the final state, and the triangles and factors for the backward."""
    if cu_seqlens is not None:
        _zero_rows(o, tokens * 0, gl.load(cu_seqlens), heads)
        _zero_rows(o, gl.load(cu_seqlens + sequences), tokens, heads)
    piece = own_piece(
        gl.program_id(0), cu_seqlens, order, (sequences, tokens, piece_len, boundaries), heads, group, False
    )
    if piece.length < 0:
        return
    ring = ChunkRing(
        allocate_tiles(2 * STAGES), allocate_tiles(2 * STAGES), allocate_tiles(2 * STAGES),
        allocate_tiles(PARTS * _PREPARED), allocate_factors(STAGES), allocate_barriers(STAGES, 2 + HAND_OVER),
        allocate_barriers(STAGES, HAND_OVER), allocate_barriers(STAGES, 2 * HAND_OVER),
    )  # fmt: skip
    sources = q_in, k_in, v_in, (g_in, beta_in)
    publish()
    gl.warp_specialize(
        [
            (_prepare_chunks, (ring, piece, scale, L2NORM)),
            (_scan, (ring, piece, sources, o_out, (triangles, factors), (initial, boundary_states, final), UPPER)),
            (_scan, (ring, piece, sources, o_out, (triangles, factors), (initial, boundary_states, final), LOWER)),
        ],
        [4, 4],
        [176, 176],
    )
