"""One call's tensors as the kernels take them, and the lists and the order of a pass.

Attention between listed blocks. For one block of queries Q, and the keys K and values V of all blocks on its list:

    P     = softmax(scale Q K^T)
    fine  = P V                         O  = fine + gate * coarse                       forward.py

    delta = rowsum(dO * fine)           dS = P * (dO V^T - delta)                       backward.py
    dQ    = scale dS K                  dK = scale dS^T Q                 dV = P^T dO

Rows come through slot tables (`_blocks.py`) or descriptors (lists.py), so a video's tiles are never rearranged.
The forward keeps a summary of each row: its peak score, and the base-2 log of its sum. With c = scale log2(e) and
level = peak + log_sum / c, the backward makes P = 2^(c (Q K^T - level)) twice, for dQ along the mask's rows and for dK
and dV along its columns, so it needs no atomics and repeats bit for bit.

Where one key takes nearly all of a row's weight, dS is a small difference of large numbers. So that key's P must be
the same in both passes: the level is in the scores' own unit, and scale, which must be positive, comes after it.
And delta needs more bits than O has: the forward also keeps `rest`, which is what rounding took from O.
Where log_sum is 0, the other keys are beyond fp32, so dS is set to zero: its formula would give only rounding errors.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from twinops.fast.common.configs import Tile, entry_for, table_for
from twinops.fast.common.launching import ceil_div, dense, multiprocessors, optional, power_of_two
from twinops.fast.sparse_attention._blocks import REST_DTYPE, Blocks, SparseCall
from twinops.fast.sparse_attention.triton.attention import attend, key_gradients, mark_best, query_gradients, sum_blocks
from twinops.fast.sparse_attention.triton.indexing import by_token, in_boxes, list_work, measure_runs, with_strides

_PROGRAMS_PER_SM = 2


def slot_table(slots: Tensor) -> tuple:
    return with_strides(dense(slots))


def _box(tile: Sequence[int], slots: int) -> tuple[int, int, int] | None:
    """The (frames, rows, columns) of which each run of so many slots in a full tile consists, if there are such."""
    columns = min(tile[2], slots)
    rows = min(tile[1], slots // columns)
    box = slots // (rows * columns), rows, columns
    return box if prod(box) == slots and all(whole % part == 0 for whole, part in zip(tile, box, strict=True)) else None


class Launcher:
    def __init__(self, call: SparseCall) -> None:
        self.call, self.inputs = call, [by_token(x) for x in (call.q, call.k, call.v)]
        self.added = None if call.gate is None else by_token(call.gate), optional(call.coarse)
        self.batch, _, self.heads, self.size = call.q.shape
        table, blocks = table_for(call.q.device), call.blocks
        self.launch = entry_for(table.sparse_bf16 if call.q.dtype == torch.bfloat16 else table.sparse_fp32, self.size)
        sides = ((blocks.queries, call.q), (blocks.keys, call.k))
        self.ragged = blocks.gaps or any(slots[0].numel() != x.shape[1] for slots, x in sides)
        self.slots = blocks.keys.shape[2]
        self.strides = blocks.grid[1] * blocks.grid[2], blocks.grid[2]

    def allocate(self, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return (like.new_zeros if self.call.blocks.gaps else like.new_empty)(like.shape, dtype=dtype)


class Pass:
    """One program for each ROWS slots on the query side of `blocks`, which walks along the other side."""

    def __init__(self, launcher: Launcher, tile: Tile, blocks: Blocks) -> None:
        self._launcher, self._tile, self._blocks = launcher, tile, blocks
        self._columns = min(tile.columns, launcher.slots)
        described = launcher.launch.described and launcher.size == power_of_two(launcher.size, 64)
        self._box = _box(blocks.tile, tile.columns) if described else None
        # Where every run is loose, short pieces would make long lists.
        self._piece = min(self._columns, 16 if self._box else 32) if launcher.ragged else self._columns
        self._walked = blocks.keys.new_empty(blocks.keys.shape)
        self._lists = self._make_lists()

    def longest_early(self) -> Tensor:
        """The blocks, head by head so that a head's rows stay in the cache, but each early enough to end with its head.

        On video some key tiles are chosen by all, and one of those that started last would keep the GPU waiting.
        """
        launcher, counts = self._launcher, self._lists[..., :2].float()
        steps = torch.add(counts[..., 0], counts[..., 1], alpha=self._piece / self._columns)
        steps = steps.expand(launcher.batch, launcher.heads, -1).flatten(0, 1)
        turns = steps.shape[1] / (_PROGRAMS_PER_SM * multiprocessors(steps.device))
        return torch.add(-steps, steps.mean(1, keepdim=True).cumsum(0), alpha=turns).flatten().argsort()

    def loose_steps(self, beside_boxes: Tile | None) -> tuple[int, int]:
        """(columns, stages)"""
        if beside_boxes is None or self._box is None or not self._launcher.ragged:
            return self._columns, self._tile.stages
        return beside_boxes.columns, beside_boxes.stages

    def run(self, kernel: Any, walked: Sequence[tuple], *arguments: Any) -> None:
        """`walked` are the two tensors that it loads in each step."""
        launcher, blocks, tile = self._launcher, self._blocks, self._tile
        rows = min(tile.rows, launcher.slots)
        own, others = blocks.queries.shape[1], blocks.keys.shape[1]
        boxes = (in_boxes(x, self._box, launcher.strides) if self._box else None for x in walked)
        kernel[(launcher.batch * launcher.heads * own * launcher.slots // rows,)](
            *launcher.inputs, slot_table(blocks.queries), with_strides(self._walked), with_strides(self._lists), *boxes,
            *arguments, launcher.heads, own, others, launcher.size, power_of_two(launcher.size, 16), launcher.slots,
            rows, self._columns, self._piece, launcher.ragged, self._box, **tile.options,
        )  # fmt: skip

    def _make_lists(self) -> Tensor:
        """int32 [B or 1, H or 1, blocks, any]"""
        launcher, blocks, keys = self._launcher, self._blocks, slot_table(self._blocks.keys)
        batch = max(blocks.mask.shape[0], blocks.queries.shape[0], blocks.keys.shape[0])
        (_, heads, rows, columns), in_a_block = blocks.mask.shape, launcher.slots // self._columns
        runs = columns * in_a_block
        fills = blocks.keys.new_empty(len(blocks.keys) * runs)
        measure_runs[(len(fills),)](
            keys[0], fills, self._walked, *launcher.strides, self._box, self._columns, num_warps=1
        )
        full_tiles = prod(whole // part for whole, part in zip(blocks.grid, blocks.tile, strict=True))
        whole = full_tiles * prod(blocks.tile) // self._columns if self._box else 0
        length = 2 + whole + (runs - whole) * (self._columns // self._piece)
        lists = fills.new_empty(batch, heads, rows, ceil_div(length, 16) * 16)
        list_work[(batch * heads * rows,)](
            blocks.mask, *with_strides(blocks.mask)[1:], blocks.mask.stride(3), slot_table(blocks.queries), keys, fills,
            lists, heads, rows, runs, lists.shape[3], launcher.slots, self._columns, self._piece, bool(self._box),
            launcher.ragged or not self._box, 256, num_warps=1,
        )  # fmt: skip
        return lists


def block_sums(
    x: Tensor, slots: Tensor, gaps: bool = False, gate: Tensor | None = None, coarse: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """(the sums [B, H, blocks, D] of x * gate, x * coarse). The second is dgate, where x is dO."""
    (batch, _, heads, size), (_, blocks, width) = x.shape, slots.shape
    sums = x.new_empty(batch, heads, blocks, size, dtype=torch.float32)
    dgate = None if gate is None else gate.new_zeros(x.shape) if gaps else gate.new_empty(x.shape)
    sum_blocks[(batch * heads * blocks,)](
        by_token(x), None if gate is None else by_token(gate), optional(coarse), slot_table(slots), sums,
        None if dgate is None else by_token(dgate), heads, blocks, size, power_of_two(size, 16), width, min(width, 32),
        num_warps=4,
    )  # fmt: skip
    return sums, dgate


def best(scores: Tensor, kept: int) -> Tensor:
    """Whether each score is among the `kept` highest of its row. Ties go to the lower number."""
    mask = torch.empty_like(scores, dtype=torch.bool)
    mark_best[(mask[..., 0].numel(),)](scores, mask, scores.shape[-1], kept, 512, num_warps=1)
    return mask


def forward(call: SparseCall) -> tuple[Tensor, Tensor, Tensor]:
    """(O, rest, summary [2, B, H, query blocks, slots])"""
    launcher, blocks = Launcher(call), call.blocks
    o, rest = launcher.allocate(call.q), launcher.allocate(call.q, REST_DTYPE)
    summary = call.q.new_empty(2, launcher.batch, launcher.heads, *blocks.queries.shape[1:], dtype=torch.float32)
    Pass(launcher, launcher.launch.forward, blocks).run(
        attend, launcher.inputs[1:], *launcher.added, by_token(o), by_token(rest), *summary, call.scale
    )
    return o, rest, summary


def backward(
    call: SparseCall, do: Tensor, o: Tensor, rest: Tensor, summary: Tensor, shared: Tensor | None
) -> list[Tensor]:
    """[dq, dk, dv]. `shared` [3, B, H, blocks, D] is added to every token of each block."""
    launcher, blocks = Launcher(call), call.blocks
    dq, dk, dv = (launcher.allocate(x) for x in (call.q, call.k, call.v))
    for_dq, for_dk, for_dv = (None, None, None) if shared is None else map(dense, shared)
    # Each query's level and delta, side by side, and what rounding took from its level. Empty slots get the last row.
    by_row, leftovers = (summary.new_empty(*summary.shape[1:3], call.q.shape[1] + 1, size) for size in (2, 1))
    by_row[:, :, -1] = torch.inf
    common = (upstream := by_token(do)), by_row, leftovers, call.q.shape[1], call.scale
    Pass(launcher, launcher.launch.queries, blocks).run(
        query_gradients, launcher.inputs[1:], *common, *dense(summary), *launcher.added, by_token(o), by_token(rest),
        for_dq, by_token(dq),
    )  # fmt: skip
    by_key = Pass(launcher, launcher.launch.keys, blocks.transposed)
    by_key.run(
        key_gradients, (launcher.inputs[0], upstream), *common, by_key.longest_early(), *launcher.strides, for_dk,
        for_dv, by_token(dk), by_token(dv), *by_key.loose_steps(launcher.launch.loose_keys),
    )  # fmt: skip
    return [dq, dk, dv]
