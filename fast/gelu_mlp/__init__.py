"""The GELU MLP: two linear layers with biases, and the activation between them."""

from torch import Tensor

from twinops import reference
from twinops.fast.gelu_mlp import library
from twinops.fast.op import FastOps, Op
from twinops.reference._arguments import check_gelu_mlp


def gelu_mlp(
    ops: FastOps, x: Tensor, up_weight: Tensor, up_bias: Tensor, down_weight: Tensor, down_bias: Tensor
) -> Tensor:
    """Return gelu(x @ up_weight.T + up_bias) @ down_weight.T + down_bias, in the dtype of x [..., D]."""
    check_gelu_mlp(x, up_weight, up_bias, down_weight, down_bias)
    operands = (one.to(x.dtype) for one in (up_weight, up_bias, down_weight, down_bias))
    y = library.mlp(ops.dispatch("gelu_mlp", x), x.reshape(-1, x.shape[-1]), *operands)
    return y.view(*x.shape[:-1], y.shape[-1])


GELU_MLP = Op(reference.gelu_mlp, gelu_mlp, "gelu_mlp")
