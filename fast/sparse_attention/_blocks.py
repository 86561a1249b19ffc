"""Slot tables, which map each slot of each block to a token. The backends know no other geometry.

A slot table is int32 [B or 1, blocks, width]. It holds token indices, with each block's tokens first and -1 after them.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from twinops.reference._attention_arguments import Sizes, check_range

_MAX_BLOCK_N = 64
# Of the output's rounding error, which needs range, and only a few bits.
RESIDUAL_DTYPE = torch.bfloat16


class Blocks(NamedTuple):
    """A block mask, with the slot tables of its rows and columns."""

    mask: Tensor  # bool [B or 1, H or 1, query blocks, key blocks]
    queries: Tensor  # a slot table
    keys: Tensor
    gaps: bool  # whether some token may lie in no slot
    # A hint for kernels: most blocks are tiles of these sizes, in a raster grid of those.
    tile: Sequence[int]
    grid: Sequence[int]

    @property
    def transposed(self) -> "Blocks":
        return self._replace(mask=self.mask.mT, queries=self.keys, keys=self.queries)


class Attended(NamedTuple):
    """What a backend's forward returns, and its backward gets."""

    o: Tensor
    o_residual: Tensor  # the exact output less `o`
    stats: Tensor  # [2, B, H, query blocks, slots]: each row's max, and the log of its sum


class SparseCall(NamedTuple):
    """The inputs of a call: q, k, v and gate [B, T, H, D]. The output gains gate * coarse [B, H, query blocks, D]."""

    q: Tensor
    k: Tensor
    v: Tensor
    blocks: Blocks
    scale: float
    gate: Tensor | None = None
    coarse: Tensor | None = None


def slot_width(tokens: int) -> int:
    """Return the slots in a block of so many tokens: a multiple of every kernel's BLOCK_N."""
    if tokens <= 32:
        return 16 if tokens <= 16 else 32
    return (tokens + _MAX_BLOCK_N - 1) // _MAX_BLOCK_N * _MAX_BLOCK_N


def _arange(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=device)


def run_slots(tokens: int, size: int, lengths: Tensor | None, device: torch.device) -> Tensor:
    """Return the slot table of blocks of `size` consecutive tokens, of which only the first `lengths` are real."""
    slot = _arange(slot_width(size), device)
    token = _arange(-(-tokens // size), device)[:, None] * size + slot
    if lengths is not None:
        check_range("key_lengths", lengths, 0, size)
    return torch.where((slot < (size if lengths is None else lengths[:, None])) & (token < tokens), token, -1)[None]


@lru_cache(maxsize=16)
def _video_slots(grid: tuple[int, ...], tile: tuple[int, ...], device: torch.device, stream: Any) -> Tensor:
    """Return the slot table of a grid's tiles.

    It is cached, since its dozens of small kernels would run in every layer; by stream, since another could read it
    too early.
    """
    width = slot_width(prod(tile))
    corners = torch.meshgrid(*(_arange(n, device)[::size] for n, size in zip(grid, tile, strict=True)), indexing="ij")
    # A slot's index has one digit for each axis, in the base of the tile's own extent.
    remainder, token = _arange(width, device), torch.zeros((), dtype=torch.int32, device=device)
    for axis in (2, 1, 0):
        corner = corners[axis].reshape(-1, 1)
        extent = (grid[axis] - corner).clamp(max=tile[axis])
        token, remainder = token + (corner + remainder % extent) * prod(grid[axis + 1 :]), remainder // extent
    return torch.where(remainder == 0, token, -1)[None]


def tile_slots(tokens: int, grid: Sizes, tile: Sizes, text_lengths: Tensor | None, device: torch.device) -> Tensor:
    """Return a slot table with a block for each tile of the grid, and then blocks for the text."""
    on_gpu = device.type == "cuda"
    # A CUDA graph must make its own: what it records has not run, and what it reads must outlive it.
    make = _video_slots.__wrapped__ if on_gpu and torch.cuda.is_current_stream_capturing() else _video_slots
    video = make(tuple(grid), tuple(tile), device, torch.cuda.current_stream(device) if on_gpu else None).clone()
    width = video.shape[2]
    if text_lengths is None:
        return video
    text = tokens - prod(grid)
    check_range("text_lengths", text_lengths, 0, text)
    position = _arange(-(-text // width) * width, device).view(-(-text // width), width)
    real = position < text_lengths.clamp(max=text)[:, None, None]
    return torch.cat([video.expand(len(text_lengths), -1, -1), torch.where(real, prod(grid) + position, -1)], dim=1)


def with_text(tile_mask: Tensor, blocks: int) -> Tensor:
    """Pad a mask of tiles to `blocks`. The text's blocks see, and are seen by, every block."""
    text = blocks - tile_mask.shape[-1]
    return pad(tile_mask, (0, text, 0, text), value=True) if text else tile_mask.contiguous()
