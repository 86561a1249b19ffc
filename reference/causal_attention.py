import torch
from torch import Tensor

from twinops.reference._attention import masked_attention
from twinops.reference._attention_arguments import check_causal
from twinops.reference._common import segment_positions
from twinops.reference._types import type_checked


@type_checked
def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, *, window: int | None = None, cu_seqlens: Tensor | None = None
) -> Tensor:
    """Return softmax(q k^T / sqrt(D)) v, where a query sees its own key and the earlier ones of its row.

    q: [B, T, H, D]. k, v: [B, T, HK, D]; query head j uses key head j // (H / HK).
    window: the most keys that a query sees, its own included.
    cu_seqlens: offsets among the B * T flattened tokens, which no query sees across. Tokens outside them give zeros.
    """
    check_causal(q, k, v, window, cu_seqlens)
    batch, tokens, heads, _ = q.shape
    keys = torch.arange(tokens, device=q.device)
    positions = keys[None] if cu_seqlens is None else segment_positions(cu_seqlens, batch * tokens).view(batch, tokens)
    reach = positions if window is None else positions.clamp(max=window - 1)
    q, k, v = (torch.where(positions[..., None, None] >= 0, x, 0) for x in (q, k, v))
    k, v = (x.repeat_interleave(heads // x.shape[2], dim=2) for x in (k, v))

    def visible(queries: Tensor) -> Tensor:
        distance = queries[:, None] - keys
        return (distance >= 0) & (distance <= reach[:, None, queries, None])

    return masked_attention(q, k, v, visible, None).to(q.dtype)
