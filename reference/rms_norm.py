import torch
from torch import Tensor

from twinops.reference._arguments import check_norm
from twinops.reference._common import upcast
from twinops.reference._types import type_checked


@type_checked
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
) -> Tensor:
    """Return x / sqrt(mean(x^2) + eps) * (weight_offset + weight), over the last axis.

    x is [..., D] and weight [D]; with no weight nothing scales it. The result has the dtype of x, and is rounded
    once. `round_before_weight` also rounds the normalised value to that dtype, as Llama does.
    """
    check_norm(x, weight, eps)
    dtype, x = x.dtype, upcast(x)
    normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    if weight is None:
        return normed.to(dtype)
    if round_before_weight:
        normed = normed.to(dtype).to(x.dtype)
    return (normed * (weight_offset + upcast(weight))).to(dtype)
