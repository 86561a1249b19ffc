"""The modulated layer norm on [B, T, D]. triton.py gives the equations."""

from typing import Any

import torch
from torch import Tensor

from twinops.fast.common.steps import step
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
def _gradients(
    dy: Tensor,
    dtotal: Tensor | None,
    total: Tensor,
    update: Tensor | None,
    scale: Tensor,
    gate: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    normed, rstd = _normalise(upcast(total), eps)
    dnormed = upcast(dy) * scale[:, None]
    dx = rstd * (dnormed - dnormed.mean(-1, keepdim=True) - normed * (dnormed * normed).mean(-1, keepdim=True))
    if dtotal is not None:
        dx = dx + dtotal
    dscale = (dy * normed).sum(1)
    if update is None or gate is None:
        return dx.to(dy.dtype), None, [dscale]
    return dx.to(dy.dtype), (dx * gate[:, None]).to(update.dtype), [dscale, (dx * update).sum(1)]


def backward(dy: Tensor, *others: Any) -> tuple[Tensor, Tensor | None, Tensor]:
    dx, dupdate, (dscale, *dgate) = _gradients(dy, *others)
    # Compiled for a CPU, this sum adds term by term, and loses precision where all have one sign.
    dshift = dy.sum(1, dtype=dscale.dtype)
    return dx, dupdate, torch.stack([dscale, dshift, *dgate]).to(torch.promote_types(dy.dtype, torch.float32))
