"""The gate, the decoding step, and all that does not depend on the state. For each chunk, head and level,

    decay    = exp(spans g)             from each token to the middle of its block
    products = (k decay) (w decay)^T    for the pairs that the level joins, with w = q in a later half and else k

So one matmul gives a level's part of both matrices: `products` has the decayed k k^T below its diagonal, and the
transposed q k^T on and above it. They take the norms and beta afterwards, as in the gated delta rule.

g is rounded to the matmuls' dtype. That moves a decay e^-x by x e^-x roundoffs, which is less than rounding k moves it.
Where a small decay can stand alone, in gamma and in dg, the rounding error is put back.
"""

import triton
import triton.language as tl

from twinops.fast.common.kernels import LOG2_E, chunk_span, load_tile, matmul, store_tile, zero_padding
from twinops.fast.common.launching import Kernel
from twinops.fast.delta_rule.triton.chunks import (
    K_IN,
    K_OUT,
    Q_IN,
    RK,
    RQ,
    P,
    load_gate,
    reciprocal_root,
    skip_chunks,
    store_inverse,
    store_triangle,
)
from twinops.fast.delta_rule.triton.scans import decode_token


@triton.jit
def _log1p(u: tl.tensor) -> tl.tensor:
    """Return log(1 + u) for u from 0 to 1, by a fit whose relative error is below fp32's. `tl.log` loses a small u."""
    high = (((0.0051058891 * u - 0.028992314) * u + 0.077381523) * u - 0.13590688) * u + 0.19071365
    return ((((high * u - 0.24833965) * u + 0.33317938) * u - 0.49999436) * u + 0.99999997) * u


@triton.jit
def gate(
    raw: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    lower_bound: tl.tensor,
    head: tl.tensor,
    channel: tl.tensor,
    K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the log decay, and its derivatives by `raw` and by A_log. `channel` broadcasts to the shape of `raw`."""
    x = raw.to(tl.float32)
    g, slope, by_a_log = x, 1.0, x
    if a_log is not None:
        if dt_bias is not None:
            x += tl.load(dt_bias + head * K + channel, mask=channel < K, other=0.0).to(tl.float32)
        rate = tl.exp(tl.load(a_log + head).to(tl.float32))
        if lower_bound is not None:
            x *= rate
        small = tl.exp2(tl.abs(x) * -LOG2_E)
        root = tl.rsqrt(1.0 + small)  # a division spends three more instructions on its range
        large = root * root
        sigmoid = tl.where(x > 0, large, small * large)
        if lower_bound is None:
            g, slope = -rate * (tl.where(x < 0, 0.0, x) + _log1p(small)), -rate * sigmoid
            by_a_log = g
        else:
            slope = lower_bound * small * large * large
            g, slope, by_a_log = lower_bound * sigmoid, slope * rate, slope * x
    # exp(-128) is already 0 in fp32, and the floor keeps -inf out of the matmuls.
    return tl.where(g < -128.0, -128.0, g), slope, by_a_log


@Kernel
@triton.jit
def write_spans(spans: tl.tensor, CHUNK: tl.constexpr, LEVELS: tl.constexpr) -> None:
    """Write each level's [i, t]: 1 where g[t] lies between token i and the middle of its block, and else 0.

    Two more follow, for rho and gamma. Made where they are used, they would cost more instructions than the decays.
    """
    level, token, step = tl.program_id(0), tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    middle = tl.where(level > LEVELS, 0, (token >> level | 1) << level)
    between = tl.where((step < middle) != (step <= token), 1.0, 0.0)
    store_tile(spans + level * (CHUNK * CHUNK), CHUNK, CHUNK, CHUNK, between)


@triton.jit
def load_square(squares: tl.tensor, index: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    token = tl.arange(0, CHUNK)
    return tl.load(squares + index * (CHUNK * CHUNK) + (token[:, None] * CHUNK + token[None, :]))


@Kernel
@triton.jit(do_not_specialize=["sequences", "tokens", "heads", "group"])
def prepare_decayed_chunks(
    q_in: tl.tensor,
    k_in: tl.tensor,
    g_in: tl.tensor,
    beta_in: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    cu_seqlens: tl.tensor,
    spans: tl.tensor,
    q_gamma: tl.tensor,
    k_gamma: tl.tensor,
    k_rho: tl.tensor,
    decays: tl.tensor,
    triangles: tl.tensor,
    factors: tl.tensor,
    products_out: tl.tensor,
    o: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    scale: tl.tensor,
    lower_bound: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    L2NORM: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    LEVELS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Write the scans' decayed q and k, and gamma_last to `decays`, one program a chunk and head.

    With `products_out`, for the forward, write that, P, A and the factors too, and zeros in o for tokens in no segment.
    """
    DTYPE: tl.constexpr = q_gamma.dtype.element_ty
    block, slot, head = tl.program_id(0).to(tl.int64), tl.program_id(0) // heads, tl.program_id(0) % heads
    start, length = chunk_span(cu_seqlens, slot, sequences, tokens, CHUNK)
    if cu_seqlens is not None and products_out is not None:
        zero_padding(o, cu_seqlens, slot, head, heads, sequences, tokens, V, CHUNK)
    if length <= 0:
        return

    token = tl.arange(0, CHUNK)
    row, column = token[:, None], token[None, :]
    products = tl.zeros((CHUNK, CHUNK), tl.float32)
    q_squares, k_squares = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)
    own = tl.zeros((CHUNK,), tl.float32)
    for key in tl.range(0, K, BLOCK_K, disable_licm=True):
        at, keys, channel = (start * heads + head) * K + key, K - key, key + tl.arange(0, BLOCK_K)
        q = load_tile(q_in + start * q_stride + head // group * K + key, q_stride, length, keys, CHUNK, BLOCK_K)
        k = load_tile(k_in + start * k_stride + head // group * K + key, k_stride, length, keys, CHUNK, BLOCK_K)
        raw = load_tile(g_in + at, heads * K, length, keys, CHUNK, BLOCK_K)
        g = tl.where(row < length, gate(raw, a_log, dt_bias, lower_bound, head, channel[None, :], K)[0] * LOG2_E, 0.0)
        tl.store(decays + block * K + channel, tl.exp2(tl.sum(g, 0)), mask=channel < K)
        rounded, from_start = g.to(DTYPE), load_square(spans, LEVELS + 1, CHUNK)
        c = matmul(from_start, rounded, None, DTYPE)
        if tl.float32 != DTYPE:
            c = matmul(from_start, g - rounded.to(tl.float32), c, DTYPE)
        gamma = tl.exp2(c)
        store_tile(q_gamma + at, heads * K, length, keys, q * gamma)
        store_tile(k_gamma + at, heads * K, length, keys, k * gamma)
        rho = tl.exp2(matmul(load_square(spans, LEVELS, CHUNK), rounded, None, DTYPE))
        store_tile(k_rho + at, heads * K, length, keys, k * rho)
        if products_out is not None:
            q32, k32 = q.to(tl.float32), k.to(tl.float32)
            own += tl.sum(q32 * k32, 1)
            if L2NORM:
                q_squares += tl.sum(q32 * q32, 1)
                k_squares += tl.sum(k32 * k32, 1)
            q, k = q.to(DTYPE), k.to(DTYPE)
            for level in tl.range(LEVELS, num_stages=2):
                decay = tl.exp2(matmul(load_square(spans, level, CHUNK), rounded, None, DTYPE)).to(DTYPE)
                # A product with 0 or 1 takes two values an instruction, where a select would unpack them.
                later = (row >> level & 1).to(tl.float32)
                w = (q * later.to(DTYPE) + k * (1 - later).to(DTYPE)) * decay
                joined = matmul(k * decay, tl.trans(w), None, DTYPE)
                joined = joined if K <= BLOCK_K else products + joined
                products = tl.where((row ^ column) >> level == 1, joined, products)

    if products_out is not None:
        products = tl.where(row == column, own[:, None], products)
        store_tile(products_out + block * (CHUNK * CHUNK), CHUNK, CHUNK, CHUNK, products)
        triangles, factors = skip_chunks(triangles, factors, block, CHUNK)
        if L2NORM:
            rq, rk = reciprocal_root(q_squares), reciprocal_root(k_squares)
        else:
            rq = tl.full((CHUNK,), 1.0, tl.float32)
            rk = rq
        written = load_gate(beta_in + start * heads + head, heads, length, CHUNK) * rk
        tl.store(factors + Q_IN * CHUNK + token, scale * rq)
        tl.store(factors + K_IN * CHUNK + token, rk)
        tl.store(factors + K_OUT * CHUNK + token, written)
        tl.store(factors + RQ * CHUNK + token, rq)
        tl.store(factors + RK * CHUNK + token, rk)
        p = tl.where(row <= column, products * written[:, None] * (scale * rq)[None, :], 0.0)
        store_triangle(triangles, P, tl.trans(p.to(DTYPE)))
        store_inverse(triangles, tl.where(row > column, products * written[None, :] * rk[:, None], 0.0), L2NORM)


@Kernel
@triton.jit(do_not_specialize=["heads", "group"])
def one_decayed_token(
    q_in: tl.tensor,
    k_in: tl.tensor,
    v_in: tl.tensor,
    g_in: tl.tensor,
    beta_in: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    initial: tl.tensor,
    final: tl.tensor,
    o: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    scale: tl.tensor,
    lower_bound: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    L2NORM: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    pair, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_K)[:, None]
    raw = tl.load(g_in + pair * K + channel, mask=channel < K, other=0.0)
    g = gate(raw, a_log, dt_bias, lower_bound, pair % heads, channel, K)[0]
    decode_token(
        q_in, k_in, v_in, g, beta_in, initial, final, o, q_stride, k_stride, v_stride, scale, heads, group, L2NORM, K,
        V, BLOCK_K, BLOCK_V,
    )  # fmt: skip
