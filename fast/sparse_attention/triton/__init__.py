"""Block-sparse attention. For one block of queries Q, and the keys K and values V of all blocks on its list:

    P     = softmax(scale Q K^T)
    fine  = P V                         O  = fine + gate * coarse

    delta = rowsum(dO * fine)           dS = P * (dO V^T - delta)
    dQ    = scale dS K                  dK = scale dS^T Q                 dV = P^T dO

Rows are gathered through slot tables (`_blocks.py`) or loaded by TMA, so a video's tiles are never rearranged.
The forward saves each row's softmax stats: its max, and the base-2 log of its sum. The backward recomputes P twice, for
dQ along the mask's rows and for dK and dV along its columns, so it needs no atomics and repeats bit for bit.
One pass with atomics takes twice as long, and storing dS between the passes saves almost nothing. Neighbouring query
tiles share too few of their choices for one matmul to serve two, and small tiles gain nothing from their own launch.

Where one key takes nearly all of a row's weight, dS is a small difference of large numbers. So that key's P must be
the same in both passes: the LSE is in the scores' own unit, and scale, which must be positive, comes after it.
And delta needs more bits than O has, so the forward also saves O's rounding error, `o_residual`.
Where log_sum is 0, the other keys are beyond fp32, so dS is set to zero: its formula would give only rounding errors.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from twinops.fast.common.configs import Tile
from twinops.fast.common.launching import Kernel, aligned, aligned_or_none, ceil_div, next_power_of_2, sm_count
from twinops.fast.sparse_attention._blocks import RESIDUAL_DTYPE, Attended, Blocks, SparseCall
from twinops.fast.sparse_attention.configs import config_for
from twinops.fast.sparse_attention.triton.attention import attend, key_gradients, mark_best, query_gradients, sum_blocks
from twinops.fast.sparse_attention.triton.indexing import (
    as_boxes,
    by_token,
    list_work,
    measure_runs,
    with_strides,
)

_PROGRAMS_PER_SM = 2


def _slot_table(slots: Tensor) -> tuple:
    return with_strides(aligned(slots))


def tma_box(tile: Sequence[int], slots: int) -> tuple[int, int, int] | None:
    """Return the (frames, rows, columns) that each run of so many slots in a full tile covers, if it is a box."""
    columns = min(tile[2], slots)
    rows = min(tile[1], slots // columns)
    box = slots // (rows * columns), rows, columns
    return box if prod(box) == slots and all(whole % part == 0 for whole, part in zip(tile, box, strict=True)) else None


def tokens_in_full_tiles(blocks: Blocks) -> int:
    return prod(whole // part * part for whole, part in zip(blocks.grid, blocks.tile, strict=True))


def is_ragged(call: SparseCall) -> bool:
    """Return whether some slot may be empty."""
    sides = ((call.blocks.queries, call.q), (call.blocks.keys, call.k))
    return call.blocks.gaps or any(prod(slots.shape[1:]) != x.shape[1] for slots, x in sides)


class SparseInputs:
    """One call's tensors as the kernels take them, and its sizes."""

    def __init__(self, call: SparseCall) -> None:
        blocks = call.blocks
        self.config, self.gaps = config_for(call.q), blocks.gaps
        self.q, self.k, self.v = by_token(call.q), by_token(call.k), by_token(call.v)
        self.gate, self.coarse = None if call.gate is None else by_token(call.gate), aligned_or_none(call.coarse)
        self.batch, self.tokens, self.heads, self.size = call.q.shape
        self.ragged, self.slots = is_ragged(call), blocks.keys.shape[2]
        _, rows, columns = blocks.grid
        self.frame_stride, self.line_stride = rows * columns, columns

    def allocate(self, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return an output, zeroed if some tokens lie in no slot and will not be written."""
        return (like.new_zeros if self.gaps else like.new_empty)(like.shape, dtype=dtype)

    def longest_early(self, steps: Tensor) -> Tensor:
        """Order programs head by head, for the cache's sake, but each early enough to end with its head.

        `steps` is [B or 1, H or 1, programs]. On video some key tiles are chosen by all, and one of those that started
        last would keep the GPU waiting.
        """
        steps = steps.expand(self.batch, self.heads, -1).flatten(0, 1)
        waves = steps.shape[1] / (_PROGRAMS_PER_SM * sm_count(steps.device))
        return torch.add(-steps, steps.mean(1, keepdim=True).cumsum(0), alpha=waves).flatten().argsort()


class _Pass:
    """One kernel's pass: a program for each BLOCK_M slots on the query side of `blocks`, which loops over the other."""

    def __init__(self, inputs: SparseInputs, tile: Tile, blocks: Blocks) -> None:
        self._inputs, self._tile, self._blocks = inputs, tile, blocks
        self._block_n = min(tile.columns, inputs.slots)
        tma = inputs.config.tma and inputs.size == next_power_of_2(inputs.size, at_least=64)
        self._box = tma_box(blocks.tile, tile.columns) if tma else None
        # Where every run is gathered, short pieces would make long lists.
        self._piece = min(self._block_n, 16 if self._box else 32) if inputs.ragged else self._block_n
        self._padded_slots = blocks.keys.new_empty(blocks.keys.shape)
        self._lists = self._make_lists()

    def order(self) -> Tensor:
        """Return the order in which the blocks start."""
        tma_runs, pieces = self._lists[..., :2].float().unbind(-1)
        return self._inputs.longest_early(torch.add(tma_runs, pieces, alpha=self._piece / self._block_n))

    def gather_steps(self, beside_tma: Tile | None) -> tuple[int, int]:
        """Return the BLOCK_N and the stages of the steps that gather."""
        if beside_tma is None or self._box is None or not self._inputs.ragged:
            return self._block_n, self._tile.stages
        return beside_tma.columns, beside_tma.stages

    def tma(self, x: tuple) -> TensorDescriptor | None:
        """Return the TMA descriptor of a tensor that the loop loads, if this pass uses TMA."""
        strides = self._inputs.frame_stride, self._inputs.line_stride
        return TensorDescriptor(*as_boxes(x, self._box, strides)) if self._box else None

    def launch(self, kernel: Kernel, **arguments: Any) -> None:
        """Launch an attention kernel with what all three take, and with its own `arguments`."""
        inputs, tile, own_slots = self._inputs, self._tile, self._blocks.queries
        block_m = min(tile.rows, inputs.slots)
        kernel[(inputs.batch * inputs.heads * own_slots.shape[1] * inputs.slots // block_m,)](
            inputs.q, inputs.k, inputs.v, _slot_table(own_slots), with_strides(self._padded_slots),
            with_strides(self._lists), heads=inputs.heads, D=inputs.size,
            BLOCK_D=next_power_of_2(inputs.size, at_least=16), SLOTS=inputs.slots, BLOCK_M=block_m,
            BLOCK_N=self._block_n, PIECE=self._piece, RAGGED=inputs.ragged, BOX=self._box, num_warps=tile.warps,
            num_stages=tile.stages, **arguments,
        )  # fmt: skip

    def _make_lists(self) -> Tensor:
        """Return the list of work for each row of the mask, as int32 [B or 1, H or 1, blocks, length]."""
        inputs, blocks, block_n = self._inputs, self._blocks, self._block_n
        column_slots, tables = aligned(blocks.keys), blocks.keys.shape[0]
        batch, (_, heads, rows, columns) = max(blocks.mask.shape[0], blocks.queries.shape[0], tables), blocks.mask.shape
        runs = columns * (inputs.slots // block_n)
        run_sizes = column_slots.new_empty(tables * runs)
        measure_runs[(tables * runs,)](
            column_slots, run_sizes, self._padded_slots, inputs.frame_stride, inputs.line_stride, BOX=self._box,
            BLOCK_N=block_n, num_warps=1,
        )  # fmt: skip
        tma_runs = tokens_in_full_tiles(blocks) // block_n if self._box else 0
        length = ceil_div(2 + tma_runs + (runs - tma_runs) * (block_n // self._piece), 16) * 16
        lists = run_sizes.new_empty(batch, heads, rows, length)
        mask, sample_stride, head_stride, row_stride = with_strides(blocks.mask)
        list_work[(batch * heads * rows,)](
            mask=mask, sample_stride=sample_stride, head_stride=head_stride, row_stride=row_stride,
            column_stride=mask.stride(3), row_slots=_slot_table(blocks.queries),
            column_slots=with_strides(column_slots), run_sizes=run_sizes, lists=lists, heads=heads, rows=rows,
            runs=runs, length=length, SLOTS=inputs.slots, BLOCK_N=block_n, PIECE=self._piece, TMA=bool(self._box),
            GATHER=inputs.ragged or not self._box, BLOCK=256, num_warps=1,
        )  # fmt: skip
        return lists


def block_sums(
    x: Tensor, slots: Tensor, gaps: bool = False, gate: Tensor | None = None, coarse: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Return the sums [B, H, blocks, D] of x * gate, and x * coarse, which is dgate where x is dO."""
    (batch, _, heads, size), (_, blocks, width) = x.shape, slots.shape
    sums = x.new_empty(batch, heads, blocks, size, dtype=torch.float32)
    dgate = None if gate is None else gate.new_zeros(x.shape) if gaps else gate.new_empty(x.shape)
    sum_blocks[(batch * heads * blocks,)](
        x=by_token(x), gate=None if gate is None else by_token(gate), coarse=aligned_or_none(coarse),
        slots=_slot_table(slots), sums=sums, dgate=None if dgate is None else by_token(dgate), heads=heads,
        blocks=blocks, D=size, BLOCK_D=next_power_of_2(size, at_least=16), SLOTS=width, ROWS=min(width, 32),
        num_warps=4,
    )  # fmt: skip
    return sums, dgate


def top_k_mask(scores: Tensor, kept: int) -> Tensor:
    """Return whether each score is in the top `kept` of its row. Ties go to the lower index."""
    mask = torch.empty_like(scores, dtype=torch.bool)
    mark_best[(prod(scores.shape[:-1]),)](scores, mask, columns=scores.shape[-1], kept=kept, BLOCK=512, num_warps=1)
    return mask


def forward(call: SparseCall) -> Attended:
    inputs, blocks = SparseInputs(call), call.blocks
    o, o_residual = inputs.allocate(call.q), inputs.allocate(call.q, RESIDUAL_DTYPE)
    stats = call.q.new_empty(2, inputs.batch, inputs.heads, *blocks.queries.shape[1:], dtype=torch.float32)
    row_maxes, log_sums = stats.unbind()
    by_query = _Pass(inputs, inputs.config.forward, blocks)
    by_query.launch(
        attend, k_tma=by_query.tma(inputs.k), v_tma=by_query.tma(inputs.v), gate=inputs.gate, coarse=inputs.coarse,
        o=by_token(o), o_residual=by_token(o_residual), row_maxes=row_maxes, log_sums=log_sums, scale=call.scale,
        query_blocks=blocks.queries.shape[1], key_blocks=blocks.keys.shape[1],
    )  # fmt: skip
    return Attended(o, o_residual, stats)


def backward(call: SparseCall, do: Tensor, attended: Attended, dmeans: Tensor | None = None) -> list[Tensor]:
    """Return [dq, dk, dv]. `dmeans` [3, B, H, blocks, D] is added to every token of each block."""
    inputs, blocks = SparseInputs(call), call.blocks
    dq, dk, dv = (inputs.allocate(x) for x in (call.q, call.k, call.v))
    dq_means, dk_means, dv_means = (None, None, None) if dmeans is None else map(aligned, dmeans.unbind())
    # Each query's LSE and delta, side by side, and its LSE's rounding error. Empty slots read the last row.
    lse_delta, lse_residuals = (
        attended.stats.new_empty(inputs.batch, inputs.heads, inputs.tokens + 1, size) for size in (2, 1)
    )
    lse_delta[:, :, -1] = torch.inf
    strided_do, (row_maxes, log_sums) = by_token(do), aligned(attended.stats).unbind()
    query_blocks, key_blocks = blocks.queries.shape[1], blocks.keys.shape[1]

    by_query = _Pass(inputs, inputs.config.dq, blocks)
    by_query.launch(
        query_gradients, k_tma=by_query.tma(inputs.k), v_tma=by_query.tma(inputs.v), do=strided_do, lse_delta=lse_delta,
        lse_residuals=lse_residuals, tokens=inputs.tokens, scale=call.scale, row_maxes=row_maxes, log_sums=log_sums,
        gate=inputs.gate, coarse=inputs.coarse, o=by_token(attended.o), o_residual=by_token(attended.o_residual),
        dq_means=dq_means, dq_out=by_token(dq), query_blocks=query_blocks, key_blocks=key_blocks,
    )  # fmt: skip
    del by_query  # frees its lists
    by_key = _Pass(inputs, inputs.config.dkdv, blocks.transposed)
    gather_block_n, gather_stages = by_key.gather_steps(inputs.config.dkdv_gathered)
    by_key.launch(
        key_gradients, q_tma=by_key.tma(inputs.q), do_tma=by_key.tma(strided_do), do=strided_do, lse_delta=lse_delta,
        lse_residuals=lse_residuals, tokens=inputs.tokens, scale=call.scale, order=by_key.order(),
        frame_stride=inputs.frame_stride, line_stride=inputs.line_stride, dk_means=dk_means, dv_means=dv_means,
        dk_out=by_token(dk), dv_out=by_token(dv), GATHER_BLOCK_N=gather_block_n, GATHER_STAGES=gather_stages,
        query_blocks=query_blocks, key_blocks=key_blocks,
    )  # fmt: skip
    return [dq, dk, dv]
