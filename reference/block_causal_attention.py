import torch
from torch import Tensor

from twinops.reference._attention import masked_attention
from twinops.reference._attention_arguments import check_block_causal
from twinops.reference._types import type_checked


@type_checked
def block_causal_attention(
    q: Tensor, k: Tensor, v: Tensor, *, block_size: int, window: int | None = None, sink: int = 0
) -> Tensor:
    """Return softmax attention in which a token sees all of its own block, and what came before it.

    q: [B, T, H, D], in blocks of `block_size` tokens, of which the last may be short.
    k, v: [B, cached + T, H, D]: any cache of earlier tokens, and then the queries' own.
    With a `window`, a block sees at most that many keys: itself, the first `sink` of all, and the latest before it.
    """
    check_block_causal(q, k, v, block_size, window, sink)
    cached, keys = k.shape[1] - q.shape[1], torch.arange(k.shape[1], device=q.device)

    def visible(queries: Tensor) -> Tensor:
        end = cached + (queries[:, None] // block_size + 1) * block_size
        if window is None:
            return keys < end
        return (keys < end) & ((keys < sink) | (keys >= end - (window - sink)))

    return masked_attention(q, k, v, visible, None).to(q.dtype)
