"""RMSNorm on rows [R, D]. triton.py gives the equations."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from twinops.fast.common.steps import step, sum_rows
from twinops.reference._common import upcast


def silu_slope(x: Tensor) -> Tensor:
    sigmoid = x.sigmoid()
    return sigmoid * (1 + x * (1 - sigmoid))


def _rstd(total: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(total.square().mean(-1, keepdim=True) + eps)


@step(varying=3)
def forward(
    x: Tensor,
    residual: Tensor | None,
    gate: Tensor | None,
    weight: Tensor | None,
    eps: float,
    offset: float,
    round_first: bool,
    sigmoid_gate: bool = False,
) -> tuple[Tensor, Tensor | None]:
    total = upcast(x) if residual is None else upcast(x) + upcast(residual)
    y = total * _rstd(total, eps)
    if weight is not None:
        y = (upcast(y.to(x.dtype)) if round_first else y) * (offset + upcast(weight))
    if gate is not None:
        y = y * (upcast(gate).sigmoid() if sigmoid_gate else silu(upcast(gate)))
    return y.to(x.dtype), None if residual is None else total.to(torch.promote_types(x.dtype, residual.dtype))


@step(varying=4)
def backward(
    dy: Tensor,
    dtotal: Tensor | None,
    total: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    eps: float,
    offset: float,
    round_first: bool,
    dresidual_dtype: torch.dtype | None,
    sigmoid_gate: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    total, dnormed = upcast(total), upcast(dy)
    rstd = _rstd(total, eps)
    normed = total * rstd
    gain = 1.0 if weight is None else offset + upcast(weight)
    dgate = dweight = None
    if gate is not None:
        z = upcast(gate)
        opened, slope = (z.sigmoid(), z.sigmoid() * (-z).sigmoid()) if sigmoid_gate else (silu(z), silu_slope(z))
        dgate = (dnormed * normed * gain * slope).to(gate.dtype)
        dnormed = dnormed * opened
    if weight is not None:
        dweight = sum_rows(dnormed * (upcast(normed.to(dy.dtype)) if round_first else normed)).to(weight.dtype)
    dnormed = dnormed * gain
    dx = rstd * (dnormed - normed * (dnormed * normed).mean(-1, keepdim=True))
    if dtotal is not None:
        dx = dx + dtotal
    return dx.to(dy.dtype), None if dresidual_dtype is None else dx.to(dresidual_dtype), dgate, dweight
