"""GELU on rows [R, H]. triton.py gives the equations."""

import torch
from torch import Tensor

from twinops.fast.common.steps import step
from twinops.reference._common import upcast

LINEAR = 2 * (2 / torch.pi) ** 0.5
CUBIC = 0.044715 * LINEAR


def _opened(up: Tensor) -> Tensor:
    return (up * (LINEAR + CUBIC * up * up)).sigmoid()


@step(varying=1)
def activate(up: Tensor) -> Tensor:
    return (upcast(up) * _opened(upcast(up))).to(up.dtype)


def hidden(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return activate(torch.addmm(bias, x, weight.T))


@step(varying=2)
def _gradients(dhidden: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    z, s = upcast(up), _opened(upcast(up))
    slope = s + z * s * (1 - s) * (LINEAR + 3 * CUBIC * z * z)
    return (dhidden * slope).to(up.dtype), (z * s).to(up.dtype)


def backward(dy: Tensor, down_weight: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    dup, activated = _gradients(dy @ down_weight, up)
    return dup, dup.sum(0), activated
