"""Everything about a chunk that does not depend on the state: A, P and the factors. One program a chunk and head."""

import triton
import triton.language as tl

from twinops.fast.kernels.delta_rule.chunk import (
    DECAY,
    FACTORS,
    K_IN,
    K_OUT,
    Q_IN,
    RK,
    RQ,
    decays,
    load_gate,
    reciprocal_norm,
    store_inverse,
)
from twinops.fast.kernels.layout import load_tile, product, store_tile
from twinops.fast.kernels.segments import chunk_span, clear_unowned


@triton.jit
def _invert(lower: tl.tensor, PRECISION: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """(I + lower)^-1, doubling the diagonal blocks: [[X, 0], [L, Y]]^-1 = [[X^-1, 0], [-Y^-1 L X^-1, Y^-1]].

    Every intermediate is the inverse of a block, so nothing grows as the powers of `lower` do on repeated keys.
    """
    token = tl.arange(0, CHUNK)
    # The highest bit in which row and column differ is the size of the blocks that their element joins.
    apart = token[:, None] ^ token[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in tl.static_range(1, 6):
        if (1 << level) < CHUNK:
            joining = tl.where(apart >> level == 1, -lower, 0.0)
            left = tl.dot(inverse, joining, input_precision=PRECISION)
            inverse = tl.dot(left, inverse, inverse, input_precision=PRECISION)
    return inverse


@triton.jit(do_not_specialize=["sequences", "tokens", "heads", "group"])
def prepare_chunks(
    q_in: tl.tensor,
    k_in: tl.tensor,
    g_in: tl.tensor,
    beta_in: tl.tensor,
    offsets: tl.tensor,
    a_out: tl.tensor,
    p_out: tl.tensor,
    factors: tl.tensor,
    o: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    scale: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    NORMALISE: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = a_out.dtype.element_ty
    slot, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    block = tl.program_id(0).to(tl.int64)
    start, length = chunk_span(offsets, slot, sequences, tokens, CHUNK)
    if offsets is not None:
        clear_unowned(o, offsets, slot, head, heads, sequences, tokens, V, CHUNK)
    if length <= 0:
        return

    q = load_tile(q_in + start * q_stride + head // group * K, q_stride, length, K, CHUNK, KEYS)
    k = load_tile(k_in + start * k_stride + head // group * K, k_stride, length, K, CHUNK, KEYS)
    beta = load_gate(beta_in + start * heads + head, heads, length, CHUNK)
    gamma, rho, gamma_last, between = decays(load_gate(g_in + start * heads + head, heads, length, CHUNK), CHUNK)
    if NORMALISE:
        rq, rk = reciprocal_norm(q), reciprocal_norm(k)
    else:
        rq = tl.full((CHUNK,), 1.0, tl.float32)
        rk = rq

    token = tl.arange(0, CHUNK)
    factor = factors + block * (FACTORS * CHUNK) + token
    tl.store(factor + Q_IN * CHUNK, scale * gamma * rq)
    tl.store(factor + K_IN * CHUNK, gamma * rk)
    tl.store(factor + K_OUT * CHUNK, rho * beta * rk)
    tl.store(factor + DECAY * CHUNK, gamma_last)
    tl.store(factor + RQ * CHUNK, rq)
    tl.store(factor + RK * CHUNK, rk)

    written = between * (beta * rk)[None, :]
    p = product(q, tl.trans(k), None, DTYPE) * written * (scale * rq)[:, None]
    store_tile(p_out + block * (CHUNK * CHUNK), CHUNK, CHUNK, CHUNK, p)
    overlap = product(k, tl.trans(k), None, DTYPE) * written * rk[:, None]
    lower = tl.where(token[:, None] > token[None, :], overlap, 0.0)
    a = _invert(lower, "tf32x3" if tl.float32 == DTYPE else "tf32", CHUNK)
    store_inverse(a_out, block, a, CHUNK)
