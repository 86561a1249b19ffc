"""The loss of x @ weight.T, a slice of rows at a time. The backward computes each slice's logits again.

Products take operands in the dtype of x, as a linear layer under autocast does, and give fp32.
"""

from typing import Any

import torch
from torch import Tensor

from twinops.fast.backends import running
from twinops.fast.library.outputs import blank
from twinops.reference._arguments import check_labels
from twinops.reference._precision import widen

_LOGITS_AT_ONCE = 2**27


def _product(a: Tensor, b: Tensor) -> Tensor:
    if a.is_cuda and a.element_size() == 2:
        return torch.mm(a, b, out_dtype=torch.float32)
    return widen(a) @ widen(b)


def _slices(x: Tensor, weight: Tensor) -> list[slice]:
    rows = max(128, _LOGITS_AT_ONCE // weight.shape[0] // 128 * 128)
    return [slice(start, start + rows) for start in range(0, x.shape[0], rows)]


def _counted(x: Tensor, labels: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Ignored rows become zeros with the label -1, so that whatever they held reaches nothing."""
    counted = labels != ignore_index
    return torch.where(counted[:, None], x, 0), torch.where(counted, labels.long(), -1)


@torch.library.custom_op("twinops::cross_entropy", mutates_args=())
def cross_entropy(x: Tensor, weight: Tensor, labels: Tensor, ignore_index: int, backend: str) -> tuple[Tensor, Tensor]:
    """(the summed loss, each row's loss, peak and log_sum)"""
    check_labels(labels, weight.shape[0], ignore_index)
    _, summary = _allocate(x)
    with running(backend, "cross_entropy", x) as module:
        (x, labels), weight = _counted(x, labels, ignore_index), weight.to(x.dtype)
        for rows in _slices(x, weight):
            summary[rows] = module.forward(_product(x[rows], weight.T), labels[rows])
    return summary[:, 0].sum(), summary


@cross_entropy.register_fake
def _allocate(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(x.dtype, torch.float32)
    return x.new_empty((), dtype=dtype), x.new_empty(x.shape[0], 3, dtype=dtype)


@torch.library.custom_op("twinops::cross_entropy_backward", mutates_args=())
def cross_entropy_backward(
    dloss: Tensor, x: Tensor, weight: Tensor, labels: Tensor, summary: Tensor, ignore_index: int, backend: str
) -> list[Tensor]:
    """[dx, dweight]"""
    dx, dweight = x.new_empty(x.shape), summary.new_zeros(weight.shape)
    with running(backend, "cross_entropy", x) as module:
        (x, labels), operand = _counted(x, labels, ignore_index), weight.to(x.dtype)
        # A row of dlogits sums to zero until it is rounded, so what all words share would add only error to dx.
        centred = (widen(weight) - widen(weight).mean(0)).to(x.dtype)
        for rows in _slices(x, weight):
            dlogits = module.backward(_product(x[rows], operand.T), labels[rows], summary[rows], x.dtype)
            # dloss comes after the products: a mean's 1 / tokens would push fp16 dlogits below their range.
            torch.mul(_product(dlogits, centred), dloss, out=dx[rows])
            dweight.addcmul_(_product(dlogits.T, x[rows]), dloss)
    return [dx, dweight.to(weight.dtype)]


@cross_entropy_backward.register_fake
def _allocate_gradients(dloss: Tensor, x: Tensor, weight: Tensor, *_: Any) -> list[Tensor]:
    return blank(x, x, weight)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.ignore_index, ctx.backend = inputs
    ctx.save_for_backward(*tensors, output[1])
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, dloss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *cross_entropy_backward(dloss, *ctx.saved_tensors, ctx.ignore_index, ctx.backend), None, None, None


cross_entropy.register_autograd(_differentiate, setup_context=_save)
