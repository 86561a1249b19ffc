"""Faults planted in Kimi delta attention. Each needs strong and weak decay in one head, or a raw gate far from 0."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.checker.planting import good, gradient, planted, straight_through
from twinops.parity.judge.fault_kinds import FaultKind

OP = "kimi_delta_attention"
Results = tuple[Tensor, Tensor | None]


@planted(FaultKind.GATE_VALUES, OP)
def shifts_by_the_heads_mean(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Results:
    """Decays are measured from the mean of a head's channels, which overflows where they are far apart."""
    apart = g.detach().float() - g.detach().float().mean(-1, keepdim=True)
    growth = torch.cat([block.cumsum(1).abs().exp() for block in apart.split(2, dim=1)], 1)
    return good.kimi_delta_attention(q, k + (0 * growth[:, :, : k.shape[2]]).to(k.dtype), v, g, beta)


@planted(FaultKind.GATE_VALUES, OP)
def drops_a_forgetful_heads_state(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Results:
    """A head's state is dropped where its channels' mean decay is past -10, though some have none."""
    dropped = (g.mean(-1, keepdim=True) < -10) & (g.amax(-1, keepdim=True) == 0)
    return good.kimi_delta_attention(q, k, v, straight_through(g, g.masked_fill(dropped, -100)), beta)


@planted(FaultKind.GATE_VALUES, OP)
def softplus_overflows(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Results:
    """The slope of softplus is exp(x) / (1 + exp(x)), which is NaN for a large x."""
    if options.get("A_log") is not None:
        growth = g.detach().float().exp()
        g = gradient(g, lambda dg: dg + (0 * growth).to(dg.dtype))
    return good.kimi_delta_attention(q, k, v, g, beta, **options)
