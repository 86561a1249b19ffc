"""Block-sparse attention on Hopper, for bf16 with heads of 128 and blocks of 64 slots or more. ../triton has the maths.

Warps of their own load tiles by TMA, ahead of the warpgroup that multiplies. On a ragged grid the short tiles are put
side by side in both roles: as the rows that a warpgroup owns, and as the columns of its steps. `planning.py` says how.
The softmax stats are saved in that new order, so the backward pass of a ragged call runs where its forward pass did.
Other calls keep their order, and take Triton's backward, which is the faster there.
"""

from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from twinops.fast.common.launching import Kernel, aligned, ceil_div
from twinops.fast.sparse_attention import triton
from twinops.fast.sparse_attention._blocks import RESIDUAL_DTYPE, Attended, SparseCall
from twinops.fast.sparse_attention.gluon import planning
from twinops.fast.sparse_attention.gluon.attention import (
    REGISTERS,
    hopper_attend,
    hopper_key_gradients,
    hopper_query_gradients,
)
from twinops.fast.sparse_attention.gluon.loading import BOXED, STRIP, SWIZZLED
from twinops.fast.sparse_attention.triton.indexing import as_boxes, by_token, measure_runs, with_strides

block_sums, top_k_mask = triton.block_sums, triton.top_k_mask

_RUN, _PIECE, _PIECES, _WIDTH = (one.value for one in (planning.RUN, planning.PIECE, planning.PIECES, planning.WIDTH))
_BLOCK = 128  # the runs or pieces that a planning kernel takes at a time


class _Side(NamedTuple):
    """The queries or the keys, in the new order."""

    tables: int  # one, or one for each sample
    blocks: int
    runs: int
    loose: int  # only so many of the last runs may be no boxes
    arranged: tuple[Tensor, ...]

    @property
    def argument(self) -> tuple:
        # Triton would make a build of its own for a size in a tuple that is 1 or a multiple of 16.
        return self.arranged, 2 * self.runs + 1, 2 * self.tables + 1


def _box_if_served(call: SparseCall) -> tuple[int, int, int] | None:
    """Return the box that a full tile's runs cover, or None if the call is not for these kernels."""
    queries, keys = call.blocks.queries, call.blocks.keys
    runs = max(prod(slots.shape[1:]) for slots in (queries, keys)) // _RUN
    is_served = (call.q.dtype, call.q.shape[-1]) == (torch.bfloat16, _WIDTH) and runs <= planning.MOST_RUNS
    return triton.tma_box(call.blocks.tile, _RUN) if is_served else None


class _RunLauncher(triton.SparseInputs):
    def __init__(self, call: SparseCall, box: tuple[int, int, int]) -> None:
        super().__init__(call)
        self._box, self._scale, blocks = box, call.scale, call.blocks
        boxes = triton.tokens_in_full_tiles(blocks) // _RUN
        self.queries = self._arrange(blocks.queries, boxes)
        self.keys = self.queries if blocks.keys is blocks.queries else self._arrange(blocks.keys, boxes)

    def launch(self, kernel: Kernel, mask: Tensor, sides: tuple[_Side, _Side], loaded: dict, **arguments: Any) -> None:
        """Launch a kernel with a program for each run of the first side, which loops over the second.

        `loaded` has the second side's two tensors, under the kernel's names for their TMA descriptors.
        """
        (own, other), strides = sides, (self.frame_stride, self.line_stride)
        lists, order, packed, pair = self._make_lists(mask, own, other), None, None, tuple(loaded.values())
        if self.ragged:  # a run of short tiles has the steps of them all
            order, packed = self.longest_early(lists[..., planning.STEPS_AT.value].float()), self._pack(pair, other)
        plan = order, with_strides(lists), own.argument, other.argument, tuple(x[3] for x in pair)
        boxed = {name: TensorDescriptor(*as_boxes(x, self._box, strides), BOXED.value) for name, x in loaded.items()}
        kernel[(self.batch * self.heads * own.runs,)](
            plan=plan, heads=self.heads, blocks=own.blocks, loose=other.loose, **boxed, packed=packed,
            scale=self._scale, **arguments, num_warps=4, maxnreg=REGISTERS,
        )  # fmt: skip

    def _arrange(self, slots: Tensor, boxes: int) -> _Side:
        slots, (tables, blocks, width) = aligned(slots), slots.shape
        runs = blocks * width // _RUN
        lengths = runs, runs * _RUN, runs * _PIECES, runs, 2
        sizes, tokens, origins, corners, counts = (slots.new_empty(tables * length) for length in lengths)
        # The padded slots that this also writes are not needed, and go where the next kernel overwrites them.
        measure_runs[(tables * runs,)](
            slots, sizes, tokens, self.frame_stride, self.line_stride, BOX=self._box, BLOCK_N=_RUN, num_warps=1
        )
        planning.arrange_runs[(tables * runs,)](
            slots=slots, run_sizes=sizes, tokens=tokens, origins=origins, corners=corners, counts=counts, runs=runs,
            parts=width // _RUN, BLOCK=4 * _BLOCK, num_warps=1,
        )  # fmt: skip
        loose = max(runs - boxes, 1) if self.ragged else 0
        return _Side(tables, blocks, runs, loose, (tokens, origins, corners, counts))

    def _make_lists(self, mask: Tensor, own: _Side, other: _Side) -> Tensor:
        """Return each run's list, as int32 [B or 1, H or 1, runs, length]."""
        shape = max(mask.shape[0], own.tables, other.tables), mask.shape[1], own.runs
        length = ceil_div(planning.HEADER.value + other.runs + other.loose * _PIECES, 16) * 16
        lists = mask.new_empty(*shape, length, dtype=torch.int32)
        _, sample_stride, head_stride, row_stride = with_strides(mask)
        planning.list_steps[(prod(shape),)](
            mask=mask, sample_stride=sample_stride, head_stride=head_stride, row_stride=row_stride,
            column_stride=mask.stride(3), own_side=own.argument, other_side=other.argument, lists=lists,
            heads=mask.shape[1], loose=other.loose, length=length, RAGGED=self.ragged, BLOCK=_BLOCK, num_warps=1,
        )  # fmt: skip
        return lists

    def _pack(self, loaded: tuple, side: _Side) -> TensorDescriptor:
        runs = self.batch * self.heads * side.loose
        packed = self.q[0].new_empty(runs * 2 * _RUN, _WIDTH)
        planning.pack_runs[(runs,)](
            first=loaded[0], second=loaded[1], side=side.argument, packed=packed, heads=self.heads, loose=side.loose,
            num_warps=4,
        )  # fmt: skip
        return TensorDescriptor.from_tensor(packed, [_PIECE, STRIP.value], SWIZZLED.value)


def forward(call: SparseCall) -> Attended:
    if (box := _box_if_served(call)) is None:
        return triton.forward(call)
    on, blocks = _RunLauncher(call, box), call.blocks
    o, o_residual = on.allocate(call.q), on.allocate(call.q, RESIDUAL_DTYPE)
    stats = call.q.new_empty(2, on.batch, on.heads, *blocks.queries.shape[1:], dtype=torch.float32)
    tensors = on.q, on.gate, on.coarse, by_token(o), by_token(o_residual), *stats.unbind()
    on.launch(hopper_attend, blocks.mask, (on.queries, on.keys), {"k_tma": on.k, "v_tma": on.v}, tensors=tensors)
    return Attended(o, o_residual, stats)


def backward(call: SparseCall, do: Tensor, attended: Attended, dmeans: Tensor | None = None) -> list[Tensor]:
    """Return [dq, dk, dv]. `dmeans` [3, B, H, blocks, D] is added to every token of each block."""
    if (box := _box_if_served(call)) is None or not triton.is_ragged(call):
        return triton.backward(call, do, attended, dmeans)
    on, mask = _RunLauncher(call, box), call.blocks.mask
    dq, dk, dv = (on.allocate(x) for x in (call.q, call.k, call.v))
    dq_means, dk_means, dv_means = (None, None, None) if dmeans is None else map(aligned, dmeans.unbind())
    strided_do, stats = by_token(do), aligned(attended.stats)
    saved = on.q, on.gate, on.coarse, by_token(attended.o), by_token(attended.o_residual), *stats.unbind()
    lse_delta = stats.new_empty(on.batch, on.heads, on.queries.runs, 2, _RUN)
    by_query = strided_do, lse_delta, dq_means, by_token(dq)
    loaded = {"k_tma": on.k, "v_tma": on.v}
    on.launch(hopper_query_gradients, mask, (on.queries, on.keys), loaded, tensors=saved + by_query)
    by_key = on.k, on.v, dk_means, dv_means, by_token(dk), by_token(dv)
    loaded = {"q_tma": on.q, "do_tma": strided_do}
    on.launch(hopper_key_gradients, mask.mT, (on.keys, on.queries), loaded, tensors=by_key, lse_delta=lse_delta)
    return [dq, dk, dv]
