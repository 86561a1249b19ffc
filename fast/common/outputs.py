"""What `torch.library` asks of outputs: each is a tensor, contiguous like its fake, and shares memory with no other."""

import torch
from torch import Tensor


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
