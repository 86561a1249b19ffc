import torch
from torch import Tensor

from twinops.reference._arguments import check_cross_entropy, check_labels
from twinops.reference._common import map_over_rows, upcast, without_autocast
from twinops.reference._types import type_checked

_LOGITS_AT_ONCE = 2**26


@type_checked
def linear_cross_entropy(x: Tensor, weight: Tensor, labels: Tensor, *, ignore_index: int = -100) -> Tensor:
    """Return the summed cross-entropy of the logits x @ weight.T, as an fp32 scalar (fp64 for fp64 inputs).

    x is [..., D], weight [vocabulary, D] and labels [...]. Labels are not shifted, and `ignore_index` adds nothing.
    """
    check_cross_entropy(x, weight, labels)
    check_labels(labels, weight.shape[0], ignore_index)
    x = upcast(x)
    weight = weight.to(x.dtype)

    def loss(x: Tensor, labels: Tensor) -> Tensor:
        counted = labels != ignore_index
        with without_autocast(x):
            logits = torch.where(counted[:, None], x, 0) @ weight.T
        picked = logits.log_softmax(-1).gather(-1, torch.where(counted, labels, 0)[:, None]).squeeze(-1)
        return torch.where(counted, -picked, 0).sum()[None]

    rows = max(1, _LOGITS_AT_ONCE // weight.shape[0])
    return map_over_rows(loss, rows, x.reshape(-1, x.shape[-1]), labels.reshape(-1).long()).sum()
