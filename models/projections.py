"""Several linear layers that read one input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook

from twinops.models.layers import Linear

# A product with this few outputs takes as long as reading its input, so several take no longer than one.
_NARROW = 64


def project(x: Tensor, *layers: nn.Module) -> list[Tensor]:
    """Each layer's result. In compiled training, plain layers share their passes over x and its gradient."""
    weights = _plain_weights(layers) if torch.compiler.is_compiling() and torch.is_grad_enabled() else []
    # With nothing to differentiate, Dynamo would take the x of some calls of `_Products` for its ctx.
    if not (weights and any(one.requires_grad for one in (x, *weights))):
        return [layer(x) for layer in layers]
    dtype = compute_dtype(x)
    narrow = [weight.to(dtype) for weight in weights if len(weight) <= _NARROW]
    wide = [weight for weight in weights if len(weight) > _NARROW]
    joined = [torch.cat(narrow)] if narrow else []
    results = list(_Products.apply(x.to(dtype).flatten(0, -2), *joined, *wide))
    pieces = list(results.pop(0).split([len(weight) for weight in narrow], -1)) if narrow else []
    ordered = [(pieces if len(weight) <= _NARROW else results).pop(0) for weight in weights]
    return [y.unflatten(0, x.shape[:-1]) for y in ordered]


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a linear layer would take x."""
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def _plain_weights(layers: Sequence[nn.Module]) -> list[Tensor]:
    """None at all if a layer needs its own call: it has an adapter, a hook, or a quantised or shared weight."""
    weights: list[Tensor] = []
    for layer in layers:
        if type(layer) is not Linear or layer.bias is not None or "forward" in layer.__dict__:
            return []
        hooks = layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks
        is_shared = any(layer.weight is other for other in weights)
        if any(hooks) or _has_any_global_hook() or is_shared or type(layer.weight) not in (nn.Parameter, Tensor):
            return []
        weights.append(layer.weight)
    return weights


# Asked for exact strides, the compiler would write each operand a second time.
@torch.library.custom_op("twinops::summed_products", mutates_args=(), tags=(torch.Tag.flexible_layout,))
def _summed_products(lefts: list[Tensor], rights: list[Tensor]) -> Tensor:
    """Each product adds to the sum as it writes. The compiler would store them all, and then read them again."""
    total = _allocate(lefts, rights)
    torch.mm(lefts[0], rights[0], out=total)  # with `out`, as in place, autocast leaves a product alone
    for left, right in zip(lefts[1:], rights[1:], strict=True):
        total.addmm_(left, right)
    return total


@_summed_products.register_fake
def _allocate(lefts: list[Tensor], rights: list[Tensor]) -> Tensor:
    return lefts[0].new_empty(lefts[0].shape[0], rights[0].shape[1])


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, *weights)
        return tuple(x @ weight.to(x.dtype).T for weight in weights)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        dx = _summed_products(list(upstream), [weight.to(x.dtype) for weight in weights])
        return dx, *((dy.T @ x).to(weight.dtype) for dy, weight in zip(upstream, weights, strict=True))
