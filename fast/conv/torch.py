"""Depthwise causal convolution over all rows at once. triton.py gives the equations."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from twinops.fast.common.steps import step, sum_rows
from twinops.fast.norm.torch import silu_slope
from twinops.reference._common import segment_positions, upcast


def locate(cu_seqlens: Tensor, tokens: int) -> Tensor:
    return segment_positions(cu_seqlens, tokens).int()


def _positions(x: Tensor, positions: Tensor | None) -> Tensor:
    if positions is None:
        positions = torch.arange(x.shape[1], device=x.device, dtype=torch.int32).repeat(x.shape[0])
    return positions[:, None]


def _earlier(x: Tensor, position: Tensor, taps: int) -> list[Tensor]:
    """Return the shifted x that each tap reads, in the order of the weight's columns."""
    padded, rows = pad(upcast(x), (0, 0, taps - 1, 0)), x.shape[0]
    return [torch.where(position >= taps - 1 - tap, padded[tap : tap + rows], 0) for tap in range(taps)]


def _filter(earlier: list[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
    z = torch.zeros_like(earlier[0]) if bias is None else upcast(bias)
    for x, w in zip(earlier, upcast(weight).unbind(1), strict=True):
        z = z + w * x
    return z


@step(varying=2)
def _forward(x: Tensor, position: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    z = _filter(_earlier(x, position, weight.shape[1]), weight, bias)
    return torch.where(position >= 0, z * z.sigmoid() if silu else z, 0).to(x.dtype)


@step(varying=3)
def _backward(
    dy: Tensor, x: Tensor, position: Tensor, weight: Tensor, bias: Tensor | None, silu: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    rows, taps = x.shape[0], weight.shape[1]
    earlier = _earlier(x, position, taps)
    dz = torch.where(position >= 0, upcast(dy), 0)
    if silu:
        dz = dz * silu_slope(_filter(earlier, weight, bias))
    later = [pad(torch.where(position >= s, dz, 0), (0, 0, 0, s))[s : s + rows] for s in reversed(range(taps))]
    dweight = torch.stack([sum_rows(dz * seen) for seen in earlier], dim=1)
    dbias = None if bias is None else sum_rows(dz).to(bias.dtype)
    return _filter(later, weight, None).to(x.dtype), dweight.to(weight.dtype), dbias


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None, silu: bool) -> Tensor:
    return _forward(x.flatten(0, 1), _positions(x, positions), weight, bias, silu).reshape(x.shape)


def backward(
    dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None, silu: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    dx, dweight, dbias = _backward(dy.flatten(0, 1), x.flatten(0, 1), _positions(x, positions), weight, bias, silu)
    return dx.reshape(x.shape), dweight, dbias
