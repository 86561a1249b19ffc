from torch import Tensor
from torch.nn.functional import silu

from twinops.reference._arguments import check_norm
from twinops.reference._common import upcast
from twinops.reference._types import type_checked
from twinops.reference.rms_norm import rms_norm


@type_checked
def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """Return rms_norm(x) * weight * silu(gate), rounded once to the dtype of x. x and gate are [..., D]."""
    check_norm(x, weight, eps, gate=gate)
    return (rms_norm(upcast(x), weight, eps) * silu(upcast(gate))).to(x.dtype)
