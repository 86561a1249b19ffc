"""The library ops behind causal_conv1d."""

from typing import Any

import torch
from torch import Tensor

from twinops.fast.backends import running
from twinops.fast.common.dispatch import custom_op
from twinops.fast.common.library import as_outputs, for_every_input, none_if_absent, zero_gradients


@custom_op("locate_tokens")
def locate_tokens(cu_seqlens: Tensor, tokens: int, backend: str) -> Tensor:
    """Return each token's position in its segment, or -1 for a token in none."""
    with running(backend, "conv", cu_seqlens) as module:
        return module.locate(cu_seqlens, tokens)


@locate_tokens.register_fake
def _allocate_positions(cu_seqlens: Tensor, tokens: int, backend: str) -> Tensor:
    return cu_seqlens.new_empty(tokens, dtype=torch.int32)


@custom_op("conv")
def conv(x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None, silu: bool, backend: str) -> Tensor:
    if x.numel() == 0:
        return _allocate(x)
    with running(backend, "conv", x) as module:
        return module.forward(x, weight, bias, positions, silu).contiguous()


@conv.register_fake
def _allocate(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@custom_op("conv_backward")
def conv_backward(
    dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None, silu: bool, backend: str
) -> list[Tensor]:
    """Return [dx, dweight, dbias]."""
    if x.numel() == 0:
        return _zero_gradients(dy, x, weight, bias)
    with running(backend, "conv", x) as module:
        return as_outputs(x, *module.backward(dy, x, weight, bias, positions, silu))


@conv_backward.register_fake
def _zero_gradients(dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> list[Tensor]:
    return zero_gradients(x, x, weight, bias)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.silu, ctx.backend = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias, positions = ctx.saved_tensors
    gradients = conv_backward(dy, x, weight, bias, positions, ctx.silu, ctx.backend)
    return for_every_input(ctx, *none_if_absent(gradients, x, weight, bias))


conv.register_autograd(_differentiate, setup_context=_save)
