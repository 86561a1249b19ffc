import torch
from torch import Tensor

from twinops.reference._attention import mask_from_indices, masked_attention
from twinops.reference._attention_arguments import check_block_sparse, check_range
from twinops.reference._types import type_checked


@type_checked
def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_mask: Tensor,
    *,
    block_size: int = 64,
    key_lengths: Tensor | None = None,
    scale: float | None = None,
    block_counts: Tensor | None = None,
) -> Tensor:
    """Return softmax attention in which each block of queries sees only some blocks of keys.

    q is [B, T, H, D], and k and v are [B, S, H, D]. The last block of each may be short. scale defaults to D^-0.5.
    block_mask: bool [B or 1, H or 1, query blocks, key blocks]; or integers [B or 1, H or 1, query blocks, any], the
    key blocks of each row, padded with -1 or cut off by `block_counts`. A repeated index counts once.
    key_lengths: [key blocks], how many of each block's first keys are real. The others are never read.

    A query with no keys gives zeros and zero gradients.
    """
    check_block_sparse(q, k, v, block_mask, block_size, key_lengths, block_counts)
    key = torch.arange(k.shape[1], device=k.device)
    if block_mask.dtype != torch.bool:
        block_mask = mask_from_indices("block_mask", block_mask, -(-len(key) // block_size), block_counts)
    real = torch.ones_like(key, dtype=torch.bool)
    if key_lengths is not None:
        check_range("key_lengths", key_lengths, 0, block_size)
        real = key % block_size < key_lengths[key // block_size]
        k, v = (torch.where(real[:, None, None], x, 0) for x in (k, v))

    def visible(queries: Tensor) -> Tensor:
        return block_mask[:, :, queries // block_size][..., key // block_size] & real

    return masked_attention(q, k, v, visible, scale).to(q.dtype)
