"""The entry points of the attention ops. `forms.Form` adds the others."""

import torch
from torch import Tensor

from twinops._compat import guard_scalar, has_static_value
from twinops.fast.backends import Dispatch
from twinops.fast.common.configs import CONSERVATIVE
from twinops.fast.dense_attention.torch import dense_attention
from twinops.fast.frame_causal.library import frame_causal
from twinops.fast.sparse_attention._masks import listed_mask, run_slots, sliding_mask, tile_slots
from twinops.fast.sparse_attention._video import select_tiles, video_attention
from twinops.fast.sparse_attention.library import sparse_attention
from twinops.reference._attention_arguments import (
    Sizes,
    Window,
    check_block_sparse,
    check_dense,
    check_frame_causal,
    check_sliding_tile,
    check_video_sparse,
    count_tiles,
    tiles_kept,
)

_WIDEST_HEAD = max(CONSERVATIVE.sparse_bf16)


class AttentionForm(Dispatch):
    def block_sparse_attention(
        self,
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
        """Attention of q [B, T, H, D] on k, v [B, S, H, D], under a bool or an index mask of blocks."""
        check_block_sparse(q, k, v, block_mask, block_size, key_lengths, block_counts)
        backend = self._admit_sparse("block_sparse_attention", q)
        queries, keys = run_slots(q.detach(), block_size, None), run_slots(k.detach(), block_size, key_lengths)
        if block_mask.dtype != torch.bool:
            block_mask = listed_mask(block_mask, keys.shape[1], block_counts)
        q, scale = _with_positive_scale(q, scale)
        geometry = key_lengths is not None, [1, 1, block_size], [1, 1, 1]
        return sparse_attention(q, k, v, block_mask, queries, keys, *geometry, scale, backend)[0]

    def select_tiles(
        self,
        q: Tensor,
        k: Tensor,
        *,
        grid: Sizes,
        sparsity: float | Tensor | None = None,
        top_k: int | None = None,
        tile: Sizes = (4, 4, 4),
        text_lengths: Tensor | None = None,
    ) -> Tensor:
        """int64 [B, H, tiles, kept]: the key tiles that `video_sparse_attention` takes, in rising order."""
        check_video_sparse(q, k, k, None, grid, tile, None, text_lengths)
        backend, tiles = self._admit_sparse("select_tiles", q), int(guard_scalar(count_tiles(grid, tile)))
        kept = tiles_kept(tiles, guard_scalar(sparsity) if isinstance(sparsity, float) else sparsity, top_k)
        slots = tile_slots(q.detach(), list(grid), list(tile), text_lengths)
        return select_tiles(q.detach(), k.detach(), slots, tiles, kept, backend)

    def video_sparse_attention(
        self,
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
        """fine + gate * coarse, for q, k, v, gate [B, tokens, H, D] in the raster order of grid = (T, H, W)."""
        check_video_sparse(q, k, v, gate, grid, tile, selection, text_lengths)
        backend, tiles = self._admit_sparse("video_sparse_attention", q, gate), count_tiles(grid, tile)
        if selection is None and not torch.compiler.is_compiling():
            tiles_kept(tiles, sparsity, top_k)  # the op would name a wrong type less clearly
        if isinstance(sparsity, float) and torch.compiler.is_compiling() and not has_static_value(sparsity):
            # A graph can leave a float open only where it is an operand of arithmetic on tensors.
            sparsity = torch.ones((), dtype=torch.float64, device="cpu") * sparsity
        ramped, fixed = (sparsity, None) if isinstance(sparsity, Tensor) else (None, sparsity)
        slots = tile_slots(q.detach(), list(grid), list(tile), text_lengths)
        geometry = text_lengths is not None, list(tile), list(grid)
        return video_attention(q, k, v, gate, slots, tiles, *geometry, backend, selection, ramped, fixed, top_k)[0]

    def sliding_tile_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        grid: Sizes,
        window: Window,
        tile: Sizes,
        text_lengths: Tensor | None = None,
    ) -> Tensor:
        """Attention within a window of tiles, one for all heads or one for each, in the raster order of `grid`."""
        windows = check_sliding_tile(q, k, v, grid, window, tile, text_lengths)
        backend = self._admit_sparse("sliding_tile_attention", q)
        slots = tile_slots(q.detach(), list(grid), list(tile), text_lengths)
        mask = sliding_mask(slots, [size for one in windows for size in one], list(grid), list(tile), backend)
        geometry = text_lengths is not None, list(tile), list(grid)
        return sparse_attention(q, k, v, mask, slots, slots, *geometry, q.shape[-1] ** -0.5, backend)[0]

    def frame_causal_attention(
        self, q: Tensor, k: Tensor, v: Tensor, *, tokens_per_frame: int, scale: float | None = None
    ) -> Tensor:
        """Attention on a token's own and earlier frames, for q, k, v [B, T, H, D], with no dense mask."""
        check_frame_causal(q, k, v, tokens_per_frame)
        q, scale = _with_positive_scale(q, scale)
        return frame_causal(q, k, v, tokens_per_frame, scale, self._admit("frame_causal_attention", q))[0]

    def dense_attention(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, causal: bool = False
    ) -> Tensor:
        """Attention of q [B, T, H, D] on k, v [B, S, H, D], under a bool mask [B or 1, H or 1, T or 1, S]."""
        check_dense(q, k, v, mask, causal)
        return dense_attention(q, k, v, mask, causal)

    def _admit_sparse(self, op: str, q: Tensor, gate: Tensor | None = None) -> str:
        return self._admit(op, q, gate, size=("a head size", q.shape[-1], _WIDEST_HEAD))


def _with_positive_scale(q: Tensor, scale: float | None) -> tuple[Tensor, float]:
    """The backends find a row's peak before they scale it."""
    if scale is None:
        return q, q.shape[-1] ** -0.5
    if scale == 0:
        return q * 0, 1.0
    return (q, scale) if scale > 0 else (-q, -scale)
