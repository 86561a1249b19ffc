"""PyTorch's SDPA, on one layout of its inputs.

This is no library op, so that the compiler and the checkpoint policies see the aten op that SDPA chooses.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention

from twinops._compat import fused_sdp_choice
from twinops.fast.builds import current_ticket, report_build
from twinops.reference._common import without_autocast

_ALIGNMENT = 16  # bytes, which SDPA's GPU kernels load at once


def dense_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    """Return [B, T, H, D], for q [B, T, H, D] and k, v [B, S, H, D]."""
    if k.shape[1] == 1:  # dq and dk are zero, where SDPA would leave rounding errors that no check can bound
        return v + 0 * q + 0 * k
    # SDPA chooses its kernel by strides too, and a certificate holds for any.
    q, k, v = (_aligned(x).transpose(1, 2) for x in (q, k, v))
    mask = None if mask is None else mask.contiguous()
    if not torch.compiler.is_compiling() and current_ticket():  # a compiled graph holds its choice
        report_build(f"sdpa {SDPBackend(fused_sdp_choice(q, k, v, mask, is_causal=causal)).name.lower()}")
    with without_autocast(q):
        o = scaled_dot_product_attention(q, k, v, mask, is_causal=causal)
    # With cuDNN, torch 2.11 reuses a backward plan for an upstream gradient of other strides, and dq is wrong.
    return _ContiguousGradient.apply(o.transpose(1, 2))


def _aligned(x: Tensor) -> Tensor:
    """Return x contiguous and aligned. The compiler aligns a graph's tensors itself."""
    x = x.contiguous()
    return x if torch.compiler.is_compiling() or x.storage_offset() * x.element_size() % _ALIGNMENT == 0 else x.clone()


class _ContiguousGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _aligned(gradient)
