"""The library op behind linear_cross_entropy: the loss of x @ weight.T, a slice of rows at a time.

The loss is a scalar, so its gradients are known up to a factor. They are made while a slice's logits are at hand, and
the backward only scales them. Matmuls take operands in the dtype of x, as a linear layer under autocast does.
"""

from typing import Any

import torch
from torch import Tensor

from twinops.fast.backends import running
from twinops.fast.common.dispatch import custom_op
from twinops.fast.common.library import add_matmul, for_every_input, matmul
from twinops.reference._arguments import check_labels
from twinops.reference._common import upcast

_LOGITS_AT_ONCE = 2**27


@custom_op("cross_entropy")
def cross_entropy(
    x: Tensor, weight: Tensor, labels: Tensor, ignore_index: int, want_dx: bool, want_dweight: bool, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Return (the summed loss, dx, dweight), each in at least fp32."""
    check_labels(labels, weight.shape[0], ignore_index)
    loss, dx, dweight = _allocate(x, weight, labels, ignore_index, want_dx, want_dweight)
    with running(backend, "cross_entropy", x) as module:
        # Ignored rows become zeros with the label -1, so that whatever they held reaches nothing.
        counted = labels != ignore_index
        x, labels = torch.where(counted[:, None], x, 0), torch.where(counted, labels.long(), -1)
        operand = weight.to(x.dtype)
        # A row of dlogits sums to zero until it is rounded, so the weight's mean row would add only error to dx.
        centred = (upcast(weight) - upcast(weight).mean(0)).to(x.dtype) if want_dx else operand
        dlogits_dtype = x.dtype if want_dx or want_dweight else None
        size = max(128, _LOGITS_AT_ONCE // weight.shape[0] // 128 * 128)
        for rows in (slice(start, start + size) for start in range(0, x.shape[0], size)):
            losses, dlogits = module.losses(matmul(x[rows], operand.T), labels[rows], dlogits_dtype)
            loss += losses.sum()
            if want_dx:
                dx[rows] = matmul(dlogits, centred)
            if want_dweight:
                add_matmul(dweight, dlogits.T, x[rows])
            del dlogits
    return loss, dx, dweight


@cross_entropy.register_fake
def _allocate(
    x: Tensor, weight: Tensor, labels: Tensor, ignore_index: int, want_dx: bool, want_dweight: bool, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    loss = x.new_zeros((), dtype=torch.promote_types(x.dtype, torch.float32))
    return loss, loss.new_empty(x.shape if want_dx else 0), loss.new_zeros(weight.shape if want_dweight else 0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    (x, weight, *_), (_, dx, dweight) = inputs, output
    ctx.dtypes = x.dtype, weight.dtype
    ctx.save_for_backward(dx, dweight)
    ctx.mark_non_differentiable(dx, dweight)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dloss: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    # Scaled before they are rounded: a mean's 1 / tokens must not meet fp16's range any earlier.
    dx, dweight = (
        (gradient * dloss).to(dtype) if wanted and dloss is not None else None
        for gradient, dtype, wanted in zip(ctx.saved_tensors, ctx.dtypes, ctx.needs_input_grad, strict=False)
    )
    return for_every_input(ctx, dx, dweight)


cross_entropy.register_autograd(_differentiate, setup_context=_save)
