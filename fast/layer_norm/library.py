"""The library op behind modulated_layer_norm."""

from typing import Any

import torch
from torch import Tensor

from twinops.fast.backends import running
from twinops.fast.common.dispatch import custom_op
from twinops.fast.common.library import as_outputs, empty_upcast, for_every_input


@custom_op("layer_norm")
def layer_norm(
    x: Tensor, scale: Tensor, shift: Tensor, update: Tensor | None, gate: Tensor | None, eps: float, backend: str
) -> list[Tensor]:
    """Return [y, total]."""
    if x.numel() == 0:
        return _allocate(x, scale, shift, update)
    with running(backend, "layer_norm", x) as module:
        return as_outputs(x, *module.forward(x, update, scale, shift, gate, eps))


@layer_norm.register_fake
def _allocate(x: Tensor, scale: Tensor, shift: Tensor, update: Tensor | None, *_: Any) -> list[Tensor]:
    return as_outputs(x, x.new_empty(x.shape), None if update is None else x.new_empty(x.shape))


@custom_op("layer_norm_backward")
def layer_norm_backward(
    dy: Tensor,
    dtotal: Tensor | None,
    total: Tensor,
    update: Tensor | None,
    scale: Tensor,
    gate: Tensor | None,
    eps: float,
    backend: str,
) -> list[Tensor]:
    """Return [dx, dupdate, sums], where sums [2 or 3, B, D] stacks dscale, dshift and dgate. `update` needs a gate."""
    if dy.numel() == 0:
        return _zero_gradients(dy, dtotal, total, update)
    with running(backend, "layer_norm", dy) as module:
        return as_outputs(dy, *module.backward(dy, dtotal, total, update, scale, gate, eps))


@layer_norm_backward.register_fake
def _zero_gradients(dy: Tensor, dtotal: Tensor | None, total: Tensor, update: Tensor | None, *_: Any) -> list[Tensor]:
    sums = empty_upcast(dy, 2 if update is None else 3, dy.shape[0], dy.shape[2]).zero_()
    return as_outputs(dy, dy.new_zeros(dy.shape), None if update is None else update.new_zeros(dy.shape), sums)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, scale, _, update, gate, *ctx.options = inputs
    ctx.has_update = update is not None
    ctx.save_for_backward(output[1] if ctx.has_update else x, None if gate is None else update, scale, gate)


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    (total, update, scale, gate), (dy, dtotal) = ctx.saved_tensors, gradients
    dtotal_given = dtotal if ctx.has_update else None
    dx, dupdate, sums = layer_norm_backward(dy, dtotal_given, total, update, scale, gate, *ctx.options)
    if gate is not None:
        return for_every_input(ctx, dx, sums[0], sums[1], dupdate, sums[2])
    if ctx.has_update:
        # Were they one tensor, accumulating into one .grad could change the other. The compiler drops the copy.
        return for_every_input(ctx, dx, sums[0], sums[1], torch.clone(dx))
    return for_every_input(ctx, dx, sums[0], sums[1])


layer_norm.register_autograd(_differentiate, setup_context=_save)
