"""SwiGLU on rows [R, H]. triton.py gives the equations."""

from torch import Tensor
from torch.nn.functional import silu

from twinops.fast.common.steps import step
from twinops.fast.norm.torch import silu_slope
from twinops.reference._common import upcast


@step(varying=2)
def activate(gate: Tensor, up: Tensor) -> Tensor:
    return (silu(upcast(gate)) * upcast(up)).to(gate.dtype)


@step(varying=3)
def _gradients(dhidden: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    dtype = gate.dtype
    dhidden, gate, up = upcast(dhidden), upcast(gate), upcast(up)
    opened = silu(gate)
    return (dhidden * up * silu_slope(gate)).to(dtype), (dhidden * opened).to(dtype), (opened * up).to(dtype)


def backward(dy: Tensor, down_weight: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return _gradients(dy @ down_weight, gate, up)
