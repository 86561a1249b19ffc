"""Everything about a chunk that does not depend on the state: A, P and the factors. One program a chunk and head."""

import triton
import triton.language as tl

from twinops.fast.common.kernels import LOG2_E, load_tile, product
from twinops.fast.common.launching import Kernel
from twinops.fast.common.segments import chunk_span, clear_unowned
from twinops.fast.delta_rule.triton.chunk import (
    A_REST,
    HIGH,
    K_IN,
    K_OUT,
    LOW,
    Q_IN,
    RK,
    RQ,
    A,
    P,
    decay_between,
    decay_to_end,
    load_factor,
    load_gate,
    reciprocal_root,
    skip_chunks,
    store_triangle,
)


@triton.jit
def _invert(lower: tl.tensor, DTYPE: tl.constexpr, PRECISION: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """(I + lower)^-1, doubling the diagonal blocks: [[X, 0], [L, Y]]^-1 = [[X^-1, 0], [-Y^-1 L X^-1, Y^-1]].

    Every intermediate is the inverse of a block, so nothing grows as the powers of `lower` do on repeated keys.
    """
    token = tl.arange(0, CHUNK)
    # The highest bit in which row and column differ is the size of the blocks that their element joins.
    apart = token[:, None] ^ token[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    joining = (-lower).to(DTYPE)
    for level in tl.static_range(1, 6):
        if (1 << level) < CHUNK:
            rounded = inverse.to(DTYPE)
            joins = (token[:, None] >> level) ^ 1 == token[None, :] >> level
            left = tl.where(joins, tl.dot(rounded, joining, input_precision=PRECISION), 0.0)
            inverse = tl.dot(left.to(DTYPE), rounded, inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def _diagonal(square: tl.tensor) -> tl.tensor:
    token = tl.arange(0, square.shape[0])
    return tl.sum(tl.where(token[:, None] == token[None, :], square, 0.0), 1)


@Kernel
@triton.jit(do_not_specialize=["sequences", "tokens", "heads", "group"])
def prepare_chunks(
    q_in: tl.tensor,
    k_in: tl.tensor,
    g_in: tl.tensor,
    beta_in: tl.tensor,
    offsets: tl.tensor,
    triangles: tl.tensor,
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
    DTYPE: tl.constexpr = triangles.dtype.element_ty
    slot, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    triangles, factors = skip_chunks(triangles, factors, tl.program_id(0).to(tl.int64), CHUNK)
    start, length = chunk_span(offsets, slot, sequences, tokens, CHUNK)
    if offsets is not None:
        clear_unowned(o, offsets, slot, head, heads, sequences, tokens, V, CHUNK)
    if length <= 0:
        return

    g = load_gate(g_in + start * heads + head, heads, length, CHUNK)
    beta = load_gate(beta_in + start * heads + head, heads, length, CHUNK)
    q = load_tile(q_in + start * q_stride + head // group * K, q_stride, length, K, CHUNK, KEYS)
    k = load_tile(k_in + start * k_stride + head // group * K, k_stride, length, K, CHUNK, KEYS)
    # exp(-128) is already 0 in fp32, and the floor keeps -inf out of the differences.
    g = tl.where(g < -128.0, -128.0, g).to(tl.float64) * tl.full((), LOG2_E, tl.float64)
    c = tl.cumsum(g, 0)
    high = c.to(tl.float32)
    token = tl.arange(0, CHUNK)
    factor = factors + token
    tl.store(factor + HIGH * CHUNK, high)
    tl.store(factor + LOW * CHUNK, (c - high).to(tl.float32))
    # Read back, they come in the layout of the products. Otherwise Gamma would be made in another, and be moved.
    tl.debug_barrier()
    high, low = load_factor(factors, HIGH, CHUNK), load_factor(factors, LOW, CHUNK)
    gamma, rho = tl.exp2(high), decay_to_end(factors, high, low, CHUNK)

    qk, kk = product(q, tl.trans(k), None, DTYPE), product(k, tl.trans(k), None, DTYPE)
    if NORMALISE:
        rq, rk = reciprocal_root(_diagonal(product(q, tl.trans(q), None, DTYPE))), reciprocal_root(_diagonal(kk))
    else:
        rq = tl.full((CHUNK,), 1.0, tl.float32)
        rk = rq

    tl.store(factor + Q_IN * CHUNK, scale * gamma * rq)
    tl.store(factor + K_IN * CHUNK, gamma * rk)
    tl.store(factor + K_OUT * CHUNK, rho * beta * rk)
    tl.store(factor + RQ * CHUNK, rq)
    tl.store(factor + RK * CHUNK, rk)

    written = decay_between(high, low) * (beta * rk)[None, :]
    store_triangle(triangles, P, qk * written * (scale * rq)[:, None])
    lower = tl.where(token[:, None] > token[None, :], kk * written * rk[:, None], 0.0)
    # Unit keys keep A near 1, so fp16 has the range for it, and three bits more than bf16.
    OPERANDS: tl.constexpr = tl.float16 if NORMALISE and tl.float32 != DTYPE else tl.float32
    a = _invert(lower, OPERANDS, "tf32x3" if tl.float32 == DTYPE else "tf32", CHUNK)
    store_triangle(triangles, A, a)
    if tl.float32 != DTYPE:
        store_triangle(triangles, A_REST, a - a.to(DTYPE).to(tl.float32))
