"""Rotary embedding. The backward is the forward with sin negated."""

import torch
from torch import Tensor

from twinops.fast.common.steps import step
from twinops.reference._common import upcast


def pairs_of(x: Tensor, pairs: int, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Return the first and the second channel of every pair, upcast."""
    head = upcast(x[..., : 2 * pairs])
    return (head[..., 0::2], head[..., 1::2]) if interleaved else (head[..., :pairs], head[..., pairs:])


@step(varying=3)
def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    pairs = cos.shape[-1]
    a, b = pairs_of(x, pairs, interleaved)
    cos, sin = upcast(cos)[:, None], upcast(sin)[:, None]
    rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1 if interleaved else -2).flatten(-2)
    return torch.cat([rotated.to(x.dtype), x[..., 2 * pairs :]], dim=-1)


def forward(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, sign: float) -> Tensor:
    cos, sin = (table.expand(*x.shape[:2], -1).flatten(0, 1) for table in (cos, sin * sign))
    return _rotate(x.flatten(0, 1), cos, sin, interleaved).reshape(x.shape)
