"""rms_norm_rotary as the steps of the two ops, with no rounding between them."""

from torch import Tensor

from twinops.fast.norm import torch as norm
from twinops.fast.rotary import torch as rotary
from twinops.reference._common import upcast


def _rows(x: Tensor) -> Tensor:
    return upcast(x).flatten(2).flatten(0, 1)


def forward(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, eps: float) -> Tensor:
    normed, _ = norm.forward(_rows(x), None, None, weight, eps, 0.0, False)
    return rotary.forward(normed.view(x.shape), cos, sin, True, 1.0).to(x.dtype)


def backward(dy: Tensor, x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, eps: float) -> tuple[Tensor | None, ...]:
    dnormed = _rows(rotary.forward(upcast(dy), cos, sin, True, -1.0))
    dx, _, _, dweight = norm.backward(dnormed, None, _rows(x), None, weight, eps, 0.0, False, None)
    return dx.view(x.shape).to(x.dtype), dweight
