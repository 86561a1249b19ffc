"""O, rest and the summary, by a running softmax. An empty slot gets a peak of inf, which makes its P zero."""

import triton
import triton.language as tl

from twinops.fast.kernels.layout import LOG2_E, product
from twinops.fast.kernels.sparse.lists import list_of, look_up, pattern_of, starts_of
from twinops.fast.kernels.sparse.rows import gated_coarse, gather, head_of, locate, scatter

# Finite, so that a step whose slots are all empty gives exp2(-inf), and not exp2(inf - inf).
_LOWEST = tl.constexpr(-3.0e38)


@triton.jit(do_not_specialize=["heads", "query_blocks", "key_blocks"])
def attend(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    query_slots: tl.tuple,
    key_slots: tl.tuple,
    lists: tl.tuple,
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
    ALIKE: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = q[0].dtype.element_ty
    sample, head, block, part = locate(heads, query_blocks, SLOTS // ROWS)
    own, slot = (sample * heads + head) * query_blocks + block, part * ROWS + tl.arange(0, ROWS)
    query = tl.load(query_slots[0] + sample * query_slots[1] + block * SLOTS + slot)
    queries = gather(head_of(q, sample, head), q[2], query, D, WIDTH, RAGGED)
    k_at, v_at, keys_at = head_of(k, sample, head), head_of(v, sample, head), key_slots[0] + sample * key_slots[1]
    listed, steps = list_of(lists, sample, head, block, PIECE, COLUMNS)
    pattern = pattern_of(keys_at, COLUMNS, ALIKE)
    coming = look_up(keys_at, starts_of(listed, 0, PIECE, COLUMNS), COLUMNS, ALIKE)

    scale *= LOG2_E
    peak, total = tl.full((ROWS,), _LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    weighted = tl.zeros((ROWS, WIDTH), tl.float32)
    for step in range(steps):
        key, coming = coming + pattern, look_up(keys_at, starts_of(listed, step + 1, PIECE, COLUMNS), COLUMNS, ALIKE)
        keys = gather(k_at, k[2], key, D, WIDTH, RAGGED)
        scores = product(queries, tl.trans(keys), None, DTYPE)
        if RAGGED:
            scores = tl.where(key[None, :] >= 0, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        p, shrink = tl.exp2((scores - new_peak[:, None]) * scale), tl.exp2((peak - new_peak) * scale)
        peak, total = new_peak, total * shrink + tl.sum(p, 1)
        weighted = product(p, gather(v_at, v[2], key, D, WIDTH, RAGGED), weighted * shrink[:, None], DTYPE)

    total = tl.where(total == 0, 1.0, total)  # a row with no keys
    tl.store(peaks + own * SLOTS + slot, tl.where(query < 0, float("inf"), peak))
    tl.store(log_sums + own * SLOTS + slot, tl.log2(total))
    weighted /= total[:, None]
    if coarse is not None:
        weighted += gated_coarse(gate, coarse, sample, head, own, query, D, WIDTH)
    rounded = weighted.to(DTYPE)
    scatter(head_of(o, sample, head), o[2], query, rounded, D)
    scatter(head_of(rest, sample, head), rest[2], query, weighted - rounded.to(tl.float32), D)
