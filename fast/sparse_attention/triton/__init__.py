"""Attention between listed blocks. For one block of queries Q, and the keys K and values V of all blocks on its list:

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

import torch
from torch import Tensor

from twinops.fast.common.kernels import dense, optional, power_of_two
from twinops.fast.sparse_attention._blocks import REST_DTYPE, SparseCall
from twinops.fast.sparse_attention.triton.backward import key_gradients, query_gradients
from twinops.fast.sparse_attention.triton.best import mark_best
from twinops.fast.sparse_attention.triton.forward import attend
from twinops.fast.sparse_attention.triton.launcher import Launcher, Pass, slot_table
from twinops.fast.sparse_attention.triton.rows import by_token
from twinops.fast.sparse_attention.triton.sums import sum_blocks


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
