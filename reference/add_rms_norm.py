import torch
from torch import Tensor

from twinops.reference._arguments import check_norm
from twinops.reference._common import upcast
from twinops.reference._types import type_checked
from twinops.reference.rms_norm import rms_norm


@type_checked
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Return (rms_norm(x + residual), x + residual), where the norm sees the sum before it is rounded.

    x and residual are [..., D]. The normed value has the dtype of x and the sum the promoted dtype, so an fp32
    residual stream stays fp32.
    """
    check_norm(x, weight, eps, residual=residual)
    total = upcast(x) + upcast(residual)
    return rms_norm(total, weight, eps).to(x.dtype), total.to(torch.promote_types(x.dtype, residual.dtype))
