"""The softmax steps of linear_cross_entropy. `kernels/cross_entropy.py` gives the equations."""

import torch
from torch import Tensor

from twinops.fast.plain.steps import step


@step(varying=2)
def forward(logits: Tensor, labels: Tensor) -> Tensor:
    peak = logits.amax(1)
    log_sum = (logits - peak[:, None]).exp().sum(1).log()
    picked = logits.gather(1, labels.clamp(min=0)[:, None]).squeeze(1)
    return torch.stack([torch.where(labels >= 0, log_sum - (picked - peak), 0), peak, log_sum], dim=1)


@step(varying=3)
def backward(logits: Tensor, labels: Tensor, summary: Tensor, dtype: torch.dtype) -> Tensor:
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    gradient = (logits - summary[:, 1:2] - summary[:, 2:]).exp() - is_label.to(logits.dtype)
    return torch.where(labels[:, None] >= 0, gradient, 0).to(dtype)
