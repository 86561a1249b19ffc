"""The library op behind rms_norm_rotary."""

from typing import Any

from torch import Tensor

from twinops.fast.backends import running
from twinops.fast.common.dispatch import custom_op
from twinops.fast.common.library import as_outputs, for_every_input, zero_gradients
from twinops.fast.rotary.library import table_gradients
from twinops.reference import rms_norm
from twinops.reference._common import upcast


@custom_op("norm_rotary")
def norm_rotary(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, eps: float, backend: str) -> Tensor:
    if x.numel() == 0:
        return x.new_empty(x.shape)
    with running(backend, "norm_rotary", x) as module:
        return module.forward(x, weight, cos, sin, eps).contiguous()


@custom_op("norm_rotary_backward")
def norm_rotary_backward(
    dy: Tensor, x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, eps: float, backend: str
) -> list[Tensor]:
    """Return [dx, dweight]."""
    if x.numel() == 0:
        return zero_gradients(dy, x, weight)
    with running(backend, "norm_rotary", x) as module:
        return as_outputs(dy, *module.backward(dy, x, weight, cos, sin, eps))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.eps, ctx.backend = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, cos, sin = ctx.saved_tensors
    gradients = norm_rotary_backward(dy, x, weight, cos, sin, ctx.eps, ctx.backend)
    if not any(ctx.needs_input_grad[2:4]):
        return for_every_input(ctx, *gradients)
    normed = rms_norm(upcast(x).flatten(2), weight, ctx.eps).view(x.shape)
    return for_every_input(ctx, *gradients, *table_gradients(dy, normed, cos, sin, True, 1.0))


norm_rotary.register_fake(lambda x, *_: x.new_empty(x.shape))
norm_rotary_backward.register_fake(lambda dy, x, weight, *_: zero_gradients(dy, x, weight))
norm_rotary.register_autograd(_differentiate, setup_context=_save)
