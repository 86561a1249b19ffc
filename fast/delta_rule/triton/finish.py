"""The last step for dQ or dK, where no program of `chunk_gradients` saw all of it."""

import triton
import triton.language as tl

from twinops.fast.common.kernels import load_tile, store_tile
from twinops.fast.common.launching import Kernel
from twinops.fast.delta_rule.triton.chunk import reciprocal_norm, through_norm


@Kernel
@triton.jit(do_not_specialize=["rows", "key_heads", "group"])
def join_gradients(
    partial: tl.tensor,
    x_in: tl.tensor,
    dx_out: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    key_heads: tl.tensor,
    group: tl.tensor,
    NORMALISE: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Sum a group's value heads, then undo the L2 norm."""
    start, head = (tl.program_id(0) // key_heads).to(tl.int64) * ROWS, tl.program_id(0) % key_heads
    count = tl.minimum(rows - start, ROWS).to(tl.int32)
    at = start * key_heads + head
    dx = tl.zeros((ROWS, KEYS), tl.float32)
    for member in range(group):
        dx += load_tile(partial + (at * group + member) * K, key_heads * group * K, count, K, ROWS, KEYS)
    if NORMALISE:
        x = load_tile(x_in + start * x_stride + head * K, x_stride, count, K, ROWS, KEYS)
        # A token in no segment has no gradient, whatever its x holds.
        x = tl.where(tl.sum(tl.abs(dx), 1)[:, None] == 0.0, 0.0, x.to(tl.float32))
        dx = through_norm(dx, x, reciprocal_norm(x))
    store_tile(dx_out + at * K, key_heads * K, count, K, dx)
