"""Block-causal attention as one unmasked call of dense attention a block, whose queries all see the same keys."""

import torch
from torch import Tensor

from twinops.fast.dense_attention.torch import dense_attention


def block_causal_attention(q: Tensor, k: Tensor, v: Tensor, block_size: int, window: int | None, sink: int) -> Tensor:
    """Return [B, T, H, D], for q [B, T, H, D] and k, v [B, cached + T, H, D]."""
    end, outputs = k.shape[1] - q.shape[1], []
    for queries in q.split(block_size, 1):
        end += block_size
        recent = 0 if window is None else end - (window - sink)
        outputs.append(dense_attention(queries, _seen(k, sink, recent, end), _seen(v, sink, recent, end), None, False))
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]


def _seen(x: Tensor, sink: int, recent: int, end: int) -> Tensor:
    """Return the tokens before `sink`, and those from `recent` to `end`."""
    if recent <= sink:
        return x[:, :end]
    return torch.cat([x[:, :sink], x[:, recent:end]], 1) if sink else x[:, recent:end]
