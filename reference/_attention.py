"""Softmax attention under a dense mask, which defines every attention op."""

from collections.abc import Callable

import torch
from torch import Tensor

from twinops.reference._attention_arguments import check_range
from twinops.reference._precision import upcast, without_autocast
from twinops.reference._streaming import map_over_rows

_SCORES_AT_ONCE = 2**24
_SCORES_AT_ONCE_ON_A_GPU = 2**27


def masked_attention(
    q: Tensor, k: Tensor, v: Tensor, visible: Callable[[Tensor], Tensor], scale: float | None
) -> Tensor:
    """`visible(queries)` gives the rows of the mask [B or 1, H or 1, queries, keys] for these token numbers.

    The result is [B, T, H, D] in at least fp32. A query that sees no key gives zeros.
    """
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    k, v = upcast(k).transpose(1, 2), upcast(v).transpose(1, 2)

    def attend(q: Tensor, queries: Tensor) -> Tensor:
        mask = visible(queries)
        blind = ~mask.any(-1, keepdim=True)
        with without_autocast(q):
            scores = (q.permute(1, 2, 0, 3) @ k.mT * scale).masked_fill(~(mask | blind), -torch.inf)
            return (scores.softmax(-1) @ v).masked_fill(blind, 0).permute(2, 0, 1, 3)

    rows = max(1, (_SCORES_AT_ONCE_ON_A_GPU if q.is_cuda else _SCORES_AT_ONCE) // max(1, k.shape[:3].numel()))
    queries = torch.arange(q.shape[1], device=q.device)
    return map_over_rows(attend, rows, upcast(q).transpose(0, 1), queries).transpose(0, 1).contiguous()


def mask_from_indices(name: str, indices: Tensor, blocks: int, counts: Tensor | None = None) -> Tensor:
    """[..., blocks], true at each index of a row. -1 lists nothing, and nor do entries past a row's count."""
    if counts is not None:
        check_range("block_counts", counts, 0, indices.shape[-1])
        indices = indices.masked_fill(torch.arange(indices.shape[-1], device=counts.device) >= counts[..., None], -1)
    check_range(name, indices, -1, blocks - 1)
    mask = indices.new_zeros(*indices.shape[:-1], blocks + 1, dtype=torch.bool)
    return mask.scatter(-1, indices.long() + 1, True)[..., 1:]
