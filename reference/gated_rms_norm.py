from torch import Tensor
from torch.nn.functional import silu

from twinops.reference._arguments import check_gate_activation, check_norm
from twinops.reference._common import upcast
from twinops.reference._types import type_checked
from twinops.reference.rms_norm import rms_norm


@type_checked
def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, activation: str = "silu"
) -> Tensor:
    """Return rms_norm(x) * weight * activation(gate), rounded once to the dtype of x.

    x and gate are [..., D]. `activation` is "silu" (or "swish") or "sigmoid".
    """
    check_norm(x, weight, eps, gate=gate)
    check_gate_activation(activation)
    gate = upcast(gate).sigmoid() if activation == "sigmoid" else silu(upcast(gate))
    return (rms_norm(upcast(x), weight, eps) * gate).to(x.dtype)
