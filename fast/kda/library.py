"""The library ops behind kimi_delta_attention."""

from typing import Any

import torch
from torch import Tensor

from twinops.fast.backends import KERNELS, backend_name, running
from twinops.fast.common.dispatch import custom_op
from twinops.fast.common.library import as_outputs, for_every_input, none_if_absent, zero_gradients
from twinops.fast.delta_rule._chunks import ScanCall, allocate_chunks, is_one_token
from twinops.fast.kda._call import DecayGate, allocate_products
from twinops.reference._arguments import check_offsets


@custom_op("kda")
def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial: Tensor | None,
    a_log: Tensor | None,
    dt_bias: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float,
    l2norm: bool,
    lower_bound: float | None,
    want_final: bool,
    backend: str,
) -> list[Tensor]:
    """Return [o, the final state, *what the backward needs]."""
    call = ScanCall(q, k, v, g, beta, initial, cu_seqlens, scale, l2norm)
    if cu_seqlens is not None and (cu_seqlens.is_cpu or q.numel() == 0):
        check_offsets(cu_seqlens, q.shape[1])
    if q.numel() == 0:
        o, final, *chunks = _allocate(call, want_final, backend)
        return [o, final.zero_() if initial is None or not want_final else final.copy_(initial), *chunks]
    with running(backend, "kda", q) as module:
        o, final, chunks = module.forward(call, DecayGate(a_log, dt_bias, lower_bound), want_final)
    return as_outputs(q, o, final, *chunks)


def _allocate(call: ScanCall, want_final: bool, backend: str) -> list[Tensor]:
    final = call.v.new_empty(call.state_shape, dtype=call.state_dtype) if want_final else None
    kept: list[Tensor] = []
    if backend_name(backend) in KERNELS and not is_one_token(call):
        chunks = allocate_chunks(call)
        kept = [*chunks, allocate_products(chunks)]
    return as_outputs(call.q, call.v.new_empty(call.v.shape), final, *kept)


@kda.register_fake
def _fake(*arguments: Any) -> list[Tensor]:
    q, k, v, g, beta, initial, _, _, cu_seqlens, scale, l2norm, _, want_final, backend = arguments
    return _allocate(ScanCall(q, k, v, g, beta, initial, cu_seqlens, scale, l2norm), want_final, backend)


@custom_op("kda_backward")
def kda_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial: Tensor | None,
    a_log: Tensor | None,
    dt_bias: Tensor | None,
    cu_seqlens: Tensor | None,
    chunks: list[Tensor],
    do: Tensor,
    dfinal: Tensor | None,
    scale: float,
    l2norm: bool,
    lower_bound: float | None,
    backend: str,
) -> list[Tensor]:
    """Return the gradients of the first eight arguments."""
    if q.numel() == 0:
        gradients = zero_gradients(q, q, k, v, g, beta, initial, a_log, dt_bias)
        if initial is not None and dfinal is not None:
            gradients[5].copy_(dfinal)
        return gradients
    call = ScanCall(q, k, v, g, beta, initial, cu_seqlens, scale, l2norm)
    with running(backend, "kda", q) as module:
        return as_outputs(q, *module.backward(call, DecayGate(a_log, dt_bias, lower_bound), chunks, do, dfinal))


kda_backward.register_fake(lambda *arguments: zero_gradients(arguments[0], *arguments[:8]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    *tensors, ctx.scale, ctx.l2norm, ctx.lower_bound, ctx.want_final, ctx.backend = inputs
    _o, _final, *chunks = output
    ctx.save_for_backward(*tensors, *chunks)
    ctx.mark_non_differentiable(*chunks)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, gradients: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    q, k, v, g, beta, initial, a_log, dt_bias, cu_seqlens, *chunks = ctx.saved_tensors
    inputs = q, k, v, g, beta, initial, a_log, dt_bias
    do, dfinal, *_ = gradients
    if not ctx.want_final:
        dfinal = None
    elif dfinal is None:
        # Leaving it out would run another build of the kernels than the one that was certified.
        call = ScanCall(q, k, v, g, beta, initial, cu_seqlens, ctx.scale, ctx.l2norm)
        dfinal = v.new_zeros(call.state_shape, dtype=call.state_dtype)
    do = torch.zeros_like(v) if do is None else do
    results = kda_backward(*inputs, cu_seqlens, chunks, do, dfinal, ctx.scale, ctx.l2norm, ctx.lower_bound, ctx.backend)
    return for_every_input(ctx, *none_if_absent(results, *inputs))


kda.register_autograd(_differentiate, setup_context=_save)
