"""One token, for decoding, in fp32:  S' = exp(g) S;  S = S' + beta k (v - S'^T k)^T;  o = scale S^T q."""

import triton
import triton.language as tl

from twinops.fast.common.kernels import load_tile, store_tile
from twinops.fast.common.launching import Kernel
from twinops.fast.delta_rule.triton.chunk import reciprocal_norm


@Kernel
@triton.jit(do_not_specialize=["heads", "group"])
def one_token(
    q_in: tl.tensor,
    k_in: tl.tensor,
    v_in: tl.tensor,
    g_in: tl.tensor,
    beta_in: tl.tensor,
    initial: tl.tensor,
    final: tl.tensor,
    o: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    NORMALISE: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    pair, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * VALUES
    row, head = pair // heads, pair % heads
    key = tl.arange(0, KEYS)
    q = tl.load(q_in + row * q_stride + head // group * K + key, mask=key < K, other=0.0).to(tl.float32)
    k = tl.load(k_in + row * k_stride + head // group * K + key, mask=key < K, other=0.0).to(tl.float32)
    if NORMALISE:
        q *= reciprocal_norm(q)
        k *= reciprocal_norm(k)
    v = load_tile(v_in + row * v_stride + head * V + channel, 0, 1, V - channel, 1, VALUES).to(tl.float32)
    state = tl.zeros((KEYS, VALUES), tl.float32)
    if initial is not None:
        state += load_tile(initial + pair * (K * V) + channel, V, K, V - channel, KEYS, VALUES)
        state *= tl.exp(tl.load(g_in + pair).to(tl.float32))
    error = v - tl.sum(state * k[:, None], 0, keep_dims=True)
    state += k[:, None] * (tl.load(beta_in + pair).to(tl.float32) * error)
    store_tile(o + pair * V + channel, 0, 1, V - channel, scale * tl.sum(state * q[:, None], 0, keep_dims=True))
    if final is not None:
        store_tile(final + pair * (K * V) + channel, V, K, V - channel, state)
