"""An RMS norm across heads and then the rotary embedding, as Wan applies them to q and k."""

from torch import Tensor

from twinops import reference
from twinops.fast.backends import SizeLimit
from twinops.fast.norm_rotary import library
from twinops.fast.norm_rotary.configs import MAX_WIDTH
from twinops.fast.op import FastOps, Op
from twinops.reference._arguments import check_norm_rotary


def rms_norm_rotary(ops: FastOps, x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, eps: float = 1e-6) -> Tensor:
    """Norm x [B, T, H, D] across its heads with weight [H * D], and rotate interleaved pairs by tables [T, D/2]."""
    check_norm_rotary(x, weight, cos, sin, eps)
    limit = SizeLimit("a width", weight.shape[0], MAX_WIDTH)
    backend = ops.dispatch("rms_norm_rotary", x, weight, cos, sin, limit=limit)
    return library.norm_rotary(x, weight, cos, sin, eps, backend)


RMS_NORM_ROTARY = Op(reference.rms_norm_rotary, rms_norm_rotary, "norm_rotary")
