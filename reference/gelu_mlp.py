from torch import Tensor
from torch.nn.functional import gelu, linear

from twinops.reference._arguments import check_gelu_mlp
from twinops.reference._common import map_over_rows, without_autocast
from twinops.reference._types import type_checked

_ROWS = 8192  # at a time: in fp64, the hidden values of a whole clip take gigabytes


@type_checked
def gelu_mlp(x: Tensor, up_weight: Tensor, up_bias: Tensor, down_weight: Tensor, down_bias: Tensor) -> Tensor:
    """Return gelu(x @ up_weight.T + up_bias) @ down_weight.T + down_bias, with GELU in its tanh form.

    x is [..., D], up_weight is [H, D], and down_weight is [N, H]. Weights and biases are rounded to the dtype of x, as
    autocast rounds them, and every step runs in that dtype.
    """
    check_gelu_mlp(x, up_weight, up_bias, down_weight, down_bias)

    def on_rows(rows: Tensor) -> Tensor:
        hidden = gelu(linear(rows, up_weight.to(x.dtype), up_bias.to(x.dtype)), approximate="tanh")
        return linear(hidden, down_weight.to(x.dtype), down_bias.to(x.dtype))

    with without_autocast(x):
        return map_over_rows(on_rows, _ROWS, x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], len(down_weight))
