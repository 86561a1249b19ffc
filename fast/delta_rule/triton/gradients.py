"""dg and dbeta, from the terms that `chunk_gradients` leaves for each token. One program a chunk and value head.

    dbeta[t] = staying[t] + leaving[t] + kept[t]
    dg[t]    = sum over i >= t of (arriving[i] - beta[i] leaving[i]) + sum over j < t of beta[j] kept[j]
             + gamma_last carried

Summed from the end, what arrives less what leaves is the paths with i >= t > j. So every term of dg has passed through
exp(g[t]). Terms that have not are left out, not added and then subtracted, and dg keeps its relative precision under
strong decay.

dQ and dK, and the terms of dg and dbeta, from what the two scans stored. One program a chunk and value head.

    from_o = scale (dO E^T) * Gamma        from_v = -strict_lower((dV E^T) * Gamma)
    Z = dO S^T        Y = dV S^T           X = E dS+^T

    dQ = scale gamma Z + (from_o beta) K
    dK = rho beta X - gamma Y + (from_o beta)^T Q + (from_v beta) K + (from_v beta)^T K

    paths       = from_o * Q K^T + from_v * K K^T
    staying[t]  = paths[t, t]              leaving[j] = sum over i > j of paths[i, j]
    arriving[i] = sum over j < i of paths[i, j] beta[j] + gamma[i] (scale Q[i].Z[i] - K[i].Y[i])
    kept[j]     = rho[j] K[j].X[j]         carried = sum(S * dS+)

Here beta scales columns. In the code, each of these also takes the reciprocal norms of its rows and columns.

The last step for dQ or dK, where no program of `chunk_gradients` saw all of it.
"""

import triton
import triton.language as tl

from twinops.fast.common.kernels import chunk_span, clear_unowned, load_tile, product, store_tile
from twinops.fast.common.launching import Kernel
from twinops.fast.delta_rule.triton.chunks import (
    FACTORS,
    HIGH,
    K_IN,
    LOW,
    Q_IN,
    RK,
    RQ,
    decay_between,
    decay_to_end,
    load_factor,
    load_gate,
    load_last,
    load_rows,
    reciprocal_norm,
    store_rows,
    through_norm,
)

# `terms` is [slots, HV, TERMS, CHUNK].
STAYING = tl.constexpr(0)
LEAVING = tl.constexpr(1)
ARRIVING = tl.constexpr(2)
KEPT = tl.constexpr(3)
CARRIED = tl.constexpr(4)  # one number
TERMS = tl.constexpr(5)


@triton.jit
def _add_runs(
    total: tl.tensor, but_last: tl.tensor, next_total: tl.tensor, next_but_last: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return total + next_total, total + next_but_last


@Kernel
@triton.jit(do_not_specialize=["sequences", "tokens", "heads"])
def gate_gradients(
    terms: tl.tensor,
    factors: tl.tensor,
    beta_in: tl.tensor,
    offsets: tl.tensor,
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
) -> None:
    """It also gives tokens in no segment their zeros, in every gradient."""
    slot, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    start, length = chunk_span(offsets, slot, sequences, tokens, CHUNK)
    if offsets is not None:
        clear_unowned(dq, offsets, slot, head, heads, sequences, tokens, K, CHUNK)
        clear_unowned(dk, offsets, slot, head, heads, sequences, tokens, K, CHUNK)
        clear_unowned(dv, offsets, slot, head, heads, sequences, tokens, V, CHUNK)
        clear_unowned(dg_out, offsets, slot, head, heads, sequences, tokens, 1, CHUNK)
        clear_unowned(dbeta_out, offsets, slot, head, heads, sequences, tokens, 1, CHUNK)
    if length <= 0:
        return

    block = tl.program_id(0).to(tl.int64)
    terms += block * (TERMS * CHUNK)
    at, token = start * heads + head, tl.arange(0, CHUNK)
    beta = load_gate(beta_in + at, heads, length, CHUNK)
    leaving, kept = load_factor(terms, LEAVING, CHUNK), load_factor(terms, KEPT, CHUNK)
    _, kept_before = tl.associative_scan((beta * kept, tl.zeros_like(kept)), 0, _add_runs)
    dg = tl.cumsum(load_factor(terms, ARRIVING, CHUNK) - beta * leaving, 0, reverse=True)
    dg += kept_before + tl.exp2(load_last(factors + block * (FACTORS * CHUNK), HIGH, CHUNK)) * tl.load(
        terms + CARRIED * CHUNK
    )
    dbeta = load_factor(terms, STAYING, CHUNK) + leaving + kept
    tl.store(dg_out + at + token * heads, dg.to(dg_out.dtype.element_ty), mask=token < length)
    tl.store(dbeta_out + at + token * heads, dbeta.to(dbeta_out.dtype.element_ty), mask=token < length)


@triton.jit
def _multiplied(
    a: tl.tensor,
    b: tl.tensor,
    value: tl.tensor,
    key: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    VALUES: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """A tile of S * dS+, folded to 8 rows. It loads its own copies: on Hopper, Triton 3.6 gives a tile that feeds both
    a product and a sum one buffer too few, and loads the next tile over it while the product still reads it.
    """
    total = tl.zeros((8, KEYS), tl.float32)
    for row in tl.static_range(0, VALUES, 8):
        at, rows = (value + row) * K + key, V - value - row
        total += load_tile(a + at, K, rows, K - key, 8, KEYS).to(tl.float32) * load_tile(
            b + at, K, rows, K - key, 8, KEYS
        )
    return total


@triton.jit
def _keys_of(
    x_in: tl.tensor_descriptor | tl.tuple,
    whole: tl.tensor,
    chunk: tl.tuple,
    key: tl.tensor,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """A tile of Q or K. Where one tile is the whole, it is loaded only once."""
    start, length, column = chunk
    return load_rows(x_in, start, length, column + key, K - key, CHUNK, KEYS) if whole is None else whole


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
    offsets: tl.tensor,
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
    THROUGH_NORM: tl.constexpr,
    DTYPE: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    slot, head = tl.program_id(0) // round_heads, first_head + tl.program_id(0) % round_heads
    block = slot.to(tl.int64) * heads + head
    start, length = chunk_span(offsets, slot, sequences, tokens, CHUNK)
    if length <= 0:
        return

    key_column, state_row = head // group * K, tl.program_id(0).to(tl.int64) * V
    token = tl.arange(0, CHUNK)
    earlier = token[:, None] > token[None, :]
    factors += block * (FACTORS * CHUNK)
    terms += block * (TERMS * CHUNK)
    flat_states, flat_dstates = flat_states + state_row * K, flat_dstates + state_row * K

    from_o = tl.zeros((CHUNK, CHUNK), tl.float32)
    from_v = tl.zeros((CHUNK, CHUNK), tl.float32)
    for value in range(0, V, VALUES):
        e = load_rows(e_in, start, length, head * V + value, V - value, CHUNK, VALUES)
        do = load_rows(do_in, start, length, head * V + value, V - value, CHUNK, VALUES)
        dv = load_rows(dv_in, start, length, head * V + value, V - value, CHUNK, VALUES)
        from_o = product(do, tl.trans(e), from_o, DTYPE)
        from_v = product(dv, tl.trans(e), from_v, DTYPE)
    beta = load_gate(beta_in + start * heads + head, heads, length, CHUNK)
    high, low = load_factor(factors, HIGH, CHUNK), load_factor(factors, LOW, CHUNK)
    rq, rk = load_factor(factors, RQ, CHUNK), load_factor(factors, RK, CHUNK)
    between = decay_between(high, low) * rk[None, :]
    from_o *= between * (scale * rq)[:, None]
    from_v = tl.where(earlier, from_v * between * -rk[:, None], 0.0)

    chunk = start, length, key_column
    whole_q = _keys_of(q_in, None, chunk, 0, K, CHUNK, KEYS) if K <= KEYS else None
    whole_k = _keys_of(k_in, None, chunk, 0, K, CHUNK, KEYS) if K <= KEYS else None
    qk = tl.zeros((CHUNK, CHUNK), tl.float32)
    kk = tl.zeros((CHUNK, CHUNK), tl.float32)
    for key in range(0, K, KEYS):
        q = _keys_of(q_in, whole_q, chunk, key, K, CHUNK, KEYS)
        k = _keys_of(k_in, whole_k, chunk, key, K, CHUNK, KEYS)
        qk = product(q, tl.trans(k), qk, DTYPE)
        kk = product(k, tl.trans(k), kk, DTYPE)
    paths = from_o * qk + from_v * kk
    tl.store(terms + STAYING * CHUNK + token, tl.sum(tl.where(token[:, None] == token[None, :], paths, 0.0), 1))
    paths = tl.where(earlier, paths, 0.0)
    tl.store(terms + LEAVING * CHUNK + token, tl.sum(paths, 0))
    arriving = tl.sum(paths * beta[None, :], 1)
    from_o = (from_o * beta[None, :]).to(DTYPE)
    from_v = (from_v * beta[None, :]).to(DTYPE)

    rho_rk = decay_to_end(factors, high, low, CHUNK) * rk
    gamma_rk = load_factor(factors, K_IN, CHUNK)
    kept, carried = tl.zeros((CHUNK,), tl.float32), tl.zeros((8, KEYS), tl.float32)
    for key in range(0, K, KEYS):
        keys = K - key
        x = tl.zeros((CHUNK, KEYS), tl.float32)
        y = tl.zeros((CHUNK, KEYS), tl.float32)
        for value in range(0, V, VALUES):
            state = load_rows(states, state_row + value, V - value, key, keys, VALUES, KEYS)
            dstate = load_rows(dstates, state_row + value, V - value, key, keys, VALUES, KEYS)
            x = product(load_rows(e_in, start, length, head * V + value, V - value, CHUNK, VALUES), dstate, x, DTYPE)
            y = product(load_rows(dv_in, start, length, head * V + value, V - value, CHUNK, VALUES), state, y, DTYPE)
            carried += _multiplied(flat_states, flat_dstates, value, key, K, V, VALUES, KEYS)
        k = _keys_of(k_in, whole_k, chunk, key, K, CHUNK, KEYS)
        # The copy that the products read would otherwise be held in registers too, from the start.
        k_again = _keys_of(k_in, None, chunk, key, K, CHUNK, KEYS) if K <= KEYS else k
        kept += tl.sum(x * k_again, 1) * rho_rk
        arriving -= tl.sum(y * k_again, 1) * gamma_rk
        dk = x * (rho_rk * beta)[:, None] - y * gamma_rk[:, None]
        dk = product(tl.trans(from_o), _keys_of(q_in, whole_q, chunk, key, K, CHUNK, KEYS), dk, DTYPE)
        dk = product(tl.trans(from_v), k, product(from_v, k, dk, DTYPE), DTYPE)
        if THROUGH_NORM:
            dk = through_norm(dk, k_again, rk)
        store_rows(dk_out, start, length, head * K + key, keys, dk)
    tl.store(terms + KEPT * CHUNK + token, kept)
    tl.store(terms + CARRIED * CHUNK, tl.sum(carried))

    # dQ comes last, since it may take the place of E.
    scaled_gamma_rq = load_factor(factors, Q_IN, CHUNK)
    for key in range(0, K, KEYS):
        keys = K - key
        dq = tl.zeros((CHUNK, KEYS), tl.float32)
        for value in range(0, V, VALUES):
            do = load_rows(do_in, start, length, head * V + value, V - value, CHUNK, VALUES)
            dq = product(do, load_rows(states, state_row + value, V - value, key, keys, VALUES, KEYS), dq, DTYPE)
        q = _keys_of(q_in, None, chunk, key, K, CHUNK, KEYS)
        dq *= scaled_gamma_rq[:, None]
        arriving += tl.sum(dq * q, 1)
        dq = product(from_o, _keys_of(k_in, whole_k, chunk, key, K, CHUNK, KEYS), dq, DTYPE)
        if THROUGH_NORM:
            dq = through_norm(dq, q, rq)
        store_rows(dq_out, start, length, head * K + key, keys, dq)
    tl.store(terms + ARRIVING * CHUNK + token, arriving)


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
    NORMALISE: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Sum a group's value heads, then undo the L2 norm."""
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
