"""The kernels of block-sparse attention, in FlashAttention's form. With c = scale log2(e), for each step of a list:

    attend            new_max = max(row_max, max(scores))          alpha   = 2^(c (row_max - new_max))
                      p       = 2^(c (scores - new_max))           row_sum = alpha row_sum + sum(p)
                      acc     = alpha acc + p values               o       = acc / row_sum + gate * coarse

    query_gradients   lse = row_max + log_sum / c                  delta = sum(do * fine)
                      p   = 2^(c (scores - lse))                   ds    = p * (do values^T - delta)
                      dq += ds keys

    key_gradients     dk += ds^T queries                           dv += p^T do

log_sum is log2(row_sum), and dq and dk are scaled at the end. An empty slot gets a row max of inf, which makes its p
zero. p and ds enter the backward's matmuls in bf16 for bf16 inputs, and in fp32 otherwise: among many keys, they
underflow in fp16. `sum_blocks` and `mark_best` are the pooling and the top-k of the coarse branch.
"""

import triton
import triton.language as tl

from twinops.fast.common.kernels import LOG2_E, matmul
from twinops.fast.common.launching import Kernel
from twinops.fast.sparse_attention.triton.indexing import (
    block_vector,
    box_pattern,
    gated_coarse,
    gather,
    head_of,
    in_registers,
    list_of,
    load_step,
    locate,
    next_step,
    scatter,
    start_loop,
)

# Finite, so that a step whose slots are all empty gives exp2(-inf), and not exp2(inf - inf).
LOWEST = tl.constexpr(-3.0e38)


@Kernel
@triton.jit(do_not_specialize=["heads", "query_blocks", "key_blocks"])
def attend(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    query_slots: tl.tuple,
    key_slots: tl.tuple,
    lists: tl.tuple,
    k_tma: tl.tensor_descriptor,
    v_tma: tl.tensor_descriptor,
    gate: tl.tuple,
    coarse: tl.tensor,
    o: tl.tuple,
    o_residual: tl.tuple,
    row_maxes: tl.tensor,
    log_sums: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    query_blocks: tl.tensor,
    key_blocks: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PIECE: tl.constexpr,
    RAGGED: tl.constexpr,
    BOX: tl.constexpr,
) -> None:
    """Write o, its residual and the softmax stats of BLOCK_M queries, by online softmax."""
    DTYPE: tl.constexpr = q[0].dtype.element_ty
    sample, head, block, part = locate(None, heads, query_blocks, SLOTS // BLOCK_M)
    own, slot = (sample * heads + head) * query_blocks + block, part * BLOCK_M + tl.arange(0, BLOCK_M)
    query = tl.load(query_slots[0] + sample * query_slots[1] + block * SLOTS + slot)
    queries = gather(head_of(q, sample, head), q[2], query, D, BLOCK_D, RAGGED)
    listed, table = list_of(lists, sample, head, block), key_slots[0] + sample * key_slots[1]

    scale *= LOG2_E
    row_max, row_sum = tl.full((BLOCK_M,), LOWEST, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for GATHER in tl.static_range(BOX is None, 1 + (BOX is None or RAGGED)):
        steps, loop, prefetched = start_loop(listed, table, GATHER, PIECE, BLOCK_N)
        for step in range(steps):
            key, is_real, prefetched = next_step(loop, prefetched, step, GATHER, BLOCK_N)
            keys = load_step(k, k_tma, sample, head, key, D, BLOCK_D, BLOCK_N)
            values = load_step(v, v_tma, sample, head, key, D, BLOCK_D, BLOCK_N)
            scores = matmul(queries, tl.trans(keys), None, DTYPE)
            if GATHER and RAGGED:
                scores = tl.where(is_real[None, :], scores, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            p, alpha = tl.exp2((scores - new_max[:, None]) * scale), tl.exp2((row_max - new_max) * scale)
            row_max, row_sum = new_max, row_sum * alpha + tl.sum(p, 1)
            acc = matmul(p, values, acc * alpha[:, None], DTYPE)

    row_sum = tl.where(row_sum == 0, 1.0, row_sum)  # a row with no keys
    tl.store(row_maxes + own * SLOTS + slot, tl.where(query < 0, float("inf"), row_max))
    tl.store(log_sums + own * SLOTS + slot, tl.log2(row_sum))
    acc /= row_sum[:, None]
    if coarse is not None:
        acc += gated_coarse(gate, coarse, sample, head, own, query, D, BLOCK_D)
    rounded = acc.to(DTYPE)
    scatter(head_of(o, sample, head), o[2], query, rounded, D)
    scatter(head_of(o_residual, sample, head), o_residual[2], query, acc - rounded.to(tl.float32), D)


# In place of the delta of a row whose softmax is one-hot in fp32, and whose dS is thus zero.
ONE_HOT = tl.constexpr(float("inf"))


@Kernel
@triton.jit(do_not_specialize=["tokens", "heads", "query_blocks", "key_blocks"])
def query_gradients(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    query_slots: tl.tuple,
    key_slots: tl.tuple,
    lists: tl.tuple,
    k_tma: tl.tensor_descriptor,
    v_tma: tl.tensor_descriptor,
    do: tl.tuple,
    lse_delta: tl.tensor,
    lse_residuals: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    row_maxes: tl.tensor,
    log_sums: tl.tensor,
    gate: tl.tuple,
    coarse: tl.tensor,
    o: tl.tuple,
    o_residual: tl.tuple,
    dq_means: tl.tensor,
    dq_out: tl.tuple,
    heads: tl.tensor,
    query_blocks: tl.tensor,
    key_blocks: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PIECE: tl.constexpr,
    RAGGED: tl.constexpr,
    BOX: tl.constexpr,
) -> None:
    """Write dq for BLOCK_M queries, and their lse and delta for `key_gradients`."""
    DTYPE: tl.constexpr = q[0].dtype.element_ty
    DS_DTYPE: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float32
    sample, head, block, part = locate(None, heads, query_blocks, SLOTS // BLOCK_M)
    own, slot = (sample * heads + head) * query_blocks + block, part * BLOCK_M + tl.arange(0, BLOCK_M)
    query = tl.load(query_slots[0] + sample * query_slots[1] + block * SLOTS + slot)
    queries = gather(head_of(q, sample, head), q[2], query, D, BLOCK_D, RAGGED)
    do_tile = gather(head_of(do, sample, head), do[2], query, D, BLOCK_D, RAGGED)
    fine = gather(head_of(o, sample, head), o[2], query, D, BLOCK_D, RAGGED).to(tl.float32)
    fine += gather(head_of(o_residual, sample, head), o_residual[2], query, D, BLOCK_D, RAGGED).to(tl.float32)
    if coarse is not None:
        fine -= gated_coarse(gate, coarse, sample, head, own, query, D, BLOCK_D)
    row_max, log_sum = tl.load(row_maxes + own * SLOTS + slot), tl.load(log_sums + own * SLOTS + slot)
    has_gradient, lse = (log_sum != 0).to(tl.float32), row_max + log_sum / (scale * LOG2_E)
    delta = has_gradient * tl.sum(do_tile.to(tl.float32) * fine, 1)
    row = (sample * heads + head) * (tokens + 1) + query
    tl.store(lse_delta + 2 * row, lse, mask=query >= 0)
    tl.store(lse_delta + 2 * row + 1, tl.where(log_sum != 0, delta, ONE_HOT), mask=query >= 0)
    if tl.float32 == DTYPE:  # only fp32 can tell that the lse is rounded
        lse_residual = tl.where(query < 0, 0.0, log_sum - (lse - row_max) * (scale * LOG2_E))
        tl.store(lse_residuals + row, lse_residual, mask=query >= 0)
    if BOX is not None:  # this leaves room for a third stage
        queries, do_tile = in_registers(queries), in_registers(do_tile)
    listed, table = list_of(lists, sample, head, block), key_slots[0] + sample * key_slots[1]

    dq = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for GATHER in tl.static_range(BOX is None, 1 + (BOX is None or RAGGED)):
        steps, loop, prefetched = start_loop(listed, table, GATHER, PIECE, BLOCK_N)
        for step in range(steps):
            key, is_real, prefetched = next_step(loop, prefetched, step, GATHER, BLOCK_N)
            keys = load_step(k, k_tma, sample, head, key, D, BLOCK_D, BLOCK_N)
            values = load_step(v, v_tma, sample, head, key, D, BLOCK_D, BLOCK_N)
            exponent = (matmul(queries, tl.trans(keys), None, DTYPE) - lse[:, None]) * (scale * LOG2_E)
            p = tl.exp2(exponent - lse_residual[:, None] if tl.float32 == DTYPE else exponent)
            if GATHER and RAGGED:
                p = tl.where(is_real[None, :], p, 0.0)
            dq = matmul(p * (matmul(do_tile, tl.trans(values), None, DTYPE) - delta[:, None]), keys, dq, DS_DTYPE)

    dq *= scale * has_gradient[:, None]
    if dq_means is not None:
        dq += block_vector(dq_means, own, D, BLOCK_D)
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
    q_tma: tl.tensor_descriptor,
    do_tma: tl.tensor_descriptor,
    do: tl.tuple,
    lse_delta: tl.tensor,
    lse_residuals: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    order: tl.tensor,
    frame_stride: tl.tensor,
    line_stride: tl.tensor,
    dk_means: tl.tensor,
    dv_means: tl.tensor,
    dk_out: tl.tuple,
    dv_out: tl.tuple,
    GATHER_BLOCK_N: tl.constexpr,
    GATHER_STAGES: tl.constexpr,
    heads: tl.tensor,
    key_blocks: tl.tensor,
    query_blocks: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PIECE: tl.constexpr,
    RAGGED: tl.constexpr,
    BOX: tl.constexpr,
) -> None:
    """Write dk and dv for BLOCK_M keys. Here rows are keys, so p and dp are transposed."""
    DTYPE: tl.constexpr = q[0].dtype.element_ty
    DS_DTYPE: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float32
    sample, head, block, part = locate(order, heads, key_blocks, SLOTS // BLOCK_M)
    own_slots = key_slots[0] + sample * key_slots[1] + block * SLOTS + part * BLOCK_M
    key = tl.load(own_slots + tl.arange(0, BLOCK_M))
    keys = gather(head_of(k, sample, head), k[2], key, D, BLOCK_D, RAGGED)
    values = gather(head_of(v, sample, head), v[2], key, D, BLOCK_D, RAGGED)
    listed, table = list_of(lists, sample, head, block), query_slots[0] + sample * query_slots[1]
    first_row = (sample * heads + head) * (tokens + 1)
    lse_delta += 2 * first_row

    dk, dv = tl.zeros((BLOCK_M, BLOCK_D), tl.float32), tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for GATHER in tl.static_range(BOX is None, 1 + (BOX is None or RAGGED)):
        steps, loop, prefetched = start_loop(listed, table, GATHER, PIECE, GATHER_BLOCK_N)
        for step in tl.range(steps, num_stages=GATHER_STAGES if GATHER else None):
            query, is_real, prefetched = next_step(loop, prefetched, step, GATHER, GATHER_BLOCK_N)
            queries = load_step(q, q_tma, sample, head, query, D, BLOCK_D, BLOCK_N)
            do_tile = load_step(do, do_tma, sample, head, query, D, BLOCK_D, BLOCK_N)
            if GATHER:
                pairs = tl.load(lse_delta + (2 * tl.where(is_real, query, tokens)[:, None] + tl.arange(0, 2)))
            else:
                pattern = box_pattern((frame_stride, line_stride), BOX)
                pairs = tl.load(lse_delta + 2 * query + (2 * pattern[:, None] + tl.arange(0, 2)))
            lse, delta = tl.split(pairs)
            if tl.float32 == DTYPE:  # its three TF32 matmuls would round differently with their operands swapped
                scores = tl.trans(matmul(queries, tl.trans(keys), None, DTYPE))
                lse_residual = tl.load(lse_residuals + first_row + query)
                p = tl.exp2((scores - lse[None, :]) * (scale * LOG2_E) - lse_residual[None, :])
            else:
                p = tl.exp2((matmul(keys, tl.trans(queries), None, DTYPE) - lse[None, :]) * (scale * LOG2_E))
            dp = matmul(values, tl.trans(do_tile), None, DTYPE)
            ds = tl.where(delta[None, :] == ONE_HOT, 0.0, p * (dp - delta[None, :]))
            dv = matmul(p, do_tile, dv, DS_DTYPE)
            dk = matmul(ds, queries, dk, DS_DTYPE)

    tl.debug_barrier()  # so that the tokens are loaded again, and take no registers in the loops
    key = tl.load(own_slots + tl.arange(0, BLOCK_M))
    dk *= scale
    if dk_means is not None:
        own = (sample * heads + head) * key_blocks + block
        dk += block_vector(dk_means, own, D, BLOCK_D)
        dv += block_vector(dv_means, own, D, BLOCK_D)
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
    BLOCK_D: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Write the fp32 sum of each block's tokens. With a gate, x is dO: sums = sum(dO * gate), dgate = dO * coarse."""
    # Heads change fastest, as they do in memory.
    index = tl.program_id(0).to(tl.int64)
    sample, block, head = index // heads // blocks, index // heads % blocks, index % heads
    own = (sample * heads + head) * blocks + block
    acc = tl.zeros((ROWS, BLOCK_D), tl.float32)
    for first in range(0, SLOTS, ROWS):
        token = tl.load(slots[0] + sample * slots[1] + block * SLOTS + first + tl.arange(0, ROWS))
        tile = gather(head_of(x, sample, head), x[2], token, D, BLOCK_D, True).to(tl.float32)
        if gate is not None:
            scatter(head_of(dgate, sample, head), dgate[2], token, tile * block_vector(coarse, own, D, BLOCK_D), D)
            tile *= gather(head_of(gate, sample, head), gate[2], token, D, BLOCK_D, True).to(tl.float32)
        acc += tile
    column = tl.arange(0, BLOCK_D)
    tl.store(sums + own * D + column, tl.sum(acc, 0), mask=column < D)


@triton.jit
def _ranks(scores: tl.tensor, column: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Return unsigned integers in the order of the scores, and 0 beyond the row."""
    score = tl.load(scores + column, mask=column < columns)
    bits = score.to(tl.uint32, bitcast=True)
    return tl.where(column < columns, tl.where(score < 0, bits ^ 0xFFFFFFFF, bits | 0x80000000), 0)


@triton.jit
def _count_above(scores: tl.tensor, columns: tl.tensor, rank: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    count = 0
    for first in range(0, columns, BLOCK):
        count += tl.sum((_ranks(scores, first + tl.arange(0, BLOCK), columns) > rank).to(tl.int32))
    return count


@Kernel
@triton.jit(do_not_specialize=["columns", "kept"])
def mark_best(scores: tl.tensor, mask: tl.tensor, columns: tl.tensor, kept: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Write the top-k mask of a row with no sort: its threshold is found a bit at a time."""
    row = tl.program_id(0).to(tl.int64) * columns
    threshold, bit = tl.zeros((), tl.uint32), tl.full((), 0x80000000, tl.uint32)
    while bit != 0:
        count = _count_above(scores + row, columns, (threshold | bit) - 1, BLOCK)
        threshold, bit = tl.where(count >= kept, threshold | bit, threshold), tl.where(count == kept, 0, bit >> 1)
    ties_left = kept - _count_above(scores + row, columns, threshold, BLOCK)
    for first in range(0, columns, BLOCK):
        column = first + tl.arange(0, BLOCK)
        rank = _ranks(scores + row, column, columns)
        tied = (rank == threshold).to(tl.int32)
        is_kept = (rank > threshold) | ((tied != 0) & (tl.cumsum(tied, 0) <= ties_left))
        tl.store(mask + row + column, is_kept, mask=column < columns)
        ties_left -= tl.sum(tied)
