"""Attention between the tiles of a video, and the text that may follow it."""

from math import prod

import torch
from torch import Tensor
from torch.nn.functional import pad

from twinops.reference._attention import masked_attention
from twinops.reference._attention_arguments import Sizes, check_range, tiles_by_axis


def tile_of_each_token(grid: Sizes, tile: Sizes, device: torch.device) -> Tensor:
    """[T * H * W]. Tokens and tiles are both numbered in raster order."""
    t, h, w = (torch.arange(length, device=device) // size for length, size in zip(grid, tile, strict=True))
    _, rows, columns = tiles_by_axis(grid, tile)
    return ((t[:, None, None] * rows + h[:, None]) * columns + w).flatten()


def tile_attention(
    q: Tensor, k: Tensor, v: Tensor, tile_mask: Tensor, grid: Sizes, tile: Sizes, text_lengths: Tensor | None
) -> Tensor:
    """Attention under `tile_mask` [B or 1, H or 1, tiles, tiles]. Text is one more tile, linked to all others."""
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
