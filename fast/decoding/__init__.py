"""The ops of a decoding step. In their kernels, a row's bits do not depend on the other rows or on their number."""

from torch import Tensor

from twinops import reference
from twinops.fast.backends import SizeLimit
from twinops.fast.decoding import library
from twinops.fast.decoding.configs import MAX_HEAD_SIZE, MAX_KEY_SIZE
from twinops.fast.op import FastOps, Op
from twinops.reference._decoding_arguments import check_decode_attention, check_decode_delta_rule, check_decode_linear


def decode_linear(
    ops: FastOps, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, swiglu: bool = False
) -> Tensor:
    """Return x [..., D] @ weight.T + bias, or with `swiglu` silu(its first half) * its second. It suits few rows."""
    check_decode_linear(x, weight, bias, swiglu)
    return library.linear(x, weight, bias, swiglu, ops.dispatch("decode_linear", x, bias))


def decode_delta_rule(
    ops: FastOps,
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
    """Return (o, new state, new conv_state or None), from one token's q, k [B, H, K], v [B, HV, V] and raw gates."""
    tensors = q, k, v, a, b, A_log, dt_bias, state, conv_state, conv_weight
    check_decode_delta_rule(*tensors)
    backend = ops.dispatch("decode_delta_rule", *tensors, limit=SizeLimit("a key size", q.shape[2], MAX_KEY_SIZE))
    o, new_state, new_conv_state = library.delta_rule(*tensors, max_beta, backend)
    return o, new_state, None if conv_state is None else new_conv_state


def decode_attention(ops: FastOps, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Tensor:
    """Attend from q [B, H, D] to the first `lengths` [B] keys of a cache k, v [B, S, HK, D]."""
    check_decode_attention(q, k, v, lengths)
    backend = ops.dispatch("decode_attention", q, limit=SizeLimit("a head size", q.shape[2], MAX_HEAD_SIZE))
    return library.attention(q, k, v, lengths, backend)


DECODE_LINEAR = Op(reference.decode_linear, decode_linear, "decoding")
DECODE_DELTA_RULE = Op(reference.decode_delta_rule, decode_delta_rule, "decoding")
DECODE_ATTENTION = Op(reference.decode_attention, decode_attention, "decoding")
