"""Finding a program's place, and reading and writing the rows of its tokens.

A strided tensor reaches a kernel as the tuple of its address and its first three strides.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from twinops.fast.common.kernels import dense


def with_strides(x: Tensor) -> tuple:
    """An axis of size 1 gets a stride of 0, and so broadcasts."""
    return x, *(0 if size == 1 else stride for size, stride in zip(x.shape[:3], x.stride(), strict=False))


def by_token(x: Tensor) -> tuple:
    """x [B, T, H, D]. It is copied if its layout would select another build of a kernel than a contiguous one's."""
    aligned = all(number % 16 == 0 for number in (*with_strides(x)[1:], x.shape[3], x.data_ptr()))
    near = x.shape[1] * x.stride(1) < 2**36 and x.shape[2] * x.stride(2) < 2**31
    return with_strides(x if aligned and near and x.stride(3) == 1 else dense(x))


def in_boxes(strided: tuple, box: Sequence[int], strides: Sequence[int]) -> TensorDescriptor:
    """For the copy engine: [sample, a box's frame, its row, token, channel]. `strides` are the grid's, in tokens."""
    x, sample, token, head = strided
    shape = [x.shape[0], *box[:2], x.shape[1], (x.shape[2] - 1) * head + x.shape[3]]
    return TensorDescriptor(x, shape, [sample, *(n * token for n in strides), token, 1], [1, *box, x.shape[3]])


@triton.jit
def locate(order: tl.tensor, heads: tl.tensor, blocks: tl.tensor, PARTS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's sample, head, block and part of it. With no order, the last go first, since text takes longest."""
    if order is None:
        place = tl.num_programs(0) - 1 - tl.program_id(0)
    else:
        place = tl.load(order + tl.program_id(0) // PARTS).to(tl.int32) * PARTS + tl.program_id(0) % PARTS
    pair = place // PARTS // blocks
    return (pair // heads).to(tl.int64), (pair % heads).to(tl.int64), place // PARTS % blocks, place % PARTS


@triton.jit
def head_of(x: tl.tuple, sample: tl.tensor, head: tl.tensor) -> tl.tensor:
    return x[0] + sample * x[1] + head * x[3]


@triton.jit
def gather(
    base: tl.tensor, stride: tl.tensor, token: tl.tensor, D: tl.constexpr, WIDTH: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tensor:
    """[tokens, WIDTH], with zeros for an empty slot and beyond column D."""
    column = tl.arange(0, WIDTH)[None, :]
    if D % 16 == 0:  # counted in runs of 16, an offset fits in 32 bits, which saves three instructions a load
        at = (base + column) + (token * (stride // 16)).to(tl.uint32).to(tl.int64)[:, None] * 16
    else:
        at = (base + column) + token.to(tl.int64)[:, None] * stride
    if D < WIDTH:
        tile = tl.load(at, mask=(token[:, None] >= 0) & (column < D), other=0.0)
    elif RAGGED:
        tile = tl.load(at, mask=token[:, None] >= 0, other=0.0)
    else:
        tile = tl.load(at)
    return tile


@triton.jit
def in_registers(tile: tl.tensor) -> tl.tensor:
    """The same tile, as the result of a product. Triton keeps such an operand in registers, not in shared memory."""
    nothing = tl.zeros((tile.shape[0], 16), tile.dtype), tl.zeros((16, tile.shape[1]), tile.dtype)
    return tl.dot(*nothing, tile.to(tl.float32)).to(tile.dtype)


@triton.jit
def scatter(base: tl.tensor, stride: tl.tensor, token: tl.tensor, tile: tl.tensor, D: tl.constexpr) -> None:
    column = tl.arange(0, tile.shape[1])[None, :]
    at = base + token.to(tl.int64)[:, None] * stride + column
    tl.store(at, tile.to(base.dtype.element_ty), mask=(token[:, None] >= 0) & (column < D))


@triton.jit
def block_vector(vectors: tl.tensor, block: tl.tensor, D: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """[1, WIDTH] from [B * H * blocks, D]."""
    column = tl.arange(0, WIDTH)[None, :]
    return tl.load(vectors + block * D + column, mask=column < D, other=0.0)


@triton.jit
def gated_coarse(
    gate: tl.tuple,
    coarse: tl.tensor,
    sample: tl.tensor,
    head: tl.tensor,
    block: tl.tensor,
    token: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    added = block_vector(coarse, block, D, WIDTH)
    if gate is not None:
        added *= gather(head_of(gate, sample, head), gate[2], token, D, WIDTH, True).to(tl.float32)
    return added
