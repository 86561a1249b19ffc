"""The library ops behind gated_delta_rule."""

from typing import Any

import torch
from torch import Tensor

from twinops.fast.backends import KERNELS, backend_name, running
from twinops.fast.common.dispatch import custom_op
from twinops.fast.common.library import as_outputs, for_every_input, none_if_absent, zero_gradients
from twinops.fast.delta_rule._chunks import ScanCall, allocate_chunks, is_one_token
from twinops.reference._arguments import check_offsets


@custom_op("delta_rule")
def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float,
    l2norm: bool,
    want_final: bool,
    backend: str,
) -> list[Tensor]:
    """Return [o, the final state, *what the backward needs]."""
    call = ScanCall(q, k, v, g, beta, initial, cu_seqlens, scale, l2norm)
    if cu_seqlens is not None and (cu_seqlens.is_cpu or q.numel() == 0):
        check_offsets(cu_seqlens, q.shape[1])
    if q.numel() == 0:
        o, final, *chunks = _allocate(*call, want_final, backend)
        return [o, final.zero_() if initial is None or not want_final else final.copy_(initial), *chunks]
    with running(backend, "delta_rule", q) as module:
        o, final, chunks = module.forward(call, want_final)
    return as_outputs(q, o, final, *chunks)


@delta_rule.register_fake
def _allocate(*arguments: Any) -> list[Tensor]:
    *fields, want_final, backend = arguments
    call = ScanCall(*fields)
    final = call.v.new_empty(call.state_shape, dtype=call.state_dtype) if want_final else None
    chunks = allocate_chunks(call) if backend_name(backend) in KERNELS and not is_one_token(call) else ()
    return as_outputs(call.q, call.v.new_empty(call.v.shape), final, *chunks)


@custom_op("delta_rule_backward")
def delta_rule_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    chunks: list[Tensor],
    do: Tensor,
    dfinal: Tensor | None,
    scale: float,
    l2norm: bool,
    backend: str,
) -> list[Tensor]:
    """Return [dq, dk, dv, dg, dbeta, dinitial]."""
    call = ScanCall(q, k, v, g, beta, initial, cu_seqlens, scale, l2norm)
    if q.numel() == 0:
        *gradients, dinitial = _zero_gradients(*call)
        return [*gradients, dinitial if initial is None or dfinal is None else dinitial.copy_(dfinal)]
    with running(backend, "delta_rule", q) as module:
        return as_outputs(q, *module.backward(call, chunks, do, dfinal))


@delta_rule_backward.register_fake
def _zero_gradients(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial: Tensor | None, *_: Any
) -> list[Tensor]:
    return zero_gradients(q, q, k, v, g, beta, initial)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    *tensors, ctx.scale, ctx.l2norm, ctx.want_final, ctx.backend = inputs
    _o, _final, *chunks = output
    ctx.save_for_backward(*tensors, *chunks)
    ctx.mark_non_differentiable(*chunks)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, gradients: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    q, k, v, g, beta, initial, cu_seqlens, *chunks = ctx.saved_tensors
    do, dfinal, *_ = gradients
    if do is None:
        do = torch.zeros_like(v)
    if not ctx.want_final:
        dfinal = None
    elif dfinal is None:
        # Leaving it out would run another build of the kernels than the one that was certified.
        call = ScanCall(q, k, v, g, beta, initial, cu_seqlens, ctx.scale, ctx.l2norm)
        dfinal = v.new_zeros(call.state_shape, dtype=call.state_dtype)
    results = delta_rule_backward(
        q, k, v, g, beta, initial, cu_seqlens, chunks, do, dfinal, ctx.scale, ctx.l2norm, ctx.backend
    )
    return for_every_input(ctx, *none_if_absent(results, q, k, v, g, beta, initial))


delta_rule.register_autograd(_differentiate, setup_context=_save)
