"""O, rest and the summary, by a running softmax. An empty slot gets a peak of inf, which makes its P zero.

dQ and delta for a block of queries, and then dK and dV for a block of keys.

P and dS enter their products in bf16 for bf16 inputs, and in fp32 otherwise: among many keys, they underflow in fp16.

The sum of each block's tokens, in fp32. With a gate, x is dO:

sums = sum(dO * gate)        dgate = dO * coarse

The mask of each row's highest scores, with no sort: a threshold is found a bit at a time.
"""

import triton
import triton.language as tl

from twinops.fast.common.kernels import LOG2_E, product
from twinops.fast.common.launching import Kernel
from twinops.fast.sparse_attention.triton.indexing import (
    block_vector,
    box_pattern,
    fetch,
    gated_coarse,
    gather,
    head_of,
    in_registers,
    list_of,
    locate,
    scatter,
    start_walk,
    take_step,
)

# Finite, so that a step whose slots are all empty gives exp2(-inf), and not exp2(inf - inf).
_LOWEST = tl.constexpr(-3.0e38)


@Kernel
@triton.jit(do_not_specialize=["heads", "query_blocks", "key_blocks"])
def attend(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    query_slots: tl.tuple,
    key_slots: tl.tuple,
    lists: tl.tuple,
    k_boxes: tl.tensor_descriptor,
    v_boxes: tl.tensor_descriptor,
    gate: tl.tuple,
    coarse: tl.tensor,
    o: tl.tuple,
    rest: tl.tuple,
    peaks: tl.tensor,
    log_sums: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    query_blocks: tl.tensor,
    key_blocks: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PIECE: tl.constexpr,
    RAGGED: tl.constexpr,
    BOX: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = q[0].dtype.element_ty
    sample, head, block, part = locate(None, heads, query_blocks, SLOTS // ROWS)
    own, slot = (sample * heads + head) * query_blocks + block, part * ROWS + tl.arange(0, ROWS)
    query = tl.load(query_slots[0] + sample * query_slots[1] + block * SLOTS + slot)
    queries = gather(head_of(q, sample, head), q[2], query, D, WIDTH, RAGGED)
    listed, table = list_of(lists, sample, head, block), key_slots[0] + sample * key_slots[1]

    scale *= LOG2_E
    peak, total = tl.full((ROWS,), _LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    weighted = tl.zeros((ROWS, WIDTH), tl.float32)
    for LOOSE in tl.static_range(BOX is None, 1 + (BOX is None or RAGGED)):
        steps, walk, ahead = start_walk(listed, table, LOOSE, PIECE, COLUMNS)
        for step in range(steps):
            key, is_real, ahead = take_step(walk, ahead, step, LOOSE, COLUMNS)
            keys = fetch(k, k_boxes, sample, head, key, D, WIDTH, COLUMNS)
            values = fetch(v, v_boxes, sample, head, key, D, WIDTH, COLUMNS)
            scores = product(queries, tl.trans(keys), None, DTYPE)
            if LOOSE and RAGGED:
                scores = tl.where(is_real[None, :], scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            p, shrink = tl.exp2((scores - new_peak[:, None]) * scale), tl.exp2((peak - new_peak) * scale)
            peak, total = new_peak, total * shrink + tl.sum(p, 1)
            weighted = product(p, values, weighted * shrink[:, None], DTYPE)

    total = tl.where(total == 0, 1.0, total)  # a row with no keys
    tl.store(peaks + own * SLOTS + slot, tl.where(query < 0, float("inf"), peak))
    tl.store(log_sums + own * SLOTS + slot, tl.log2(total))
    weighted /= total[:, None]
    if coarse is not None:
        weighted += gated_coarse(gate, coarse, sample, head, own, query, D, WIDTH)
    rounded = weighted.to(DTYPE)
    scatter(head_of(o, sample, head), o[2], query, rounded, D)
    scatter(head_of(rest, sample, head), rest[2], query, weighted - rounded.to(tl.float32), D)


# In place of the delta of a row whose dS is zero.
_UNMIXED = tl.constexpr(float("inf"))


@Kernel
@triton.jit(do_not_specialize=["tokens", "heads", "query_blocks", "key_blocks"])
def query_gradients(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    query_slots: tl.tuple,
    key_slots: tl.tuple,
    lists: tl.tuple,
    k_boxes: tl.tensor_descriptor,
    v_boxes: tl.tensor_descriptor,
    do: tl.tuple,
    by_row: tl.tensor,
    leftovers: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    peaks: tl.tensor,
    log_sums: tl.tensor,
    gate: tl.tuple,
    coarse: tl.tensor,
    o: tl.tuple,
    rest: tl.tuple,
    shared: tl.tensor,
    dq_out: tl.tuple,
    heads: tl.tensor,
    query_blocks: tl.tensor,
    key_blocks: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PIECE: tl.constexpr,
    RAGGED: tl.constexpr,
    BOX: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = q[0].dtype.element_ty
    WIDE: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float32
    sample, head, block, part = locate(None, heads, query_blocks, SLOTS // ROWS)
    own, slot = (sample * heads + head) * query_blocks + block, part * ROWS + tl.arange(0, ROWS)
    query = tl.load(query_slots[0] + sample * query_slots[1] + block * SLOTS + slot)
    queries = gather(head_of(q, sample, head), q[2], query, D, WIDTH, RAGGED)
    upstream = gather(head_of(do, sample, head), do[2], query, D, WIDTH, RAGGED)
    fine = gather(head_of(o, sample, head), o[2], query, D, WIDTH, RAGGED).to(tl.float32)
    fine += gather(head_of(rest, sample, head), rest[2], query, D, WIDTH, RAGGED).to(tl.float32)
    if coarse is not None:
        fine -= gated_coarse(gate, coarse, sample, head, own, query, D, WIDTH)
    peak, log_sum = tl.load(peaks + own * SLOTS + slot), tl.load(log_sums + own * SLOTS + slot)
    mixed, level = (log_sum != 0).to(tl.float32), peak + log_sum / (scale * LOG2_E)
    delta = mixed * tl.sum(upstream.to(tl.float32) * fine, 1)
    row = (sample * heads + head) * (tokens + 1) + query
    tl.store(by_row + 2 * row, level, mask=query >= 0)
    tl.store(by_row + 2 * row + 1, tl.where(log_sum != 0, delta, _UNMIXED), mask=query >= 0)
    if tl.float32 == DTYPE:  # only fp32 can tell that the level is rounded
        leftover = tl.where(query < 0, 0.0, log_sum - (level - peak) * (scale * LOG2_E))
        tl.store(leftovers + row, leftover, mask=query >= 0)
    if BOX is not None:  # this leaves room for a third stage
        queries, upstream = in_registers(queries), in_registers(upstream)
    listed, table = list_of(lists, sample, head, block), key_slots[0] + sample * key_slots[1]

    dq = tl.zeros((ROWS, WIDTH), tl.float32)
    for LOOSE in tl.static_range(BOX is None, 1 + (BOX is None or RAGGED)):
        steps, walk, ahead = start_walk(listed, table, LOOSE, PIECE, COLUMNS)
        for step in range(steps):
            key, is_real, ahead = take_step(walk, ahead, step, LOOSE, COLUMNS)
            keys = fetch(k, k_boxes, sample, head, key, D, WIDTH, COLUMNS)
            values = fetch(v, v_boxes, sample, head, key, D, WIDTH, COLUMNS)
            exponent = (product(queries, tl.trans(keys), None, DTYPE) - level[:, None]) * (scale * LOG2_E)
            p = tl.exp2(exponent - leftover[:, None] if tl.float32 == DTYPE else exponent)
            if LOOSE and RAGGED:
                p = tl.where(is_real[None, :], p, 0.0)
            dq = product(p * (product(upstream, tl.trans(values), None, DTYPE) - delta[:, None]), keys, dq, WIDE)

    dq *= scale * mixed[:, None]
    if shared is not None:
        dq += block_vector(shared, own, D, WIDTH)
    scatter(head_of(dq_out, sample, head), dq_out[2], query, dq, D)


@Kernel
@triton.jit(do_not_specialize=["tokens", "frame_stride", "line_stride", "heads", "key_blocks", "query_blocks"])
def key_gradients(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    key_slots: tl.tuple,
    query_slots: tl.tuple,
    lists: tl.tuple,
    q_boxes: tl.tensor_descriptor,
    do_boxes: tl.tensor_descriptor,
    do: tl.tuple,
    by_row: tl.tensor,
    leftovers: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    order: tl.tensor,
    frame_stride: tl.tensor,
    line_stride: tl.tensor,
    shared_dk: tl.tensor,
    shared_dv: tl.tensor,
    dk_out: tl.tuple,
    dv_out: tl.tuple,
    LOOSE_COLUMNS: tl.constexpr,
    LOOSE_STAGES: tl.constexpr,
    heads: tl.tensor,
    key_blocks: tl.tensor,
    query_blocks: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PIECE: tl.constexpr,
    RAGGED: tl.constexpr,
    BOX: tl.constexpr,
) -> None:
    """Here rows are keys, so p and dp are transposed. The rows of empty slots are never stored."""
    DTYPE: tl.constexpr = q[0].dtype.element_ty
    WIDE: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float32
    sample, head, block, part = locate(order, heads, key_blocks, SLOTS // ROWS)
    own_slots = key_slots[0] + sample * key_slots[1] + block * SLOTS + part * ROWS
    key = tl.load(own_slots + tl.arange(0, ROWS))
    keys = gather(head_of(k, sample, head), k[2], key, D, WIDTH, RAGGED)
    values = gather(head_of(v, sample, head), v[2], key, D, WIDTH, RAGGED)
    listed, table = list_of(lists, sample, head, block), query_slots[0] + sample * query_slots[1]
    first_row = (sample * heads + head) * (tokens + 1)
    by_row += 2 * first_row

    dk, dv = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)
    for LOOSE in tl.static_range(BOX is None, 1 + (BOX is None or RAGGED)):
        steps, walk, ahead = start_walk(listed, table, LOOSE, PIECE, LOOSE_COLUMNS)
        for step in tl.range(steps, num_stages=LOOSE_STAGES if LOOSE else None):
            query, is_real, ahead = take_step(walk, ahead, step, LOOSE, LOOSE_COLUMNS)
            queries = fetch(q, q_boxes, sample, head, query, D, WIDTH, COLUMNS)
            upstream = fetch(do, do_boxes, sample, head, query, D, WIDTH, COLUMNS)
            if LOOSE:
                pairs = tl.load(by_row + (2 * tl.where(is_real, query, tokens)[:, None] + tl.arange(0, 2)))
            else:
                pattern = box_pattern((frame_stride, line_stride), BOX)
                pairs = tl.load(by_row + 2 * query + (2 * pattern[:, None] + tl.arange(0, 2)))
            level, delta = tl.split(pairs)
            if tl.float32 == DTYPE:  # its three products would round differently with their operands swapped
                scores = tl.trans(product(queries, tl.trans(keys), None, DTYPE))
                leftover = tl.load(leftovers + first_row + query)
                p = tl.exp2((scores - level[None, :]) * (scale * LOG2_E) - leftover[None, :])
            else:
                p = tl.exp2((product(keys, tl.trans(queries), None, DTYPE) - level[None, :]) * (scale * LOG2_E))
            dp = product(values, tl.trans(upstream), None, DTYPE)
            ds = tl.where(delta[None, :] == _UNMIXED, 0.0, p * (dp - delta[None, :]))
            dv = product(p, upstream, dv, WIDE)
            dk = product(ds, queries, dk, WIDE)

    tl.debug_barrier()  # so that the tokens are loaded again, and take no registers in the loops
    key = tl.load(own_slots + tl.arange(0, ROWS))
    dk *= scale
    if shared_dk is not None:
        own = (sample * heads + head) * key_blocks + block
        dk += block_vector(shared_dk, own, D, WIDTH)
        dv += block_vector(shared_dv, own, D, WIDTH)
    scatter(head_of(dk_out, sample, head), dk_out[2], key, dk, D)
    scatter(head_of(dv_out, sample, head), dv_out[2], key, dv, D)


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


@triton.jit
def _ranks(scores: tl.tensor, column: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Unsigned integers in the order of the scores, and 0 beyond the row."""
    score = tl.load(scores + column, mask=column < columns)
    bits = score.to(tl.uint32, bitcast=True)
    return tl.where(column < columns, tl.where(score < 0, bits ^ 0xFFFFFFFF, bits | 0x80000000), 0)


@triton.jit
def _count_above(scores: tl.tensor, columns: tl.tensor, rank: tl.tensor, AT_ONCE: tl.constexpr) -> tl.tensor:
    count = 0
    for first in range(0, columns, AT_ONCE):
        count += tl.sum((_ranks(scores, first + tl.arange(0, AT_ONCE), columns) > rank).to(tl.int32))
    return count


@Kernel
@triton.jit(do_not_specialize=["columns", "kept"])
def mark_best(scores: tl.tensor, mask: tl.tensor, columns: tl.tensor, kept: tl.tensor, AT_ONCE: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64) * columns
    lowest, bit = tl.zeros((), tl.uint32), tl.full((), 0x80000000, tl.uint32)
    while bit != 0:
        count = _count_above(scores + row, columns, (lowest | bit) - 1, AT_ONCE)
        lowest, bit = tl.where(count >= kept, lowest | bit, lowest), tl.where(count == kept, 0, bit >> 1)
    ties_left = kept - _count_above(scores + row, columns, lowest, AT_ONCE)
    for first in range(0, columns, AT_ONCE):
        column = first + tl.arange(0, AT_ONCE)
        rank = _ranks(scores + row, column, columns)
        tied = (rank == lowest).to(tl.int32)
        is_kept = (rank > lowest) | ((tied != 0) & (tl.cumsum(tied, 0) <= ties_left))
        tl.store(mask + row + column, is_kept, mask=column < columns)
        ties_left -= tl.sum(tied)
