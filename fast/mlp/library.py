"""The library ops behind swiglu_mlp, on rows [R, D], and the backward that joins them.

The plain matmuls stay outside them, where the compiler and the checkpoint policies see aten.mm.
"""

from typing import Any

import torch
from torch import Tensor

from twinops.fast.backends import GLUON, backend_name, running
from twinops.fast.common.dispatch import custom_op
from twinops.fast.common.library import as_outputs, for_blas, gradient_for_blas
from twinops.fast.mlp.configs import can_fuse
from twinops.fast.projections.torch import projection_gradients
from twinops.reference._common import without_autocast


@custom_op("mlp_activation")
def _activate(gate: Tensor, up: Tensor, backend: str) -> Tensor:
    if gate.numel() == 0:
        return _allocate_hidden(gate)
    with running(backend, "mlp", gate) as module:
        return module.activate(gate, up).contiguous()


@_activate.register_fake
def _allocate_hidden(gate: Tensor, *_: Any) -> Tensor:
    return gate.new_empty(gate.shape)


@custom_op("mlp_projections")
def _project_fused(x: Tensor, gate_weight: Tensor, up_weight: Tensor, backend: str) -> list[Tensor]:
    if x.numel() == 0 or gate_weight.numel() == 0:
        return _allocate_projections(x, gate_weight)
    with running(backend, "mlp", x) as module:
        return list(module.project(x, gate_weight, up_weight))


@_project_fused.register_fake
def _allocate_projections(x: Tensor, gate_weight: Tensor, *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape[0], gate_weight.shape[0]) for _ in range(3)]


@custom_op("mlp_backward")
def _hidden_gradients(dy: Tensor, down_weight: Tensor, gate: Tensor, up: Tensor, backend: str) -> list[Tensor]:
    """Return [dgate, dup, hidden]."""
    if gate.numel() == 0:
        return _allocate_gradients(dy, down_weight, gate)
    with running(backend, "mlp", gate) as module:
        return as_outputs(gate, *module.backward(dy, down_weight, gate, up))


@_hidden_gradients.register_fake
def _allocate_gradients(dy: Tensor, down_weight: Tensor, gate: Tensor, *_: Any) -> list[Tensor]:
    return [gate.new_empty(gate.shape) for _ in range(3)]


def _project(x: Tensor, gate_weight: Tensor, up_weight: Tensor, backend: str) -> list[Tensor]:
    """Return [gate, up, hidden]."""
    gate_weight, up_weight = gate_weight.to(x.dtype), up_weight.to(x.dtype)
    if backend_name(backend) == GLUON and can_fuse(x, len(gate_weight)):
        return _project_fused(x, gate_weight, up_weight, backend)
    gate, up = x @ gate_weight.T, x @ up_weight.T
    return [gate, up, _activate(gate, up, backend)]


class _UpToHidden(torch.autograd.Function):
    """The forward as far as hidden, and the whole backward. Its first result is a stand-in that receives dy.

    It saves all that the backward reads, so a checkpoint's recomputation stops before the last matmul.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor, backend: str
    ) -> tuple[Tensor, Tensor]:
        gate, up, hidden = _project(x, gate_weight, up_weight, backend)
        ctx.save_for_backward(x, gate_weight, up_weight, down_weight, gate, up)
        ctx.backend = backend
        ctx.mark_non_differentiable(hidden)
        if not torch.compiler.is_compiling():  # which drops the zeros itself
            ctx.set_materialize_grads(False)
        return x.new_zeros(()).expand(len(x), len(down_weight)), hidden

    @staticmethod
    def backward(ctx: Any, dy: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        x, gate_weight, up_weight, down_weight, gate, up = ctx.saved_tensors
        with without_autocast(x):
            *gradients, hidden = _hidden_gradients(dy, down_weight.to(x.dtype), gate, up, ctx.backend)
            ddown = (dy.T @ hidden).to(down_weight.dtype) if ctx.needs_input_grad[3] else None
        del hidden
        others = projection_gradients(gradients, x, (gate_weight, up_weight), ctx.needs_input_grad[:3], ctx.backend)
        return *others, ddown, None


class _Down(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, hidden: Tensor, down_weight: Tensor) -> Tensor:
        return hidden @ down_weight.to(hidden.dtype).T

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return gradient_for_blas(dy), None, None


def mlp(x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor, backend: str) -> Tensor:
    x, gate_weight, up_weight, down_weight = map(for_blas, (x, gate_weight, up_weight, down_weight))
    with without_autocast(x):
        if torch.is_grad_enabled() and any(one.requires_grad for one in (x, gate_weight, up_weight, down_weight)):
            return _Down.apply(
                *_UpToHidden.apply(x, gate_weight, up_weight, down_weight, backend), down_weight.detach()
            )
        return _project(x, gate_weight, up_weight, backend)[2] @ down_weight.to(x.dtype).T
