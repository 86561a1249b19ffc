import torch
from torch import Tensor

from twinops.reference._arguments import check_norm
from twinops.reference._common import upcast


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * (weight_offset + weight), over the last axis.

    x is [..., D] and weight [D]; with no weight there is no product. The result has the dtype of x, and is rounded
    once. `round_before_weight` also rounds the normalised value to that dtype, as Llama does.
    """
    check_norm(x, weight, eps)
    wide = upcast(x)
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    if weight is None:
        return normed.to(x.dtype)
    if round_before_weight:
        normed = normed.to(x.dtype).to(wide.dtype)
    return (normed * (weight_offset + upcast(weight))).to(x.dtype)
