"""The scan backward in time, which yields every gradient. ../triton/gradients.py has the equations and the terms.

A program takes a piece of a sequence and a value head, on three warpgroups. Two of them each keep 64 rows of dS^T in
registers. In a chunk, both first compute their half of dV and of the next dS. Then they part: one makes dqk and dkk,
and the other dK and dQ. The third warpgroup loads, and sums S * dS+. dS and the chunk's products never leave the chip.

Shared memory has room for two chunks of k and dO only. The rest is loaded as soon as its last reader is done, which is
early for what the next chunk needs first.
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
    COLUMNS,
    COPY,
    MMA,
    ROWS,
    THREADS,
    TILE,
    TILE_BYTES,
    Descriptor,
    Shared,
    allocate_barriers,
    allocate_tiles,
    arrive,
    diagonal_sides,
    fetch_pair,
    finish_sending,
    hidden_zero,
    inner_products,
    matmul,
    operand,
    pair,
    publish,
    rounded,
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
    decay_mask,
    decay_to_end,
    fetch_factors,
    fetch_triangle,
    for_columns,
    for_rows,
    own_piece,
    zero_state,
)
from twinops.fast.delta_rule.triton.chunks import A_RESIDUAL, BETA, K_IN, K_OUT, Q_IN, RK, RQ, A, P
from twinops.fast.delta_rule.triton.gradients import (
    COLUMN_SUM,
    DIAGONAL,
    FROM_STATE,
    ROW_SUM,
    STATE_DOT,
    TERMS,
    TO_STATE,
)


class _Tiles(NamedTuple):
    q: Shared
    k: Shared  # two chunks
    do: Shared  # two chunks; dQ takes its place
    e: Shared
    state: Shared  # S^T, as a pair for each 64 values
    triangles: Shared
    factors: Shared  # two chunks
    dstate: Shared  # dS+^T
    dv: Shared  # dK takes its place
    products: Shared  # dqk beta and dkk beta


class _Barriers(NamedTuple):
    """The barriers between the reverse scan's warpgroups. Each completes once a chunk."""

    k_loaded: Shared  # and dO
    triangles_loaded: Shared  # and the factors
    q_loaded: Shared
    state_loaded: Shared  # and E
    sent: Shared  # the last chunk's dQ and dK have left
    dv_ready: Shared  # and dS+; the triangles are free
    products_ready: Shared
    state_free: Shared  # and E and dS+
    q_free: Shared


@gluon.jit
def _barrier(ARRIVALS: gl.constexpr) -> Shared:
    return allocate_barriers(1, ARRIVALS).index(0)


@gluon.jit
def _store_term(terms: gl.tensor, TERM: gl.constexpr, term: gl.tensor) -> None:
    gl.store(terms + TERM * TILE + gl.arange(0, TILE, COLUMNS if TERM == COLUMN_SUM else ROWS), term)


@gluon.jit
def _fetch_first(tiles: _Tiles, barriers: _Barriers, piece: Piece, chunk: gl.tensor, sources: gl.tuple) -> None:
    """Start loading a chunk's k, dO, factors and triangles."""
    k_in, do_in, triangles, factors = sources
    row, rows = chunk_rows(piece, chunk)
    mbarrier.expect(barriers.k_loaded, 4 * TILE_BYTES)
    fetch_pair(k_in, row, rows, piece.key_column, pair(tiles.k, chunk & 1), barriers.k_loaded)
    fetch_pair(do_in, row, rows, piece.head * WIDTH, pair(tiles.do, chunk & 1), barriers.k_loaded)
    fetch_factors(factors, block_of(piece, chunk), tiles.factors.index(chunk & 1))
    for part in gl.static_range(PARTS):
        fetch_triangle(triangles, block_of(piece, chunk), part, tiles.triangles.index(part))
    async_copy.mbarrier_arrive(barriers.triangles_loaded, increment_count=False)


@gluon.jit
def _fetch_state(tiles: _Tiles, barriers: _Barriers, piece: Piece, chunk: gl.tensor, sources: gl.tuple) -> None:
    e_in, halves, first_states = sources
    row, rows = chunk_rows(piece, chunk)
    loaded, column = barriers.state_loaded, piece.head * WIDTH
    mbarrier.expect(loaded, 6 * TILE_BYTES)
    fetch_pair(e_in, row, rows, column, pair(tiles.e, 0), loaded)
    for half in gl.static_range(2):
        if chunk > 0:
            fetch_pair(halves[half], row - TILE, TILE, column, pair(tiles.state, half), loaded)
        else:
            first_row, stored = gl.maximum(piece.before, 0) * WIDTH + half * TILE, gl.where(piece.before < 0, 0, TILE)
            fetch_pair(first_states, first_row, stored, column, pair(tiles.state, half), loaded)


@gluon.jit
def _state_dot(tiles: _Tiles) -> gl.tensor:
    acc = gl.zeros([16, TILE], gl.float32, COPY)
    for index in range(4):
        for row in gl.static_range(0, TILE, 16):
            state = tiles.state.index(index).slice(row, 16).load(COPY)
            acc += upcast(state) * upcast(tiles.dstate.index(index).slice(row, 16).load(COPY))
    return gl.sum(gl.sum(acc, 1), 0)


@gluon.jit
def _load(
    tiles: _Tiles,
    barriers: _Barriers,
    piece: Piece,
    q_in: Descriptor,
    first_sources: gl.tuple,
    state_sources: gl.tuple,
    terms: gl.tensor,
) -> None:
    last = gl.cdiv(piece.length, TILE) - 1
    _fetch_first(tiles, barriers, piece, last, first_sources)
    for done in range(last + 1):
        chunk, phase = last - done, done & 1
        row, rows = chunk_rows(piece, chunk)
        mbarrier.wait(barriers.state_free, phase ^ 1)
        _fetch_state(tiles, barriers, piece, chunk, state_sources)
        mbarrier.wait(barriers.q_free, phase ^ 1)
        mbarrier.expect(barriers.q_loaded, 2 * TILE_BYTES)
        fetch_pair(q_in, row, rows, piece.key_column, pair(tiles.q, 0), barriers.q_loaded)
        mbarrier.wait(barriers.dv_ready, phase)
        if chunk > 0:
            _fetch_first(tiles, barriers, piece, chunk - 1, first_sources)
        mbarrier.wait(barriers.state_loaded, phase)
        state_dot = _state_dot(tiles)
        arrive(barriers.state_free)
        gl.store(terms + (block_of(piece, chunk) * TERMS + STATE_DOT) * TILE, state_dot)


@gluon.jit
def _start_step(
    dstate: gl.tuple, tiles: _Tiles, barriers: _Barriers, chunk: gl.tensor, phase: gl.tensor, HALF: gl.constexpr
) -> gl.tuple:
    """Leave this half of dS+ in shared memory, and start the next dS. Return (dV^T, what dS still needs, dS)."""
    zero = hidden_zero(chunk, 0)
    k, factors, shared_dstate = pair(tiles.k, chunk & 1), tiles.factors.index(chunk & 1), pair(tiles.dstate, HALF)
    mbarrier.wait(barriers.k_loaded, phase)
    de = inner_products((operand(dstate[0]), operand(dstate[1])), k)
    mbarrier.wait(barriers.state_free, phase ^ 1)
    shared_dstate[0].store(rounded(dstate[0]))
    shared_dstate[1].store(rounded(dstate[1]))
    do = transposed(tiles.do.index(2 * (chunk & 1) + HALF)).load(MMA)
    mbarrier.wait(barriers.triangles_loaded, phase)
    fence_async_shared()
    de = matmul(operand(do), tiles.triangles.index(zero + P), warpgroup_mma_wait(0, [de]) * for_columns(factors, K_OUT))
    decay = chunk_decay(factors)
    left, right = dstate[0] * decay, dstate[1] * decay
    de = operand(warpgroup_mma_wait(0, [de]))
    dv = matmul(de, tiles.triangles.index(zero + A_RESIDUAL), matmul(de, tiles.triangles.index(zero + A)))
    read = operand(upcast(do) * for_columns(factors, Q_IN))
    if HALF == 1:
        finish_sending()
        mbarrier.arrive(barriers.sent)
    dv = warpgroup_mma_wait(0, [dv])
    erased = operand(dv * -for_columns(factors, K_IN))
    k = pair(tiles.k, hidden_zero(chunk, 1) + (chunk & 1))
    return rounded(dv), read, (matmul(erased, k[0], left), matmul(erased, k[1], right))


@gluon.jit
def _finish_step(
    dv: gl.tensor,
    read: gl.tensor,
    updating: gl.tuple,
    tiles: _Tiles,
    barriers: _Barriers,
    chunk: gl.tensor,
    phase: gl.tensor,
    HALF: gl.constexpr,
) -> gl.tuple:
    """Leave this half of dV in shared memory, and start the last matmuls of the next dS."""
    q = pair(tiles.q, hidden_zero(chunk, 0))
    transposed(tiles.dv.index(HALF)).store(dv)
    publish()
    mbarrier.arrive(barriers.dv_ready)
    mbarrier.wait(barriers.q_loaded, phase)
    return matmul(read, q[0], updating[0]), matmul(read, q[1], updating[1])


@gluon.jit
def _pairs(tiles: _Tiles, chunk: gl.tensor, USE: gl.constexpr) -> gl.tuple:
    """Return a chunk's q, k, dO, E and dV."""
    zero = hidden_zero(chunk, USE)
    stage = zero + (chunk & 1)
    return pair(tiles.q, zero), pair(tiles.k, stage), pair(tiles.do, stage), pair(tiles.e, zero), pair(tiles.dv, zero)


@gluon.jit
def _times_state(x: gl.tuple, state: Shared, key_half: gl.tensor) -> gl.base_value:
    """Start 64 columns of x S^T."""
    return matmul(x[1], state.index(2 + key_half), matmul(x[0], state.index(key_half)))


@gluon.jit
def _row_dots(a: gl.tuple, b: gl.tuple) -> gl.tensor:
    return gl.sum(a[0] * upcast(b[0]) + a[1] * upcast(b[1]), 1)


@gluon.jit
def _send_gradient(
    d: gl.tuple,
    x: gl.tuple,
    reciprocal: gl.tensor,
    tiles: gl.tuple,
    target: gl.tuple,
    piece: Piece,
    chunk: gl.tensor,
    L2NORM: gl.constexpr,
) -> None:
    """Store the gradient of x through `tiles`, given `d`, which treats its reciprocal norm as a constant.

    A value head's share of a grouped gradient is rounded again after the sum, so it takes fp16's three more bits, and
    a scale for each row.
    """
    out, row_scales = target
    row, rows = chunk_rows(piece, chunk)
    left, right = d
    if L2NORM:
        along = (_row_dots(d, x) * reciprocal * reciprocal)[:, None]
        left, right = left - upcast(x[0]) * along, right - upcast(x[1]) * along
    if row_scales is None:
        tiles[0].store(rounded(left))
        tiles[1].store(rounded(right))
    else:
        row_scale = gl.maximum(gl.max(gl.maximum(gl.abs(left), gl.abs(right)), 1), 2.0**-120)
        inverse, token = (1.0 / row_scale)[:, None], gl.arange(0, TILE, ROWS)
        tiles[0].store(gl.cast(rounded(left * inverse, gl.float16), gl.bfloat16, bitcast=True))
        tiles[1].store(gl.cast(rounded(right * inverse, gl.float16), gl.bfloat16, bitcast=True))
    publish()
    send_pair(out, row, rows, piece.head * WIDTH, tiles)
    if row_scales is not None:
        gl.store(row_scales + (row * piece.heads + piece.head) + token * piece.heads, row_scale, mask=token < rows)


@gluon.jit
def _pair_gradients(
    tiles: _Tiles,
    barriers: _Barriers,
    piece: Piece,
    boundary_dstates: gl.tensor,
    all_terms: gl.tensor,
    scale: gl.tensor,
) -> None:
    """Leave dqk and dkk in shared memory, and sum the paths."""
    left, right = add_state(zero_state(), boundary_dstates, piece.after, piece, 0)
    last = gl.cdiv(piece.length, TILE) - 1
    shared_dqk, shared_dkk = pair(tiles.products, 0)
    for done in range(last + 1):
        chunk, phase = last - done, done & 1
        factors = tiles.factors.index(chunk & 1)
        terms = all_terms + block_of(piece, chunk) * (TERMS * TILE)
        dv, read, updating = _start_step((left, right), tiles, barriers, chunk, phase, 0)
        # This warpgroup is ahead of the other here, and dqk is on the way to both gradients.
        i, j = diagonal_sides(hidden_zero(chunk, 2))
        decay = decay_mask(factors, i >= j) * for_columns(factors, RK)
        mbarrier.wait(barriers.sent, phase)
        updating = _finish_step(dv, read, updating, tiles, barriers, chunk, phase, 0)
        q, k, do, e, dv = _pairs(tiles, chunk, 2)
        mbarrier.wait(barriers.state_loaded, phase)
        dqk = inner_products(do, e)
        mbarrier.wait(barriers.dv_ready, phase)
        dkk = inner_products(dv, e)
        left, right, dqk = warpgroup_mma_wait(2, [updating[0], updating[1], dqk])
        dqk *= decay * (scale * for_rows(factors, RQ))[:, None]
        shared_dqk.store(rounded(dqk * for_columns(factors, BETA)))
        i, j = diagonal_sides(hidden_zero(chunk, 3))
        dkk = gl.where(i > j, warpgroup_mma_wait(0, [dkk]) * (decay * -for_rows(factors, RK)[:, None]), 0.0)
        q, k = _pairs(tiles, chunk, 3)[:2]
        qk = inner_products(q, k)
        shared_dkk.store(rounded(dkk * for_columns(factors, BETA)))
        paths = dqk * warpgroup_mma_wait(0, [qk])
        publish()
        mbarrier.arrive(barriers.products_ready)
        k = _pairs(tiles, chunk, 4)[1]
        kk = inner_products(k, k)
        _store_term(terms, DIAGONAL, gl.sum(gl.where(i == j, paths, 0.0), 1))
        paths = gl.where(i > j, paths + dkk * warpgroup_mma_wait(0, [kk]), 0.0)
        _store_term(terms, ROW_SUM, gl.sum(paths * for_columns(factors, BETA), 1))
        _store_term(terms, COLUMN_SUM, gl.sum(paths, 0))


@gluon.jit
def _token_gradients(
    tiles: _Tiles,
    barriers: _Barriers,
    piece: Piece,
    boundary_dstates: gl.tensor,
    targets: gl.tuple,
    all_terms: gl.tensor,
    L2NORM: gl.constexpr,
) -> None:
    """Write dV, dK and dQ."""
    dq_out, dk_out, dv_out = targets
    left, right = add_state(zero_state(), boundary_dstates, piece.after, piece, 1)
    last = gl.cdiv(piece.length, TILE) - 1
    for done in range(last + 1):
        chunk, phase = last - done, done & 1
        factors = tiles.factors.index(chunk & 1)
        terms = all_terms + block_of(piece, chunk) * (TERMS * TILE)
        row, rows = chunk_rows(piece, chunk)
        dv, read, updating = _start_step((left, right), tiles, barriers, chunk, phase, 1)
        left, right = warpgroup_mma_wait(0, _finish_step(dv, read, updating, tiles, barriers, chunk, phase, 1))
        mbarrier.wait(barriers.state_loaded, phase)  # dV takes the place of E in global memory
        mbarrier.wait(barriers.dv_ready, phase)
        send_pair(dv_out, row, rows, piece.head * WIDTH, pair(tiles.dv, 0))
        rk, k_in, k_out = for_rows(factors, RK), for_rows(factors, K_IN), for_rows(factors, K_OUT)
        to_state, from_state = gl.zeros([TILE], gl.float32, ROWS), gl.zeros([TILE], gl.float32, ROWS)
        dk: gl.tuple = ()
        for half in gl.static_range(2):
            _, k, _, e, dv = _pairs(tiles, chunk, 2 + half)
            column = hidden_zero(chunk, 2 + half) + half
            x, y = _times_state(e, tiles.dstate, column), _times_state(dv, tiles.state, column)
            keys = k[half].load(MMA)
            x, y = warpgroup_mma_wait(0, [x, y])
            to_state += gl.sum(x * upcast(keys), 1)
            from_state += gl.sum(y * upcast(keys), 1)
            dk += (x * k_out[:, None] - y * k_in[:, None],)
        mbarrier.wait(barriers.products_ready, phase)
        finishing: gl.tuple = ()
        for half in gl.static_range(2):
            q, k = _pairs(tiles, chunk, 4 + half)[:2]
            dqk, dkk = pair(tiles.products, hidden_zero(chunk, 4 + half))
            started = matmul(transposed(dqk), q[half], dk[half])
            finishing += (matmul(transposed(dkk), k[half], matmul(dkk, k[half], started)),)
        _store_term(terms, TO_STATE, to_state * (decay_to_end(factors) * rk))
        from_state *= k_in
        held = (k[0].load(MMA), k[1].load(MMA)) if L2NORM else None
        finished = warpgroup_mma_wait(0, finishing)
        finish_sending()
        _send_gradient(finished, held, rk, dv, dk_out, piece, chunk, L2NORM)

        q, k, do = _pairs(tiles, chunk, 6)[:3]
        zero = hidden_zero(chunk, 6)
        z = _times_state(do, tiles.state, zero), _times_state(do, tiles.state, zero + 1)
        q_in, held = for_rows(factors, Q_IN), (q[0].load(MMA), q[1].load(MMA))
        arrive(barriers.q_free)
        z = warpgroup_mma_wait(0, z)
        arrive(barriers.state_free)
        # dg takes row_sum - from_state, so z's share of the first goes into the second.
        _store_term(terms, FROM_STATE, from_state - _row_dots(z, held) * q_in)
        dqk = tiles.products.index(zero)
        dq = matmul(dqk, k[0], z[0] * q_in[:, None]), matmul(dqk, k[1], z[1] * q_in[:, None])
        _send_gradient(warpgroup_mma_wait(0, dq), held, for_rows(factors, RQ), do, dq_out, piece, chunk, L2NORM)
    finish_sending()


@Kernel
@gluon.jit(do_not_specialize=SIZES)
def hopper_reverse(
    q_in: Descriptor,
    k_in: Descriptor,
    do_in: Descriptor,
    triangles: gl.tensor,
    factors: gl.tensor,
    cu_seqlens: gl.tensor,
    order: gl.tensor,
    first_states: Descriptor,
    boundary_dstates: gl.tensor,
    dq: Descriptor,
    dk: Descriptor,
    dv: Descriptor,
    dq_scales: gl.tensor,
    dk_scales: gl.tensor,
    terms: gl.tensor,
    scale: gl.tensor,
    sequences: gl.tensor,
    tokens: gl.tensor,
    piece_len: gl.tensor,
    boundaries: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    L2NORM: gl.constexpr,
) -> None:
    """Write dQ, dK and dV for each value head over what `hopper_states` left there, and the terms of dg and dbeta."""
    piece = own_piece(
        gl.program_id(0), cu_seqlens, order, (sequences, tokens, piece_len, boundaries), heads, group, False
    )
    if piece.length <= 0:
        return
    tiles = _Tiles(
        allocate_tiles(2), allocate_tiles(4), allocate_tiles(4), allocate_tiles(2), allocate_tiles(4),
        allocate_tiles(PARTS), allocate_factors(2), allocate_tiles(4), allocate_tiles(2), allocate_tiles(2),
    )  # fmt: skip
    barriers = _Barriers(
        _barrier(1), _barrier(THREADS), _barrier(1), _barrier(1), _barrier(1), _barrier(2), _barrier(1), _barrier(2),
        _barrier(1),
    )  # fmt: skip
    publish()
    gl.warp_specialize(
        [
            (_pair_gradients, (tiles, barriers, piece, boundary_dstates, terms, scale)),
            (
                _token_gradients,
                (tiles, barriers, piece, boundary_dstates, ((dq, dq_scales), (dk, dk_scales), dv), terms, L2NORM),
            ),
            (
                _load,
                (tiles, barriers, piece, q_in, (k_in, do_in, triangles, factors), (dv, (dq, dk), first_states), terms),
            ),
        ],
        [4, 4],
        [232, 40],
    )
