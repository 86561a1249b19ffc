"""dQ, dK, dg and dbeta, from what the two scans stored. One program takes a chunk and a value head.

    dqk = scale (dO E^T) * Gamma           dkk = -strict_lower((dV E^T) * Gamma)
    x   = E dS+^T          y = dV S^T      z   = dO S^T

    dQ = scale gamma z + (dqk beta) K
    dK = rho beta x - gamma y + (dqk beta)^T Q + (dkk beta) K + (dkk beta)^T K

Here beta scales columns. In the code, each of these also takes the reciprocal norms of its rows and columns, and
dq's accumulator holds z.
`chunk_gradients` leaves six terms for each token, from which `gate_gradients` makes dg and dbeta:

    paths       = dqk * Q K^T + dkk * K K^T
    diagonal[t] = paths[t, t]              column_sum[j] = sum over i > j of paths[i, j]
    row_sum[i]  = sum over j < i of paths[i, j] beta[j] + scale gamma[i] Q[i].z[i]
    from_state[i] = gamma[i] K[i].y[i]
    to_state[j] = rho[j] K[j].x[j]         state_dot = sum(S * dS+)

    dbeta[t] = diagonal[t] + column_sum[t] + to_state[t]
    dg[t]    = sum over i >= t of (row_sum[i] - from_state[i] - beta[i] column_sum[i])
             + sum over j < t of beta[j] to_state[j] + gamma_last state_dot

The first sum of dg is the paths with i >= t > j, so every term has passed through exp(g[t]). Terms that have not are
left out, not added and then subtracted, and dg keeps its relative precision under strong decay.
"""

import triton
import triton.language as tl

from twinops.fast.common.kernels import chunk_span, load_tile, matmul, store_tile, zero_padding
from twinops.fast.common.launching import Kernel
from twinops.fast.delta_rule.triton.chunks import (
    FACTORS,
    HIGH,
    K_IN,
    LOW,
    Q_IN,
    RK,
    RQ,
    decay_mask,
    decay_to_end,
    l2norm_backward,
    load_factor,
    load_gate,
    load_last,
    load_rows,
    reciprocal_norm,
    store_rows,
)

# `terms` is [slots, HV, TERMS, CHUNK].
DIAGONAL = tl.constexpr(0)
COLUMN_SUM = tl.constexpr(1)
ROW_SUM = tl.constexpr(2)
TO_STATE = tl.constexpr(3)
FROM_STATE = tl.constexpr(4)
STATE_DOT = tl.constexpr(5)  # one number
TERMS = tl.constexpr(6)


@triton.jit
def state_dot_tile(
    states: tl.tensor,
    dstates: tl.tensor,
    value: tl.tensor,
    key: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Return a tile of S * dS+, summed down to 8 rows.

    It loads its own copies: on Hopper, Triton 3.6 gives a tile that feeds both a matmul and a sum one buffer too few,
    and loads the next tile over it while the matmul still reads it.
    """
    acc = tl.zeros((8, BLOCK_K), tl.float32)
    for row in tl.static_range(0, BLOCK_V, 8):
        at, rows = (value + row) * K + key, V - value - row
        state = load_tile(states + at, K, rows, K - key, 8, BLOCK_K).to(tl.float32)
        acc += state * load_tile(dstates + at, K, rows, K - key, 8, BLOCK_K)
    return acc


@triton.jit
def _load_qk(
    x_in: tl.tensor_descriptor | tl.tuple,
    whole: tl.tensor,
    chunk: tl.tuple,
    key: tl.tensor,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Return a tile of Q or K: `whole`, if one tile holds all the keys and is loaded already."""
    start, length, column = chunk
    return load_rows(x_in, start, length, column + key, K - key, CHUNK, BLOCK_K) if whole is None else whole


@Kernel
@triton.jit(do_not_specialize=["sequences", "tokens", "heads", "group", "first_head", "round_heads"])
def chunk_gradients(
    q_in: tl.tensor_descriptor | tl.tuple,
    k_in: tl.tensor_descriptor | tl.tuple,
    beta_in: tl.tensor,
    do_in: tl.tensor_descriptor | tl.tuple,
    e_in: tl.tensor_descriptor | tl.tuple,
    dv_in: tl.tensor_descriptor | tl.tuple,
    states: tl.tensor_descriptor | tl.tuple,
    dstates: tl.tensor_descriptor | tl.tuple,
    flat_states: tl.tensor,
    flat_dstates: tl.tensor,
    factors: tl.tensor,
    cu_seqlens: tl.tensor,
    dq_out: tl.tensor_descriptor | tl.tuple,
    dk_out: tl.tensor_descriptor | tl.tuple,
    terms: tl.tensor,
    scale: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    first_head: tl.tensor,
    round_heads: tl.tensor,
    L2NORM: tl.constexpr,
    DTYPE: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """Write dQ and dK for each value head, and the terms of dg and dbeta."""
    slot, head = tl.program_id(0) // round_heads, first_head + tl.program_id(0) % round_heads
    block = slot.to(tl.int64) * heads + head
    start, length = chunk_span(cu_seqlens, slot, sequences, tokens, CHUNK)
    if length <= 0:
        return

    key_column, state_row = head // group * K, tl.program_id(0).to(tl.int64) * V
    token = tl.arange(0, CHUNK)
    earlier = token[:, None] > token[None, :]
    factors += block * (FACTORS * CHUNK)
    terms += block * (TERMS * CHUNK)
    flat_states, flat_dstates = flat_states + state_row * K, flat_dstates + state_row * K

    dqk = tl.zeros((CHUNK, CHUNK), tl.float32)
    dkk = tl.zeros((CHUNK, CHUNK), tl.float32)
    for value in range(0, V, BLOCK_V):
        e = load_rows(e_in, start, length, head * V + value, V - value, CHUNK, BLOCK_V)
        do = load_rows(do_in, start, length, head * V + value, V - value, CHUNK, BLOCK_V)
        dv = load_rows(dv_in, start, length, head * V + value, V - value, CHUNK, BLOCK_V)
        dqk = matmul(do, tl.trans(e), dqk, DTYPE)
        dkk = matmul(dv, tl.trans(e), dkk, DTYPE)
    beta = load_gate(beta_in + start * heads + head, heads, length, CHUNK)
    high, low = load_factor(factors, HIGH, CHUNK), load_factor(factors, LOW, CHUNK)
    rq, rk = load_factor(factors, RQ, CHUNK), load_factor(factors, RK, CHUNK)
    decay = decay_mask(high, low) * rk[None, :]
    dqk *= decay * (scale * rq)[:, None]
    dkk = tl.where(earlier, dkk * decay * -rk[:, None], 0.0)

    chunk = start, length, key_column
    whole_q = _load_qk(q_in, None, chunk, 0, K, CHUNK, BLOCK_K) if K <= BLOCK_K else None
    whole_k = _load_qk(k_in, None, chunk, 0, K, CHUNK, BLOCK_K) if K <= BLOCK_K else None
    qk = tl.zeros((CHUNK, CHUNK), tl.float32)
    kk = tl.zeros((CHUNK, CHUNK), tl.float32)
    for key in range(0, K, BLOCK_K):
        q = _load_qk(q_in, whole_q, chunk, key, K, CHUNK, BLOCK_K)
        k = _load_qk(k_in, whole_k, chunk, key, K, CHUNK, BLOCK_K)
        qk = matmul(q, tl.trans(k), qk, DTYPE)
        kk = matmul(k, tl.trans(k), kk, DTYPE)
    paths = dqk * qk + dkk * kk
    tl.store(terms + DIAGONAL * CHUNK + token, tl.sum(tl.where(token[:, None] == token[None, :], paths, 0.0), 1))
    paths = tl.where(earlier, paths, 0.0)
    tl.store(terms + COLUMN_SUM * CHUNK + token, tl.sum(paths, 0))
    row_sum = tl.sum(paths * beta[None, :], 1)
    dqk = (dqk * beta[None, :]).to(DTYPE)
    dkk = (dkk * beta[None, :]).to(DTYPE)

    rho_rk = decay_to_end(factors, high, low, CHUNK) * rk
    gamma_rk = load_factor(factors, K_IN, CHUNK)
    to_state, state_dot = tl.zeros((CHUNK,), tl.float32), tl.zeros((8, BLOCK_K), tl.float32)
    from_state = tl.zeros((CHUNK,), tl.float32)
    for key in range(0, K, BLOCK_K):
        keys = K - key
        x = tl.zeros((CHUNK, BLOCK_K), tl.float32)
        y = tl.zeros((CHUNK, BLOCK_K), tl.float32)
        for value in range(0, V, BLOCK_V):
            state = load_rows(states, state_row + value, V - value, key, keys, BLOCK_V, BLOCK_K)
            dstate = load_rows(dstates, state_row + value, V - value, key, keys, BLOCK_V, BLOCK_K)
            x = matmul(load_rows(e_in, start, length, head * V + value, V - value, CHUNK, BLOCK_V), dstate, x, DTYPE)
            y = matmul(load_rows(dv_in, start, length, head * V + value, V - value, CHUNK, BLOCK_V), state, y, DTYPE)
            state_dot += state_dot_tile(flat_states, flat_dstates, value, key, K, V, BLOCK_V, BLOCK_K)
        k = _load_qk(k_in, whole_k, chunk, key, K, CHUNK, BLOCK_K)
        # The copy that the matmuls read would otherwise be held in registers too, from the start.
        k_again = _load_qk(k_in, None, chunk, key, K, CHUNK, BLOCK_K) if K <= BLOCK_K else k
        to_state += tl.sum(x * k_again, 1) * rho_rk
        from_state += tl.sum(y * k_again, 1) * gamma_rk
        dk = x * (rho_rk * beta)[:, None] - y * gamma_rk[:, None]
        dk = matmul(tl.trans(dqk), _load_qk(q_in, whole_q, chunk, key, K, CHUNK, BLOCK_K), dk, DTYPE)
        dk = matmul(tl.trans(dkk), k, matmul(dkk, k, dk, DTYPE), DTYPE)
        if L2NORM:
            dk = l2norm_backward(dk, k_again, rk)
        store_rows(dk_out, start, length, head * K + key, keys, dk)
    tl.store(terms + TO_STATE * CHUNK + token, to_state)
    tl.store(terms + FROM_STATE * CHUNK + token, from_state)
    tl.store(terms + STATE_DOT * CHUNK, tl.sum(state_dot))

    # dQ comes last, since it may take the place of E.
    scaled_gamma_rq = load_factor(factors, Q_IN, CHUNK)
    for key in range(0, K, BLOCK_K):
        keys = K - key
        dq = tl.zeros((CHUNK, BLOCK_K), tl.float32)
        for value in range(0, V, BLOCK_V):
            do = load_rows(do_in, start, length, head * V + value, V - value, CHUNK, BLOCK_V)
            dq = matmul(do, load_rows(states, state_row + value, V - value, key, keys, BLOCK_V, BLOCK_K), dq, DTYPE)
        q = _load_qk(q_in, None, chunk, key, K, CHUNK, BLOCK_K)
        dq *= scaled_gamma_rq[:, None]
        row_sum += tl.sum(dq * q, 1)
        dq = matmul(dqk, _load_qk(k_in, whole_k, chunk, key, K, CHUNK, BLOCK_K), dq, DTYPE)
        if L2NORM:
            dq = l2norm_backward(dq, q, rq)
        store_rows(dq_out, start, length, head * K + key, keys, dq)
    tl.store(terms + ROW_SUM * CHUNK + token, row_sum)


@triton.jit
def _exclusive_add(
    total: tl.tensor, but_last: tl.tensor, next_total: tl.tensor, next_but_last: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Combine two runs of a scan that gives each element the sum of those before it."""
    return total + next_total, total + next_but_last


@Kernel
@triton.jit(do_not_specialize=["sequences", "tokens", "heads"])
def gate_gradients(
    terms: tl.tensor,
    factors: tl.tensor,
    beta_in: tl.tensor,
    cu_seqlens: tl.tensor,
    dg_out: tl.tensor,
    dbeta_out: tl.tensor,
    dq: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """Write a chunk's dg and dbeta for `HEADS` heads. Tokens in no segment get their zeros here, in every gradient."""
    slot, first = tl.program_id(0) // tl.cdiv(heads, HEADS), tl.program_id(0) % tl.cdiv(heads, HEADS) * HEADS
    start, length = chunk_span(cu_seqlens, slot, sequences, tokens, CHUNK)
    count = tl.minimum(heads - first, HEADS)
    if cu_seqlens is not None:
        for head in range(first, first + count):
            zero_padding(dq, cu_seqlens, slot, head, heads, sequences, tokens, K, CHUNK)
            zero_padding(dk, cu_seqlens, slot, head, heads, sequences, tokens, K, CHUNK)
            zero_padding(dv, cu_seqlens, slot, head, heads, sequences, tokens, V, CHUNK)
            zero_padding(dg_out, cu_seqlens, slot, head, heads, sequences, tokens, 1, CHUNK)
            zero_padding(dbeta_out, cu_seqlens, slot, head, heads, sequences, tokens, 1, CHUNK)
    if length <= 0:
        return

    block = slot.to(tl.int64) * heads + first + tl.minimum(tl.arange(0, HEADS), count - 1)[:, None]
    terms += block * (TERMS * CHUNK)
    at = start * heads + first
    beta = tl.trans(load_tile(beta_in + at, heads, length, count, CHUNK, HEADS)).to(tl.float32)
    column_sum, to_state = load_factor(terms, COLUMN_SUM, CHUNK), load_factor(terms, TO_STATE, CHUNK)
    _, to_state_before = tl.associative_scan((beta * to_state, tl.zeros_like(to_state)), 1, _exclusive_add)
    row_sum = load_factor(terms, ROW_SUM, CHUNK) - load_factor(terms, FROM_STATE, CHUNK)
    dg = tl.cumsum(row_sum - beta * column_sum, 1, reverse=True)
    gamma_last = tl.exp2(load_last(factors + block * (FACTORS * CHUNK), HIGH, CHUNK))
    dg += to_state_before + gamma_last * tl.load(terms + STATE_DOT * CHUNK)
    dbeta = load_factor(terms, DIAGONAL, CHUNK) + column_sum + to_state
    store_tile(dg_out + at, heads, length, count, tl.trans(dg))
    store_tile(dbeta_out + at, heads, length, count, tl.trans(dbeta))


@Kernel
@triton.jit(do_not_specialize=["rows", "key_heads", "group"])
def join_gradients(
    partial: tl.tensor,
    x_in: tl.tensor,
    dx_out: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    key_heads: tl.tensor,
    group: tl.tensor,
    L2NORM: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    row_scales: tl.tensor = None,
) -> None:
    """Finish dQ or dK where no one program saw all of it: sum a group's value heads, then apply `l2norm_backward`."""
    start, head = (tl.program_id(0) // key_heads).to(tl.int64) * ROWS, tl.program_id(0) % key_heads
    count = tl.minimum(rows - start, ROWS).to(tl.int32)
    at = start * key_heads + head
    dx = tl.zeros((ROWS, BLOCK_K), tl.float32)
    for member in range(group):
        share = load_tile(partial + (at * group + member) * K, key_heads * group * K, count, K, ROWS, BLOCK_K)
        if row_scales is not None:
            share *= load_tile(row_scales + (at * group + member), key_heads * group, count, 1, ROWS, 1)
        dx += share
    if L2NORM:
        x = load_tile(x_in + start * x_stride + head * K, x_stride, count, K, ROWS, BLOCK_K)
        # A token in no segment has no gradient, whatever its x holds.
        x = tl.where(tl.sum(tl.abs(dx), 1)[:, None] == 0.0, 0.0, x.to(tl.float32))
        dx = l2norm_backward(dx, x, reciprocal_norm(x))
    store_tile(dx_out + at * K, key_heads * K, count, K, dx)
