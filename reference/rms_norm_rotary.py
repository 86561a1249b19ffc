from torch import Tensor

from twinops.reference._arguments import check_norm_rotary
from twinops.reference._common import upcast
from twinops.reference._types import type_checked
from twinops.reference.rms_norm import rms_norm
from twinops.reference.rotary import rotary


@type_checked
def rms_norm_rotary(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, eps: float = 1e-6) -> Tensor:
    """Apply one RMS norm across all heads of a token, and then rotate the interleaved pairs of each head.

    x is [B, T, H, D] and weight [H * D]. cos and sin are [T, D/2]. The result is rounded once.
    """
    check_norm_rotary(x, weight, cos, sin, eps)
    normed = rms_norm(upcast(x).flatten(2), weight, eps).view(x.shape)
    return rotary(normed, cos, sin, interleaved=True).to(x.dtype)
