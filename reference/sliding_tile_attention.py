import torch
from torch import Tensor

from twinops.reference._attention import tile_attention
from twinops.reference._attention_arguments import Sizes, Window, check_sliding_tile, tiles_by_axis
from twinops.reference._types import type_checked


def window_mask(windows: Tensor, tiles: Sizes) -> Tensor:
    """Return the mask [1, heads, tiles, tiles] of windows [heads, 3]. At an edge, a window slides inward."""
    places = torch.meshgrid(*(torch.arange(count, device=windows.device) for count in tiles), indexing="ij")
    mask = windows.new_ones((), dtype=torch.bool)
    for place, count, reach in zip(places, tiles, (windows // 2).T[..., None, None], strict=True):
        centre = place.reshape(-1, 1).maximum(reach).minimum(count - 1 - reach)
        mask = mask & (place.flatten() >= centre - reach) & (place.flatten() <= centre + reach)
    return mask[None]


@type_checked
def sliding_tile_attention(
    q: Tensor, k: Tensor, v: Tensor, *, grid: Sizes, window: Window, tile: Sizes, text_lengths: Tensor | None = None
) -> Tensor:
    """Return attention in which a tile sees the tiles up to window // 2 from its window's centre, on each axis.

    q, k, v: [B, tokens, H, D], in the raster order of grid = (T, H, W). Tiles at the far edges may be short.
    window: (T, H, W) counted in tiles, or one such for each head.
    text_lengths: [B], how many of the tokens after the grid are real text, which sees and is seen by all real tokens.
    The padding after them gives zeros.
    """
    windows = check_sliding_tile(q, k, v, grid, window, tile, text_lengths)
    mask = window_mask(torch.tensor(windows, device=q.device), tiles_by_axis(grid, tile))
    return tile_attention(q, k, v, mask, grid, tile, text_lengths).to(q.dtype)
