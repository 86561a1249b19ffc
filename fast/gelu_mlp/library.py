"""The library ops behind gelu_mlp, on rows [R, D] with all operands in one dtype, and the backward that joins them.

The plain matmuls stay outside them, where the compiler and the checkpoint policies see aten's. So a compiled block
recomputes neither hidden nor the last matmul, and may keep `up`.
"""

from typing import Any

import torch
from torch import Tensor

from twinops.fast.backends import running
from twinops.fast.common.dispatch import custom_op
from twinops.fast.common.library import as_outputs, for_blas, gradient_for_blas
from twinops.reference._common import without_autocast


@custom_op("gelu")
def _activate(up: Tensor, backend: str) -> Tensor:
    with running(backend, "gelu_mlp", up) as module:
        return module.activate(up).contiguous() if up.numel() else up.new_empty(up.shape)


@custom_op("linear_gelu")
def _hidden(x: Tensor, weight: Tensor, bias: Tensor, backend: str) -> Tensor:
    """Return hidden, for a call with no backward, which has no use for `up`."""
    with running(backend, "gelu_mlp", x) as module:
        return module.hidden(x, weight, bias).contiguous() if len(x) else x.new_empty(0, len(weight))


@custom_op("gelu_mlp_backward")
def _hidden_gradients(dy: Tensor, down_weight: Tensor, up: Tensor, backend: str) -> list[Tensor]:
    """Return [dup, dup_bias, hidden]."""
    if up.numel() == 0:
        return _zero_gradients(dy, down_weight, up)
    with running(backend, "gelu_mlp", up) as module:
        return as_outputs(up, *module.backward(dy, down_weight, up))


@_hidden_gradients.register_fake
def _zero_gradients(dy: Tensor, down_weight: Tensor, up: Tensor, *_: Any) -> list[Tensor]:
    return [up.new_zeros(up.shape), up.new_zeros(up.shape[1]), up.new_zeros(up.shape)]


_activate.register_fake(lambda up, backend: up.new_empty(up.shape))
_hidden.register_fake(lambda x, weight, *_: x.new_empty(x.shape[0], weight.shape[0]))


class _MLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, up_weight: Tensor, up_bias: Tensor, down_weight: Tensor, down_bias: Tensor, backend: str
    ) -> Tensor:
        up, ctx.backend = torch.addmm(up_bias, x, up_weight.T), backend
        ctx.save_for_backward(x, up_weight, down_weight, up)
        return torch.addmm(down_bias, _activate(up, backend), down_weight.T)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, up_weight, down_weight, up), wanted = ctx.saved_tensors, ctx.needs_input_grad
        dy = gradient_for_blas(dy)
        with without_autocast(x):
            dup, dup_bias, hidden = _hidden_gradients(dy, down_weight, up, ctx.backend)
            ddown = dy.T @ hidden if wanted[3] else None
            del hidden
            dx, dup_weight = dup @ up_weight if wanted[0] else None, dup.T @ x if wanted[1] else None
            return dx, dup_weight, dup_bias if wanted[2] else None, ddown, dy.sum(0) if wanted[4] else None, None


def mlp(backend: str, *operands: Tensor) -> Tensor:
    operands = tuple(map(for_blas, operands))
    x, up_weight, up_bias, down_weight, down_bias = operands
    with without_autocast(x):
        if torch.is_grad_enabled() and any(one.requires_grad for one in operands):
            return _MLP.apply(*operands, backend)
        return torch.addmm(down_bias, _hidden(x, up_weight, up_bias, backend), down_weight.T)
