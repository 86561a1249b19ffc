"""Softmax attention under a dense mask, which defines every attention op, and under a mask of a video's tiles."""

from collections.abc import Callable
from math import prod

import torch
from torch import Tensor
from torch.nn.functional import pad

from twinops.reference._attention_arguments import Sizes, check_range, tiles_by_axis
from twinops.reference._common import gpu_capacity, map_over_rows, upcast, without_autocast

_SCORES_AT_ONCE = 2**24
_SCORES_AT_ONCE_ON_A_GPU = 2**27
_SMALL_GPU = 2**35  # bytes. It takes half as many, so that a large model's check in fp64 need not page its inner loop


def masked_attention(
    q: Tensor, k: Tensor, v: Tensor, visible: Callable[[Tensor], Tensor], scale: float | None
) -> Tensor:
    """Return attention as [B, T, H, D] in at least fp32. A query that sees no key gives zeros.

    `visible(queries)` gives the rows of the mask [B or 1, H or 1, queries, keys] for these token indices.
    """
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    k, v = upcast(k).transpose(1, 2), upcast(v).transpose(1, 2)

    def attend(q: Tensor, queries: Tensor) -> Tensor:
        mask = visible(queries)
        no_keys = ~mask.any(-1, keepdim=True)
        with without_autocast(q):
            scores = (q.permute(1, 2, 0, 3) @ k.mT * scale).masked_fill(~(mask | no_keys), -torch.inf)
            return (scores.softmax(-1) @ v).masked_fill(no_keys, 0).permute(2, 0, 1, 3)

    at_once = _SCORES_AT_ONCE_ON_A_GPU >> (gpu_capacity(q.device) <= _SMALL_GPU) if q.is_cuda else _SCORES_AT_ONCE
    rows = max(1, at_once // max(1, k.shape[:3].numel()))
    queries = torch.arange(q.shape[1], device=q.device)
    return map_over_rows(attend, rows, upcast(q).transpose(0, 1), queries).transpose(0, 1).contiguous()


def mask_from_indices(name: str, indices: Tensor, blocks: int, counts: Tensor | None = None) -> Tensor:
    """Return bool [..., blocks], true at each index of a row. -1 lists nothing, and nor do entries past its count."""
    if counts is not None:
        check_range("block_counts", counts, 0, indices.shape[-1])
        indices = indices.masked_fill(torch.arange(indices.shape[-1], device=counts.device) >= counts[..., None], -1)
    check_range(name, indices, -1, blocks - 1)
    mask = indices.new_zeros(*indices.shape[:-1], blocks + 1, dtype=torch.bool)
    return mask.scatter(-1, indices.long() + 1, True)[..., 1:]


def tile_of_each_token(grid: Sizes, tile: Sizes, device: torch.device) -> Tensor:
    """Return the tile index of each token, as [T * H * W]. Tokens and tiles are both in raster order."""
    t, h, w = (torch.arange(length, device=device) // size for length, size in zip(grid, tile, strict=True))
    _, rows, columns = tiles_by_axis(grid, tile)
    return ((t[:, None, None] * rows + h[:, None]) * columns + w).flatten()


def tile_attention(
    q: Tensor, k: Tensor, v: Tensor, tile_mask: Tensor, grid: Sizes, tile: Sizes, text_lengths: Tensor | None
) -> Tensor:
    """Attend under `tile_mask` [B or 1, H or 1, tiles, tiles]. Text is one more tile, linked to all others."""
    video, text = prod(grid), q.shape[1] - prod(grid)
    tile_of = pad(tile_of_each_token(grid, tile, q.device), (0, text), value=tile_mask.shape[-1])
    tile_mask = pad(tile_mask, (0, 1, 0, 1), value=True)
    real = torch.ones(1, q.shape[1], dtype=torch.bool, device=q.device)
    if text_lengths is not None:
        check_range("text_lengths", text_lengths, 0, text)
        real = torch.arange(q.shape[1], device=q.device) < video + text_lengths[:, None]
        q, k, v = (torch.where(real[..., None, None], x, 0) for x in (q, k, v))

    def visible(queries: Tensor) -> Tensor:
        return tile_mask[:, :, tile_of[queries]][..., tile_of] & real[:, None, queries, None] & real[:, None, None]

    return masked_attention(q, k, v, visible, None)
