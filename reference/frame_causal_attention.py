import torch
from torch import Tensor

from twinops.reference._attention import masked_attention
from twinops.reference._attention_arguments import check_frame_causal, check_frames
from twinops.reference._types import type_checked


def _rows_of_mask(queries: Tensor, tokens: int, tokens_per_frame: int) -> Tensor:
    keys = torch.arange(tokens, device=queries.device)
    return keys // tokens_per_frame <= queries[:, None] // tokens_per_frame


@type_checked
def frame_causal_mask(tokens: int, tokens_per_frame: int, *, device: torch.device | str | None = None) -> Tensor:
    """Return bool [tokens, tokens], true where a query (row) sees a key (column), for any batch and heads."""
    check_frames(tokens, tokens_per_frame)
    return _rows_of_mask(torch.arange(tokens, device=device), tokens, tokens_per_frame)


@type_checked
def frame_causal_attention(
    q: Tensor, k: Tensor, v: Tensor, *, tokens_per_frame: int, scale: float | None = None
) -> Tensor:
    """Return softmax attention in which a token sees all of its own frame and of the earlier ones.

    q, k, v: [B, frames * tokens_per_frame, H, D]. scale defaults to D^-0.5.
    """
    check_frame_causal(q, k, v, tokens_per_frame)
    o = masked_attention(q, k, v, lambda queries: _rows_of_mask(queries, q.shape[1], tokens_per_frame), scale)
    return o.to(q.dtype)
