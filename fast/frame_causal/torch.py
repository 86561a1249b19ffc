"""The softmax steps of frame_causal_attention. `kernels/frame_softmax.py` gives the equations."""

import torch
from torch import Tensor

from twinops.fast.common.steps import step


def _hidden(scores: Tensor, first: int, frame: int) -> Tensor:
    """[groups * queries, keys]"""
    groups, queries, keys = scores.shape
    seen = (torch.arange(first, first + queries, device=scores.device) // frame + 1) * frame
    return torch.arange(keys, device=scores.device) >= seen.repeat(groups)[:, None]


@step(varying=2, axes=2)
def _exponentiate(scores: Tensor, hidden: Tensor, scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scores = scores.masked_fill(hidden, -torch.inf)
    peak = scores.amax(1)
    exponentials = ((scores - peak[:, None]) * scale).exp()
    return exponentials.to(dtype), torch.stack([peak, exponentials.sum(1)], dim=1)


@step(varying=6, axes=2)
def _score_gradients(
    scores: Tensor,
    dp: Tensor,
    hidden: Tensor,
    peak: Tensor,
    total: Tensor,
    delta: Tensor,
    scale: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    p = ((scores - peak[:, None]) * scale).exp() / total[:, None]
    ds = (p * (dp - delta[:, None])).masked_fill(hidden | (total[:, None] == 1), 0)
    return p.masked_fill(hidden, 0).to(dtype), ds.to(dtype)


def forward(scores: Tensor, first: int, frame: int, scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    exponentials, summary = _exponentiate(scores.flatten(0, 1), _hidden(scores, first, frame), scale, dtype)
    return exponentials.view(scores.shape), summary.view(*scores.shape[:2], 2)


def backward(
    scores: Tensor, dp: Tensor, summary: Tensor, first: int, frame: int, scale: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    hidden, (peak, total, delta) = _hidden(scores, first, frame), summary.flatten(0, 1).unbind(1)
    p, ds = _score_gradients(scores.flatten(0, 1), dp.flatten(0, 1), hidden, peak, total, delta, scale, dtype)
    return p.view(scores.shape), ds.view(scores.shape)
