"""Other libraries' ops, behind the signatures of ours. Each function here imports its library when it is called."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from twinops.reference.gated_delta_rule import L2_NORM_EPS
from twinops.reference.kimi_delta_attention import log_decay

Op = Callable[..., Any]


class Unsupported(Exception):
    """A peer cannot take this workload or this GPU. The message says why."""


def torch_rms_norm() -> Op:
    return lambda x, weight: torch.nn.functional.rms_norm(x, x.shape[-1:], weight, 1e-6)


def compiled_rms_norm() -> Op:
    def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6) * weight.float()).to(x.dtype)

    return torch.compile(rms_norm, dynamic=False, fullgraph=True)


def liger_rms_norm() -> Op:
    from liger_kernel.transformers.functional import liger_rms_norm

    # By default it overwrites the upstream gradient, which the next timed call needs.
    return lambda x, weight: liger_rms_norm(x, weight, 1e-6, casting_mode="gemma", in_place=False)


def torch_rotary() -> Op:
    def rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        a, b = x.float().unflatten(-1, (-1, 2)).unbind(-1)
        cos, sin = cos[:, None], sin[:, None]
        return torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1).flatten(-2).to(x.dtype)

    return rotary


def compiled_rotary() -> Op:
    return torch.compile(torch_rotary(), dynamic=False, fullgraph=True)


def import_fla() -> Any:
    """Import fla on its Triton kernels. It refuses them on Hopper before Triton 3.7.1, so results are compared too."""
    os.environ.update(FLA_TILELANG="0", FLA_FLASH_QLA="0")
    import fla
    import fla.ops.common.chunk_o

    fla.ops.common.chunk_o.TRITON_ABOVE_3_7_1 = True
    return fla


def fla_delta_rule() -> Op:
    import_fla()
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return chunk_gated_delta_rule


def fla_kda() -> Op:
    """Return fla's `chunk_kda` with the gate in its kernels. A bounded gate takes its faster path, `safe_gate`."""
    import_fla()
    from fla.ops.kda import chunk_kda

    def kda(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
        return chunk_kda(q, k, v, g, beta, use_gate_in_kernel=True, safe_gate="lower_bound" in options, **options)

    return kda


def _require_heads_of_128(q: Tensor, v: Tensor) -> None:
    if (q.shape[-1], v.shape[-1]) != (128, 128):
        raise Unsupported(f"it takes only keys and values of 128, not {q.shape[-1]} and {v.shape[-1]}")


def cudnn_kda() -> Op:
    """Return the KDA of cuDNN's frontend.

    Its backward for Hopper takes no L2 norm and no gate, so one compiled function does both before it.
    """
    import cudnn
    from cudnn.linear_attention.ops.kda import kimi_delta_attention

    @torch.compile(dynamic=False, fullgraph=True)
    def prepare(q: Tensor, k: Tensor, g: Tensor, *gate: Any) -> tuple[Tensor, ...]:
        return _l2norm(q), _l2norm(k), log_decay(g, *gate)

    def kda(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Tensor:
        q, k, g = prepare(q, k, g, options["A_log"], options["dt_bias"], options.get("lower_bound"))
        offsets = options["cu_seqlens"] if "cu_seqlens" in options else _whole_rows(*q.shape[:2], q.device)
        try:
            return kimi_delta_attention(*(x.flatten(0, 1) for x in (q, k, v, g, beta)), offsets)[0].view(v.shape)
        except cudnn.cudnnGraphNotSupportedError as error:
            raise Unsupported(str(error)) from error

    return kda


def _l2norm(x: Tensor) -> Tensor:
    return (x.float() * torch.rsqrt(x.float().square().sum(-1, keepdim=True) + L2_NORM_EPS)).to(x.dtype)


@cache
def _whole_rows(batch: int, tokens: int, device: torch.device) -> Tensor:
    return torch.arange(0, batch * tokens + 1, tokens, dtype=torch.int32, device=device)


def flash_qla_delta_rule() -> Op:
    """Return FlashQLA's scan as it comes. At a batch of 1 it may split a row, and drop history that has decayed."""
    try:
        from flash_qla import chunk_gated_delta_rule
    except ValueError as error:  # it has no kernels for this GPU
        raise Unsupported(str(error)) from error

    def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
        _require_heads_of_128(q, v)
        return chunk_gated_delta_rule(q, k, v, g, beta, **options)

    return delta_rule


def flash_qla_for_fla() -> Op:
    """Return FlashQLA's scan as fla's layer calls its own. That call fuses the gates, so fla never hands it over."""
    import_fla()
    from fla.ops.gated_delta_rule.gate import fused_gdn_gate

    scan = flash_qla_delta_rule()

    def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **call: Any) -> Any:
        g, beta = fused_gdn_gate(g, call["A_log"], call["dt_bias"]), beta.float().sigmoid()
        beta = 2 * beta if call["allow_neg_eigval"] else beta
        return scan(q, k, v, g, beta, use_qk_l2norm_in_kernel=True, cu_seqlens=call["cu_seqlens"])

    return delta_rule


def cudnn_delta_rule() -> Op:
    """Return the scan of cuDNN's frontend, on the engine that it prefers for this GPU.

    Its engine for Hopper takes no L2 norm and no grouped heads, so there one compiled function does both before it.
    """
    import cudnn
    from cudnn.linear_attention import gated_delta_net

    @torch.compile(dynamic=False, fullgraph=True)
    def prepare(x: Tensor, group: int, l2norm: bool) -> Tensor:
        return (_l2norm(x) if l2norm else x).repeat_interleave(group, dim=2)

    def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Tensor:
        l2norm, group = options["use_qk_l2norm_in_kernel"], v.shape[2] // q.shape[2]
        offsets = options["cu_seqlens"] if "cu_seqlens" in options else _whole_rows(*q.shape[:2], q.device)
        if is_hopper:
            _require_heads_of_128(q, v)
            if l2norm or group > 1:
                q, k, l2norm = prepare(q, group, l2norm), prepare(k, group, l2norm), False
        try:
            o, _ = gated_delta_net(
                *(x.flatten(0, 1) for x in (q, k, v, g, beta)), offsets, use_qk_l2norm_in_kernel=l2norm
            )
        except cudnn.cudnnGraphNotSupportedError as error:
            raise Unsupported(str(error)) from error
        return o.view(v.shape)

    is_hopper = torch.cuda.get_device_capability() == (9, 0)
    return delta_rule
