"""All gradients but dV, from what the two scans stored. One program takes a chunk and a value head.

    pairs = the gradient of `products`: -dV E^T below the diagonal, and E dO^T on and above it
    dQ    = gamma (dO S^T) + ...          dK = rho beta (E dS+^T) - gamma (dV S^T) + ...

and each level adds the backward pass of its one matmul. Each decay is exp(spans g), so it adds spans^T (x dx) to dg,
for the x that it scaled. Every term of dg[t] has thus passed through exp(g[t]), and none is added and then subtracted:
dg keeps its relative precision under strong decay, and A_log's gradient, which weighs it by g, keeps its own.

Tiles are transposed, to [keys, tokens]. Each matmul then has a computed tile on its left, and on its right a matrix of
[tokens, tokens] that all warps share.
"""

import triton
import triton.language as tl

from twinops.fast.common.kernels import LOG2_E, chunk_span, load_tile, matmul, store_tile, zero_padding
from twinops.fast.common.launching import Kernel
from twinops.fast.delta_rule.triton.chunks import (
    FACTORS,
    Q_IN,
    RK,
    RQ,
    l2norm_backward,
    load_factor,
    load_gate,
    load_rows,
)
from twinops.fast.delta_rule.triton.gradients import state_dot_tile
from twinops.fast.kda.triton.chunks import gate, load_square


@Kernel
@triton.jit(do_not_specialize=["sequences", "tokens", "heads"])
def zero_padded_gradients(
    dq: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    dg: tl.tensor,
    dbeta: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Give tokens in no segment their zeros."""
    slot, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    zero_padding(dq, cu_seqlens, slot, head, heads, sequences, tokens, K, CHUNK)
    zero_padding(dk, cu_seqlens, slot, head, heads, sequences, tokens, K, CHUNK)
    zero_padding(dv, cu_seqlens, slot, head, heads, sequences, tokens, V, CHUNK)
    zero_padding(dg, cu_seqlens, slot, head, heads, sequences, tokens, K, CHUNK)
    zero_padding(dbeta, cu_seqlens, slot, head, heads, sequences, tokens, 1, CHUNK)


@Kernel
@triton.jit(do_not_specialize=["sequences", "tokens", "heads", "group", "first_head", "round_heads"])
def decayed_chunk_gradients(
    q_in: tl.tensor,
    k_in: tl.tensor,
    g_in: tl.tensor,
    beta_in: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    do_in: tl.tensor_descriptor | tl.tuple,
    e_in: tl.tensor_descriptor | tl.tuple,
    dv_in: tl.tensor_descriptor | tl.tuple,
    states: tl.tensor_descriptor | tl.tuple,
    dstates: tl.tensor_descriptor | tl.tuple,
    flat_states: tl.tensor,
    flat_dstates: tl.tensor,
    factors: tl.tensor,
    products: tl.tensor,
    cu_seqlens: tl.tensor,
    spans: tl.tensor,
    dq_out: tl.tensor,
    dk_out: tl.tensor,
    dg_out: tl.tensor,
    dbeta_out: tl.tensor,
    da_log_partial: tl.tensor,
    dbias_partial: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    lower_bound: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    first_head: tl.tensor,
    round_heads: tl.tensor,
    L2NORM: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    LEVELS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """Write dQ and dK for each value head, dg, dbeta, and the chunk's share of the gate's parameters' gradients."""
    DTYPE: tl.constexpr = products.dtype.element_ty
    slot, head = tl.program_id(0) // round_heads, first_head + tl.program_id(0) % round_heads
    block, state_row = slot.to(tl.int64) * heads + head, tl.program_id(0).to(tl.int64) * V
    start, length = chunk_span(cu_seqlens, slot, sequences, tokens, CHUNK)
    if length <= 0:
        return

    token = tl.arange(0, CHUNK)
    row, column = token[:, None], token[None, :]
    factors += block * (FACTORS * CHUNK)
    flat_states, flat_dstates = flat_states + state_row * K, flat_dstates + state_row * K
    dbeta, da_log = tl.zeros((CHUNK,), tl.float32), 0.0
    for key in range(0, K, BLOCK_K):
        at, keys, channel = (start * heads + head) * K + key, K - key, key + tl.arange(0, BLOCK_K)
        q = load_tile(q_in + start * q_stride + head // group * K + key, q_stride, length, keys, CHUNK, BLOCK_K)
        k = load_tile(k_in + start * k_stride + head // group * K + key, k_stride, length, keys, CHUNK, BLOCK_K)
        raw = load_tile(g_in + at, heads * K, length, keys, CHUNK, BLOCK_K)
        beta = load_gate(beta_in + start * heads + head, heads, length, CHUNK)
        scaled_rq, rk = load_factor(factors, Q_IN, CHUNK), load_factor(factors, RK, CHUNK)

        dq, dk = tl.zeros((BLOCK_K, CHUNK), tl.float32), tl.zeros((BLOCK_K, CHUNK), tl.float32)
        written, state_dot = tl.zeros((BLOCK_K, CHUNK), tl.float32), tl.zeros((8, BLOCK_K), tl.float32)
        dqk, dkk = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
        for value in range(0, V, BLOCK_V):
            e = load_rows(e_in, start, length, head * V + value, V - value, CHUNK, BLOCK_V)
            do = load_rows(do_in, start, length, head * V + value, V - value, CHUNK, BLOCK_V)
            dv = load_rows(dv_in, start, length, head * V + value, V - value, CHUNK, BLOCK_V)
            state = tl.trans(load_rows(states, state_row + value, V - value, key, keys, BLOCK_V, BLOCK_K).to(DTYPE))
            dstate = tl.trans(load_rows(dstates, state_row + value, V - value, key, keys, BLOCK_V, BLOCK_K).to(DTYPE))
            dqk, dkk = matmul(e, tl.trans(do), dqk, DTYPE), matmul(dv, tl.trans(e), dkk, DTYPE)
            dq, dk = matmul(state, tl.trans(do), dq, DTYPE), matmul(state, tl.trans(dv), dk, DTYPE)
            written = matmul(dstate, tl.trans(e), written, DTYPE)
            state_dot += state_dot_tile(flat_states, flat_dstates, value, key, K, V, BLOCK_V, BLOCK_K)

        pairs = tl.where(row > column, dkk * -rk[None, :], dqk * scaled_rq[None, :]) * rk[:, None]
        if key == 0:  # beta is that of a pair's earlier token
            paths = pairs * load_square(products, block, CHUNK)
            dbeta += tl.sum(tl.where(row > column, paths, 0.0), 0) + tl.sum(tl.where(row > column, 0.0, paths), 1)
        pairs *= tl.where(row > column, beta[None, :], beta[:, None])
        own = tl.sum(tl.where(row == column, pairs, 0.0), 1)[None, :]
        dqk, dkk = tl.where(row < column, pairs, 0.0).to(DTYPE), tl.where(row > column, pairs, 0.0).to(DTYPE)
        dkk += tl.trans(dkk)

        g = gate(raw, a_log, dt_bias, lower_bound, head, channel[None, :], K)[0]
        g = tl.where(row < length, g * LOG2_E, 0.0).to(DTYPE)
        through_chunk = tl.exp2(tl.sum(g.to(tl.float32), 0)) * tl.sum(state_dot, 0)
        q, k, g = tl.trans(q.to(DTYPE)), tl.trans(k.to(DTYPE)), tl.trans(g)
        span = load_square(spans, LEVELS, CHUNK)
        written *= tl.exp2(matmul(g, tl.trans(span), None, DTYPE)) * rk[None, :]
        dbeta += tl.sum(k * written, 0)
        written *= beta[None, :]
        dg = matmul(k * written, span, None, DTYPE) + through_chunk[:, None]
        span = load_square(spans, LEVELS + 1, CHUNK)
        gamma = tl.exp2(matmul(g, tl.trans(span), None, DTYPE))
        dq *= gamma * scaled_rq[None, :]
        dk *= gamma * -rk[None, :]
        dg = matmul(q * dq + k * dk, span, dg, DTYPE)
        dq, dk = dq + own * k, dk + written + own * q

        for level in tl.range(LEVELS, num_stages=2):
            span, joins = load_square(spans, level, CHUNK), tl.where((row ^ column) >> level == 1, 1.0, 0.0).to(DTYPE)
            joined_qk, joined_kk = dqk * joins, dkk * joins
            decay = tl.exp2(matmul(g, tl.trans(span), None, DTYPE))
            q_decayed, k_decayed = q * decay.to(DTYPE), k * decay.to(DTYPE)
            to_k = matmul(k_decayed, joined_kk, matmul(q_decayed, tl.trans(joined_qk), None, DTYPE), DTYPE)
            dk += to_k * decay
            terms = k_decayed * to_k.to(DTYPE)
            to_q = matmul(k_decayed, joined_qk, None, DTYPE)
            dq += to_q * decay
            dg = matmul(q_decayed * to_q.to(DTYPE) + terms, span, dg, DTYPE)

        dq, dk = tl.trans(dq), tl.trans(dk)
        if L2NORM:
            dq = l2norm_backward(dq, tl.trans(q), load_factor(factors, RQ, CHUNK))
            dk = l2norm_backward(dk, tl.trans(k), load_factor(factors, RK, CHUNK))
        store_tile(dq_out + at, heads * K, length, keys, dq)
        store_tile(dk_out + at, heads * K, length, keys, dk)

        # The gate is computed again, since no registers are left to hold it.
        raw = load_tile(g_in + at, heads * K, length, keys, CHUNK, BLOCK_K)
        exact, slope, by_a_log = gate(raw, a_log, dt_bias, lower_bound, head, channel[None, :], K)
        dg = tl.where(row < length, tl.trans(dg), 0.0)
        if tl.float32 != DTYPE:  # every term has the factor exp(g[t]), for which the rounded g stood in
            dg *= tl.exp2(exact * LOG2_E - tl.trans(g).to(tl.float32))
        store_tile(dg_out + at, heads * K, length, keys, dg * slope)
        if a_log is not None:
            da_log += tl.sum(dg * by_a_log)
        if dt_bias is not None:
            tl.store(dbias_partial + block * K + channel, tl.sum(dg * slope, 0), mask=channel < K)

    tl.store(dbeta_out + (start + token) * heads + head, dbeta.to(dbeta_out.dtype.element_ty), mask=token < length)
    if a_log is not None:
        tl.store(da_log_partial + block, da_log)
