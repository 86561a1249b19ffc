"""The SwiGLU MLP: three linear layers and the gated activation between them."""

from torch import Tensor

from twinops import reference
from twinops.fast.mlp import library
from twinops.fast.op import FastOps, Keep, Op
from twinops.reference._arguments import check_mlp


def swiglu_mlp(ops: FastOps, x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor) -> Tensor:
    """Return (silu(x @ gate_weight.T) * (x @ up_weight.T)) @ down_weight.T, in the dtype of x [..., D]."""
    check_mlp(x, gate_weight, up_weight, down_weight)
    y = library.mlp(x.reshape(-1, x.shape[-1]), gate_weight, up_weight, down_weight, ops.dispatch("swiglu_mlp", x))
    return y.view(*x.shape[:-1], y.shape[-1])


SWIGLU_MLP = Op(reference.swiglu_mlp, swiglu_mlp, "mlp", keep=Keep.calls_of("matmul", "mlp_projections"))
