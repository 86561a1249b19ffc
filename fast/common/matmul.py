"""Matrix products whose results are at least fp32, on tensor cores where the operands have 16 bits."""

from typing import Any

import torch
from torch import Tensor

from twinops.reference._precision import upcast


def _on_tensor_cores(a: Tensor) -> bool:
    return a.is_cuda and a.element_size() == 2


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Of two matrices, or of two batches of them."""
    if _on_tensor_cores(a):
        return (torch.mm if a.ndim == 2 else torch.bmm)(a, b, out_dtype=torch.float32)
    return upcast(a) @ upcast(b)


def add_matmul(total: Tensor, a: Tensor, b: Tensor, scale: float = 1.0) -> None:
    """total += scale * a @ b."""
    add: Any = torch.addmm if a.ndim == 2 else torch.baddbmm
    if _on_tensor_cores(a):
        add(total, a, b, out_dtype=torch.float32, alpha=scale, out=total)
    else:
        add(total, upcast(a), upcast(b), alpha=scale, out=total)


def with_positive_scale(q: Tensor, scale: float | None) -> tuple[Tensor, float]:
    """Return a q and a positive scale with the same logits: the backends find the row max before they scale."""
    if scale is None:
        return q, q.shape[-1] ** -0.5
    if scale == 0:
        return q * 0, 1.0
    return (q, scale) if scale > 0 else (-q, -scale)
