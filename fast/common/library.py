"""What the `torch.library` ops share: outputs and gradients in the form that it asks for, and fp32 matmuls."""

from typing import Any

import torch
from torch import Tensor

from twinops.fast.backends import older_architecture
from twinops.reference._common import upcast

_LARGEST_BLAS_STRIDE = 2**31 - 1


def as_outputs(like: Tensor, *results: Tensor | None) -> list[Tensor]:
    """Return the results as a library op must: contiguous tensors that share no memory. None becomes an empty one."""
    tensors: list[Tensor] = []
    for result in results:
        tensor = like.new_empty(0) if result is None else result.contiguous()
        tensors.append(tensor.clone() if id(tensor) in map(id, tensors) else tensor)
    return tensors


def empty_upcast(x: Tensor, *shape: int) -> Tensor:
    """Return an empty tensor in fp32, or in fp64 if x is."""
    return x.new_empty(shape, dtype=torch.promote_types(x.dtype, torch.float32))


def zero_gradients(like: Tensor, *inputs: Tensor | None) -> list[Tensor]:
    """Return zero gradients for `inputs`: the fake of a backward, and its value where there are no tokens."""
    return as_outputs(like, *(None if x is None else x.new_zeros(x.shape) for x in inputs))


def none_if_absent(gradients: list[Tensor], *inputs: Tensor | None) -> list[Tensor | None]:
    """Undo `as_outputs` for gradients: an input that was None gets None."""
    return [None if x is None else gradient for gradient, x in zip(gradients, inputs, strict=True)]


def for_every_input(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    """Return what a backward must: the gradients of the op's first inputs, and None for each of the others."""
    return gradients + (None,) * (len(ctx.needs_input_grad) - len(gradients))


def for_blas(x: Tensor) -> Tensor:
    """Return x, copied if a stride is beyond cuBLAS's 32 bits. torch's matmuls pass such a stride on, and fail."""
    return x if x.is_contiguous() or all(stride <= _LARGEST_BLAS_STRIDE for stride in x.stride()) else x.contiguous()


def gradient_for_blas(dy: Tensor) -> Tensor:
    """Return `for_blas(dy)` in an autograd.Function's backward. A compiled one lays dy out itself, and may not ask."""
    return dy if torch.compiler.is_compiling() else for_blas(dy)


@torch.compiler.assume_constant_result
def _has_mixed_matmul(device: torch.device) -> bool:
    return not torch.version.hip and older_architecture(device) is None


def _on_tensor_cores(a: Tensor) -> bool:
    # `out_dtype` refuses bf16 before sm_80, and what it takes under ROCm depends on the version.
    return a.is_cuda and a.element_size() == 2 and _has_mixed_matmul(a.device)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return a @ b in at least fp32, for matrices or batches of them. 16-bit operands use tensor cores."""
    if _on_tensor_cores(a):
        return (torch.mm if a.ndim == 2 else torch.bmm)(a, b, out_dtype=torch.float32)
    return upcast(a) @ upcast(b)


def add_matmul(acc: Tensor, a: Tensor, b: Tensor, scale: float = 1.0) -> None:
    """Add scale * a @ b to `acc`, in the precision of `matmul`."""
    add: Any = torch.addmm if a.ndim == 2 else torch.baddbmm
    if _on_tensor_cores(a):
        add(acc, a, b, out_dtype=torch.float32, alpha=scale, out=acc)
    else:
        add(acc, upcast(a), upcast(b), alpha=scale, out=acc)


def write_matmul(out: Tensor, a: Tensor, b: Tensor, *, add: bool = False) -> None:
    """Write a @ b to `out`, or add it, in the precision of `matmul`."""
    if add:
        add_matmul(out, a, b)
    elif _on_tensor_cores(a):
        torch.addmm(out, a, b, out_dtype=torch.float32, beta=0, out=out)
    else:
        torch.mm(a.to(out.dtype), b.to(out.dtype), out=out)


def with_positive_scale(q: Tensor, scale: float | None) -> tuple[Tensor, float]:
    """Return a q and a positive scale with the same logits: the backends find the row max before they scale."""
    if scale is None:
        return q, q.shape[-1] ** -0.5
    if scale == 0:
        return q * 0, 1.0
    return (q, scale) if scale > 0 else (-q, -scale)
