from math import prod

import torch
from torch import Tensor
from torch.nn.functional import pad

from twinops.reference._attention import mask_from_indices, tile_attention, tile_of_each_token
from twinops.reference._attention_arguments import Sizes, check_video_sparse, count_tiles, tiles_by_axis, tiles_kept
from twinops.reference._common import upcast, without_autocast
from twinops.reference._types import type_checked


def tile_means(x: Tensor, grid: Sizes, tile: Sizes) -> Tensor:
    """Pool x [B, tokens, H, D] to [B, H, tiles, D]: the mean of each tile's tokens. An edge tile has fewer."""

    def sums(x: Tensor) -> Tensor:
        x = x.permute(0, 2, 3, 1).unflatten(-1, tuple(grid))
        for count, size, length in zip(tiles_by_axis(grid, tile), tile, grid, strict=True):
            x = pad(x.movedim(3, -1), (0, count * size - length)).unflatten(-1, (count, size)).sum(-1)
        return x.flatten(3).mT

    video = upcast(x[:, : prod(grid)])
    return sums(video) / sums(video.new_ones(1, prod(grid), 1, 1))


def tile_scores(q: Tensor, k: Tensor, grid: Sizes, tile: Sizes) -> Tensor:
    with without_autocast(q):
        return tile_means(q, grid, tile) @ tile_means(k, grid, tile).mT * q.shape[-1] ** -0.5


@type_checked
def select_tiles(
    q: Tensor,
    k: Tensor,
    *,
    grid: Sizes,
    sparsity: float | Tensor | None = None,
    top_k: int | None = None,
    tile: Sizes = (4, 4, 4),
    text_lengths: Tensor | None = None,
) -> Tensor:
    """Return the key tiles with the highest pooled scores, in rising order, as int64 [B, H, tiles, kept].

    kept is ceil((1 - sparsity) * tiles) or top_k, held between 1 and tiles. A tie goes to the lower index.
    """
    check_video_sparse(q, k, k, None, grid, tile, None, text_lengths)
    kept = tiles_kept(count_tiles(grid, tile), sparsity, top_k)
    ranked = tile_scores(q.detach(), k.detach(), grid, tile).argsort(dim=-1, descending=True, stable=True)
    return ranked[..., :kept].sort().values


@type_checked
def video_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor | None = None,
    *,
    grid: Sizes,
    sparsity: float | Tensor | None = None,
    top_k: int | None = None,
    tile: Sizes = (4, 4, 4),
    selection: Tensor | None = None,
    text_lengths: Tensor | None = None,
) -> Tensor:
    """Return fine + gate * coarse. Fine attention sees the selected tiles' tokens, and coarse all tiles' means.

    q, k, v, gate: [B, tokens, H, D], in the raster order of grid = (T, H, W). No gate means a gate of ones.
    selection: [B or 1, H or 1, tiles, any], padded with -1, in place of `select_tiles` and its sparsity or top_k.
    text_lengths: [B], how many of the tokens after the grid are real text. In fine attention they see and are seen by
    all real tokens, and they take no part in coarse attention. The padding after them gives zeros.
    """
    check_video_sparse(q, k, v, gate, grid, tile, selection, text_lengths)
    if selection is None:
        selection = select_tiles(q, k, grid=grid, sparsity=sparsity, top_k=top_k, tile=tile, text_lengths=text_lengths)
    tile_mask = mask_from_indices("selection", selection, count_tiles(grid, tile))
    fine = tile_attention(q, k, v, tile_mask, grid, tile, text_lengths)

    with without_autocast(q):
        by_tile = tile_scores(q, k, grid, tile).softmax(-1) @ tile_means(v, grid, tile)
    coarse = by_tile.transpose(1, 2)[:, tile_of_each_token(grid, tile, q.device)]
    if gate is not None:
        coarse = upcast(gate[:, : prod(grid)]) * coarse
    return torch.cat([fine[:, : prod(grid)] + coarse, fine[:, prod(grid) :]], dim=1).to(q.dtype)
