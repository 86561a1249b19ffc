"""What the scan's kernels share, and the kernel for all that does not depend on the state. For each chunk and head:

    high + low = c log2(e)           gamma = 2^high           rho = exp(c_last - c)
    rq, rk     = the reciprocal L2 norms of the rows of q and k, or 1
    decay_beta = Gamma (beta rk)     which scales columns
    P          = (scale rq) (q k^T * decay_beta)
    A          = (I + lower)^-1      lower = strict_lower(rk (k k^T * decay_beta))

Matrices whose rows are tokens move by TMA on Hopper, and otherwise through pointers. TMA needs no address, mask or
register for each element, and those are half of a scan's instructions otherwise.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged, to_ragged_indices

from twinops.fast.common.kernels import LOG2_E, chunk_span, load_tile, matmul, store_tile, zero_padding
from twinops.fast.common.launching import Kernel, by_geometry
from twinops.fast.delta_rule._chunks import FACTORS_PER_TOKEN
from twinops.reference.gated_delta_rule import L2_NORM_EPS

# `factors` is [slots, HV, FACTORS, CHUNK]. rq and rk are the reciprocal L2 norms, or 1. Folding them in here lets the
# other kernels multiply by q and k as they are stored.
Q_IN = tl.constexpr(0)  # scale * gamma * rq
K_IN = tl.constexpr(1)  # gamma * rk
K_OUT = tl.constexpr(2)  # rho * beta * rk
RQ = tl.constexpr(3)
RK = tl.constexpr(4)
HIGH = tl.constexpr(5)  # c in base 2, rounded to fp32
LOW = tl.constexpr(6)  # the rounding error: after a run of strong decay, HIGH alone is too coarse to subtract
BETA = tl.constexpr(7)
FACTORS = tl.constexpr(FACTORS_PER_TOKEN)

# `triangles` is [slots, HV, parts, size]. In bf16, a third part holds A's rounding error: where keys repeat,
# A's rows cancel, but their errors do not.
P = tl.constexpr(0)
A = tl.constexpr(1)
A_RESIDUAL = tl.constexpr(2)

L2_EPS = tl.constexpr(L2_NORM_EPS)


@triton.jit
def reciprocal_root(squares: tl.tensor) -> tl.tensor:
    return tl.rsqrt(squares + L2_EPS)


@triton.jit
def reciprocal_norm(x: tl.tensor) -> tl.tensor:
    """Return the reciprocal L2 norm of each row of x, or of a vector."""
    x32 = x.to(tl.float32)
    return reciprocal_root(tl.sum(x32 * x32, -1))


@triton.jit
def l2norm_backward(d: tl.tensor, x: tl.tensor, reciprocal: tl.tensor) -> tl.tensor:
    """Return the gradient of each row of x, given `d`, which treats its reciprocal norm as a constant."""
    x32 = x.to(tl.float32)
    return d - x32 * (tl.sum(d * x32, 1) * reciprocal * reciprocal)[:, None]


@triton.jit
def load_gate(gate: tl.tensor, heads: tl.tensor, length: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    token = tl.arange(0, CHUNK)
    return tl.load(gate + token * heads, mask=token < length, other=0.0).to(tl.float32)


@triton.jit
def skip_chunks(
    triangles: tl.tensor, factors: tl.tensor, count: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Advance both pointers by `count` (slot, head) pairs. The loads below read from there."""
    PARTS: tl.constexpr = 2 if triangles.dtype.element_ty == tl.float32 else 3
    return triangles + count * (PARTS * CHUNK * (CHUNK + 8) // 2), factors + count * (FACTORS * CHUNK)


@triton.jit
def load_factor(factors: tl.tensor, FACTOR: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    return tl.load(factors + (FACTOR * CHUNK + tl.arange(0, CHUNK)))


@triton.jit
def load_last(factors: tl.tensor, FACTOR: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    return tl.load(factors + ((FACTOR + 1) * CHUNK - 1))


@triton.jit
def decay_mask(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    """Return Gamma, the decay from token j to token i of a chunk."""
    token = tl.arange(0, high.shape[0])
    gap = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
    return tl.exp2(tl.where(token[:, None] >= token[None, :], gap, float("-inf")))


@triton.jit
def decay_to_end(factors: tl.tensor, high: tl.tensor, low: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """Return rho, the decay from each token to the chunk's end."""
    return tl.exp2((load_last(factors, HIGH, CHUNK) - high) + (load_last(factors, LOW, CHUNK) - low))


@triton.jit
def _triangle(triangles: tl.tensor, PART: tl.constexpr, CHUNK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the pointers and mask of a packed triangle. Each row is stored up to a multiple of 8 columns."""
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    width = (row // 8 + 1) * 8
    at = triangles + (width * (row // 8 * 4 + row % 8) + column)
    return at + PART * (CHUNK * (CHUNK + 8) // 2), column < width


@triton.jit
def load_triangle(triangles: tl.tensor, PART: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    at, is_stored = _triangle(triangles, PART, CHUNK)
    return tl.load(at, mask=is_stored, other=0.0)


@triton.jit
def store_triangle(triangles: tl.tensor, PART: tl.constexpr, matrix: tl.tensor) -> None:
    at, is_stored = _triangle(triangles, PART, matrix.shape[0])
    tl.store(at, matrix.to(triangles.dtype.element_ty), mask=is_stored)


@triton.jit
def times_inverse(x: tl.tensor, triangles: tl.tensor, TRANSPOSED: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """Return x A, or x A^T."""
    DTYPE: tl.constexpr = triangles.dtype.element_ty
    a = load_triangle(triangles, A, CHUNK)
    result = matmul(x, tl.trans(a) if TRANSPOSED else a, None, DTYPE)
    if tl.float32 != DTYPE:
        residual = load_triangle(triangles, A_RESIDUAL, CHUNK)
        result = matmul(x, tl.trans(residual) if TRANSPOSED else residual, result, DTYPE)
    return result


_ragged_descriptor = by_geometry(create_ragged_descriptor)


def tile_source(matrix: Tensor, rows: int, columns: int, tma: bool) -> Any:
    """Return a matrix as kernels take it: a TMA descriptor, or else (pointer, row stride).

    A descriptor is for one shape of tile, and cannot end a tile early along a row.
    """
    return _ragged_descriptor(matrix, (rows, columns)) if tma else (matrix, matrix.stride(0))


@triton.jit
def load_rows(
    matrix: tl.tensor_descriptor | tl.tuple,
    row: tl.tensor,
    rows: tl.tensor,
    column: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Load [ROWS, COLUMNS] from a 64-bit `row` and `column`, with zeros beyond `rows` and `columns`."""
    if isinstance(matrix, tl.tensor_descriptor):
        tile = load_ragged(matrix, row.to(tl.int32), rows, [0, column])
    else:
        tile = load_tile(matrix[0] + row * matrix[1] + column, matrix[1], rows, columns, ROWS, COLUMNS)
    return tile


@triton.jit
def store_rows(
    matrix: tl.tensor_descriptor | tl.tuple,
    row: tl.tensor,
    rows: tl.tensor,
    column: tl.tensor,
    columns: tl.tensor,
    tile: tl.tensor,
) -> None:
    if isinstance(matrix, tl.tensor_descriptor):
        # Triton's interpreter cannot run `store_ragged`. A negative row is an illegal instruction, even with no rows.
        wrap, end, first = to_ragged_indices(tl.maximum(row.to(tl.int32), 0), rows, 0)
        matrix.store([wrap, end, first, column], tile.to(matrix.dtype).reshape(matrix.block_shape))
    else:
        store_tile(matrix[0] + row * matrix[1] + column, matrix[1], rows, columns, tile)


@triton.jit
def _invert(lower: tl.tensor, DTYPE: tl.constexpr, PRECISION: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """Return (I + lower)^-1, by doubling diagonal blocks: [[X, 0], [L, Y]]^-1 = [[X^-1, 0], [-Y^-1 L X^-1, Y^-1]].

    Every intermediate is the inverse of a block, so nothing grows as the powers of `lower` do on repeated keys.
    """
    token = tl.arange(0, CHUNK)
    # The highest bit in which row and column differ is the size of the blocks that their element joins.
    apart = token[:, None] ^ token[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    joining = (-lower).to(DTYPE)
    for level in tl.static_range(1, 6):
        if (1 << level) < CHUNK:
            rounded = inverse.to(DTYPE)
            joins = (token[:, None] >> level) ^ 1 == token[None, :] >> level
            left = tl.where(joins, tl.dot(rounded, joining, input_precision=PRECISION), 0.0)
            inverse = tl.dot(left.to(DTYPE), rounded, inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def store_inverse(triangles: tl.tensor, lower: tl.tensor, L2NORM: tl.constexpr) -> None:
    """Write A, and in bf16 its rounding error."""
    DTYPE: tl.constexpr = triangles.dtype.element_ty
    # Unit keys keep A near 1, so fp16 has the range for it, and three bits more than bf16.
    OPERANDS: tl.constexpr = tl.float16 if L2NORM and tl.float32 != DTYPE else tl.float32
    a = _invert(lower, OPERANDS, "tf32x3" if tl.float32 == DTYPE else "tf32", lower.shape[0])
    store_triangle(triangles, A, a)
    if tl.float32 != DTYPE:
        store_triangle(triangles, A_RESIDUAL, a - a.to(DTYPE).to(tl.float32))


@triton.jit
def _diagonal(matrix: tl.tensor) -> tl.tensor:
    token = tl.arange(0, matrix.shape[0])
    return tl.sum(tl.where(token[:, None] == token[None, :], matrix, 0.0), 1)


@Kernel
@triton.jit(do_not_specialize=["sequences", "tokens", "heads", "group"])
def prepare_chunks(
    q_in: tl.tensor,
    k_in: tl.tensor,
    g_in: tl.tensor,
    beta_in: tl.tensor,
    cu_seqlens: tl.tensor,
    triangles: tl.tensor,
    factors: tl.tensor,
    o: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    scale: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    L2NORM: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Write P, A and the factors, one program a chunk and head. Tokens in no segment get their zeros in o."""
    DTYPE: tl.constexpr = triangles.dtype.element_ty
    slot, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    triangles, factors = skip_chunks(triangles, factors, tl.program_id(0).to(tl.int64), CHUNK)
    start, length = chunk_span(cu_seqlens, slot, sequences, tokens, CHUNK)
    if cu_seqlens is not None:
        zero_padding(o, cu_seqlens, slot, head, heads, sequences, tokens, V, CHUNK)
    if length <= 0:
        return

    g = load_gate(g_in + start * heads + head, heads, length, CHUNK)
    beta = load_gate(beta_in + start * heads + head, heads, length, CHUNK)
    q = load_tile(q_in + start * q_stride + head // group * K, q_stride, length, K, CHUNK, BLOCK_K)
    k = load_tile(k_in + start * k_stride + head // group * K, k_stride, length, K, CHUNK, BLOCK_K)
    # exp(-128) is already 0 in fp32, and the floor keeps -inf out of the differences.
    g = tl.where(g < -128.0, -128.0, g).to(tl.float64) * tl.full((), LOG2_E, tl.float64)
    c = tl.cumsum(g, 0)
    high = c.to(tl.float32)
    token = tl.arange(0, CHUNK)
    factor = factors + token
    tl.store(factor + HIGH * CHUNK, high)
    tl.store(factor + LOW * CHUNK, (c - high).to(tl.float32))
    # Read back, they come in the layout of the matmuls. Otherwise Gamma would need a layout conversion.
    tl.debug_barrier()
    high, low = load_factor(factors, HIGH, CHUNK), load_factor(factors, LOW, CHUNK)
    gamma, rho = tl.exp2(high), decay_to_end(factors, high, low, CHUNK)

    qk, kk = matmul(q, tl.trans(k), None, DTYPE), matmul(k, tl.trans(k), None, DTYPE)
    if L2NORM:
        rq, rk = reciprocal_root(_diagonal(matmul(q, tl.trans(q), None, DTYPE))), reciprocal_root(_diagonal(kk))
    else:
        rq = tl.full((CHUNK,), 1.0, tl.float32)
        rk = rq

    tl.store(factor + Q_IN * CHUNK, scale * gamma * rq)
    tl.store(factor + K_IN * CHUNK, gamma * rk)
    tl.store(factor + K_OUT * CHUNK, rho * beta * rk)
    tl.store(factor + RQ * CHUNK, rq)
    tl.store(factor + RK * CHUNK, rk)
    tl.store(factor + BETA * CHUNK, beta)

    decay_beta = decay_mask(high, low) * (beta * rk)[None, :]
    store_triangle(triangles, P, qk * decay_beta * (scale * rq)[:, None])
    lower = tl.where(token[:, None] > token[None, :], kk * decay_beta * rk[:, None], 0.0)
    store_inverse(triangles, lower, L2NORM)
