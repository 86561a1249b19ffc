"""Attention between blocks: under a given mask, a top-k of video tiles, or a sliding window of them."""

from torch import Tensor, compiler, float64, ones
from torch import bool as torch_bool

from twinops import reference
from twinops._compat import guard_scalar, has_static_value
from twinops.fast.backends import SizeLimit
from twinops.fast.common.library import with_positive_scale
from twinops.fast.op import FastOps, Keep, Op
from twinops.fast.sparse_attention import library
from twinops.fast.sparse_attention.configs import MAX_HEAD_SIZE
from twinops.reference._attention_arguments import (
    Sizes,
    Window,
    check_block_sparse,
    check_sliding_tile,
    check_video_sparse,
    count_tiles,
    tiles_kept,
)


def block_sparse_attention(
    ops: FastOps,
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
    """Attend from q [B, T, H, D] to k, v [B, S, H, D], under a bool or an index mask of blocks."""
    check_block_sparse(q, k, v, block_mask, block_size, key_lengths, block_counts)
    backend = _dispatch(ops, "block_sparse_attention", q)
    queries, keys = (
        library.run_slots(q.detach(), block_size, None),
        library.run_slots(k.detach(), block_size, key_lengths),
    )
    if block_mask.dtype != torch_bool:
        block_mask = library.listed_mask(block_mask, keys.shape[1], block_counts)
    q, scale = with_positive_scale(q, scale)
    o, *_ = library.sparse_attention(
        q, k, v, block_mask, queries, keys, gaps=key_lengths is not None, tile=[1, 1, block_size], grid=[1, 1, 1],
        scale=scale, backend=backend,
    )  # fmt: skip
    return o


def select_tiles(
    ops: FastOps,
    q: Tensor,
    k: Tensor,
    *,
    grid: Sizes,
    sparsity: float | Tensor | None = None,
    top_k: int | None = None,
    tile: Sizes = (4, 4, 4),
    text_lengths: Tensor | None = None,
) -> Tensor:
    """Return the key tiles that `video_sparse_attention` takes, in rising order, as int64 [B, H, tiles, kept]."""
    check_video_sparse(q, k, k, None, grid, tile, None, text_lengths)
    backend, tiles = _dispatch(ops, "select_tiles", q), int(guard_scalar(count_tiles(grid, tile)))
    kept = tiles_kept(tiles, guard_scalar(sparsity) if isinstance(sparsity, float) else sparsity, top_k)
    slots = library.tile_slots(q.detach(), list(grid), list(tile), text_lengths)
    return library.select_tiles(q.detach(), k.detach(), slots, tiles, kept, backend)


def video_sparse_attention(
    ops: FastOps,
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
    """Return fine + gate * coarse, for q, k, v, gate [B, tokens, H, D] in the raster order of grid = (T, H, W)."""
    check_video_sparse(q, k, v, gate, grid, tile, selection, text_lengths)
    backend, tiles = _dispatch(ops, "video_sparse_attention", q, gate), count_tiles(grid, tile)
    if selection is None and not compiler.is_compiling():
        tiles_kept(tiles, sparsity, top_k)  # the op would name a wrong type less clearly
    if isinstance(sparsity, float) and compiler.is_compiling() and not has_static_value(sparsity):
        # A graph can keep a float symbolic only where it is an operand of arithmetic on tensors.
        sparsity = ones((), dtype=float64, device="cpu") * sparsity
    ramped, fixed = (sparsity, None) if isinstance(sparsity, Tensor) else (None, sparsity)
    slots = library.tile_slots(q.detach(), list(grid), list(tile), text_lengths)
    o, *_ = library.video_attention(
        q, k, v, gate, slots, tiles, gaps=text_lengths is not None, tile=list(tile), grid=list(grid), backend=backend,
        selection=selection, ramped_sparsity=ramped, sparsity=fixed, top_k=top_k,
    )  # fmt: skip
    return o


def sliding_tile_attention(
    ops: FastOps,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    grid: Sizes,
    window: Window,
    tile: Sizes,
    text_lengths: Tensor | None = None,
) -> Tensor:
    """Attend within a window of tiles, one for all heads or one for each, in the raster order of `grid`."""
    windows = check_sliding_tile(q, k, v, grid, window, tile, text_lengths)
    backend = _dispatch(ops, "sliding_tile_attention", q)
    slots = library.tile_slots(q.detach(), list(grid), list(tile), text_lengths)
    mask = library.sliding_mask(slots, [size for one in windows for size in one], list(grid), list(tile), backend)
    o, *_ = library.sparse_attention(
        q, k, v, mask, queries=slots, keys=slots, gaps=text_lengths is not None, tile=list(tile), grid=list(grid),
        scale=q.shape[-1] ** -0.5, backend=backend,
    )  # fmt: skip
    return o


def _dispatch(ops: FastOps, op: str, q: Tensor, gate: Tensor | None = None) -> str:
    return ops.dispatch(op, q, gate, limit=SizeLimit("a head size", q.shape[-1], MAX_HEAD_SIZE))


_KEEP = Keep.calls_of("attention", "sparse_attention", "video_attention")

BLOCK_SPARSE_ATTENTION = Op(reference.block_sparse_attention, block_sparse_attention, "block_sparse", keep=_KEEP)
SELECT_TILES = Op(reference.select_tiles, select_tiles, "video_sparse")
VIDEO_SPARSE_ATTENTION = Op(reference.video_sparse_attention, video_sparse_attention, "video_sparse", keep=_KEEP)
SLIDING_TILE_ATTENTION = Op(reference.sliding_tile_attention, sliding_tile_attention, "sliding_tile", keep=_KEEP)
