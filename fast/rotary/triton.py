"""Rotary embedding. A row is one head of one token; each of its PAIRS pairs (a, b) becomes, in fp32,

    (a cos - b sin, b cos + a sin)

and the channels after them are copied. The backward is the same kernel with sin negated.
"""

import triton
import triton.language as tl
from torch import Tensor

from twinops.fast.common.configs import for_device
from twinops.fast.common.launching import Kernel, aligned, as_rows, ceil_div, next_power_of_2
from twinops.fast.rotary.configs import TABLE


@Kernel
@triton.jit(do_not_specialize=["rows", "table_rows"])
def _rotate(
    x: tl.tensor,
    cos_table: tl.tensor,
    sin_table: tl.tensor,
    y: tl.tensor,
    token_stride: tl.tensor,
    rows: tl.tensor,
    table_rows: tl.tensor,
    sign: tl.tensor,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    PAIR_BLOCK: tl.constexpr,
    REST_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token = row // HEADS
    x += token * token_stride + (row - token * HEADS) * WIDTH
    y += row * WIDTH
    pair = tl.arange(0, PAIR_BLOCK)[None, :]
    is_pair = (row < rows) & (pair < PAIRS)
    angle = (token.to(tl.uint32) % table_rows.to(tl.uint32)).to(tl.int64) * PAIRS + pair
    cos = tl.load(cos_table + angle, mask=is_pair).to(tl.float32)
    sin = tl.load(sin_table + angle, mask=is_pair).to(tl.float32) * sign
    if INTERLEAVED:
        channel = tl.arange(0, 2 * PAIR_BLOCK)[None, :]
        is_rotated = (row < rows) & (channel < 2 * PAIRS)
        a, b = tl.split(tl.reshape(tl.load(x + channel, mask=is_rotated).to(tl.float32), (ROWS, PAIR_BLOCK, 2)))
        rotated = tl.reshape(tl.join(a * cos - b * sin, b * cos + a * sin), (ROWS, 2 * PAIR_BLOCK))
        tl.store(y + channel, rotated.to(y.dtype.element_ty), mask=is_rotated)
    else:
        a = tl.load(x + pair, mask=is_pair).to(tl.float32)
        b = tl.load(x + PAIRS + pair, mask=is_pair).to(tl.float32)
        tl.store(y + pair, (a * cos - b * sin).to(y.dtype.element_ty), mask=is_pair)
        tl.store(y + PAIRS + pair, (b * cos + a * sin).to(y.dtype.element_ty), mask=is_pair)
    if WIDTH > 2 * PAIRS:
        rest = 2 * PAIRS + tl.arange(0, REST_BLOCK)[None, :]
        is_rest = (row < rows) & (rest < WIDTH)
        tl.store(y + rest, tl.load(x + rest, mask=is_rest), mask=is_rest)


def forward(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, sign: float) -> Tensor:
    batch, tokens, heads, width = x.shape
    pairs, rows = cos.shape[-1], batch * tokens * heads
    tile = for_device(TABLE, x.device)
    tile_rows = max(1, tile.rows * tile.columns // next_power_of_2(width))
    y, by_token = x.new_empty(*x.shape), as_rows(x, 2)
    _rotate[(ceil_div(rows, tile_rows),)](
        by_token, aligned(cos), aligned(sin), y, token_stride=by_token.stride(0), rows=rows,
        table_rows=cos.numel() // pairs, sign=sign, INTERLEAVED=interleaved, HEADS=heads, WIDTH=width, PAIRS=pairs,
        ROWS=tile_rows, PAIR_BLOCK=next_power_of_2(pairs), REST_BLOCK=next_power_of_2(width - 2 * pairs),
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return y
