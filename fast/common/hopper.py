"""What Gluon kernels for Hopper share: tiles of 64 by 64, asynchronous matmuls on them, TMA, and barriers.

A warpgroup is four warps, and the layouts here are for one. A tile in registers has the layout of a matmul's result.
The names that differ between versions of Triton are bound here, and nowhere else.
"""

from typing import Any, TypeAlias

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from twinops.fast.common.launching import by_geometry


def _newest(module: Any, *names: str) -> Any:
    return next(getattr(module, name) for name in names if hasattr(module, name))


class _RaggedLayout(gl.NVMMASharedLayout):
    """A shared-memory layout whose repr is computed once, since Triton calls it at every launch to find the build."""

    _text = repr(gl.NVMMASharedLayout(128, 16, rank=4))

    def __repr__(self) -> str:
        return self._text


sync_threads = _newest(gl, "barrier", "thread_barrier")
async_load = _newest(async_copy, "async_load", "async_copy_global_to_shared")
tma_load = _newest(tma, "async_load", "async_copy_global_to_shared")
tma_store = _newest(tma, "async_store", "async_copy_shared_to_global")

Shared: TypeAlias = gl.shared_memory_descriptor
Descriptor: TypeAlias = tma.tensor_descriptor

TILE = gl.constexpr(64)
TILE_BYTES = gl.constexpr(64 * 64 * 2)
THREADS = gl.constexpr(128)
HAND_OVER = gl.constexpr(1 + THREADS.value)  # the arrivals of one `hand_over`
MMA = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
LEFT = gl.constexpr(gl.DotOperandLayout(0, MMA.value, 2))
ROWS = gl.constexpr(gl.SliceLayout(1, MMA.value))  # a number for each row of a tile
COLUMNS = gl.constexpr(gl.SliceLayout(0, MMA.value))
COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # 16 bytes a thread
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_SWIZZLED_FP32 = gl.constexpr(gl.NVMMASharedLayout(128, 32))
_RAGGED = _RaggedLayout(128, 16, rank=4)
_FAR = gl.constexpr(2**30)


@by_geometry
def ragged_tiles(matrix: Tensor, rows: int = TILE.value, columns: int = TILE.value) -> TensorDescriptor:
    """Return a descriptor of a bf16 matrix's tiles, each of which can end after any row.

    Two more axes slide the descriptor's last row to the tile's: 2^30 steps along the first wrap around 2^64 bytes.
    """
    stride, far = matrix.stride(0), _FAR.value
    shape, strides = [2 * far - 2**16, 2 * far - 2**16, far, matrix.shape[1]], [2**34 - stride, stride, stride, 1]
    return TensorDescriptor(matrix, shape, strides, [1, 1, rows, columns], _RAGGED)


@gluon.jit
def _place(row: gl.tensor, rows: gl.tensor, column: gl.tensor) -> list[gl.tensor]:
    return [_FAR, (row + rows).to(gl.int32), _FAR - rows, column]


@gluon.jit
def fetch(matrix: Descriptor, row: gl.tensor, rows: gl.tensor, column: gl.tensor, tile: Shared, full: Shared) -> None:
    """Start loading a tile, with zeros beyond `rows`. The barrier `full` must expect its bytes."""
    tma_load(matrix, _place(row, rows, column), full, tile.reshape([1, 1, tile.shape[0], tile.shape[1]]))


@gluon.jit
def fetch_pair(
    matrix: Descriptor, row: gl.tensor, rows: gl.tensor, column: gl.tensor, tiles: gl.tuple, full: Shared
) -> None:
    for half in gl.static_range(2):
        fetch(matrix, row, rows, column + half * TILE, tiles[half], full)


@gluon.jit
def send(matrix: Descriptor, row: gl.tensor, rows: gl.tensor, column: gl.tensor, tile: Shared) -> None:
    """Start storing the first `rows` of a published tile. It is in use until `finish_sending`."""
    tma_store(matrix, _place(row, rows, column), tile.reshape([1, 1, TILE, TILE]))


@gluon.jit
def send_pair(matrix: Descriptor, row: gl.tensor, rows: gl.tensor, column: gl.tensor, tiles: gl.tuple) -> None:
    for half in gl.static_range(2):
        send(matrix, row, rows, column + half * TILE, tiles[half])


@gluon.jit
def finish_sending() -> None:
    tma.store_wait(0)
    sync_threads()


@gluon.jit
def allocate_tiles(COUNT: gl.constexpr, DTYPE: gl.constexpr = gl.bfloat16) -> Shared:
    return gl.allocate_shared_memory(DTYPE, [COUNT, TILE, TILE], _SWIZZLED)


@gluon.jit
def allocate_matrix(ROWS: gl.constexpr, COLUMNS: gl.constexpr, DTYPE: gl.constexpr = gl.bfloat16) -> Shared:
    return gl.allocate_shared_memory(DTYPE, [ROWS, COLUMNS], _SWIZZLED_FP32 if gl.float32 == DTYPE else _SWIZZLED)


@gluon.jit
def allocate_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Shared:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def pair(tiles: Shared, index: gl.tensor) -> tuple[Shared, Shared]:
    """Return the left and right tiles of the matrix of 128 columns at `index`."""
    return tiles.index(2 * index), tiles.index(2 * index + 1)


@gluon.jit
def publish() -> None:
    """Let matmuls and TMA see what this warpgroup has written to shared memory."""
    fence_async_shared()
    sync_threads()


@gluon.jit
def arrive(barrier: Shared) -> None:
    """Arrive once, when all of this warpgroup has come this far."""
    sync_threads()
    mbarrier.arrive(barrier)


@gluon.jit
def hand_over(barrier: Shared) -> None:
    """Arrive at a barrier, once this warpgroup's threads are in sync.

    The first thread's arrival orders the accesses of them all. racecheck can miss that, so here each also arrives.
    """
    mbarrier.arrive(barrier)
    async_copy.mbarrier_arrive(barrier, increment_count=False)


@gluon.jit
def transposed(tile: Shared) -> Shared:
    return tile.permute([1, 0])


@gluon.jit
def rounded(x: gl.tensor, DTYPE: gl.constexpr = gl.bfloat16) -> gl.tensor:
    """Round fp32 to 16 bits, two numbers an instruction. `to` can take three."""
    if gl.bfloat16 == DTYPE:
        result = gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], gl.bfloat16, True, 2)
    else:
        result = gl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [x], gl.float16, True, 2)
    return result


@gluon.jit
def upcast(x: gl.tensor) -> gl.tensor:
    """Return bf16 in fp32, at one instruction a number."""
    return gl.inline_asm_elementwise(
        "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;", "=&r,=r,r", [x], gl.float32, True, 2
    )


@gluon.jit
def multiply_add(a: gl.tensor, b: gl.tensor, c: gl.tensor = None) -> gl.tensor:
    """Return a * b + c in bf16, two numbers an instruction."""
    if c is None:
        result = gl.inline_asm_elementwise("mul.rn.bf16x2 $0, $1, $2;", "=r,r,r", [a, b], gl.bfloat16, True, 2)
    else:
        result = gl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], gl.bfloat16, True, 2)
    return result


@gluon.jit
def operand(x: gl.tensor) -> gl.tensor:
    """Return a tile in registers as the left side of `matmul`. fp32 is rounded to bf16."""
    return gl.convert_layout(rounded(x) if x.dtype == gl.float32 else x, LEFT, assert_trivial=True)


@gluon.jit
def matmul(a: gl.base_value, b: Shared, acc: gl.base_value = None) -> gl.base_value:
    """Start acc + a @ b. `warpgroup_mma_wait` gives the result."""
    if acc is None:
        started = warpgroup_mma(a, b, gl.zeros([TILE, TILE], gl.float32, MMA), use_acc=False, is_async=True)
    else:
        started = warpgroup_mma(a, b, acc, is_async=True)
    return started


@gluon.jit
def inner_products(a: gl.tuple, b: gl.tuple) -> gl.base_value:
    """Start a @ b^T for two pairs, as two matmuls."""
    return matmul(a[1], transposed(b[1]), matmul(a[0], transposed(b[0])))


@gluon.jit
def positions(LAYOUT: gl.constexpr = MMA) -> tuple[gl.tensor, gl.tensor]:
    """Return each element's row and column, to be broadcast."""
    return gl.arange(0, TILE, gl.SliceLayout(1, LAYOUT))[:, None], gl.arange(0, TILE, gl.SliceLayout(0, LAYOUT))[
        None, :
    ]


@gluon.jit
def diagonal_sides(zero: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Return i and j that compare as each element's row and column do. Given a `hidden_zero`, they take 2 registers.

    A thread's columns are its own bits 1 and 2, plus constants.
    """
    row, column = positions()
    return row + zero - (column & 6), column & 57


@gluon.jit
def hidden_zero(counter: gl.tensor, USE: gl.constexpr) -> gl.tensor:
    """Return 0, made from a loop's counter below 2^25 in a way that no compiler sees through. `USE` is 0 to 6.

    Add it to the index of a tile that a loop multiplies by. A matmul takes up to 16 registers of descriptors, which are
    otherwise all computed before the loop and kept. For the same reason, uses far apart take different numbers.
    """
    return gl.inline_asm_elementwise("shr.u32 $0, $1, $2;", "=r,r,r", [counter, 25 + USE], gl.int32, False, 1)


@gluon.jit
def invalidate_barriers(barriers: Shared, COUNT: gl.constexpr) -> None:
    """End the life of barriers that every thread has passed, in a kernel that does not end in `warp_specialize`.

    The compiler gives a barrier's memory to other data after its last use. The GPU can corrupt them if it is valid.
    """
    for index in gl.static_range(COUNT):
        mbarrier.invalidate(barriers.index(index))
