"""Attention between listed blocks. For one block of queries Q, and the keys K and values V of all blocks on its list:

    P     = softmax(scale Q K^T)
    fine  = P V                         O  = fine + gate * coarse                       forward.py

    delta = rowsum(dO * fine)           dS = P * (dO V^T - delta)                       backward.py
    dQ    = scale dS K                  dK = scale dS^T Q                 dV = P^T dO

Rows are gathered through slot tables (`fast/blocks.py`), so tiles of a video are never copied, padded or transposed.
The forward keeps a summary of each row: its peak score, and the base-2 log of its sum. With c = scale log2(e) and
level = peak + log_sum / c, the backward makes P = 2^(c (Q K^T - level)) twice, for dQ along the mask's rows and for dK
and dV along its columns, so it needs no atomics and repeats bit for bit.

Where one key takes nearly all of a row's weight, dS is a small difference of large numbers. So that key's P must be
the same in both passes: the level is in the scores' own unit, and scale, which must be positive, comes after it.
And delta needs more bits than O has: the forward also keeps `rest`, which is what rounding took from O.
Where log_sum is 0, the other keys are beyond fp32, so dS is set to zero: its formula would give only rounding errors.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from twinops.fast.blocks import REST_DTYPE, Blocks, SparseCall
from twinops.fast.kernels.layout import ceil_div, dense, optional, power_of_two
from twinops.fast.kernels.sparse.backward import key_gradients, query_gradients
from twinops.fast.kernels.sparse.best import mark_best
from twinops.fast.kernels.sparse.forward import attend
from twinops.fast.kernels.sparse.lists import TAIL, list_pieces
from twinops.fast.kernels.sparse.rows import by_token, with_strides
from twinops.fast.kernels.sparse.sums import sum_blocks
from twinops.fast.launch import Tile, entry_for, table_for

# Half a step. Quarters would skip a little more padding, for lists of twice the size.
_SHORT_PIECE = 32


def _lists(blocks: Blocks, piece: int) -> tuple:
    """int32 [B or 1, H or 1, blocks, any]"""
    batch = max(blocks.mask.shape[0], blocks.queries.shape[0], blocks.keys.shape[0])
    (_, heads, rows, columns), slots = blocks.mask.shape, blocks.keys.shape[2]
    pieces = columns * slots // piece
    lists = blocks.keys.new_empty(batch, heads, rows, ceil_div(1 + pieces + TAIL.value, 16) * 16)
    list_pieces[(batch * heads * rows,)](
        blocks.mask, *with_strides(blocks.mask)[1:], blocks.mask.stride(3), _slots(blocks.queries), _slots(blocks.keys),
        lists, heads, rows, pieces, lists.shape[3], slots, piece, 512, num_warps=4,
    )  # fmt: skip
    return with_strides(lists)


def _slots(slots: Tensor) -> tuple:
    return with_strides(dense(slots))


class _Launcher:
    def __init__(self, call: SparseCall) -> None:
        self.call, self.inputs = call, [by_token(x) for x in (call.q, call.k, call.v)]
        self.added = None if call.gate is None else by_token(call.gate), optional(call.coarse)
        self.batch, _, self.heads, self.size = call.q.shape
        table = table_for(call.q.device)
        self.launch = entry_for(table.sparse_bf16 if call.q.dtype == torch.bfloat16 else table.sparse_fp32, self.size)
        sides = ((call.blocks.queries, call.q), (call.blocks.keys, call.k))
        self.ragged = call.blocks.gaps or any(slots[0].numel() != x.shape[1] for slots, x in sides)
        self.slots = call.blocks.keys.shape[2]
        self.piece = min(_SHORT_PIECE, self.slots) if self.ragged else self.slots

    def allocate(self, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return (like.new_zeros if self.call.blocks.gaps else like.new_empty)(like.shape, dtype=dtype)

    def run(self, kernel: Any, tile: Tile, blocks: Blocks, *arguments: Any) -> None:
        """One program for each ROWS slots on the query side of `blocks`."""
        own, others = blocks.queries.shape[1], blocks.keys.shape[1]
        rows, columns = min(tile.rows, self.slots), min(tile.columns, self.slots)
        with_empty_block = pad(blocks.keys, (0, 0, 0, 1), value=-1)
        kernel[(self.batch * self.heads * own * self.slots // rows,)](
            *self.inputs, _slots(blocks.queries), _slots(with_empty_block), _lists(blocks, self.piece), *arguments,
            self.heads, own, others, self.size, power_of_two(self.size, 16), self.slots, rows, columns, self.piece,
            self.ragged, not self.ragged and columns == self.slots, **tile.options,
        )  # fmt: skip


def block_sums(
    x: Tensor, slots: Tensor, gaps: bool = False, gate: Tensor | None = None, coarse: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """(the sums [B, H, blocks, D] of x * gate, x * coarse). The second is dgate, where x is dO."""
    (batch, _, heads, size), (_, blocks, width) = x.shape, slots.shape
    sums = x.new_empty(batch, heads, blocks, size, dtype=torch.float32)
    dgate = None if gate is None else gate.new_zeros(x.shape) if gaps else gate.new_empty(x.shape)
    sum_blocks[(batch * heads * blocks,)](
        by_token(x), None if gate is None else by_token(gate), optional(coarse), _slots(slots), sums,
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
    launcher, blocks = _Launcher(call), call.blocks
    o, rest = launcher.allocate(call.q), launcher.allocate(call.q, REST_DTYPE)
    summary = call.q.new_empty(2, launcher.batch, launcher.heads, *blocks.queries.shape[1:], dtype=torch.float32)
    launcher.run(
        attend, launcher.launch.forward, blocks, *launcher.added, by_token(o), by_token(rest), *summary, call.scale
    )
    return o, rest, summary


def backward(
    call: SparseCall, do: Tensor, o: Tensor, rest: Tensor, summary: Tensor, shared: Tensor | None
) -> list[Tensor]:
    """[dq, dk, dv]. `shared` [3, B, H, blocks, D] is added to every token of each block."""
    launcher, blocks = _Launcher(call), call.blocks
    dq, dk, dv = (launcher.allocate(x) for x in (call.q, call.k, call.v))
    for_dq, for_dk, for_dv = (None, None, None) if shared is None else map(dense, shared)
    by_row = summary.new_full((3, *summary.shape[1:3], summary.shape[3] + 1, launcher.slots), torch.inf)
    common = by_token(do), *by_row, call.scale
    launcher.run(
        query_gradients, launcher.launch.queries, blocks, *common, *dense(summary), *launcher.added, by_token(o),
        by_token(rest), for_dq, by_token(dq),
    )  # fmt: skip
    launcher.run(
        key_gradients, launcher.launch.keys, blocks.transposed, *common, for_dk, for_dv,
        by_token(dk), by_token(dv),
    )  # fmt: skip
    return [dq, dk, dv]
