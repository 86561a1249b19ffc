"""O, rest and the summary, by a running softmax. An empty slot gets a peak of inf, which makes its P zero."""

import triton
import triton.language as tl

from twinops.fast.common.kernels import LOG2_E, product
from twinops.fast.common.launching import Kernel
from twinops.fast.sparse_attention.triton.rows import gated_coarse, gather, head_of, locate, scatter
from twinops.fast.sparse_attention.triton.walk import fetch, list_of, start_walk, take_step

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
