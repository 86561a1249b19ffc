"""What the scan's kernels share: the layout of what `prepare_chunks` leaves for each chunk, and the L2 norm."""

import triton
import triton.language as tl

from twinops.fast.common.kernels import product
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
LOW = tl.constexpr(6)  # what that took: after a run of strong decay, HIGH alone is too coarse to subtract
FACTORS = tl.constexpr(FACTORS_PER_TOKEN)

# `triangles` is [slots, HV, parts, size]. In bf16, a third part holds what rounding took from A: where keys repeat,
# A's rows cancel, but their errors do not.
P = tl.constexpr(0)
A = tl.constexpr(1)
A_REST = tl.constexpr(2)

_EPS = tl.constexpr(L2_NORM_EPS)


@triton.jit
def reciprocal_root(squares: tl.tensor) -> tl.tensor:
    return tl.rsqrt(squares + _EPS)


@triton.jit
def reciprocal_norm(x: tl.tensor) -> tl.tensor:
    """For each row of x, or for a vector."""
    wide = x.to(tl.float32)
    return reciprocal_root(tl.sum(wide * wide, -1))


@triton.jit
def through_norm(d: tl.tensor, x: tl.tensor, reciprocal: tl.tensor) -> tl.tensor:
    """The gradient of each row of x, from `d`, which treats its reciprocal norm as a constant."""
    wide = x.to(tl.float32)
    return d - wide * (tl.sum(d * wide, 1) * reciprocal * reciprocal)[:, None]


@triton.jit
def load_gate(gate: tl.tensor, heads: tl.tensor, length: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    token = tl.arange(0, CHUNK)
    return tl.load(gate + token * heads, mask=token < length, other=0.0).to(tl.float32)


@triton.jit
def skip_chunks(
    triangles: tl.tensor, factors: tl.tensor, count: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Both addresses, `count` pairs of a slot and a head further on. The functions below read from there."""
    PARTS: tl.constexpr = 2 if triangles.dtype.element_ty == tl.float32 else 3
    return triangles + count * (PARTS * CHUNK * (CHUNK + 8) // 2), factors + count * (FACTORS * CHUNK)


@triton.jit
def load_factor(factors: tl.tensor, FACTOR: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    return tl.load(factors + (FACTOR * CHUNK + tl.arange(0, CHUNK)))


@triton.jit
def load_last(factors: tl.tensor, FACTOR: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    return tl.load(factors + ((FACTOR + 1) * CHUNK - 1))


@triton.jit
def decay_between(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    """Gamma."""
    token = tl.arange(0, high.shape[0])
    gap = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
    return tl.exp2(tl.where(token[:, None] >= token[None, :], gap, float("-inf")))


@triton.jit
def decay_to_end(factors: tl.tensor, high: tl.tensor, low: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """rho."""
    return tl.exp2((load_last(factors, HIGH, CHUNK) - high) + (load_last(factors, LOW, CHUNK) - low))


@triton.jit
def _triangle(triangles: tl.tensor, PART: tl.constexpr, CHUNK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """(addresses, mask). Each row is kept as far as the end of the run of 8 columns that holds its diagonal."""
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    width = (row // 8 + 1) * 8
    at = triangles + (width * (row // 8 * 4 + row % 8) + column)
    return at + PART * (CHUNK * (CHUNK + 8) // 2), column < width


@triton.jit
def load_triangle(triangles: tl.tensor, PART: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    at, kept = _triangle(triangles, PART, CHUNK)
    return tl.load(at, mask=kept, other=0.0)


@triton.jit
def store_triangle(triangles: tl.tensor, PART: tl.constexpr, square: tl.tensor) -> None:
    at, kept = _triangle(triangles, PART, square.shape[0])
    tl.store(at, square.to(triangles.dtype.element_ty), mask=kept)


@triton.jit
def times_inverse(x: tl.tensor, triangles: tl.tensor, TRANSPOSED: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """x A, or x A^T."""
    DTYPE: tl.constexpr = triangles.dtype.element_ty
    a = load_triangle(triangles, A, CHUNK)
    result = product(x, tl.trans(a) if TRANSPOSED else a, None, DTYPE)
    if tl.float32 != DTYPE:
        rest = load_triangle(triangles, A_REST, CHUNK)
        result = product(x, tl.trans(rest) if TRANSPOSED else rest, result, DTYPE)
    return result
