"""Several matmuls of one input, which share their passes over it and over its gradient.

Only narrow weights are concatenated: one matmul for a mixer's q, k, v and gates makes the step slower.
Only the sum for dx is a library op, so that the compiler and the checkpoint policies see the other matmuls as aten.mm.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from twinops.fast.backends import GLUON, backend_name, running
from twinops.fast.common.dispatch import custom_op
from twinops.fast.common.library import for_blas, gradient_for_blas
from twinops.reference._common import without_autocast

# A matmul with this few outputs takes as long as reading its input, so several take no longer than one.
NARROW = 64
# Weights up to this size stay in a Hopper's L2 while activations stream through it.
CACHED_BYTES = 16 * 2**20


def shared_projections(x: Tensor, weights: Sequence[Tensor], backend: str) -> tuple[Tensor, ...]:
    """Return x [..., D] @ weight.T for each weight. The results of the narrow ones are columns of one tensor."""
    with without_autocast(x):
        narrow = [weight.to(x.dtype) for weight in weights if len(weight) <= NARROW]
        others = [for_blas(weight) for weight in weights if len(weight) > NARROW]
        operands = for_blas(x.reshape(-1, x.shape[-1])), *([torch.cat(narrow)] if narrow else []), *others
        # With nothing to differentiate, Dynamo would take the x of some calls of `_Matmuls` for its ctx.
        differentiated = torch.is_grad_enabled() and any(one.requires_grad for one in operands)
        results = list(_Matmuls.apply(backend, *operands) if differentiated else _matmuls(*operands))
    columns = list(results.pop(0).split([len(weight) for weight in narrow], -1)) if narrow else []
    ordered = [(columns if len(weight) <= NARROW else results).pop(0) for weight in weights]
    return tuple(y.view(*x.shape[:-1], y.shape[-1]) for y in ordered)


def _matmuls(x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    return tuple(x @ weight.to(x.dtype).T for weight in weights)


# Asked for exact strides, the compiler would write each operand a second time.
@custom_op("summed_products", torch.Tag.flexible_layout)
def _summed_matmuls(lefts: list[Tensor], rights: list[Tensor]) -> Tensor:
    """Return the sum of left @ right, accumulated in place. The compiler would store each, and read it again."""
    total = _allocate(lefts, rights)
    torch.mm(lefts[0], rights[0], out=total)  # with `out`, as in place, autocast leaves a matmul alone
    for left, right in zip(lefts[1:], rights[1:], strict=True):
        total.addmm_(left, right)
    return total


@_summed_matmuls.register_fake
def _allocate(lefts: list[Tensor], rights: list[Tensor], *_: Any) -> Tensor:
    return lefts[0].new_empty(lefts[0].shape[0], rights[0].shape[1])


@custom_op("summed_products_fused", torch.Tag.flexible_layout)
def _summed_in_one_kernel(lefts: list[Tensor], rights: list[Tensor], backend: str) -> Tensor:
    """Return the sum of left @ right. PyTorch adds the terms whose rows TMA cannot read."""
    if len(lefts[0]) == 0:
        return _allocate(lefts, rights)
    fused = [n for n, right in enumerate(rights) if _suits_tma(right)]
    with running(backend, "projections", lefts[0]) as module:
        total = module.summed_matmuls([lefts[n] for n in fused], [rights[n] for n in fused])
        for left, right in zip(lefts, rights, strict=True):
            if not _suits_tma(right):
                total.addmm_(left, right)
    return total


_summed_in_one_kernel.register_fake(_allocate)


def _suits_tma(weight: Tensor) -> bool:
    return weight.dtype == torch.bfloat16 and all(size > 0 and size % 8 == 0 for size in weight.shape)


def _input_gradient(dys: list[Tensor], weights: list[Tensor], backend: str) -> Tensor:
    """Return the sum of dy @ weight. Beyond L2 the matmuls are deep, and hide the passes over their sum."""
    sizes = [2 * weight.numel() for weight in weights if _suits_tma(weight)]
    if backend_name(backend) == GLUON and len(sizes) > 1 and sum(sizes) <= CACHED_BYTES:
        return _summed_in_one_kernel(dys, weights, backend)
    return _summed_matmuls(dys, weights)


def projection_gradients(
    dys: Sequence[Tensor], x: Tensor, weights: Sequence[Tensor], wanted: Sequence[bool], backend: str
) -> tuple[Tensor | None, ...]:
    """Return the gradients of x and of each weight that are `wanted`, from those of each x @ weight.T."""
    with without_autocast(x):
        dx = _input_gradient(list(dys), [weight.to(x.dtype) for weight in weights], backend) if wanted[0] else None
        dweights = [
            (dy.T @ x).to(weight.dtype) if is_wanted else None
            for dy, weight, is_wanted in zip(dys, weights, wanted[1:], strict=True)
        ]
    return dx, *dweights


class _Matmuls(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.backend = backend
        ctx.save_for_backward(x, *weights)
        return _matmuls(x, *weights)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        dys = tuple(map(gradient_for_blas, dys))
        return None, *projection_gradients(dys, x, weights, ctx.needs_input_grad[1:], ctx.backend)
