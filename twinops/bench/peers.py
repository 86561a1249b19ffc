"""Other libraries' ops, behind the signatures of ours. Each function here imports its library when it is called."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Op = Callable[..., Any]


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
