"""linear_cross_entropy in PyTorch. triton.py gives the softmax step's equations."""

import torch
from torch import Tensor

from twinops.fast.common.steps import step
from twinops.fast.cross_entropy._slices import from_logits


@step(varying=2)
def losses(logits: Tensor, labels: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, Tensor | None]:
    shifted = logits - logits.amax(1, keepdim=True)
    log_sum = shifted.exp().sum(1).log()
    picked = shifted.gather(1, labels.clamp(min=0)[:, None]).squeeze(1)
    result = torch.where(labels >= 0, log_sum - picked, 0)
    if dtype is None:
        return result, None
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    gradient = (shifted - log_sum[:, None]).exp() - is_label.to(logits.dtype)
    return result, torch.where(labels[:, None] >= 0, gradient, 0).to(dtype)


def softmax(logits: Tensor, labels: Tensor, dlogits: Tensor | None) -> tuple[Tensor, Tensor]:
    result, gradient = losses(logits, labels, None if dlogits is None else dlogits.dtype)
    if dlogits is None or gradient is None:
        return result, torch.zeros_like(result)
    return result, dlogits.copy_(gradient).sum(1, dtype=result.dtype)


def forward(x: Tensor, weight: Tensor, labels: Tensor, dx: Tensor | None, dweight: Tensor | None) -> Tensor:
    return from_logits(softmax, x, weight, labels, dx, dweight)


def scaled(gradient: Tensor, dloss: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.mul(gradient, dloss, out=torch.empty_like(gradient, dtype=dtype))
