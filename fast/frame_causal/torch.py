"""The softmax steps of frame_causal_attention. triton.py gives the equations."""

import torch
from torch import Tensor

from twinops.fast.common.steps import step


def _masked(scores: Tensor, first: int, frame: int) -> Tensor:
    """Return bool [heads * queries, keys], true where a key lies in a later frame than the query."""
    heads, queries, keys = scores.shape
    seen = (torch.arange(first, first + queries, device=scores.device) // frame + 1) * frame
    return torch.arange(keys, device=scores.device) >= seen.repeat(heads)[:, None]


@step(varying=2, axes=2)
def _exponentiate(scores: Tensor, masked: Tensor, scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scores = scores.masked_fill(masked, -torch.inf)
    row_max = scores.amax(1)
    exponentials = ((scores - row_max[:, None]) * scale).exp()
    return exponentials.to(dtype), torch.stack([row_max, exponentials.sum(1)], dim=1)


@step(varying=6, axes=2)
def _score_gradients(
    scores: Tensor,
    dp: Tensor,
    masked: Tensor,
    row_max: Tensor,
    row_sum: Tensor,
    delta: Tensor,
    scale: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    p = ((scores - row_max[:, None]) * scale).exp() / row_sum[:, None]
    ds = (p * (dp - delta[:, None])).masked_fill(masked | (row_sum[:, None] == 1), 0)
    return p.masked_fill(masked, 0).to(dtype), ds.to(dtype)


def forward(scores: Tensor, first: int, frame: int, scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    exponentials, stats = _exponentiate(scores.flatten(0, 1), _masked(scores, first, frame), scale, dtype)
    return exponentials.view(scores.shape), stats.view(*scores.shape[:2], 2)


def backward(
    scores: Tensor, dp: Tensor, stats: Tensor, first: int, frame: int, scale: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    masked, (row_max, row_sum, delta) = _masked(scores, first, frame), stats.flatten(0, 1).unbind(1)
    p, ds = _score_gradients(scores.flatten(0, 1), dp.flatten(0, 1), masked, row_max, row_sum, delta, scale, dtype)
    return p.view(scores.shape), ds.view(scores.shape)
