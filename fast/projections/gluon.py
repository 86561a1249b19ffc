"""A sum of matmuls on Hopper, for bf16, as one matmul that is as deep as all of them. The sum is rounded once."""

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from twinops.fast.common.hopper import TILE, Descriptor, finish_sending, tma_store
from twinops.fast.common.launching import Kernel, aligned, ceil_div
from twinops.fast.common.pipeline import (
    COLUMNS,
    LOWER,
    UPPER,
    Pipeline,
    allocate_pipeline,
    launch,
    locate,
    multiply,
    own_blocks,
    tiles,
)

_MOST_TERMS = 6
_BAND = gl.constexpr(1)


@gluon.jit
def _send(pipeline: Pipeline, total: Descriptor, rows: gl.tensor, ACROSS: gl.constexpr) -> None:
    for turn in range(own_blocks(rows, ACROSS)):
        top, across = locate(turn, rows, ACROSS, _BAND)
        for half in range(2):
            mbarrier.wait(pipeline.stored.index(half), turn & 1)
            for n in range(4):
                tma_store(total, [top + half * TILE, across * COLUMNS + n * TILE], pipeline.results.index(4 * half + n))
            finish_sending()
            mbarrier.arrive(pipeline.drained.index(half))


@Kernel
@gluon.jit(do_not_specialize=["rows"])
def hopper_summed_matmuls(
    a0: Descriptor, a1: Descriptor, a2: Descriptor, a3: Descriptor, a4: Descriptor, a5: Descriptor,
    b0: Descriptor, b1: Descriptor, b2: Descriptor, b3: Descriptor, b4: Descriptor, b5: Descriptor,
    total: Descriptor, rows: gl.tensor, TERMS: gl.constexpr, STEPS: gl.constexpr, ACROSS: gl.constexpr,
) -> None:  # fmt: skip
    """Write the sum of the first TERMS of a @ b. The other descriptors are None."""
    pipeline = allocate_pipeline(b0, TILE, COLUMNS)
    operands = (a0, a1, a2, a3, a4, a5)[:TERMS], (b0, b1, b2, b3, b4, b5)[:TERMS]
    gl.warp_specialize(
        [
            (_send, (pipeline, total, rows, ACROSS)),
            (multiply, (pipeline, operands, rows, STEPS, ACROSS, _BAND, UPPER)),
            (multiply, (pipeline, operands, rows, STEPS, ACROSS, _BAND, LOWER)),
        ],
        [4, 4],
        [168, 184],
    )


def summed_matmuls(lefts: list[Tensor], rights: list[Tensor]) -> Tensor:
    """Return the sum of left @ right. Every width must be a multiple of 8."""
    total, absent = lefts[0].new_empty(len(lefts[0]), rights[0].shape[1]), [None] * (_MOST_TERMS - len(lefts))
    launch(
        hopper_summed_matmuls, lefts, ceil_div(total.shape[1], COLUMNS.value),
        *(tiles(aligned(left)) for left in lefts), *absent,
        *(tiles(aligned(right), TILE.value, COLUMNS.value) for right in rights), *absent,
        total=tiles(total), TERMS=len(lefts),
    )  # fmt: skip
    return total
