"""Which token lies in which slot of which block. The sparse attention backends know no other geometry.

A slot table is int32 [B or 1, blocks, width]. It holds token numbers, with each block's tokens first and -1 after them.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from twinops.reference._attention_arguments import Sizes, check_range

WIDEST_STEP = 64
# Of what rounding takes from an output. It needs range, and only a few bits.
REST_DTYPE = torch.bfloat16


class Blocks(NamedTuple):
    mask: Tensor  # bool [B or 1, H or 1, query blocks, key blocks]
    queries: Tensor
    keys: Tensor
    gaps: bool  # whether some token may lie in no slot
    # A hint for kernels: most blocks are tiles of these sizes, in a raster grid of those.
    tile: Sequence[int]
    grid: Sequence[int]

    @property
    def transposed(self) -> "Blocks":
        return self._replace(mask=self.mask.mT, queries=self.keys, keys=self.queries)


class SparseCall(NamedTuple):
    """q, k, v and gate are [B, T, H, D]. The output gains gate * coarse, for a `coarse` [B, H, query blocks, D]."""

    q: Tensor
    k: Tensor
    v: Tensor
    blocks: Blocks
    scale: float
    gate: Tensor | None = None
    coarse: Tensor | None = None


def slot_width(tokens: int) -> int:
    """The slots of a block of so many tokens: a whole number of any kernel's steps."""
    if tokens <= 32:
        return 16 if tokens <= 16 else 32
    return (tokens + WIDEST_STEP - 1) // WIDEST_STEP * WIDEST_STEP


def _counting(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=device)


def run_slots(tokens: int, size: int, lengths: Tensor | None, device: torch.device) -> Tensor:
    """Blocks of `size` neighbouring tokens, of which only the first `lengths` are real."""
    slot = _counting(slot_width(size), device)
    token = _counting(-(-tokens // size), device)[:, None] * size + slot
    if lengths is not None:
        check_range("key_lengths", lengths, 0, size)
    return torch.where((slot < (size if lengths is None else lengths[:, None])) & (token < tokens), token, -1)[None]


@lru_cache(maxsize=16)
def _video_slots(grid: tuple[int, ...], tile: tuple[int, ...], device: torch.device, stream: Any) -> Tensor:
    """Kept, since its dozens of small kernels would run in every layer. Another stream could read it too early."""
    width = slot_width(prod(tile))
    corners = torch.meshgrid(*(_counting(n, device)[::size] for n, size in zip(grid, tile, strict=True)), indexing="ij")
    # A slot's number has one digit for each axis, in the base of the tile's own extent.
    rest, token = _counting(width, device), torch.zeros((), dtype=torch.int32, device=device)
    for axis in (2, 1, 0):
        corner = corners[axis].reshape(-1, 1)
        extent = (grid[axis] - corner).clamp(max=tile[axis])
        token, rest = token + (corner + rest % extent) * prod(grid[axis + 1 :]), rest // extent
    return torch.where(rest == 0, token, -1)[None]


def tile_slots(tokens: int, grid: Sizes, tile: Sizes, text_lengths: Tensor | None, device: torch.device) -> Tensor:
    """A block for each tile of the grid, and then blocks for the text."""
    on_gpu = device.type == "cuda"
    # A CUDA graph must make its own: what it records has not run, and what it reads must outlive it.
    make = _video_slots.__wrapped__ if on_gpu and torch.cuda.is_current_stream_capturing() else _video_slots
    video = make(tuple(grid), tuple(tile), device, torch.cuda.current_stream(device) if on_gpu else None).clone()
    width = video.shape[2]
    if text_lengths is None:
        return video
    text = tokens - prod(grid)
    check_range("text_lengths", text_lengths, 0, text)
    place = _counting(-(-text // width) * width, device).view(-(-text // width), width)
    real = place < text_lengths.clamp(max=text)[:, None, None]
    return torch.cat([video.expand(len(text_lengths), -1, -1), torch.where(real, prod(grid) + place, -1)], dim=1)


def with_text(tile_mask: Tensor, blocks: int) -> Tensor:
    """The blocks after the tiles see, and are seen by, every block."""
    text = blocks - tile_mask.shape[-1]
    return pad(tile_mask, (0, text, 0, text), value=True) if text else tile_mask.contiguous()
