"""The sum of each block's tokens, in fp32. With a gate, x is dO:

sums = sum(dO * gate)        dgate = dO * coarse
"""

import triton
import triton.language as tl

from twinops.fast.common.launching import Kernel
from twinops.fast.sparse_attention.triton.rows import block_vector, gather, head_of, scatter


@Kernel
@triton.jit(do_not_specialize=["heads", "blocks"])
def sum_blocks(
    x: tl.tuple,
    gate: tl.tuple,
    coarse: tl.tensor,
    slots: tl.tuple,
    sums: tl.tensor,
    dgate: tl.tuple,
    heads: tl.tensor,
    blocks: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    # Heads change fastest, as they do in memory.
    place = tl.program_id(0).to(tl.int64)
    sample, block, head = place // heads // blocks, place // heads % blocks, place % heads
    own = (sample * heads + head) * blocks + block
    total = tl.zeros((ROWS, WIDTH), tl.float32)
    for first in range(0, SLOTS, ROWS):
        token = tl.load(slots[0] + sample * slots[1] + block * SLOTS + first + tl.arange(0, ROWS))
        tile = gather(head_of(x, sample, head), x[2], token, D, WIDTH, True).to(tl.float32)
        if gate is not None:
            scatter(head_of(dgate, sample, head), dgate[2], token, tile * block_vector(coarse, own, D, WIDTH), D)
            tile *= gather(head_of(gate, sample, head), gate[2], token, D, WIDTH, True).to(tl.float32)
        total += tile
    column = tl.arange(0, WIDTH)
    tl.store(sums + own * D + column, tl.sum(total, 0), mask=column < D)
