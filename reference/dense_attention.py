import torch
from torch import Tensor

from twinops.reference._arguments import require
from twinops.reference._attention import masked_attention
from twinops.reference._attention_arguments import check_dense
from twinops.reference._types import type_checked


@type_checked
def dense_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, causal: bool = False) -> Tensor:
    """Return softmax(q k^T / sqrt(D)) v, for q [B, T, H, D] and k, v [B, S, H, D].

    mask: bool [B or 1, H or 1, T or 1, S], true where a query sees a key. Every query must see one.
    With `causal`, which takes no mask and needs S = T, a query sees its own key and the earlier ones.
    """
    check_dense(q, k, v, mask, causal)
    if mask is not None:
        require(mask.any(-1).all(), "mask must let every query see a key")
    keys = torch.arange(k.shape[1], device=q.device)

    def visible(queries: Tensor) -> Tensor:
        if mask is None:
            return keys <= queries[:, None] if causal else torch.ones_like(keys, dtype=torch.bool)[None]
        return mask if mask.shape[2] == 1 else mask[:, :, queries]

    return masked_attention(q, k, v, visible, None).to(q.dtype)
