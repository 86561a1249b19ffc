"""What the scan's kernels share: products, decays, and the layout of the per-chunk factors."""

import triton
import triton.language as tl

from twinops.fast.chunks import FACTORS_PER_TOKEN
from twinops.fast.kernels.layout import product, store_tile
from twinops.reference.gated_delta_rule import L2_NORM_EPS

# `factors` is [slots, HV, FACTORS, CHUNK]. rq and rk are the reciprocal L2 norms, or 1. Folding them in here lets the
# sequential kernels multiply by q and k as they are stored.
Q_IN = tl.constexpr(0)  # scale * gamma * rq
K_IN = tl.constexpr(1)  # gamma * rk
K_OUT = tl.constexpr(2)  # rho * beta * rk
DECAY = tl.constexpr(3)  # gamma of the chunk's last token, repeated
RQ = tl.constexpr(4)
RK = tl.constexpr(5)
FACTORS = tl.constexpr(FACTORS_PER_TOKEN)

_EPS = tl.constexpr(L2_NORM_EPS)


@triton.jit
def reciprocal_norm(x: tl.tensor) -> tl.tensor:
    """For each row of x, or for a vector."""
    wide = x.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, -1) + _EPS)


@triton.jit
def through_norm(dunit: tl.tensor, x: tl.tensor, reciprocal: tl.tensor) -> tl.tensor:
    """The gradient of each row of x, from that of x * reciprocal_norm(x)."""
    unit = x.to(tl.float32) * reciprocal[:, None]
    return (dunit - unit * tl.sum(dunit * unit, 1)[:, None]) * reciprocal[:, None]


@triton.jit
def load_gate(gate: tl.tensor, heads: tl.tensor, length: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    token = tl.arange(0, CHUNK)
    return tl.load(gate + token * heads, mask=token < length, other=0.0).to(tl.float32)


@triton.jit
def decays(g: tl.tensor, CHUNK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """(gamma, rho, gamma_last, Gamma) of a chunk whose padding has g = 0."""
    # exp(-128) is already 0 in fp32, and the floor keeps -inf out of the differences.
    g = tl.where(g < -128.0, -128.0, g).to(tl.float64)
    c, last = tl.cumsum(g, 0), tl.sum(g)
    # After a run of strong decay, fp32 cannot hold c well enough to subtract, so carry its remainder too.
    high = c.to(tl.float32)
    low = (c - high).to(tl.float32)
    gap = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
    token = tl.arange(0, CHUNK)
    between = tl.exp(tl.where(token[:, None] >= token[None, :], gap, float("-inf")))
    return tl.exp(high), tl.exp((last - c).to(tl.float32)), tl.exp(last.to(tl.float32)), between


@triton.jit
def load_square(squares: tl.tensor, block: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    token = tl.arange(0, CHUNK)
    return tl.load(squares + block * (CHUNK * CHUNK) + (token[:, None] * CHUNK + token[None, :]))


@triton.jit
def store_inverse(a_out: tl.tensor, block: tl.tensor, a: tl.tensor, CHUNK: tl.constexpr) -> None:
    """In bf16, A is a rounded square and its remainder: where keys repeat, its rows cancel, but their errors do not."""
    if a_out.dtype.element_ty == tl.float32:
        store_tile(a_out + block * (CHUNK * CHUNK), CHUNK, CHUNK, CHUNK, a)
    else:
        rounded = a.to(tl.bfloat16)
        store_tile(a_out + 2 * block * (CHUNK * CHUNK), CHUNK, CHUNK, CHUNK, rounded)
        store_tile(a_out + (2 * block + 1) * (CHUNK * CHUNK), CHUNK, CHUNK, CHUNK, a - rounded.to(tl.float32))


@triton.jit
def times_inverse(
    x: tl.tensor, a_in: tl.tensor, block: tl.tensor, TRANSPOSED: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    """x A, or x A^T."""
    DTYPE: tl.constexpr = a_in.dtype.element_ty
    PARTS: tl.constexpr = 1 if tl.float32 == DTYPE else 2
    result = tl.zeros(x.shape, tl.float32)
    for part in tl.static_range(PARTS):
        a = load_square(a_in, PARTS * block + part, CHUNK)
        result = product(x, tl.trans(a) if TRANSPOSED else a, result, DTYPE)
    return result


@triton.jit
def load_factor(factors: tl.tensor, block: tl.tensor, FACTOR: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    return tl.load(factors + (block * FACTORS + FACTOR) * CHUNK + tl.arange(0, CHUNK))


@triton.jit
def load_decay(factors: tl.tensor, block: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    return tl.load(factors + (block * FACTORS + DECAY) * CHUNK)
