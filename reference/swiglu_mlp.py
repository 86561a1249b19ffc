from torch import Tensor
from torch.nn.functional import linear, silu

from twinops.reference._arguments import check_mlp
from twinops.reference._common import without_autocast
from twinops.reference._types import type_checked


@type_checked
def swiglu_mlp(x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor) -> Tensor:
    """Return (silu(x @ gate_weight.T) * (x @ up_weight.T)) @ down_weight.T.

    x is [..., D], gate_weight and up_weight are [H, D], and down_weight is [N, H]. Weights are rounded to the dtype
    of x, as autocast rounds them, and every step runs in that dtype.
    """
    check_mlp(x, gate_weight, up_weight, down_weight)
    with without_autocast(x):
        gate, up = linear(x, gate_weight.to(x.dtype)), linear(x, up_weight.to(x.dtype))
        return linear(silu(gate) * up, down_weight.to(x.dtype))
