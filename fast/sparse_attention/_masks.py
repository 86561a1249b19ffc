"""Masks and slot tables. They are ops so that a compiled model runs the very code that was checked."""

from math import prod

import torch
from torch import Tensor

from twinops.fast.backends import under_ticket
from twinops.fast.builds import report_setting
from twinops.fast.sparse_attention import _blocks as blocks
from twinops.reference._attention import mask_from_indices
from twinops.reference._attention_arguments import count_tiles, tiles_by_axis
from twinops.reference.sliding_tile_attention import window_mask


@torch.library.custom_op("twinops::run_slots", mutates_args=())
def run_slots(x: Tensor, size: int, lengths: Tensor | None) -> Tensor:
    return blocks.run_slots(x.shape[1], size, lengths, x.device)


@run_slots.register_fake
def _allocate_runs(x: Tensor, size: int, lengths: Tensor | None) -> Tensor:
    return x.new_empty(1, (x.shape[1] + size - 1) // size, blocks.slot_width(size), dtype=torch.int32)


@torch.library.custom_op("twinops::tile_slots", mutates_args=())
def tile_slots(x: Tensor, grid: list[int], tile: list[int], text_lengths: Tensor | None) -> Tensor:
    return blocks.tile_slots(x.shape[1], grid, tile, text_lengths, x.device)


@tile_slots.register_fake
def _allocate_tiles(x: Tensor, grid: list[int], tile: list[int], text_lengths: Tensor | None) -> Tensor:
    width = blocks.slot_width(prod(tile))
    count = count_tiles(grid, tile) + (x.shape[1] - prod(grid) + width - 1) // width
    return x.new_empty(1 if text_lengths is None else x.shape[0], count, width, dtype=torch.int32)


@torch.library.custom_op("twinops::listed_mask", mutates_args=())
def listed_mask(indices: Tensor, columns: int, counts: Tensor | None) -> Tensor:
    return mask_from_indices("block_mask", indices, columns, counts).clone(memory_format=torch.contiguous_format)


@listed_mask.register_fake
def _allocate_listed(indices: Tensor, columns: int, counts: Tensor | None) -> Tensor:
    return indices.new_empty(*indices.shape[:-1], columns, dtype=torch.bool)


@torch.library.custom_op("twinops::sliding_mask", mutates_args=())
def sliding_mask(slots: Tensor, windows: list[int], grid: list[int], tile: list[int], backend: str) -> Tensor:
    by_head = torch.tensor(windows).view(-1, 3)
    with under_ticket(backend):
        report_setting(window=by_head.squeeze(0).tolist())
    by_head = by_head.to(slots.device, non_blocking=True)
    return blocks.with_text(window_mask(by_head, tiles_by_axis(grid, tile)), slots.shape[1])


@sliding_mask.register_fake
def _allocate_sliding(slots: Tensor, windows: list[int], grid: list[int], tile: list[int], backend: str) -> Tensor:
    return slots.new_empty(1, len(windows) // 3, slots.shape[1], slots.shape[1], dtype=torch.bool)
