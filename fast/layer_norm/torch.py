"""The modulated layer norm on [B, T, D]. triton.py gives the equations."""

import torch
from torch import Tensor

from twinops.fast.common.steps import step, sum_rows
from twinops.reference._common import upcast


def _normalise(total: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    centred = total - total.mean(-1, keepdim=True)
    rstd = torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps)
    return centred * rstd, rstd


@step(varying=5, axes=2)
def forward(
    x: Tensor, update: Tensor | None, scale: Tensor, shift: Tensor, gate: Tensor | None, eps: float
) -> tuple[Tensor, Tensor | None]:
    total = upcast(x)
    if update is not None:
        total = total + (upcast(update) if gate is None else upcast(update) * gate[:, None])
    y = _normalise(total, eps)[0] * scale[:, None] + shift[:, None]
    return y.to(x.dtype), None if update is None else total.to(x.dtype)


@step(varying=6, axes=2)
def backward(
    dy: Tensor,
    dtotal: Tensor | None,
    total: Tensor,
    update: Tensor | None,
    scale: Tensor,
    gate: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor | None, Tensor]:
    normed, rstd = _normalise(upcast(total), eps)
    dnormed = upcast(dy) * scale[:, None]
    dx = rstd * (dnormed - dnormed.mean(-1, keepdim=True) - normed * (dnormed * normed).mean(-1, keepdim=True))
    if dtotal is not None:
        dx = dx + dtotal
    dupdate, terms = None, [dy * normed, dy.to(normed.dtype)]
    if update is not None and gate is not None:
        dupdate, terms = (dx * gate[:, None]).to(update.dtype), [*terms, dx * update]
    sums = torch.stack([sum_rows(one, 1) for one in terms])
    return dx.to(dy.dtype), dupdate, sums.to(torch.promote_types(dy.dtype, torch.float32))
