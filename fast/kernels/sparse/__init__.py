"""Attention between listed blocks. For one block of queries Q, and the keys K and values V of all blocks on its list:

    P     = softmax(scale Q K^T)
    fine  = P V                         O  = fine + gate * coarse                       forward.py

    delta = rowsum(dO * fine)           dS = P * (dO V^T - delta)                       backward.py
    dQ    = scale dS K                  dK = scale dS^T Q                 dV = P^T dO

Rows are gathered through slot tables (`fast/blocks.py`), so tiles of a video are never copied, padded or transposed.
The forward keeps a summary of each row: its peak score, and the base-2 log of its sum. From them the backward makes
P = 2^(scale log2(e) (Q K^T - peak) - log_sum) twice, for dQ along the mask's rows and for dK and dV along its columns,
so it needs no atomics and repeats bit for bit.

Where one key takes nearly all of a row's weight, dS is a small difference of large numbers. So that key's P must be
the same in both passes: peak and log_sum stay apart, and scale, which must be positive, comes after the subtraction.
And delta needs more bits than O has: the forward also keeps `rest`, which is what rounding took from O.
Where log_sum is 0, the other keys are beyond fp32, so dS is set to zero: its formula would give only rounding errors.
"""

from typing import Any

import torch
from torch import Tensor

from twinops.fast.blocks import REST_DTYPE, Blocks, SparseCall
from twinops.fast.kernels.layout import ceil_div, dense, optional, power_of_two
from twinops.fast.kernels.sparse.backward import key_gradients, query_gradients
from twinops.fast.kernels.sparse.forward import attend
from twinops.fast.kernels.sparse.lists import list_blocks
from twinops.fast.kernels.sparse.rows import by_token, with_strides
from twinops.fast.kernels.sparse.sums import sum_blocks
from twinops.fast.launch import Tile, entry_for, table_for


def _lists(blocks: Blocks) -> tuple:
    """int32 [B or 1, H or 1, blocks, 1 + any]: each row's count, and then its blocks, without the empty ones."""
    batch = max(blocks.mask.shape[0], blocks.queries.shape[0], blocks.keys.shape[0])
    _, heads, rows, columns = blocks.mask.shape
    lists = blocks.keys.new_empty(batch, heads, rows, ceil_div(columns + 1, 16) * 16)
    list_blocks[(batch * heads * rows,)](
        blocks.mask, *with_strides(blocks.mask)[1:], blocks.mask.stride(3), _slots(blocks.queries), _slots(blocks.keys),
        lists, heads, rows, columns, lists.shape[3], 512, num_warps=4,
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

    def allocate(self, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return (like.new_zeros if self.call.blocks.gaps else like.new_empty)(like.shape, dtype=dtype)

    def run(self, kernel: Any, tile: Tile, blocks: Blocks, lists: tuple, *arguments: Any) -> None:
        """One program for each ROWS slots on the query side of `blocks`."""
        (_, own, slots), others = blocks.queries.shape, blocks.keys.shape[1]
        rows, columns = min(tile.rows, slots), min(tile.columns, slots)
        kernel[(self.batch * self.heads * own * slots // rows,)](
            *self.inputs, _slots(blocks.queries), _slots(blocks.keys), lists, *arguments, self.heads, own, others,
            self.size, power_of_two(self.size, 16), slots, rows, columns, self.ragged, **tile.options,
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


def forward(call: SparseCall) -> tuple[Tensor, Tensor, Tensor]:
    """(O, rest, summary [2, B, H, query blocks, slots])"""
    launcher, blocks = _Launcher(call), call.blocks
    o, rest = launcher.allocate(call.q), launcher.allocate(call.q, REST_DTYPE)
    summary = call.q.new_empty(2, launcher.batch, launcher.heads, *blocks.queries.shape[1:], dtype=torch.float32)
    launcher.run(
        attend, launcher.launch.forward, blocks, _lists(blocks), *launcher.added, by_token(o), by_token(rest), *summary,
        call.scale,
    )  # fmt: skip
    return o, rest, summary


def backward(
    call: SparseCall, do: Tensor, o: Tensor, rest: Tensor, summary: Tensor, shared: Tensor | None
) -> list[Tensor]:
    """[dq, dk, dv]. `shared` [3, B, H, blocks, D] is added to every token of each block."""
    launcher, blocks = _Launcher(call), call.blocks
    dq, dk, dv = (launcher.allocate(x) for x in (call.q, call.k, call.v))
    for_dq, for_dk, for_dv = (None, None, None) if shared is None else map(dense, shared)
    common = by_token(do), *dense(summary), summary.new_empty(summary.shape[1:]), call.scale
    launcher.run(
        query_gradients, launcher.launch.queries, blocks, _lists(blocks), *common, *launcher.added, by_token(o),
        by_token(rest), for_dq, by_token(dq),
    )  # fmt: skip
    launcher.run(
        key_gradients, launcher.launch.keys, blocks.transposed, _lists(blocks.transposed), *common, for_dk, for_dv,
        by_token(dk), by_token(dv),
    )  # fmt: skip
    return [dq, dk, dv]
