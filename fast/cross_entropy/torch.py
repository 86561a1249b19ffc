"""The softmax step of linear_cross_entropy. triton.py gives the equations."""

import torch
from torch import Tensor

from twinops.fast.common.steps import step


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
