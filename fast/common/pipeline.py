"""A persistent matmul for Hopper on two warpgroups, whose results a third finishes while they make the next.

A program takes blocks of 128 rows by 256 columns in turn. Each of the two multiplies half of the rows, 64 deep at a
step, and leaves its result in shared memory as four tiles of bf16. The lower one also starts the loads: with a fourth
warpgroup for that, the assembler has too few registers for a matmul this wide.
"""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from twinops.fast.common.hopper import (
    MMA,
    TILE,
    TILE_BYTES,
    Descriptor,
    Shared,
    allocate_barriers,
    allocate_tiles,
    publish,
    rounded,
    sync_threads,
    tma_load,
    transposed,
)
from twinops.fast.common.launching import Kernel, by_geometry, ceil_div, sm_count

ROWS, COLUMNS, SIDE = gl.constexpr(128), gl.constexpr(256), gl.constexpr(128)
UPPER, LOWER = gl.constexpr(0), gl.constexpr(1)
_STAGES = gl.constexpr(3)
_WIDE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))


@by_geometry
def tiles(matrix: Tensor, rows: int = TILE.value, columns: int = TILE.value) -> TensorDescriptor:
    """Return a descriptor of an aligned matrix's tiles. A single row may have any stride, so its own is not used."""
    return TensorDescriptor(matrix, matrix.shape, [matrix.shape[1], 1], [rows, columns], gl.NVMMASharedLayout(128, 16))


def launch(kernel: Kernel, lefts: list[Tensor], across: int, *arguments: Any, **named: Any) -> None:
    """Launch a kernel that multiplies `lefts` into `across` blocks side by side. Pass it their `rows`."""
    rows, steps = len(lefts[0]), sum(ceil_div(left.shape[1], TILE.value) for left in lefts)
    programs = min(ceil_div(rows, ROWS.value) * across, sm_count(lefts[0].device))
    kernel[(programs,)](*arguments, rows=rows, STEPS=steps, ACROSS=across, **named, num_warps=4, maxnreg=168)


class Pipeline(NamedTuple):
    """The matmul's operand stages and result tiles in shared memory, with the barriers that guard them."""

    left: Shared  # two tiles a stage
    right: Shared
    results: Shared  # four tiles a half
    loaded: Shared  # by stage
    used: Shared  # by stage: the upper warpgroup has read it
    stored: Shared  # by half
    drained: Shared  # by half: the third warpgroup has read it


@gluon.jit
def allocate_pipeline(right: Descriptor, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> Pipeline:
    """Return a pipeline with its barriers initialised. Each stage holds [ROWS, COLUMNS] of the right operand."""
    pipeline = Pipeline(
        allocate_tiles(2 * _STAGES), gl.allocate_shared_memory(gl.bfloat16, [_STAGES, ROWS, COLUMNS], right.layout),
        allocate_tiles(8), allocate_barriers(_STAGES, 1), allocate_barriers(_STAGES, 1), allocate_barriers(2, 1),
        allocate_barriers(2, 1),
    )  # fmt: skip
    publish()
    return pipeline


@gluon.jit
def own_blocks(rows: gl.tensor, ACROSS: gl.constexpr) -> gl.tensor:
    """Return how many blocks this program takes, where a row of blocks has ACROSS."""
    return gl.cdiv(gl.cdiv(rows, ROWS) * ACROSS - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def locate(turn: gl.tensor, rows: gl.tensor, ACROSS: gl.constexpr, BAND: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Return the first row of this program's block in a turn, and its number across.

    Blocks go down a band of BAND before they go across, so that those which run together share their operands in L2.
    """
    block = gl.program_id(0) + turn * gl.num_programs(0)
    first, within = block // (BAND * ACROSS) * BAND, block % (BAND * ACROSS)
    height = 1 if BAND == 1 else gl.maximum(gl.minimum(gl.cdiv(rows, ROWS) - first, BAND), 1)
    return (first + within % height) * ROWS, within // height


@gluon.jit
def _fetch(
    pipeline: Pipeline,
    operands: gl.tuple,
    rows: gl.tensor,
    count: gl.tensor,
    STEPS: gl.constexpr,
    ACROSS: gl.constexpr,
    BAND: gl.constexpr,
) -> None:
    """Start loading the operands of this program's step `count`, if it has that many."""
    if count < own_blocks(rows, ACROSS) * STEPS:
        row, across = locate(count // STEPS, rows, ACROSS, BAND)
        stage, depth = count % _STAGES, count % STEPS * TILE
        loaded, right = pipeline.loaded.index(stage), pipeline.right.index(stage)
        mbarrier.wait(pipeline.used.index(stage), (count // _STAGES & 1) ^ 1)
        mbarrier.expect(loaded, 6 * TILE_BYTES)
        lefts, rights = operands
        for n in gl.static_range(len(lefts)):
            if len(lefts) == 1 or (depth >= 0) & (depth < lefts[n].shape[1]):
                for half in gl.static_range(2):
                    tma_load(lefts[n], [row + half * TILE, depth], loaded, pipeline.left.index(2 * stage + half))
                if len(rights) == len(lefts):
                    tma_load(rights[n], [depth, across * COLUMNS], loaded, right)
                else:
                    for side in gl.static_range(2):
                        tma_load(rights[side], [across * SIDE, depth], loaded, right.slice(side * SIDE, SIDE))
            depth -= gl.cdiv(lefts[n].shape[1], TILE) * TILE


@gluon.jit
def _release(
    pipeline: Pipeline,
    operands: gl.tuple,
    rows: gl.tensor,
    count: gl.tensor,
    STEPS: gl.constexpr,
    ACROSS: gl.constexpr,
    BAND: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    """Give up the stage of step `count`, whose matmul has ended."""
    sync_threads()
    if HALF == UPPER:
        mbarrier.arrive(pipeline.used.index(count % _STAGES))
    else:
        _fetch(pipeline, operands, rows, count + _STAGES, STEPS, ACROSS, BAND)


@gluon.jit
def _halves(x: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    return gl.split(x.reshape([x.shape[0], 2, x.shape[1] // 2]).permute([0, 2, 1]))


@gluon.jit
def multiply(
    pipeline: Pipeline,
    operands: gl.tuple,
    rows: gl.tensor,
    STEPS: gl.constexpr,
    ACROSS: gl.constexpr,
    BAND: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    """Compute the upper or lower half of each block of the sum of left @ right, for `operands` (lefts, rights).

    With one left and two rights, a block has SIDE columns of left @ right^T for each.
    """
    if HALF == LOWER:
        for count in range(_STAGES):
            _fetch(pipeline, operands, rows, count, STEPS, ACROSS, BAND)
    for turn in range(own_blocks(rows, ACROSS)):
        acc = gl.zeros([TILE, COLUMNS], gl.float32, _WIDE)
        for step in range(STEPS):
            count = turn * STEPS + step
            stage = count % _STAGES
            left, right = pipeline.left.index(2 * stage + HALF), pipeline.right.index(stage)
            mbarrier.wait(pipeline.loaded.index(stage), count // _STAGES & 1)
            right_side = right if len(operands[0]) == len(operands[1]) else transposed(right)
            acc = warpgroup_mma_wait(1, [warpgroup_mma(left, right_side, acc, use_acc=step > 0, is_async=True)])
            if step > 0:
                _release(pipeline, operands, rows, count - 1, STEPS, ACROSS, BAND, HALF)
        acc = warpgroup_mma_wait(0, [acc])
        _release(pipeline, operands, rows, turn * STEPS + STEPS - 1, STEPS, ACROSS, BAND, HALF)
        mbarrier.wait(pipeline.drained.index(HALF), (turn & 1) ^ 1)
        for n in gl.static_range(4):
            tile = gl.convert_layout(_halves(_halves(acc)[n // 2])[n % 2], MMA, assert_trivial=True)
            pipeline.results.index(4 * HALF + n).store(rounded(tile))
        publish()
        mbarrier.arrive(pipeline.stored.index(HALF))
