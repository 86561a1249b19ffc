"""The scans that read saved triangles: of the states for the backward, and of a piece's affine map in each direction.

A program takes a piece of a sequence and a value head. Two warpgroups each keep 64 rows of the transposed state in
registers, and a third loads. ../triton/scans.py has the equations, and says how pieces are joined.
"""

from typing import NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma_wait,
)

from twinops.fast.common.hopper import (
    MMA,
    THREADS,
    TILE,
    TILE_BYTES,
    Descriptor,
    Shared,
    allocate_barriers,
    allocate_tiles,
    arrive,
    fetch_pair,
    finish_sending,
    inner_products,
    matmul,
    operand,
    pair,
    positions,
    publish,
    rounded,
    send,
    send_pair,
    transposed,
    upcast,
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
    fetch_factors,
    fetch_triangle,
    for_columns,
    own_piece,
    store_state,
    triangles_at,
    zero_state,
)
from twinops.fast.delta_rule.triton.chunks import A_RESIDUAL, K_IN, K_OUT, Q_IN, A, P

STAGES = gl.constexpr(3)
UPPER, LOWER = gl.constexpr(0), gl.constexpr(1)  # the halves of S^T
_FORWARD, _REVERSE = gl.constexpr(False), gl.constexpr(True)
_REGISTERS = gl.constexpr(232)
_LOADER_REGISTERS = gl.constexpr(40)


class ChunkRing(NamedTuple):
    """The chunks in shared memory, and a barrier of each kind for each of the stages."""

    q: Shared
    k: Shared
    v: Shared  # or dO; a warpgroup's result takes the place of its half
    triangles: Shared
    factors: Shared
    loaded: Shared  # q, k and v
    prepared: Shared  # the triangles and factors
    done: Shared


@gluon.jit
def wait_for(barriers: Shared, step: gl.tensor) -> None:
    mbarrier.wait(barriers.index(step % STAGES), step // STAGES & 1)


@gluon.jit
def start_errors(k_state: gl.tensor, v: Shared, factors: Shared, triangles: gl.tuple) -> gl.base_value:
    """Start the matmuls for the transposed errors, E^T. Without `v`, the values are zeros."""
    x = k_state * -for_columns(factors, K_IN)
    if v is not None:
        x += upcast(transposed(v).load(MMA))
    held = operand(x)
    return matmul(held, transposed(triangles[A_RESIDUAL]), matmul(held, transposed(triangles[A])))


@gluon.jit
def start_update(state: gl.tuple, e: gl.tensor, k: gl.tuple, factors: Shared) -> gl.tuple:
    """Start adding a chunk to the decayed state, as two matmuls."""
    written = operand(e * for_columns(factors, K_OUT))
    return matmul(written, k[0], state[0]), matmul(written, k[1], state[1])


@gluon.jit
def _allocate_ring() -> ChunkRing:
    ring = ChunkRing(
        allocate_tiles(2 * STAGES), allocate_tiles(2 * STAGES), allocate_tiles(2 * STAGES),
        allocate_tiles(PARTS * STAGES), allocate_factors(STAGES), allocate_barriers(STAGES, 1),
        allocate_barriers(STAGES, THREADS), allocate_barriers(STAGES, 2),
    )  # fmt: skip
    publish()
    return ring


@gluon.jit
def _load_chunks(ring: ChunkRing, piece: Piece, sources: gl.tuple, saved: gl.tuple, REVERSE: gl.constexpr) -> None:
    """Load each chunk into the ring: k and v, or in reverse k, dO and q, with its triangles and factors."""
    triangles, factors = saved
    count = gl.cdiv(piece.length, TILE)
    for step in range(count):
        if step >= STAGES:
            wait_for(ring.done, step - STAGES)
        chunk, stage = count - 1 - step if REVERSE else step, step % STAGES
        row, rows = chunk_rows(piece, chunk)
        loaded, block = ring.loaded.index(stage), block_of(piece, chunk)
        mbarrier.expect(loaded, 2 * len(sources) * TILE_BYTES)
        fetch_pair(sources[0], row, rows, piece.key_column, pair(ring.k, stage), loaded)
        fetch_pair(sources[1], row, rows, piece.head * WIDTH, pair(ring.v, stage), loaded)
        if REVERSE:
            fetch_pair(sources[2], row, rows, piece.key_column, pair(ring.q, stage), loaded)
        for part in gl.static_range(P if REVERSE else A, PARTS):
            fetch_triangle(triangles, block, part, ring.triangles.index(stage * PARTS + part))
        fetch_factors(factors, block, ring.factors.index(stage))
        async_copy.mbarrier_arrive(ring.prepared.index(stage), increment_count=False)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _wait_for_triangles(ring: ChunkRing, step: gl.tensor) -> None:
    wait_for(ring.prepared, step)
    fence_async_shared()


@gluon.jit
def _scan_states(
    ring: ChunkRing, piece: Piece, boundary_states: gl.tensor, targets: gl.tuple, HALF: gl.constexpr
) -> None:
    e_out, states_out, first_states_out = targets
    left, right = add_state(zero_state(), boundary_states, piece.before, piece, HALF)
    staged, column = pair(ring.q, HALF), piece.head * WIDTH
    for chunk in range(gl.cdiv(piece.length, TILE)):
        stage = chunk % STAGES
        k, v, factors = pair(ring.k, stage), ring.v.index(2 * stage + HALF), ring.factors.index(stage)
        row, rows = chunk_rows(piece, chunk)
        wait_for(ring.loaded, chunk)
        k_state = inner_products((operand(left), operand(right)), k)
        staged[0].store(rounded(left))
        staged[1].store(rounded(right))
        wait_for(ring.prepared, chunk)
        publish()
        if chunk > 0:
            send_pair(states_out, row - TILE, TILE, column, staged)
        elif piece.before >= 0:
            send_pair(first_states_out, piece.before * WIDTH + HALF * TILE, TILE, column, staged)
        e = start_errors(warpgroup_mma_wait(0, [k_state]), v, factors, triangles_at(ring.triangles, stage))
        decay = chunk_decay(factors)
        left, right = left * decay, right * decay
        e = warpgroup_mma_wait(0, [e])
        updating = start_update((left, right), e, k, factors)
        transposed(v).store(rounded(e))
        publish()
        send(e_out, row, rows, column + HALF * TILE, v)
        left, right = warpgroup_mma_wait(0, updating)
        finish_sending()
        mbarrier.arrive(ring.done.index(stage))


@Kernel
@gluon.jit(do_not_specialize=SIZES)
def hopper_states(
    k_in: Descriptor,
    v_in: Descriptor,
    triangles: gl.tensor,
    factors: gl.tensor,
    cu_seqlens: gl.tensor,
    order: gl.tensor,
    boundary_states: gl.tensor,
    e_out: Descriptor,
    upper_out: Descriptor,
    lower_out: Descriptor,
    first_states_out: Descriptor,
    sequences: gl.tensor,
    tokens: gl.tensor,
    piece_len: gl.tensor,
    boundaries: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
) -> None:
    """Write E and each chunk's S^T, for the backward, into the buffers that the gradients will take.

    The upper and lower halves of a chunk's S^T go to the rows of the chunk before it, which is never a short one. A
    piece's first chunk has its S^T in `first_states_out`, [boundaries * V, HV * K], unless that is zero.
    """
    piece = own_piece(
        gl.program_id(0), cu_seqlens, order, (sequences, tokens, piece_len, boundaries), heads, group, False
    )
    if piece.length <= 0:
        return
    ring = _allocate_ring()
    gl.warp_specialize(
        [
            (_scan_states, (ring, piece, boundary_states, (e_out, upper_out, first_states_out), UPPER)),
            (_scan_states, (ring, piece, boundary_states, (e_out, lower_out, first_states_out), LOWER)),
            (_load_chunks, (ring, piece, (k_in, v_in), (triangles, factors), _FORWARD)),
        ],
        [4, 4],
        [_REGISTERS, _LOADER_REGISTERS],
    )


@gluon.jit
def _advance(state: gl.tuple, ring: ChunkRing, stage: gl.tensor, v: Shared) -> gl.tuple:
    k, factors = pair(ring.k, stage), ring.factors.index(stage)
    k_state = warpgroup_mma_wait(0, [inner_products((operand(state[0]), operand(state[1])), k)])
    e, decay = start_errors(k_state, v, factors, triangles_at(ring.triangles, stage)), chunk_decay(factors)
    decayed = state[0] * decay, state[1] * decay
    return warpgroup_mma_wait(0, start_update(decayed, warpgroup_mma_wait(0, [e]), k, factors))


@gluon.jit
def _scan_map(ring: ChunkRing, piece: Piece, states: gl.tuple, HALF: gl.constexpr) -> None:
    initial, boundary_states, maps = states
    offset = zero_state()
    if initial is not None:
        offset = add_state(offset, initial, gl.where(piece.before < 0, piece.sequence, -1), piece, HALF)
    row, column = positions()
    identity, zeros = (row == column).to(gl.float32), gl.zeros([TILE, TILE], gl.float32, MMA)
    linear = (identity, zeros) if HALF == UPPER else (zeros, identity)
    for chunk in range(gl.cdiv(piece.length, TILE)):
        stage = chunk % STAGES
        wait_for(ring.loaded, chunk)
        _wait_for_triangles(ring, chunk)
        offset = _advance(offset, ring, stage, ring.v.index(2 * stage + HALF))
        linear = _advance(linear, ring, stage, None)
        arrive(ring.done.index(stage))
    store_state(offset, boundary_states, piece.after, piece, HALF)
    store_state(linear, maps, piece.after, piece, HALF)


@Kernel
@gluon.jit(do_not_specialize=SIZES)
def hopper_maps(
    k_in: Descriptor,
    v_in: Descriptor,
    triangles: gl.tensor,
    factors: gl.tensor,
    cu_seqlens: gl.tensor,
    initial: gl.tensor,
    boundary_states: gl.tensor,
    maps: gl.tensor,
    sequences: gl.tensor,
    tokens: gl.tensor,
    piece_len: gl.tensor,
    boundaries: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
) -> None:
    """Write N and M of each piece that ends at a boundary."""
    piece = own_piece(
        gl.program_id(0), cu_seqlens, None, (sequences, tokens, piece_len, boundaries), heads, group, True
    )
    if piece.length <= 0:
        return
    ring = _allocate_ring()
    gl.warp_specialize(
        [
            (_scan_map, (ring, piece, (initial, boundary_states, maps), UPPER)),
            (_scan_map, (ring, piece, (initial, boundary_states, maps), LOWER)),
            (_load_chunks, (ring, piece, (k_in, v_in), (triangles, factors), _FORWARD)),
        ],
        [4, 4],
        [_REGISTERS, _LOADER_REGISTERS],
    )


@gluon.jit
def _scan_reverse_map(ring: ChunkRing, piece: Piece, boundary_dstates: gl.tensor, HALF: gl.constexpr) -> None:
    left, right = zero_state()
    for step in range(gl.cdiv(piece.length, TILE)):
        stage = step % STAGES
        q, k, factors = pair(ring.q, stage), pair(ring.k, stage), ring.factors.index(stage)
        triangles = triangles_at(ring.triangles, stage)
        wait_for(ring.loaded, step)
        de = inner_products((operand(left), operand(right)), k)
        do = transposed(ring.v.index(2 * stage + HALF)).load(MMA)
        _wait_for_triangles(ring, step)
        de = matmul(operand(do), triangles[P], warpgroup_mma_wait(0, [de]) * for_columns(factors, K_OUT))
        read, decay = operand(upcast(do) * for_columns(factors, Q_IN)), chunk_decay(factors)
        left, right = left * decay, right * decay
        de = operand(warpgroup_mma_wait(0, [de]))
        dv = matmul(de, triangles[A_RESIDUAL], matmul(de, triangles[A]))
        updating = matmul(read, q[0], left), matmul(read, q[1], right)
        erased = operand(warpgroup_mma_wait(2, [dv]) * -for_columns(factors, K_IN))
        left, right = warpgroup_mma_wait(0, [matmul(erased, k[0], updating[0]), matmul(erased, k[1], updating[1])])
        arrive(ring.done.index(stage))
    store_state((left, right), boundary_dstates, piece.before, piece, HALF)


@Kernel
@gluon.jit(do_not_specialize=SIZES)
def hopper_reverse_maps(
    q_in: Descriptor,
    k_in: Descriptor,
    do_in: Descriptor,
    triangles: gl.tensor,
    factors: gl.tensor,
    cu_seqlens: gl.tensor,
    boundary_dstates: gl.tensor,
    sequences: gl.tensor,
    tokens: gl.tensor,
    piece_len: gl.tensor,
    boundaries: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
) -> None:
    """Write N' of each piece that starts at a boundary."""
    piece = own_piece(
        gl.program_id(0), cu_seqlens, None, (sequences, tokens, piece_len, boundaries), heads, group, False
    )
    if piece.length <= 0:
        return
    ring = _allocate_ring()
    gl.warp_specialize(
        [
            (_scan_reverse_map, (ring, piece, boundary_dstates, UPPER)),
            (_scan_reverse_map, (ring, piece, boundary_dstates, LOWER)),
            (_load_chunks, (ring, piece, (k_in, do_in, q_in), (triangles, factors), _REVERSE)),
        ],
        [4, 4],
        [_REGISTERS, _LOADER_REGISTERS],
    )
