"""Argument checks of the decoding ops. The reference and the fast op call the same one."""

from torch import Tensor

from twinops.reference._arguments import check_floats, check_integers, check_rows, check_shape


def _check_one_dtype(**tensors: Tensor) -> None:
    if len({x.dtype for x in tensors.values()}) > 1:
        got = ", ".join(f"{name} in {x.dtype}" for name, x in tensors.items())
        raise ValueError(f"{' and '.join(tensors)} must share one dtype, got {got}")


def _check_groups(name: str, heads: int, key_heads: int, *sizes: int) -> None:
    if not all((heads, key_heads, *sizes)):
        raise ValueError("q, k and v must not be empty along any axis but the batch")
    if heads % key_heads:
        raise ValueError(f"{name} has {heads} heads, which must be a multiple of the {key_heads} of k")


def check_decode_linear(x: Tensor, weight: Tensor, bias: Tensor | None, swiglu: bool) -> None:
    check_floats(x=x, weight=weight, bias=bias)
    check_rows(x)
    check_shape("weight", weight, "[N, D]", None, x.shape[-1])
    check_shape("bias", bias, "[N]", weight.shape[0])
    _check_one_dtype(x=x, weight=weight)
    if weight.shape[0] == 0 or (swiglu and weight.shape[0] % 2):
        raise ValueError(f"weight must have rows, and with swiglu an even number, got {weight.shape[0]}")


def check_decode_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    conv_state: Tensor | None,
    conv_weight: Tensor | None,
) -> None:
    check_floats(
        q=q, k=k, v=v, a=a, b=b, A_log=A_log, dt_bias=dt_bias, state=state, conv_state=conv_state,
        conv_weight=conv_weight,
    )  # fmt: skip
    check_shape("q", q, "[B, H, K]", None, None, None)
    batch, key_heads, key_size = q.shape
    check_shape("k", k, "[B, H, K]", *q.shape)
    check_shape("v", v, "[B, HV, V]", batch, None, None)
    _, heads, value_size = v.shape
    _check_groups("v", heads, key_heads, key_size, value_size)
    _check_one_dtype(q=q, k=k, v=v)
    check_shape("a", a, "[B, HV] or [B, HV, K]", batch, heads, *[key_size] * (a.ndim == 3))
    check_shape("b", b, "[B, HV]", batch, heads)
    check_shape("A_log", A_log, "[HV]", heads)
    check_shape("dt_bias", dt_bias, "of a row of a", *a.shape[1:])
    check_shape("state", state, "[B, HV, K, V]", batch, heads, key_size, value_size)
    if (conv_state is None) != (conv_weight is None):
        raise ValueError("give both conv_state and conv_weight, or neither")
    if conv_weight is not None:
        check_shape("conv_weight", conv_weight, "[C, W]", 2 * key_heads * key_size + heads * value_size, None)
        check_shape("conv_state", conv_state, "[B, C, W]", batch, *conv_weight.shape)
        if conv_weight.shape[1] == 0:
            raise ValueError("conv_weight must have at least one tap")


def check_decode_attention(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> None:
    check_floats(q=q, k=k, v=v)
    check_shape("q", q, "[B, H, D]", None, None, None)
    check_shape("k", k, "[B, S, HK, D]", q.shape[0], None, None, q.shape[2])
    check_shape("v", v, "of k", *k.shape)
    _check_groups("q", q.shape[1], k.shape[2], k.shape[1], q.shape[2])
    _check_one_dtype(q=q, k=k, v=v)
    check_integers("lengths", lengths, q)
    check_shape("lengths", lengths, "[B]", q.shape[0])
