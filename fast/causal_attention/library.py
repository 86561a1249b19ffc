"""The library ops behind causal_attention. The compiler leaves them whole, so a block runs what was checked."""

from types import ModuleType
from typing import Any

from torch import Tensor

from twinops.fast.backends import running
from twinops.fast.builds import report_build
from twinops.fast.causal_attention import _flash
from twinops.fast.common.dispatch import custom_op
from twinops.fast.common.library import empty_upcast, for_every_input, zero_gradients
from twinops.reference._arguments import check_offsets


def _choose(sliced: ModuleType, q: Tensor, cu_seqlens: Tensor | None, window: int | None) -> ModuleType:
    """Return FlashAttention where it takes the call, and else torch.py. The gate hears which."""
    is_flash = _flash.takes(q, cu_seqlens, window)
    report_build("flash attention" if is_flash else "sliced attention")
    return _flash if is_flash else sliced


@custom_op("causal_attention")
def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, window: int | None, backend: str
) -> tuple[Tensor, Tensor]:
    """Return (o, the LSE [H, B * T] for FlashAttention's backward)."""
    if cu_seqlens is not None:
        check_offsets(cu_seqlens, q.shape[0] * q.shape[1])
    if q.numel() == 0:
        return _allocate(q)
    with running(backend, "causal_attention", q) as module:
        return _choose(module, q, cu_seqlens, window).forward(q, k, v, cu_seqlens, window)


@causal_attention.register_fake
def _allocate(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), empty_upcast(q, q.shape[2], q.shape[0] * q.shape[1])


@custom_op("causal_attention_backward")
def causal_attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor | None,
    o: Tensor,
    lse: Tensor,
    do: Tensor,
    window: int | None,
    backend: str,
) -> list[Tensor]:
    """Return [dq, dk, dv]."""
    if q.numel() == 0:
        return _zero_gradients(q, k, v)
    with running(backend, "causal_attention", q) as module:
        return _choose(module, q, cu_seqlens, window).backward(q, k, v, cu_seqlens, o, lse, do, window)


@causal_attention_backward.register_fake
def _zero_gradients(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> list[Tensor]:
    return zero_gradients(q, q, k, v)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.window, ctx.backend = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, do: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    if do is None:
        return for_every_input(ctx)
    return for_every_input(ctx, *causal_attention_backward(*ctx.saved_tensors, do, ctx.window, ctx.backend))


causal_attention.register_autograd(_differentiate, setup_context=_save)
