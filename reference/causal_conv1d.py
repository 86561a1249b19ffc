from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from twinops.reference._arguments import check_conv, check_conv_step
from twinops.reference._common import segment_positions, upcast, without_autocast
from twinops.reference._types import type_checked


@type_checked
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Convolve causally and depthwise: y[t] = activation(bias + sum over s < W of weight[:, W - 1 - s] * x[t - s]).

    x is [B, T, C], weight [C, W] and bias [C]; activation is None or "silu". With `cu_seqlens` (B = 1) no token sees
    an earlier segment, and tokens outside every segment give zeros.
    """
    check_conv(x, weight, bias, activation, cu_seqlens)
    tokens, taps = x.shape[1], weight.shape[1]
    position = torch.arange(tokens, device=x.device) if cu_seqlens is None else segment_positions(cu_seqlens, tokens)
    dtype, x = x.dtype, upcast(x)
    y = torch.zeros_like(x) if bias is None else upcast(bias)
    for back in range(taps):
        earlier = pad(x, (0, 0, back, 0))[:, :tokens]
        y = y + upcast(weight[:, taps - 1 - back]) * torch.where(position[:, None] >= back, earlier, 0)
    if activation is not None:
        y = silu(y)
    return torch.where(position[:, None] >= 0, y, 0).to(dtype)


@type_checked
def causal_conv1d_step(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None
) -> tuple[Tensor, Tensor]:
    """Continue a convolution, for decoding. Return (y, new state), and leave `state` as it was.

    x is [B, C] or [B, T, C]. state is [B, C, S] with S >= W - 1: the latest inputs, newest last, zeros at the start.
    """
    return continue_convolution(causal_conv1d, x, state, weight, bias, activation)


def continue_convolution(
    convolve: Callable[..., Tensor],
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
) -> tuple[Tensor, Tensor]:
    """Run `convolve` on the state's inputs followed by x, and return (y, new state)."""
    check_conv_step(x, state, weight)
    new = x if x.ndim == 3 else x.unsqueeze(1)
    with without_autocast(x):
        history = torch.cat([state.transpose(1, 2), new], dim=1)
    y = convolve(history, weight, bias, activation=activation)[:, state.shape[2] :]
    new_state = history[:, new.shape[1] :].transpose(1, 2)
    return y.reshape(x.shape).to(x.dtype), new_state.to(state.dtype, copy=True)
