"""dQ, dK, dg and dbeta, from what the two scans stored. One program a chunk and value head.

    from_o = (dO E^T) * Gamma              from_v = strict_lower((dV E^T) * Gamma)
    paths  = from_o * scale Q K^T - from_v * K K^T
    Z = dO S^T        Y = dV S^T           X = E dS+^T

    dQ = scale (gamma Z + (from_o beta) K)
    dK = rho beta X - gamma Y + scale (from_o beta)^T Q - (from_v beta) K - (from_v beta)^T K
    dbeta[j] = sum_i paths[i, j] + rho[j] K[j].X[j]
    dg[t]    = sum over i >= t > j of paths[i, j] beta[j]
             + sum over i >= t of gamma[i] (scale Q[i].Z[i] - K[i].Y[i])
             + sum over j < t of rho[j] beta[j] K[j].X[j]
             + gamma_last sum(S * dS+)

Here beta scales the columns of from_o and from_v. Every term of dg has passed through exp(g[t]). Terms that have
not are left out, not added and then subtracted, so dg keeps its relative precision under strong decay.
"""

import triton
import triton.language as tl

from twinops.fast.kernels.delta_rule.chunk import RK, RQ, decays, load_factor, load_gate, reciprocal_norm, through_norm
from twinops.fast.kernels.layout import load_tile, product, store_tile
from twinops.fast.kernels.segments import chunk_span, clear_unowned


@triton.jit
def _inner_product(a: tl.tensor, b: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """In a loop of its own. On Hopper, Triton 3.6 gives a tile that feeds both a product and a sum one buffer too
    few, and loads the next tile over it while the product still reads it.
    """
    total = tl.zeros((4096,), tl.float32)
    for start in range(0, SIZE, 4096):
        at = start + tl.arange(0, 4096)
        left, right = tl.load(a + at, mask=at < SIZE, other=0.0), tl.load(b + at, mask=at < SIZE, other=0.0)
        total += left.to(tl.float32) * right.to(tl.float32)
    return tl.sum(total)


@triton.jit(do_not_specialize=["sequences", "tokens", "heads", "group"])
def chunk_gradients(
    q_in: tl.tensor,
    k_in: tl.tensor,
    g_in: tl.tensor,
    beta_in: tl.tensor,
    do_in: tl.tensor,
    e_in: tl.tensor,
    dv_in: tl.tensor,
    states: tl.tensor,
    dstates: tl.tensor,
    factors: tl.tensor,
    offsets: tl.tensor,
    dq_out: tl.tensor,
    dk_out: tl.tensor,
    dg_out: tl.tensor,
    dbeta_out: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    do_stride: tl.tensor,
    scale: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    THROUGH_NORM: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = e_in.dtype.element_ty
    slot, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    block = tl.program_id(0).to(tl.int64)
    start, length = chunk_span(offsets, slot, sequences, tokens, CHUNK)
    if offsets is not None:
        clear_unowned(dq_out, offsets, slot, head, heads, sequences, tokens, K, CHUNK)
        clear_unowned(dk_out, offsets, slot, head, heads, sequences, tokens, K, CHUNK)
        clear_unowned(dv_in, offsets, slot, head, heads, sequences, tokens, V, CHUNK)
        clear_unowned(dg_out, offsets, slot, head, heads, sequences, tokens, 1, CHUNK)
        clear_unowned(dbeta_out, offsets, slot, head, heads, sequences, tokens, 1, CHUNK)
    if length <= 0:
        return

    at = start * heads + head
    q_in += start * q_stride + head // group * K
    k_in += start * k_stride + head // group * K
    do_in += start * do_stride + head * V
    e_in += at * V
    dv_in += at * V
    states += block * (V * K)
    dstates += block * (V * K)
    token = tl.arange(0, CHUNK)
    earlier = token[:, None] > token[None, :]
    carried = _inner_product(states, dstates, V * K)

    from_o = tl.zeros((CHUNK, CHUNK), tl.float32)
    from_v = tl.zeros((CHUNK, CHUNK), tl.float32)
    for value in range(0, V, VALUES):
        e = load_tile(e_in + value, heads * V, length, V - value, CHUNK, VALUES)
        do = load_tile(do_in + value, do_stride, length, V - value, CHUNK, VALUES)
        dv = load_tile(dv_in + value, heads * V, length, V - value, CHUNK, VALUES)
        from_o = product(do, tl.trans(e), from_o, DTYPE)
        from_v = product(dv, tl.trans(e), from_v, DTYPE)
    beta = load_gate(beta_in + at, heads, length, CHUNK)
    gamma, rho, gamma_last, between = decays(load_gate(g_in + at, heads, length, CHUNK), CHUNK)
    rq, rk = load_factor(factors, block, RQ, CHUNK), load_factor(factors, block, RK, CHUNK)
    from_o *= between * scale
    from_v = tl.where(earlier, -from_v * between, 0.0)

    qk = tl.zeros((CHUNK, CHUNK), tl.float32)
    kk = tl.zeros((CHUNK, CHUNK), tl.float32)
    for key in range(0, K, KEYS):
        q = load_tile(q_in + key, q_stride, length, K - key, CHUNK, KEYS)
        k = load_tile(k_in + key, k_stride, length, K - key, CHUNK, KEYS)
        qk = product(q, tl.trans(k), qk, DTYPE)
        kk = product(k, tl.trans(k), kk, DTYPE)
    paths = (from_o * qk * rq[:, None] + from_v * kk * rk[:, None]) * rk[None, :]
    dbeta = tl.sum(paths, 0)
    paths = tl.where(earlier, paths * beta[None, :], 0.0)
    # Summed from the end, row sums less column sums leave the paths with i >= t > j.
    dc = tl.sum(paths, 1) - tl.sum(paths, 0)

    from_o *= beta[None, :]
    from_v *= beta[None, :]
    k_to_dq = (from_o * rk[None, :]).to(DTYPE)
    q_to_dk = tl.trans((from_o * rq[:, None]).to(DTYPE))
    k_to_dk = ((from_v + tl.trans(from_v)) * rk[None, :]).to(DTYPE)

    kept = tl.zeros((CHUNK,), tl.float32)  # rho K.X
    for key in range(0, K, KEYS):
        keys = K - key
        q = load_tile(q_in + key, q_stride, length, keys, CHUNK, KEYS)
        k = load_tile(k_in + key, k_stride, length, keys, CHUNK, KEYS)

        dq = tl.zeros((CHUNK, KEYS), tl.float32)
        for value in range(0, V, VALUES):
            do = load_tile(do_in + value, do_stride, length, V - value, CHUNK, VALUES)
            dq = product(do, load_tile(states + value * K + key, K, V - value, keys, VALUES, KEYS), dq, DTYPE)
        dq *= (scale * gamma)[:, None]
        dc += tl.sum(dq * q, 1) * rq
        dq = product(k_to_dq, k, dq, DTYPE)
        if THROUGH_NORM:
            dq = through_norm(dq, q, rq)
        store_tile(dq_out + at * K + key, heads * K, length, keys, dq)

        x = tl.zeros((CHUNK, KEYS), tl.float32)
        y = tl.zeros((CHUNK, KEYS), tl.float32)
        for value in range(0, V, VALUES):
            state = load_tile(states + value * K + key, K, V - value, keys, VALUES, KEYS)
            dstate = load_tile(dstates + value * K + key, K, V - value, keys, VALUES, KEYS)
            x = product(load_tile(e_in + value, heads * V, length, V - value, CHUNK, VALUES), dstate, x, DTYPE)
            y = product(load_tile(dv_in + value, heads * V, length, V - value, CHUNK, VALUES), state, y, DTYPE)
        kept += tl.sum(x * k, 1) * rk * rho
        dc -= tl.sum(y * k, 1) * rk * gamma
        dk = x * (rho * beta)[:, None] - y * gamma[:, None]
        dk = product(k_to_dk, k, product(q_to_dk, q, dk, DTYPE), DTYPE)
        if THROUGH_NORM:
            dk = through_norm(dk, k, rk)
        store_tile(dk_out + at * K + key, heads * K, length, keys, dk)

    dg = tl.cumsum(dc, 0, reverse=True) + gamma_last * carried
    dg += tl.sum(tl.where(earlier, (kept * beta)[None, :], 0.0), 1)
    tl.store(dg_out + at + token * heads, dg.to(dg_out.dtype.element_ty), mask=token < length)
    tl.store(dbeta_out + at + token * heads, (dbeta + kept).to(dbeta_out.dtype.element_ty), mask=token < length)


@triton.jit(do_not_specialize=["rows", "key_heads", "group"])
def join_gradients(
    partial: tl.tensor,
    x_in: tl.tensor,
    dx_out: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    key_heads: tl.tensor,
    group: tl.tensor,
    NORMALISE: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Finish dQ or dK where no program above saw all of it: sum a group's value heads, then undo the L2 norm."""
    start, head = (tl.program_id(0) // key_heads).to(tl.int64) * ROWS, tl.program_id(0) % key_heads
    count = tl.minimum(rows - start, ROWS).to(tl.int32)
    at = start * key_heads + head
    dx = tl.zeros((ROWS, KEYS), tl.float32)
    for member in range(group):
        dx += load_tile(partial + (at * group + member) * K, key_heads * group * K, count, K, ROWS, KEYS)
    if NORMALISE:
        x = load_tile(x_in + start * x_stride + head * K, x_stride, count, K, ROWS, KEYS)
        # A token in no segment has no gradient, whatever its x holds.
        x = tl.where(tl.sum(tl.abs(dx), 1)[:, None] == 0.0, 0.0, x.to(tl.float32))
        dx = through_norm(dx, x, reciprocal_norm(x))
    store_tile(dx_out + at * K, key_heads * K, count, K, dx)
