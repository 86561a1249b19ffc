from typing import Any

import torch
from torch import Tensor

from twinops.fast.backends import TRITON, backend_name, running
from twinops.fast.common.library import blank, outputs, present
from twinops.fast.delta_rule._chunks import ScanCall, allocate_chunks, is_one_token
from twinops.reference._arguments import check_offsets


@torch.library.custom_op("twinops::delta_rule", mutates_args=())
def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial: Tensor | None,
    offsets: Tensor | None,
    scale: float,
    normalise: bool,
    want_final: bool,
    backend: str,
) -> list[Tensor]:
    """[o, the final state, *what the backward needs]"""
    call = ScanCall(q, k, v, g, beta, initial, offsets, scale, normalise)
    if offsets is not None and (offsets.is_cpu or q.numel() == 0):
        check_offsets(offsets, q.shape[1])
    if q.numel() == 0:
        results = _allocate(*call, want_final, backend)
        results[1].zero_() if initial is None or not want_final else results[1].copy_(initial)
        return results
    with running(backend, "delta_rule", q) as module:
        o, final, chunks = module.forward(call, want_final)
    return outputs(q, o, final, *chunks)


@delta_rule.register_fake
def _allocate(*arguments: Any) -> list[Tensor]:
    call, (want_final, backend) = ScanCall(*arguments[:-2]), arguments[-2:]
    final = call.v.new_empty(call.state_shape, dtype=call.state_dtype) if want_final else None
    chunks = allocate_chunks(call) if backend_name(backend) == TRITON and not is_one_token(call) else []
    return outputs(call.q, call.v.new_empty(call.v.shape), final, *chunks)


@torch.library.custom_op("twinops::delta_rule_backward", mutates_args=())
def delta_rule_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial: Tensor | None,
    offsets: Tensor | None,
    chunks: list[Tensor],
    do: Tensor,
    dfinal: Tensor | None,
    scale: float,
    normalise: bool,
    backend: str,
) -> list[Tensor]:
    """[dq, dk, dv, dg, dbeta, dinitial]"""
    call = ScanCall(q, k, v, g, beta, initial, offsets, scale, normalise)
    if q.numel() == 0:
        gradients = _zero_gradients(*call)
        if initial is not None and dfinal is not None:
            gradients[-1].copy_(dfinal)
        return gradients
    with running(backend, "delta_rule", q) as module:
        return outputs(q, *module.backward(call, chunks, do, dfinal))


@delta_rule_backward.register_fake
def _zero_gradients(*arguments: Any) -> list[Tensor]:
    return blank(arguments[0], *arguments[:6])


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    *tensors, ctx.scale, ctx.normalise, ctx.want_final, ctx.backend = inputs
    ctx.save_for_backward(*tensors, *output[2:])
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, gradients: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    q, k, v, g, beta, initial, offsets, *chunks = ctx.saved_tensors
    do = torch.zeros_like(v) if gradients[0] is None else gradients[0]
    dfinal = gradients[1] if ctx.want_final else None
    if ctx.want_final and dfinal is None:
        # Leaving it out would run another build of the kernels than the one that was certified.
        call = ScanCall(q, k, v, g, beta, initial, offsets, ctx.scale, ctx.normalise)
        dfinal = v.new_zeros(call.state_shape, dtype=call.state_dtype)
    results = delta_rule_backward(
        q, k, v, g, beta, initial, offsets, chunks, do, dfinal, ctx.scale, ctx.normalise, ctx.backend
    )
    return *present(results, q, k, v, g, beta, initial), None, None, None, None, None


delta_rule.register_autograd(_differentiate, setup_context=_save)
