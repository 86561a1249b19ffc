"""What `torch.library` asks of outputs: each is a tensor, contiguous like its fake, and shares memory with no other.

Matrix products whose results are at least fp32, on tensor cores where the operands have 16 bits.
"""

from typing import Any

import torch
from torch import Tensor

from twinops.reference._common import upcast


def outputs(like: Tensor, *results: Tensor | None) -> list[Tensor]:
    tensors: list[Tensor] = []
    for result in results:
        tensor = like.new_empty(0) if result is None else result.contiguous()
        shared = any(tensor is other for other in tensors)
        tensors.append(tensor.clone() if shared else tensor)
    return tensors


def wide_like(x: Tensor, *shape: int) -> Tensor:
    """An empty tensor in fp32, or in fp64 if `x` is."""
    return x.new_empty(shape, dtype=torch.promote_types(x.dtype, torch.float32))


def blank(like: Tensor, *inputs: Tensor | None) -> list[Tensor]:
    """Zero gradients for `inputs`: the fake of a backward, and its value where there are no tokens."""
    return outputs(like, *(None if x is None else x.new_zeros(x.shape) for x in inputs))


def present(gradients: list[Tensor], *inputs: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else gradient for gradient, x in zip(gradients, inputs, strict=True)]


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
