"""The one library op behind rms_norm, add_rms_norm and gated_rms_norm, on rows [R, D]."""

from typing import Any

import torch
from torch import Tensor

from twinops.fast.backends import running
from twinops.fast.common.dispatch import custom_op
from twinops.fast.common.library import as_outputs, for_every_input, none_if_absent


@custom_op("norm")
def norm(
    x: Tensor,
    residual: Tensor | None,
    gate: Tensor | None,
    weight: Tensor | None,
    eps: float,
    offset: float,
    round_first: bool,
    sigmoid_gate: bool,
    backend: str,
) -> list[Tensor]:
    """Return [y, x + residual]."""
    if x.numel() == 0:
        return _allocate(x, residual)
    with running(backend, "norm", x) as module:
        return as_outputs(x, *module.forward(x, residual, gate, weight, eps, offset, round_first, sigmoid_gate))


@norm.register_fake
def _allocate(x: Tensor, residual: Tensor | None, *_: Any) -> list[Tensor]:
    total = None if residual is None else x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, residual.dtype))
    return as_outputs(x, x.new_empty(x.shape), total)


@custom_op("norm_backward")
def norm_backward(
    dy: Tensor,
    dtotal: Tensor | None,
    total: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    dresidual_dtype: torch.dtype | None,
    eps: float,
    offset: float,
    round_first: bool,
    sigmoid_gate: bool,
    backend: str,
) -> list[Tensor]:
    """Return [dx, dresidual, dgate, dweight]."""
    if dy.numel() == 0:
        return _zero_gradients(dy, dtotal, total, gate, weight, dresidual_dtype)
    with running(backend, "norm", dy) as module:
        return as_outputs(
            dy,
            *module.backward(dy, dtotal, total, gate, weight, eps, offset, round_first, dresidual_dtype, sigmoid_gate),
        )


@norm_backward.register_fake
def _zero_gradients(
    dy: Tensor,
    dtotal: Tensor | None,
    total: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    dresidual_dtype: torch.dtype | None,
    *_: Any,
) -> list[Tensor]:
    dresidual = None if dresidual_dtype is None else dy.new_zeros(dy.shape, dtype=dresidual_dtype)
    dgate, dweight = (None if x is None else x.new_zeros(x.shape) for x in (gate, weight))
    return as_outputs(dy, dy.new_zeros(dy.shape), dresidual, dgate, dweight)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, residual, gate, weight, *ctx.options = inputs
    ctx.dtype, ctx.residual_dtype = x.dtype, None if residual is None else residual.dtype
    _, total = output
    ctx.save_for_backward(x if residual is None else total, gate, weight)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, gradients: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    total, gate, weight = ctx.saved_tensors
    dy, dtotal = gradients
    if dy is None:
        dy = torch.zeros_like(total, dtype=ctx.dtype)
    has_residual = ctx.residual_dtype is not None
    if has_residual and dtotal is None:
        # Leaving it out would run another build of the kernel than the one that was certified.
        dtotal = torch.zeros_like(total)
    # x and the residual get a copy each: were they one tensor, accumulating into one .grad would change the other.
    results = norm_backward(dy, dtotal if has_residual else None, total, gate, weight, ctx.residual_dtype, *ctx.options)
    return for_every_input(ctx, *none_if_absent(results, dy, total if has_residual else None, gate, weight))


norm.register_autograd(_differentiate, setup_context=_save)
