"""All gradients but dV, for a chunk and a value head. ../triton/gradients.py has the equations.

Two warpgroups run the same code, each on 64 keys of tiles that are transposed to [keys, tokens]. Only dQ, dK and dg
stay in registers from level to level. With `joined` the part of `pairs` that a level joins, and w as in the forward,

    dk += decay ((w decay) joined^T)            dw += decay ((k decay) joined)
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from twinops.fast.common.hopper import (
    TILE,
    TILE_BYTES,
    Descriptor,
    Shared,
    allocate_barriers,
    allocate_matrix,
    allocate_tiles,
    fetch,
    invalidate_barriers,
    matmul,
    multiply_add,
    publish,
    rounded,
    sync_threads,
    transposed,
    upcast,
)
from twinops.fast.common.kernels import LOG2_E, chunk_span
from twinops.fast.common.launching import Kernel
from twinops.fast.delta_rule.gluon.chunks import WIDTH, allocate_factors, factor
from twinops.fast.delta_rule.triton.chunks import FACTORS, K_OUT, Q_IN, RK, RQ
from twinops.fast.kda.triton.chunks import gate

_LEVELS = gl.constexpr(6)
_TO_END, _FROM_START = gl.constexpr(6), gl.constexpr(7)  # the spans of rho and gamma
_TALL = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 64, 16]))  # [keys, tokens]
_SQUARE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 32, 16]))  # [tokens, tokens]
_LEFT = gl.constexpr(gl.DotOperandLayout(0, _TALL.value, 2))
_KEYS, _TOKENS = gl.constexpr(gl.SliceLayout(1, _TALL.value)), gl.constexpr(gl.SliceLayout(0, _TALL.value))
_ROWS, _COLUMNS = gl.constexpr(gl.SliceLayout(1, _SQUARE.value)), gl.constexpr(gl.SliceLayout(0, _SQUARE.value))
_GLOBAL = gl.constexpr(gl.BlockedLayout([8, 1], [16, 2], [1, 8], [0, 1]))  # a thread has 8 keys of a token
_FLAT = gl.constexpr(gl.BlockedLayout([2], [32], [8], [0]))


@gluon.jit
def _left(x: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, _LEFT, assert_trivial=True)


@gluon.jit
def _product(a: gl.base_value, b: Shared, ROWS: gl.constexpr = WIDTH, LAYOUT: gl.constexpr = _TALL) -> gl.base_value:
    return warpgroup_mma(a, b, gl.zeros([ROWS, TILE], gl.float32, LAYOUT), use_acc=False, is_async=True)


@gluon.jit
def _by_token(factors: Shared, FACTOR: gl.constexpr) -> gl.tensor:
    return factor(factors, FACTOR).load(_TOKENS)[None, :]


@gluon.jit
def _offsets(heads: gl.tensor, length: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Return where a tile's elements lie in global memory, and which of them are in the sequence."""
    key, token = gl.arange(0, WIDTH, gl.SliceLayout(1, _GLOBAL)), gl.arange(0, TILE, gl.SliceLayout(0, _GLOBAL))
    return key[:, None] + token[None, :] * (heads * WIDTH), token[None, :] < length


@gluon.jit
def _store(out: gl.tensor, x: gl.tensor, heads: gl.tensor, length: gl.tensor) -> None:
    offsets, mask = _offsets(heads, length)
    x = rounded(x) if out.dtype.element_ty == gl.bfloat16 else x.to(out.dtype.element_ty)
    gl.store(out + offsets, gl.convert_layout(x, _GLOBAL), mask=mask)


@gluon.jit
def _join_pairs(dqk: gl.tensor, dkk: gl.tensor, products: gl.tensor, factors: Shared, joined: Shared) -> gl.tuple:
    """Store each level's part of `pairs`. Return its diagonal, and the pairs' share of dbeta."""
    row, column = gl.arange(0, TILE, _ROWS)[:, None], gl.arange(0, TILE, _COLUMNS)[None, :]
    rk, k_out = factor(factors, RK), factor(factors, K_OUT)
    pairs = gl.where(row > column, dkk * -rk.load(_ROWS)[:, None], dqk * factor(factors, Q_IN).load(_COLUMNS)[None, :])
    # The norm and beta that remain are those of a pair's earlier token.
    paths = pairs * upcast(products)
    below, above = gl.sum(gl.where(row > column, paths, 0.0), 0), gl.sum(gl.where(row > column, 0.0, paths), 1)
    pairs *= gl.where(row > column, k_out.load(_COLUMNS)[None, :], k_out.load(_ROWS)[:, None])
    held = rounded(pairs)
    for level in gl.static_range(_LEVELS):
        joined.index(level).store(gl.where(row >> level == column >> level ^ 1, held, 0.0))
    own = gl.sum(gl.where(row == column, pairs, 0.0), 1)
    return gl.convert_layout(own, _TOKENS)[None, :], gl.convert_layout(above, _COLUMNS) + below


@gluon.jit
def _add_level(gradients: gl.tuple, inputs: gl.tuple, span: Shared, joined: Shared, level: gl.tensor) -> gl.tuple:
    """Return dQ, dK and dg with a level's terms."""
    dq, dk, dg = gradients
    q, k, g = inputs
    decay = _product(g, transposed(span))
    is_later = gl.arange(0, TILE, _TOKENS)[None, :] >> level & 1 == 1
    decay = gl.exp2(warpgroup_mma_wait(0, [decay]))
    held, keys = rounded(decay), k.load(_TALL)
    k_decayed = multiply_add(keys, held)
    to_w = _product(_left(k_decayed), joined)
    w_decayed = multiply_add(gl.where(is_later, q.load(_TALL), keys), held)
    to_w = warpgroup_mma_wait(0, [to_w])
    dq, dk = gl.where(is_later, dq + to_w * decay, dq), gl.where(is_later, dk, dk + to_w * decay)
    terms = multiply_add(w_decayed, rounded(to_w))
    to_k = warpgroup_mma_wait(0, [_product(_left(w_decayed), transposed(joined))])
    dg = matmul(_left(multiply_add(k_decayed, rounded(to_k), terms)), span, dg)
    return dq, dk + to_k * decay, warpgroup_mma_wait(0, [dg])


@gluon.jit
def _through_norm(d: gl.tensor, x: Shared, reciprocal: gl.tensor) -> gl.tensor:
    """Return the gradient of x, given `d`, which treats its reciprocal norm as a constant."""
    x32 = upcast(x.load(_TALL))
    return d - x32 * (gl.sum(d * x32, 0)[None, :] * reciprocal * reciprocal)


@Kernel
@gluon.jit(do_not_specialize=["sequences", "tokens", "heads", "group", "first_head", "round_heads"])
def hopper_decayed_gradients(
    q_in: Descriptor,
    k_in: Descriptor,
    do_in: Descriptor,
    e_in: Descriptor,
    dv_in: Descriptor,
    states: Descriptor,
    dstates: Descriptor,
    spans_in: Descriptor,
    g_in: gl.tensor,
    a_log: gl.tensor,
    dt_bias: gl.tensor,
    factors_in: gl.tensor,
    products_in: gl.tensor,
    cu_seqlens: gl.tensor,
    dq_out: gl.tensor,
    dk_out: gl.tensor,
    dg_out: gl.tensor,
    dbeta_out: gl.tensor,
    da_log_partial: gl.tensor,
    dbias_partial: gl.tensor,
    lower_bound: gl.tensor,
    sequences: gl.tensor,
    tokens: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    first_head: gl.tensor,
    round_heads: gl.tensor,
    L2NORM: gl.constexpr,
) -> None:
    """Write dQ and dK for each value head, dg, dbeta, and the chunk's share of the gate's parameters' gradients."""
    slot, head = gl.program_id(0) // round_heads, first_head + gl.program_id(0) % round_heads
    start, length = chunk_span(cu_seqlens, slot, sequences, tokens, TILE)
    if length <= 0:
        return
    block, at = slot.to(gl.int64) * heads + head, (start * heads + head) * WIDTH
    offsets, mask = _offsets(heads, length)
    raw = gl.load(g_in + at + offsets, mask=mask, other=0.0)
    all_factors = gl.load(factors_in + block * (FACTORS * TILE) + gl.arange(0, FACTORS * TILE, _FLAT))
    square = gl.arange(0, TILE, _ROWS)[:, None] * TILE + gl.arange(0, TILE, _COLUMNS)[None, :]
    products = gl.load(products_in + block * (TILE * TILE) + square)

    q, k, do = allocate_matrix(TILE, WIDTH), allocate_matrix(TILE, WIDTH), allocate_matrix(TILE, WIDTH)
    e, dv = allocate_matrix(TILE, WIDTH), allocate_matrix(TILE, WIDTH)
    state, dstate = allocate_matrix(WIDTH, WIDTH), allocate_matrix(WIDTH, WIDTH)
    factors, barriers = allocate_factors(1).index(0), allocate_barriers(2, 1)
    loaded, spans_loaded = barriers.index(0), barriers.index(1)
    publish()
    mbarrier.expect(loaded, 18 * TILE_BYTES)
    fetch(e_in, start, length, head * WIDTH, e, loaded)
    fetch(do_in, start, length, head * WIDTH, do, loaded)
    fetch(dv_in, start, length, head * WIDTH, dv, loaded)
    fetch(states, gl.program_id(0) * WIDTH, WIDTH, 0, state, loaded)
    fetch(dstates, gl.program_id(0) * WIDTH, WIDTH, 0, dstate, loaded)
    fetch(q_in, start, length, head // group * WIDTH, q, loaded)
    fetch(k_in, start, length, head // group * WIDTH, k, loaded)
    factors.store(all_factors)
    raw = gl.convert_layout(raw, _TALL)
    spans = allocate_tiles(_LEVELS + 2)
    publish()
    mbarrier.expect(spans_loaded, (_LEVELS + 2) * TILE_BYTES)
    for level in gl.static_range(_LEVELS + 2):
        fetch(spans_in, start * 0 + level * TILE, TILE, 0, spans.index(level), spans_loaded)

    channel, is_token = gl.arange(0, WIDTH, _KEYS), gl.arange(0, TILE, _TOKENS)[None, :] < length
    exact, slope, by_a_log = gate(raw, a_log, dt_bias, lower_bound, head, channel[:, None], WIDTH)
    exact = gl.where(is_token, exact * LOG2_E, 0.0)
    held_g = rounded(exact)
    # Every term of dg has the factor exp(g[t]), for which the rounded g stands in.
    rest = gl.where(is_token, gl.exp2(exact - upcast(held_g)), 0.0)
    slope, by_a_log, through_chunk = rest * slope, rounded(rest * by_a_log), gl.exp2(gl.sum(upcast(held_g), 1))

    mbarrier.wait(loaded, 0)
    dqk, dkk = _product(e, transposed(do), TILE, _SQUARE), _product(dv, transposed(e), TILE, _SQUARE)
    state_dot = gl.zeros([WIDTH, TILE], gl.float32, _TALL)
    for value in gl.static_range(0, WIDTH, TILE):
        part = upcast(transposed(state.slice(value, TILE)).load(_TALL))
        state_dot += part * upcast(transposed(dstate.slice(value, TILE)).load(_TALL))
    through_chunk *= gl.sum(state_dot, 1)
    dq, dk = _product(transposed(state), transposed(do)), _product(transposed(state), transposed(dv))
    written = _product(transposed(dstate), transposed(e))
    dqk, dkk, dq, dk, written = warpgroup_mma_wait(0, [dqk, dkk, dq, dk, written])
    sync_threads()  # what follows takes the place of the states

    joined, g = allocate_tiles(_LEVELS), allocate_matrix(WIDTH, TILE)
    slopes, by_a_logs = allocate_matrix(WIDTH, TILE, gl.float32), allocate_matrix(WIDTH, TILE)
    g.store(held_g)
    slopes.store(slope)
    if a_log is not None:
        by_a_logs.store(by_a_log)
    own, dbeta = _join_pairs(dqk, dkk, products, factors, joined)
    publish()
    mbarrier.wait(spans_loaded, 0)
    q, k = transposed(q), transposed(k)
    written *= gl.exp2(warpgroup_mma_wait(0, [_product(g, transposed(spans.index(_TO_END)))]))
    keys = upcast(k.load(_TALL))
    dbeta += gl.convert_layout(gl.sum(keys * written, 0), _COLUMNS)
    token = gl.arange(0, TILE, _COLUMNS)
    dbeta *= factor(factors, RK).load(_COLUMNS)
    gl.store(dbeta_out + (start + token) * heads + head, dbeta.to(dbeta_out.dtype.element_ty), mask=token < length)
    written *= _by_token(factors, K_OUT)
    to_end = rounded(keys * written)
    gamma = gl.exp2(warpgroup_mma_wait(0, [_product(g, transposed(spans.index(_FROM_START)))]))
    dq *= gamma * _by_token(factors, Q_IN)
    dk *= gamma * -_by_token(factors, RK)
    queries, keys = upcast(q.load(_TALL)), upcast(k.load(_TALL))
    from_start = rounded(queries * dq + keys * dk)
    dq, dk = dq + own * keys, dk + written + own * queries
    dg = matmul(
        _left(to_end), spans.index(_TO_END), gl.zeros([WIDTH, TILE], gl.float32, _TALL) + through_chunk[:, None]
    )
    dg = matmul(_left(from_start), spans.index(_FROM_START), dg)

    dg = warpgroup_mma_wait(0, [dg])
    for level in range(_LEVELS):
        dq, dk, dg = _add_level((dq, dk, dg), (q, k, g), spans.index(level), joined.index(level), level)
    sync_threads()  # and what follows that of the spans

    if L2NORM:
        dq, dk = _through_norm(dq, q, _by_token(factors, RQ)), _through_norm(dk, k, _by_token(factors, RK))
    _store(dq_out + at, dq, heads, length)
    _store(dk_out + at, dk, heads, length)
    if a_log is not None:
        gl.store(da_log_partial + block, gl.sum(gl.sum(dg * upcast(by_a_logs.load(_TALL)), 1), 0))
    dg *= slopes.load(_TALL)
    _store(dg_out + at, dg, heads, length)
    if dt_bias is not None:
        gl.store(dbias_partial + block * WIDTH + channel, gl.sum(dg, 1))
    invalidate_barriers(barriers, 2)
