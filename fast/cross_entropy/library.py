"""The library ops behind linear_cross_entropy: the loss of x @ weight.T, a slice of rows at a time.

The loss is a scalar, so its gradients are known up to a factor. They are made while a slice's logits are at hand, and
the backward only scales them. Matmuls take operands in the dtype of x, as a linear layer under autocast does.
"""

from typing import Any

import torch
from torch import Tensor

from twinops.fast.backends import running
from twinops.fast.common.dispatch import custom_op
from twinops.fast.common.library import empty_upcast, for_blas, for_every_input
from twinops.reference._arguments import check_labels


@custom_op("cross_entropy")
def cross_entropy(
    x: Tensor, weight: Tensor, labels: Tensor, ignore_index: int, want_dx: bool, want_dweight: bool, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Return (the summed loss, dx, dweight), each in at least fp32."""
    check_labels(labels, weight.shape[0], ignore_index)
    loss, dx, dweight = _allocate(x, weight, labels, ignore_index, want_dx, want_dweight)
    if len(x) == 0:
        return loss.zero_(), dx, dweight.zero_()
    with running(backend, "cross_entropy", x) as module:
        labels = torch.where(labels != ignore_index, labels.long(), -1)
        gradients = dx if want_dx else None, dweight if want_dweight else None
        return module.forward(x, for_blas(weight.to(x.dtype)), labels, *gradients).sum(), dx, dweight


@cross_entropy.register_fake
def _allocate(
    x: Tensor, weight: Tensor, labels: Tensor, ignore_index: int, want_dx: bool, want_dweight: bool, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    loss = empty_upcast(x)
    return loss, loss.new_empty(x.shape if want_dx else 0), loss.new_empty(weight.shape if want_dweight else 0)


@custom_op("cross_entropy_backward")
def cross_entropy_backward(gradient: Tensor, dloss: Tensor, dtype: torch.dtype, backend: str) -> Tensor:
    """Return gradient * dloss in `dtype`. A mean's 1 / tokens must not meet fp16's range any earlier."""
    if gradient.numel() == 0:
        return _allocate_gradient(gradient, dloss, dtype)
    with running(backend, "cross_entropy", gradient) as module:
        return module.scaled(gradient, dloss, dtype)


@cross_entropy_backward.register_fake
def _allocate_gradient(gradient: Tensor, dloss: Tensor, dtype: torch.dtype, *_: Any) -> Tensor:
    return gradient.new_empty(gradient.shape, dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    (x, weight, *_, ctx.backend), (_, dx, dweight) = inputs, output
    ctx.dtypes = x.dtype, weight.dtype
    ctx.save_for_backward(dx, dweight)
    ctx.mark_non_differentiable(dx, dweight)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dloss: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    dx, dweight = (
        cross_entropy_backward(gradient, dloss, dtype, ctx.backend) if wanted and dloss is not None else None
        for gradient, dtype, wanted in zip(ctx.saved_tensors, ctx.dtypes, ctx.needs_input_grad, strict=False)
    )
    return for_every_input(ctx, dx, dweight)


cross_entropy.register_autograd(_differentiate, setup_context=_save)
