"""Argument checks of the attention ops. The reference and the fast op call the same one."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from twinops.reference._arguments import check_cu_seqlens, check_floats, check_integers, check_shape, require

Sizes = Sequence[int]
Window = Sizes | Sequence[Sizes] | Tensor


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 1


def _check_count(name: str, value: int) -> None:
    if not _is_count(value):
        raise ValueError(f"{name} must be a whole number, at least 1, got {value!r}")


def _check_sizes(name: str, sizes: object) -> None:
    if not (isinstance(sizes, tuple | list) and len(sizes) == 3 and all(_is_count(size) for size in sizes)):
        raise ValueError(f"{name} must be three whole numbers (T, H, W), each at least 1, got {sizes!r}")


def _check_heads(q: Tensor, k: Tensor, v: Tensor, *, same_length: bool = True, grouped: bool = False) -> None:
    check_floats(q=q, k=k, v=v)
    check_shape("q", q, "[B, T, H, D]", None, None, None, None)
    batch, tokens, heads, size = q.shape
    if size == 0:
        raise ValueError(f"q must have a head size of at least 1, got shape {list(q.shape)}")
    check_shape("k", k, "[B, T, H, D]", batch, tokens if same_length else None, None if grouped else heads, size)
    check_shape("v", v, "[B, T, H, D]", *k.shape)
    for name, x in (("k", k), ("v", v)):
        if x.dtype != q.dtype:
            raise ValueError(f"{name} is {x.dtype} and q is {q.dtype}: cast them to one dtype")


def _check_by_head(name: str, x: Tensor, q: Tensor, layout: str, *sizes: int | None) -> None:
    leading = [1 if x.ndim > axis and x.shape[axis] == 1 else size for axis, size in enumerate(q.shape[0:3:2])]
    check_shape(name, x, f"[B or 1, H or 1, {layout}]", *leading, *sizes)
    if x.device != q.device:
        raise ValueError(f"{name} is on {x.device} and the other inputs on {q.device}: move it with .to()")


def check_dense(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> None:
    _check_heads(q, k, v, same_length=False)
    queries, keys = q.shape[1], k.shape[1]
    if keys == 0 and queries > 0:
        raise ValueError("k must have a key for the queries to see, got none")
    if causal and mask is not None:
        raise ValueError("give mask or causal, not both: a mask can hide the later keys itself")
    if causal and queries != keys:
        raise ValueError(f"causal needs as many keys as queries, got {keys} and {queries}: give a mask instead")
    if mask is not None:
        if mask.dtype != torch.bool:
            raise ValueError(f"mask must be bool, got {mask.dtype}")
        _check_by_head("mask", mask, q, "T or 1, S", 1 if mask.ndim == 4 and mask.shape[2] == 1 else queries, keys)


def check_causal(q: Tensor, k: Tensor, v: Tensor, window: int | None, cu_seqlens: Tensor | None) -> None:
    _check_heads(q, k, v, grouped=True)
    if k.shape[2] == 0 or q.shape[2] % k.shape[2]:
        raise ValueError(f"q has {q.shape[2]} heads, which must be a multiple of the {k.shape[2]} of k and v")
    if window is not None and not (isinstance(window, int | torch.SymInt) and window >= 1):
        raise ValueError(f"window must be a whole number, at least 1, got {window!r}")
    if cu_seqlens is not None:
        check_cu_seqlens(cu_seqlens, q)


def check_block_causal(q: Tensor, k: Tensor, v: Tensor, block_size: int, window: int | None, sink: int) -> None:
    _check_heads(q, k, v, same_length=False)
    _check_count("block_size", block_size)
    if k.shape[1] < q.shape[1]:
        raise ValueError(f"k must hold any cache and then the {q.shape[1]} queries' own keys, got {k.shape[1]}")
    if sink < 0:
        raise ValueError(f"sink must be a whole number, at least 0, got {sink}")
    if window is not None and window < sink + block_size:
        raise ValueError(f"window must hold the sink and a block, {sink} + {block_size} tokens, got {window}")


def check_block_sparse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_mask: Tensor,
    block_size: int,
    key_lengths: Tensor | None,
    block_counts: Tensor | None,
) -> None:
    _check_heads(q, k, v, same_length=False)
    _check_count("block_size", block_size)
    query_blocks, key_blocks = ((x.shape[1] + block_size - 1) // block_size for x in (q, k))
    if block_mask.dtype == torch.bool:
        _check_by_head("block_mask", block_mask, q, "query blocks, key blocks", query_blocks, key_blocks)
        if block_counts is not None:
            raise ValueError("block_counts goes with a block_mask of indices, and this one is bool")
    elif block_mask.dtype in (torch.int32, torch.int64):
        _check_by_head("block_mask", block_mask, q, "query blocks, indices", query_blocks, None)
    else:
        raise ValueError(f"block_mask must be bool, or indices in int32 or int64, got {block_mask.dtype}")
    if block_counts is not None:
        check_integers("block_counts", block_counts, q)
        check_shape("block_counts", block_counts, "of block_mask without its last axis", *block_mask.shape[:3])
    if key_lengths is not None:
        check_integers("key_lengths", key_lengths, q)
        check_shape("key_lengths", key_lengths, "[key blocks]", key_blocks)


def check_range(name: str, x: Tensor, lowest: int, highest: int) -> None:
    require(((x >= lowest) & (x <= highest)).all(), f"{name} must lie between {lowest} and {highest}")


def _check_grid(q: Tensor, grid: Sizes, tile: Sizes, text_lengths: Tensor | None) -> None:
    _check_sizes("grid", grid)
    _check_sizes("tile", tile)
    video = grid[0] * grid[1] * grid[2]
    if video > q.shape[1] or (video < q.shape[1] and text_lengths is None):
        hint = ": if text follows the video, give text_lengths" if video < q.shape[1] else ""
        raise ValueError(f"grid {tuple(grid)} has {video} tokens, but q has {q.shape[1]}{hint}")
    if text_lengths is not None:
        check_integers("text_lengths", text_lengths, q)
        check_shape("text_lengths", text_lengths, "[B]", q.shape[0])


def tiles_by_axis(grid: Sizes, tile: Sizes) -> list[int]:
    return [(length + size - 1) // size for length, size in zip(grid, tile, strict=True)]


def count_tiles(grid: Sizes, tile: Sizes) -> int:
    frames, rows, columns = tiles_by_axis(grid, tile)
    return frames * rows * columns


def check_video_sparse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor | None,
    grid: Sizes,
    tile: Sizes,
    selection: Tensor | None,
    text_lengths: Tensor | None,
) -> None:
    _check_heads(q, k, v)
    check_floats(q=q, gate=gate)
    check_shape("gate", gate, "[B, T, H, D]", *q.shape)
    _check_grid(q, grid, tile, text_lengths)
    if selection is not None:
        check_integers("selection", selection, q)
        _check_by_head("selection", selection, q, "tiles, top_k", count_tiles(grid, tile), None)


def tiles_kept(tiles: int, sparsity: float | Tensor | None, top_k: int | None) -> int:
    """Return how many tiles each tile attends to. The ceiling is taken in doubles, as FastVideo does."""
    if top_k is not None and sparsity is None:
        _check_count("top_k", top_k)
        return min(top_k, tiles)
    if sparsity is None or top_k is not None:
        raise ValueError(f"give one of sparsity and top_k, got sparsity={sparsity} and top_k={top_k}")
    if isinstance(sparsity, Tensor):
        if (sparsity.ndim, sparsity.dtype, sparsity.device.type) != (0, torch.float64, "cpu"):
            raise ValueError("a tensor for sparsity must be a float64 scalar on the CPU")
        sparsity = sparsity.item()
    if not 0 <= sparsity <= 1:
        raise ValueError(f"sparsity must lie between 0 and 1, got {sparsity}")
    return max(1, math.ceil((1 - sparsity) * tiles))


def check_sliding_tile(
    q: Tensor, k: Tensor, v: Tensor, grid: Sizes, window: Window, tile: Sizes, text_lengths: Tensor | None
) -> list[Sizes]:
    """Check the arguments, and return one window for all heads, or one for each."""
    _check_heads(q, k, v)
    _check_grid(q, grid, tile, text_lengths)
    given = window.tolist() if isinstance(window, Tensor) else window
    by_head = isinstance(given, tuple | list) and len(given) > 0 and isinstance(given[0], tuple | list)
    windows: list = list(given) if by_head else [given]
    if len(windows) not in (1, q.shape[2]):
        raise ValueError(f"window must be one (T, H, W) or one for each of {q.shape[2]} heads, got {len(windows)}")
    for one in windows:
        _check_sizes("window", one)
    return windows


def check_frame_causal(q: Tensor, k: Tensor, v: Tensor, tokens_per_frame: int) -> None:
    _check_heads(q, k, v)
    check_frames(q.shape[1], tokens_per_frame)


def check_frames(tokens: int, tokens_per_frame: int) -> None:
    _check_count("tokens_per_frame", tokens_per_frame)
    if tokens % tokens_per_frame:
        raise ValueError(f"tokens_per_frame must divide the {tokens} tokens, got {tokens_per_frame}")
