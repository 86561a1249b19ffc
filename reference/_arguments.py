"""Argument checks of the ops other than attention. The reference and the fast op call the same one."""

import torch
from torch import Tensor

from twinops._compat import assert_async

ACTIVATIONS = (None, "silu", "swish")
GATE_ACTIVATIONS = ("silu", "swish", "sigmoid")


def check_shape(name: str, x: Tensor | None, layout: str, *sizes: int | None) -> None:
    """Require one axis for each of `sizes`, where None is any size."""
    if x is None:
        return
    shape = x.shape
    fits = len(shape) == len(sizes)
    for axis, size in enumerate(sizes):  # a generator would cost an eager call twice the time
        fits = fits and (size is None or size == shape[axis])
    if not fits:
        wanted = ", ".join("*" if size is None else str(size) for size in sizes)
        raise ValueError(f"{name} must have shape {layout} = [{wanted}], got {list(x.shape)}")


def check_floats(**tensors: Tensor | None) -> None:
    """Require floating-point tensors on the device of the first."""
    device = None
    for name, x in tensors.items():
        if x is None:
            continue
        if not x.is_floating_point() or x.element_size() < 2:
            raise ValueError(f"{name} must be a floating-point tensor of 16 bits or more, got {x.dtype}")
        device = device or x.device
        if x.device != device:
            raise ValueError(f"{name} is on {x.device} and the other inputs on {device}: move it with .to()")


def check_rows(x: Tensor) -> None:
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must have shape [..., D] with D >= 1, got {list(x.shape)}")


def check_integers(name: str, x: Tensor, like: Tensor) -> None:
    if x.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} must be int32 or int64, got {x.dtype}")
    if x.device != like.device:
        raise ValueError(f"{name} is on {x.device} and the other inputs on {like.device}: move it with .to()")


def check_cu_seqlens(cu_seqlens: Tensor, x: Tensor) -> None:
    check_integers("cu_seqlens", cu_seqlens, x)
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] < 2:
        raise ValueError(f"cu_seqlens must hold N + 1 offsets for N >= 1 segments, got shape {list(cu_seqlens.shape)}")


def _check_packing(cu_seqlens: Tensor | None, x: Tensor) -> None:
    if cu_seqlens is None:
        return
    check_cu_seqlens(cu_seqlens, x)
    if x.shape[0] != 1:
        raise ValueError(f"cu_seqlens needs a batch of 1, got {x.shape[0]}: flatten the rows to [1, B * T, ...]")


def require(holds: Tensor, message: str) -> None:
    """Check a fact about values. On a GPU this is a device-side assertion, so the host does not wait."""
    if holds.device.type != "cpu" or torch.compiler.is_compiling():
        assert_async(holds, message)
    elif not holds:
        raise ValueError(message)


def check_offsets(cu_seqlens: Tensor, tokens: int) -> None:
    in_order = (cu_seqlens.diff() >= 0).all() & (cu_seqlens[0] >= 0) & (cu_seqlens[-1] <= tokens)
    require(in_order, "cu_seqlens must not decrease, and must lie between 0 and the number of tokens")


def check_labels(labels: Tensor, vocabulary: int, ignore_index: int) -> None:
    known = (labels == ignore_index) | ((labels >= 0) & (labels < vocabulary))
    require(known.all(), "labels must be ignore_index or a row number of weight")


def check_norm(x: Tensor, weight: Tensor | None, eps: float, **same_shape: Tensor) -> None:
    check_floats(x=x, weight=weight, **same_shape)
    check_rows(x)
    check_shape("weight", weight, "[D]", x.shape[-1])
    for name, other in same_shape.items():
        check_shape(name, other, "of x", *x.shape)
    if not eps >= 0:
        raise ValueError(f"eps must not be negative or NaN, got {eps}")


def check_gate_activation(activation: str) -> None:
    if activation not in GATE_ACTIVATIONS:
        raise ValueError(f"activation must be one of {GATE_ACTIVATIONS}, got {activation!r}")


def check_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    check_floats(x=x, cos=cos, sin=sin)
    check_shape("x", x, "[B, T, H, D]", None, None, None, None)
    batch, tokens, _, width = x.shape
    if cos.ndim == 3:
        check_shape("cos", cos, "[B, T, R/2]", 1 if cos.shape[0] == 1 else batch, tokens, None)
    else:
        check_shape("cos", cos, "[T, R/2]", tokens, None)
    check_shape("sin", sin, "of cos", *cos.shape)
    if not 0 < 2 * cos.shape[-1] <= width:
        raise ValueError(
            f"cos and sin hold one value a pair, so 1 to {width // 2} for x of width {width}, got {cos.shape[-1]}: "
            "if your tables repeat each value, pass one copy"
        )


def check_modulated_norm(
    x: Tensor, scale: Tensor, shift: Tensor, update: Tensor | None, gate: Tensor | None, eps: float
) -> None:
    check_floats(x=x, scale=scale, shift=shift, update=update, gate=gate)
    check_shape("x", x, "[B, T, D]", None, None, None)
    check_norm(x, None, eps)
    check_shape("update", update, "of x", *x.shape)
    for name, vectors in (("scale", scale), ("shift", shift), ("gate", gate)):
        check_shape(name, vectors, "[B, D]", x.shape[0], x.shape[2])
    if gate is not None and update is None:
        raise ValueError("gate scales update, which is not given")


def check_norm_rotary(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, eps: float) -> None:
    check_floats(x=x, weight=weight, cos=cos, sin=sin)
    check_shape("x", x, "[B, T, H, D]", None, None, None, None)
    _, tokens, heads, size = x.shape
    if heads * size == 0 or size % 2:
        raise ValueError(f"x needs at least one head, of an even size, got shape {list(x.shape)}")
    check_shape("weight", weight, "[H * D]", heads * size)
    check_shape("cos", cos, "[T, D/2]", tokens, size // 2)
    check_shape("sin", sin, "of cos", *cos.shape)
    check_norm(x, None, eps)


def check_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, cu_seqlens: Tensor | None = None
) -> None:
    check_floats(x=x, weight=weight, bias=bias)
    check_shape("x", x, "[B, T, C]", None, None, None)
    check_shape("weight", weight, "[C, W]", x.shape[2], None)
    check_shape("bias", bias, "[C]", x.shape[2])
    if weight.numel() == 0:
        raise ValueError(f"weight must have at least one channel and one tap, got shape {list(weight.shape)}")
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, got {activation!r}")
    _check_packing(cu_seqlens, x)


def check_conv_step(x: Tensor, state: Tensor, weight: Tensor) -> None:
    check_floats(x=x, state=state)
    if x.ndim not in (2, 3):
        raise ValueError(f"x must have shape [B, C] or [B, T, C], got {list(x.shape)}")
    check_shape("state", state, "[B, C, S]", x.shape[0], x.shape[-1], None)
    check_shape("weight", weight, "[C, W]", x.shape[-1], None)
    if state.shape[2] < weight.shape[1] - 1:
        raise ValueError(f"state must hold at least W - 1 = {weight.shape[1] - 1} past inputs, got {state.shape[2]}")


def check_cross_entropy(x: Tensor, weight: Tensor, labels: Tensor) -> None:
    check_floats(x=x, weight=weight)
    if x.ndim == 0:
        raise ValueError("x must have shape [..., D], got a scalar")
    check_shape("weight", weight, "[vocabulary, D]", None, x.shape[-1])
    if weight.numel() == 0:
        raise ValueError(f"weight must not be empty, got shape {list(weight.shape)}")
    check_integers("labels", labels, x)
    check_shape("labels", labels, "of x without its last axis", *x.shape[:-1])


def check_projections(x: Tensor, *weights: Tensor | None) -> list[Tensor]:
    """Check the arguments, and return the weights that are given."""
    given = [weight for weight in weights if weight is not None]
    if any(weight is None for weight in weights[: len(given)]):
        raise ValueError("give two or more weights, from weight0 on and with no None between them")
    named = {f"weight{number}": weight for number, weight in enumerate(given)}
    check_floats(x=x, **named)
    check_rows(x)
    for name, weight in named.items():
        check_shape(name, weight, "[outputs, D]", None, x.shape[-1])
    return given


def check_mlp(x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor) -> None:
    check_floats(x=x, gate_weight=gate_weight, up_weight=up_weight, down_weight=down_weight)
    check_rows(x)
    check_shape("gate_weight", gate_weight, "[H, D]", None, x.shape[-1])
    check_shape("up_weight", up_weight, "[H, D]", *gate_weight.shape)
    check_shape("down_weight", down_weight, "[N, H]", None, gate_weight.shape[0])


def check_gelu_mlp(x: Tensor, up_weight: Tensor, up_bias: Tensor, down_weight: Tensor, down_bias: Tensor) -> None:
    check_floats(x=x, up_weight=up_weight, up_bias=up_bias, down_weight=down_weight, down_bias=down_bias)
    check_rows(x)
    check_shape("up_weight", up_weight, "[H, D]", None, x.shape[-1])
    check_shape("up_bias", up_bias, "[H]", up_weight.shape[0])
    check_shape("down_weight", down_weight, "[N, H]", None, up_weight.shape[0])
    check_shape("down_bias", down_bias, "[N]", down_weight.shape[0])


def check_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    by_channel: bool = False,
) -> None:
    check_floats(q=q, k=k, v=v, g=g, beta=beta, initial_state=initial_state)
    check_shape("q", q, "[B, T, H, K]", None, None, None, None)
    batch, tokens, heads, key_size = q.shape
    check_shape("k", k, "[B, T, H, K]", *q.shape)
    check_shape("v", v, "[B, T, HV, V]", batch, tokens, None, None)
    value_heads, value_size = v.shape[2:]
    if heads * key_size * value_heads * value_size == 0:
        raise ValueError(f"q and v need at least one head and one channel, got {list(q.shape)} and {list(v.shape)}")
    if value_heads % heads:
        raise ValueError(f"v has {value_heads} heads, which must be a multiple of the {heads} of q and k")
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must share one dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    if by_channel:
        check_shape("g", g, "[B, T, HV, K]", batch, tokens, value_heads, key_size)
    else:
        check_shape("g", g, "[B, T, HV]", batch, tokens, value_heads)
    check_shape("beta", beta, "[B, T, HV]", batch, tokens, value_heads)
    _check_packing(cu_seqlens, q)
    sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    check_shape("initial_state", initial_state, "[N, HV, K, V]", sequences, value_heads, key_size, value_size)


def check_channel_gate(g: Tensor, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None) -> None:
    check_floats(g=g, A_log=A_log, dt_bias=dt_bias)
    if A_log is None and (dt_bias is not None or lower_bound is not None):
        raise ValueError("dt_bias and lower_bound need A_log: without it, g is the log decay itself")
    check_shape("A_log", A_log, "[HV]", g.shape[2])
    check_shape("dt_bias", dt_bias, "[HV * K]", g.shape[2] * g.shape[3])
    if lower_bound is not None and not -torch.inf < lower_bound <= 0:
        raise ValueError(f"lower_bound must be a finite log decay, at most 0, got {lower_bound}")
