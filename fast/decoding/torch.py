"""The decoding ops in PyTorch. Each function fills the tensors that are its last arguments."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from twinops.fast.common.library import for_blas, matmul
from twinops.fast.common.steps import step
from twinops.reference._common import upcast
from twinops.reference.gated_delta_rule import L2_NORM_EPS


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, swiglu: bool, y: Tensor) -> None:
    y.copy_(_activate(matmul(for_blas(x), for_blas(weight).T), bias, swiglu))


@step(varying=1)
def _activate(y: Tensor, bias: Tensor | None, swiglu: bool) -> Tensor:
    y = y if bias is None else y + bias
    return silu(y[:, : y.shape[1] // 2]) * y[:, y.shape[1] // 2 :] if swiglu else y


def delta_rule(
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
    max_beta: float,
    o: Tensor,
    new_state: Tensor,
    new_conv_state: Tensor,
) -> None:
    qkv = torch.cat([x.flatten(1) for x in (q, k, v)], 1)
    if conv_state is not None and conv_weight is not None:
        window = torch.cat([conv_state[..., 1:], qkv[..., None]], 2)
        new_conv_state.copy_(window)
        qkv = _convolve(window, conv_weight)
    heads = len(A_log)
    results = _update(qkv, a.reshape(len(a), heads, -1), b, state, A_log, dt_bias.reshape(heads, -1), max_beta)
    for buffer, result in zip((o, new_state), results, strict=True):
        buffer.copy_(result)


@step(varying=1)
def _convolve(window: Tensor, weight: Tensor) -> Tensor:
    return (upcast(window) * weight).sum(2)


@step(varying=4)
def _update(
    qkv: Tensor, a: Tensor, b: Tensor, state: Tensor, A_log: Tensor, dt_bias: Tensor, max_beta: float
) -> tuple[Tensor, Tensor]:
    _, heads, key_size, value_size = state.shape
    keys = (qkv.shape[1] - heads * value_size) // 2
    q, k, v = silu(upcast(qkv)).split([keys, keys, heads * value_size], 1)
    q, k = (x.unflatten(1, (-1, key_size, 1)).repeat_interleave(heads * key_size // keys, 1) for x in (q, k))
    q, k = (x * (x.square().sum(2, keepdim=True) + L2_NORM_EPS).rsqrt() for x in (q, k))
    state = state * (-upcast(A_log).exp()[:, None] * softplus(upcast(a) + dt_bias)).exp()[..., None]
    error = v.unflatten(1, (heads, value_size)) - (state * k).sum(2)
    state = state + k * (max_beta * upcast(b).sigmoid()[..., None] * error)[:, :, None]
    return key_size**-0.5 * (state * q).sum(2), state


def attention(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, o: Tensor) -> None:
    o.copy_(_attend(for_blas(q), for_blas(k), v, lengths))


@step(varying=4)
def _attend(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Tensor:
    hidden = (torch.arange(k.shape[1], device=q.device) >= lengths[:, None])[:, None, None]
    scores = upcast(q).unflatten(1, (k.shape[2], -1)) @ upcast(k).permute(0, 2, 3, 1) * q.shape[2] ** -0.5
    weights = scores.masked_fill(hidden, torch.finfo(scores.dtype).min).softmax(-1)
    return (weights @ upcast(v).transpose(1, 2).masked_fill(hidden.mT, 0)).flatten(1, 2)
