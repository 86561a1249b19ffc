"""The library op behind rotary. Its backward is the same op with the other `sign` of sin."""

from typing import Any

from torch import Tensor

from twinops.fast.backends import running
from twinops.fast.common.dispatch import custom_op
from twinops.fast.common.library import for_every_input
from twinops.fast.rotary.torch import pairs_of


@custom_op("rotary")
def rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, sign: float, backend: str) -> Tensor:
    if x.numel() == 0:
        return _allocate(x)
    with running(backend, "rotary", x) as module:
        return module.forward(x, cos, sin, interleaved, sign).contiguous()


@rotary.register_fake
def _allocate(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, cos, sin, ctx.interleaved, ctx.sign, ctx.backend = inputs
    ctx.save_for_backward(x if cos.requires_grad or sin.requires_grad else None, cos, sin)


def table_gradients(
    dy: Tensor, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, sign: float
) -> tuple[Tensor, Tensor]:
    """Return (dcos, dsin). Learned tables are rare, so these have no kernel."""
    (a, b), (da, db) = (pairs_of(tensor, cos.shape[-1], interleaved) for tensor in (x, dy))
    dcos = (da * a + db * b).sum(2).sum_to_size(cos.shape).to(cos.dtype)
    return dcos, (sign * (db * a - da * b).sum(2).sum_to_size(sin.shape)).to(sin.dtype)


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, cos, sin = ctx.saved_tensors
    dcos, dsin = (None, None) if x is None else table_gradients(dy, x, cos, sin, ctx.interleaved, ctx.sign)
    return for_every_input(ctx, rotary(dy, cos, sin, ctx.interleaved, -ctx.sign, ctx.backend), dcos, dsin)


rotary.register_autograd(_differentiate, setup_context=_save)
