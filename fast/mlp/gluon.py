"""SwiGLU on Hopper, for bf16, as the epilogue of the matmul before it. triton.py has the maths, and the other calls.

In units of hidden, the forward moves 3 in place of 5, and the backward 5 in place of 7, and both while they multiply.
"""

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from twinops.fast.common.hopper import (
    COPY,
    TILE,
    Descriptor,
    finish_sending,
    positions,
    rounded,
    sync_threads,
    tma_store,
    upcast,
)
from twinops.fast.common.kernels import LOG2_E
from twinops.fast.common.launching import Kernel, aligned, ceil_div
from twinops.fast.common.pipeline import (
    COLUMNS,
    LOWER,
    SIDE,
    UPPER,
    Pipeline,
    allocate_pipeline,
    launch,
    locate,
    multiply,
    own_blocks,
    tiles,
)
from twinops.fast.mlp import triton
from twinops.fast.mlp.configs import can_fuse
from twinops.fast.projections.torch import CACHED_BYTES

activate = triton.activate

_SECTORS = gl.constexpr(gl.BlockedLayout([1, 1], [16, 2], [4, 1], [1, 0]))  # 64 bytes of a tile for each thread


@gluon.jit
def _sigmoid(x: gl.tensor) -> gl.tensor:
    """Return the sigmoid. Division would spend more instructions on a range that 1 + exp does not have."""
    return gl.inline_asm_elementwise(
        "rcp.approx.ftz.f32 $0, $1;", "=r,r", [1.0 + gl.exp2(x * -LOG2_E)], gl.float32, True, 1
    )


@gluon.jit
def _tile(corner: gl.tuple, rows: gl.tensor, H: gl.constexpr) -> tuple[gl.tensor, ...]:
    """Return a tile's 64-bit offset in [rows, H], those of its elements from there, and which of them exist."""
    row, column = corner
    i, j = positions(COPY)
    return row.to(gl.int64) * H + column, i * H + j, (i < rows - row) & (column < H)


@gluon.jit
def _activate(
    pipeline: Pipeline, outputs: gl.tuple, rows: gl.tensor, H: gl.constexpr, ACROSS: gl.constexpr, BAND: gl.constexpr
) -> None:
    gate_out, up_out, hidden = outputs
    for turn in range(own_blocks(rows, ACROSS)):
        top, across = locate(turn, rows, ACROSS, BAND)
        for half in range(2):
            mbarrier.wait(pipeline.stored.index(half), turn & 1)
            for n in range(2):
                row, column = top + half * TILE, (2 * across + n) * TILE
                gate_tile, up_tile = pipeline.results.index(4 * half + n), pipeline.results.index(4 * half + 2 + n)
                tma_store(gate_out, [row, column], gate_tile)
                tma_store(up_out, [row, column], up_tile)
                gate, up = upcast(gate_tile.load(COPY)), upcast(up_tile.load(COPY))
                first, at, exists = _tile((row, column), rows, H)
                gl.store(hidden + first + at, rounded(gate * _sigmoid(gate) * up), exists)
            finish_sending()
            mbarrier.arrive(pipeline.drained.index(half))


@Kernel
@gluon.jit(do_not_specialize=["rows"])
def hopper_swiglu(
    x: Descriptor,
    gate_weight: Descriptor,
    up_weight: Descriptor,
    gate: Descriptor,
    up: Descriptor,
    hidden: gl.tensor,
    rows: gl.tensor,
    H: gl.constexpr,
    STEPS: gl.constexpr,
    ACROSS: gl.constexpr,
    BAND: gl.constexpr,
) -> None:
    """Write gate, up and hidden. A block has 128 columns of gate, and the same ones of up."""
    pipeline, operands = allocate_pipeline(gate_weight, COLUMNS, TILE), ((x,), (gate_weight, up_weight))
    gl.warp_specialize(
        [
            (_activate, (pipeline, (gate, up, hidden), rows, H, ACROSS, BAND)),
            (multiply, (pipeline, operands, rows, STEPS, ACROSS, BAND, UPPER)),
            (multiply, (pipeline, operands, rows, STEPS, ACROSS, BAND, LOWER)),
        ],
        [4, 4],
        [168, 184],
    )


@gluon.jit
def _corner(count: gl.tensor, rows: gl.tensor, ACROSS: gl.constexpr, BAND: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Return the row and column of this program's tile `count`. A block has eight, and none after the last exists."""
    top, across = locate(count // 8, rows, ACROSS, BAND)
    return top + (count >> 2 & 1) * TILE, across * COLUMNS + (count & 3) * TILE


@gluon.jit
def _load_pair(inputs: gl.tuple, corner: gl.tuple, rows: gl.tensor, H: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    first, at, exists = _tile(corner, rows, H)
    return gl.load(inputs[0] + first + at, exists), gl.load(inputs[1] + first + at, exists)


@gluon.jit
def _prefetch_pair(inputs: gl.tuple, corner: gl.tuple, rows: gl.tensor, H: gl.constexpr) -> None:
    """Ask L2 for a tile of each input."""
    row = corner[0] + gl.arange(0, TILE, gl.SliceLayout(1, _SECTORS))[:, None]
    column = corner[1] + 32 * gl.arange(0, 2, gl.SliceLayout(0, _SECTORS))[None, :]
    at = gl.minimum(row, rows - 1).to(gl.int64) * H + gl.minimum(column, H - 1)
    for n in gl.static_range(2):
        gl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [inputs[n] + at], gl.int32, False, 1
        )


@gluon.jit
def _differentiate(
    pipeline: Pipeline,
    inputs: gl.tuple,
    outputs: gl.tuple,
    rows: gl.tensor,
    H: gl.constexpr,
    ACROSS: gl.constexpr,
    BAND: gl.constexpr,
) -> None:
    """Write dgate, dup and hidden from each tile of dhidden. With shared memory full, gate and up load to registers."""
    dgate, dup, hidden = outputs
    next_gate, next_up = _load_pair(inputs, _corner(rows * 0, rows, ACROSS, BAND), rows, H)
    for count in range(8 * own_blocks(rows, ACROSS)):
        held_gate, held_up = next_gate, next_up
        next_gate, next_up = _load_pair(inputs, _corner(count + 1, rows, ACROSS, BAND), rows, H)
        _prefetch_pair(inputs, _corner(count + 3, rows, ACROSS, BAND), rows, H)
        half = count >> 2 & 1
        mbarrier.wait(pipeline.stored.index(half), count >> 3 & 1)
        result = pipeline.results.index(count & 7).load(COPY)
        sync_threads()
        mbarrier.arrive(pipeline.drained.index(half), pred=count & 3 == 3)
        first, at, exists = _tile(_corner(count, rows, ACROSS, BAND), rows, H)
        gate, up, dhidden = upcast(held_gate), upcast(held_up), upcast(result)
        s = _sigmoid(gate)
        opened = gate * s
        gl.store(dgate + first + at, rounded(dhidden * up * (s + opened * (1.0 - s))), exists)
        gl.store(dup + first + at, rounded(dhidden * opened), exists)
        gl.store(hidden + first + at, rounded(opened * up), exists)


@Kernel
@gluon.jit(do_not_specialize=["rows"])
def hopper_swiglu_gradients(
    dy: Descriptor,
    down_weight: Descriptor,
    gate: gl.tensor,
    up: gl.tensor,
    dgate: gl.tensor,
    dup: gl.tensor,
    hidden: gl.tensor,
    rows: gl.tensor,
    H: gl.constexpr,
    STEPS: gl.constexpr,
    ACROSS: gl.constexpr,
    BAND: gl.constexpr,
) -> None:
    """Write dgate, dup and hidden. A block is one of dhidden, which is never written."""
    pipeline, operands = allocate_pipeline(down_weight, TILE, COLUMNS), ((dy,), (down_weight,))
    gl.warp_specialize(
        [
            (_differentiate, (pipeline, (gate, up), (dgate, dup, hidden), rows, H, ACROSS, BAND)),
            (multiply, (pipeline, operands, rows, STEPS, ACROSS, BAND, UPPER)),
            (multiply, (pipeline, operands, rows, STEPS, ACROSS, BAND, LOWER)),
        ],
        [4, 4],
        [168, 184],
    )


def _band(*weights: Tensor) -> int:
    """Return how many blocks of rows share a pass over the weights. One is fastest if they stay in L2."""
    return 1 if sum(weight.nbytes for weight in weights) <= CACHED_BYTES else 16


def project(x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return (gate, up, hidden), for a call that `can_fuse`."""
    width = len(gate_weight)
    gate, up, hidden = (x.new_empty(len(x), width) for _ in range(3))
    launch(
        hopper_swiglu, [x], ceil_div(width, SIDE.value), x=tiles(aligned(x)),
        gate_weight=tiles(aligned(gate_weight), SIDE.value), up_weight=tiles(aligned(up_weight), SIDE.value),
        gate=tiles(gate), up=tiles(up), hidden=hidden, H=width, BAND=_band(gate_weight, up_weight),
    )  # fmt: skip
    return gate, up, hidden


def backward(dy: Tensor, down_weight: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return (dgate, dup, hidden)."""
    if not can_fuse(dy, width := gate.shape[1]):
        return triton.backward(dy, down_weight, gate, up)
    dgate, dup, hidden = (gate.new_empty(gate.shape) for _ in range(3))
    launch(
        hopper_swiglu_gradients, [dy], ceil_div(width, COLUMNS.value), dy=tiles(aligned(dy)),
        down_weight=tiles(aligned(down_weight), TILE.value, COLUMNS.value), gate=aligned(gate), up=aligned(up),
        dgate=dgate, dup=dup, hidden=hidden, H=width, BAND=_band(down_weight),
    )  # fmt: skip
    return dgate, dup, hidden
