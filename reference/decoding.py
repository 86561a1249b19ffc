"""The ops of a decoding step, each on one new token of every row."""

import torch
from torch import Tensor
from torch.nn.functional import linear, silu, softplus

from twinops.reference._common import upcast, without_autocast
from twinops.reference._decoding_arguments import check_decode_attention, check_decode_delta_rule, check_decode_linear
from twinops.reference._types import type_checked
from twinops.reference.causal_conv1d import causal_conv1d_step
from twinops.reference.gated_delta_rule import L2_NORM_EPS


@type_checked
def decode_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, swiglu: bool = False) -> Tensor:
    """Return x @ weight.T + bias, rounded once, for x [..., D] and weight [N, D] of one dtype, and bias [N].

    With `swiglu`, the halves of that result are a gate and a value, and it returns silu(gate) * value, [..., N / 2].
    """
    check_decode_linear(x, weight, bias, swiglu)
    with without_autocast(x):
        y = linear(upcast(x), upcast(weight))
    if bias is not None:
        y = y + upcast(bias)
    if swiglu:
        gate, value = y.chunk(2, -1)
        y = silu(gate) * value
    return y.to(x.dtype)


@type_checked
def decode_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    conv_state: Tensor | None = None,
    conv_weight: Tensor | None = None,
    *,
    max_beta: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Take a delta-rule layer from one token's projections to (o, new state, new conv_state or None).

    q, k: [B, H, K]. v: [B, HV, V]. They pass through any convolution and a SiLU, and q and k through an L2 norm.
    conv_state [B, C, W] holds the latest inputs, newest last, and conv_weight is [C, W]. C runs over q, k and v.
    a: [B, HV], or [B, HV, K] for a decay by channel. dt_bias is like one row of it. b: [B, HV]. A_log: [HV].
    The state [B, HV, K, V] then takes a step of `gated_delta_rule`, and comes back in at least fp32, with

        g = -exp(A_log) softplus(a + dt_bias)      beta = max_beta sigmoid(b)
    """
    check_decode_delta_rule(q, k, v, a, b, A_log, dt_bias, state, conv_state, conv_weight)
    dtype, (heads, key_size), group = v.dtype, q.shape[1:], v.shape[1] // q.shape[1]
    with without_autocast(q):
        qkv = upcast(torch.cat([x.flatten(1) for x in (q, k, v)], 1))
        if conv_state is not None and conv_weight is not None:
            qkv, conv_state = causal_conv1d_step(qkv, conv_state, conv_weight)
        qk, v = silu(qkv[:, : 2 * heads * key_size]), silu(qkv[:, 2 * heads * key_size :]).reshape(v.shape)
        qk = qk.unflatten(1, (2 * heads, 1, key_size))
        qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + L2_NORM_EPS)
        q, k = qk.repeat_interleave(group, dim=1).chunk(2, 1)  # row vectors, [B, HV, 1, K]

        dt = softplus(upcast(a) + upcast(dt_bias))
        g = -upcast(A_log).exp()[:, None] * (dt if a.ndim == 3 else dt[..., None])
        beta = max_beta * upcast(b).sigmoid()
        state = g.exp().to(v.dtype)[..., None] * state.to(v.dtype)
        state = state + k.mT * (beta.to(v.dtype)[..., None, None] * (v[:, :, None] - k @ state))
        o = key_size**-0.5 * (q @ state).squeeze(2)
    return o.to(dtype), state, conv_state


@type_checked
def decode_attention(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Tensor:
    """Attend from q [B, H, D] to the first `lengths` [B] keys of a cache k, v [B, S, HK, D].

    Head j uses key head j // (H / HK). What lies beyond a length may be anything, and a row with no keys gives zeros.
    """
    check_decode_attention(q, k, v, lengths)
    visible = torch.arange(k.shape[1], device=q.device) < lengths[:, None]
    k, v = (upcast(x).where(visible[..., None, None], 0) for x in (k, v))
    with without_autocast(q):
        scores = torch.einsum("bhgd,bshd->bhgs", upcast(q).unflatten(1, (k.shape[2], -1)), k) * q.shape[2] ** -0.5
        weights = scores.masked_fill(~visible[:, None, None], torch.finfo(scores.dtype).min).softmax(-1)
        return torch.einsum("bhgs,bshd->bhgd", weights, v).flatten(1, 2).to(q.dtype)
