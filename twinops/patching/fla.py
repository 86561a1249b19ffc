"""Patch fla's norms and short convolution. They run only on a GPU, so they are known by their classes and not tried."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from twinops.errors import UsageError
from twinops.ops import Ops
from twinops.patching.changes import Change, Unpatchable, with_forward

_OPS = {"RMSNorm": "rms_norm", "FusedRMSNormGated": "gated_rms_norm", "ShortConvolution": "causal_conv1d"}


def is_from_fla(function: Any) -> bool:
    return f"{getattr(function, '__module__', '')}.".startswith("fla.")


def op_of(module: nn.Module) -> str | None:
    forward = type(module).forward
    return _OPS.get(forward.__qualname__.partition(".")[0]) if is_from_fla(forward) else None


def changes(module: Any, ops: Ops, wanted: Collection[str]) -> Iterator[Change]:
    if (op := op_of(module)) is None:
        return
    table: dict[str, tuple[list[str], Any]] = {
        "rms_norm": (["rms_norm", "add_rms_norm"], _norm),
        "gated_rms_norm": (["gated_rms_norm"], _gated_norm),
        "causal_conv1d": (["causal_conv1d", "causal_conv1d_step"], _short_convolution),
    }
    served, forward = table[op]
    if all(one in wanted for one in served):
        if op != "causal_conv1d" and module.bias is not None:
            raise Unpatchable("it has a bias")
        yield with_forward(module, served, lambda self, *args, **kwargs: forward(ops, self, *args, **kwargs))


def _norm(
    ops: Ops,
    self: Any,
    x: Tensor,
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
) -> Any:
    weight = self.weight
    if weight is not None and getattr(self, "zero_centered_weight", False):
        weight = weight.float() + 1
    if residual is None:
        y, total = ops.rms_norm(x, weight, self.eps), x
    else:
        y, total = ops.add_rms_norm(x, residual, weight, self.eps)
    return (y, _as_residual(total, residual, residual_in_fp32)) if prenorm else y


def _gated_norm(
    ops: Ops,
    self: Any,
    x: Tensor,
    g: Tensor,
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
) -> Any:
    total = x if residual is None else x.float() + residual
    y = ops.gated_rms_norm(total, g.reshape(x.shape), self.weight, self.eps, activation=self.activation).to(x.dtype)
    return (y, _as_residual(total, residual, residual_in_fp32)) if prenorm else y


def _as_residual(total: Tensor, residual: Tensor | None, in_fp32: bool) -> Tensor:
    return total.to(residual.dtype if residual is not None else torch.float32 if in_fp32 else total.dtype)


def _short_convolution(
    ops: Ops,
    self: Any,
    x: Tensor,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
    cache: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    x = x if mask is None else x * mask.unsqueeze(-1).to(x.dtype)
    options = {"cu_seqlens": cu_seqlens, **others}
    y, state = convolve(
        ops, x, self.weight.squeeze(1), self.bias, residual, cache, output_final_state, self.activation, **options
    )
    if cache is not None and state is not None and not torch.is_grad_enabled() and x.shape[:2].numel() == len(cache):
        state = cache.copy_(state)  # fla decodes in place
    return y, state


def convolve(
    ops: Ops,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool | None = False,
    activation: str | None = None,
    backend: str | None = None,
    cu_seqlens: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """Run the convolution on the arguments of fla's `causal_conv1d`. A state is [N, C, W], with the newest last."""
    if others.get("cp_context") is not None:
        raise UsageError('twinops does not support cp_context: patch this model with leave=["causal_conv1d"]')
    if (state := initial_state) is None and output_final_state:
        state = x.new_zeros(len(x) if cu_seqlens is None else len(cu_seqlens) - 1, *weight.shape)
    if state is None:
        y = ops.causal_conv1d(x, weight, bias, activation=activation, cu_seqlens=cu_seqlens)
    elif cu_seqlens is None:
        y, state = ops.causal_conv1d_step(x, state, weight, bias, activation=activation)
    else:
        y, state = _continue_each(partial(ops.causal_conv1d, activation=activation), x, state, weight, bias, cu_seqlens)
    return y if residual is None else (y + residual).to(x.dtype), state if output_final_state else None


def _continue_each(
    convolution: Any, x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor
) -> tuple[Tensor, Tensor]:
    """Convolve packed documents with each one's state in front of it, and return (y, the new states)."""
    count, _, held = state.shape
    arange, offsets = partial(torch.arange, device=x.device), cu_seqlens.long()
    token = arange(x.shape[1])
    places = token + held * torch.searchsorted(offsets[:-1], token, right=True)
    offsets = offsets + held * arange(count + 1)
    history = x.new_zeros(len(token) + count * held, x.shape[2]).index_copy(0, places, x.squeeze(0))
    history[offsets[:-1, None] + arange(held)] = state.mT.to(x.dtype)
    y = convolution(history[None], weight, bias, cu_seqlens=offsets)
    return y[:, places], history[offsets[1:, None] - held + arange(held)].mT.to(state.dtype).contiguous()
