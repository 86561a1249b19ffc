"""dQ and delta for a block of queries, and then dK and dV for a block of keys.

P and dS enter their products in bf16 for bf16 inputs, and in fp32 otherwise: among many keys, they underflow in fp16.
"""

import triton
import triton.language as tl

from twinops.fast.kernels.layout import LOG2_E, product
from twinops.fast.kernels.sparse.lists import list_of, look_up, pattern_of, slots_from, starts_of
from twinops.fast.kernels.sparse.rows import block_vector, gated_coarse, gather, head_of, locate, scatter

# In place of the delta of a row whose dS is zero.
_UNMIXED = tl.constexpr(float("inf"))


@triton.jit(do_not_specialize=["heads", "query_blocks", "key_blocks"])
def query_gradients(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    query_slots: tl.tuple,
    key_slots: tl.tuple,
    lists: tl.tuple,
    do: tl.tuple,
    levels: tl.tensor,
    leftovers: tl.tensor,
    deltas: tl.tensor,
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
    ALIKE: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = q[0].dtype.element_ty
    WIDE: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float32
    sample, head, block, part = locate(heads, query_blocks, SLOTS // ROWS)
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
    padded = (own + sample * heads + head) * SLOTS + slot  # each head has one more block, for the empty piece
    tl.store(levels + padded, level)
    if tl.float32 == DTYPE:  # only fp32 can tell that the level is rounded
        leftover = tl.where(query < 0, 0.0, log_sum - (level - peak) * (scale * LOG2_E))
        tl.store(leftovers + padded, leftover)
    tl.store(deltas + padded, tl.where(log_sum != 0, delta, _UNMIXED))
    k_at, v_at, keys_at = head_of(k, sample, head), head_of(v, sample, head), key_slots[0] + sample * key_slots[1]
    listed, steps = list_of(lists, sample, head, block, PIECE, COLUMNS)
    pattern = pattern_of(keys_at, COLUMNS, ALIKE)
    coming = look_up(keys_at, starts_of(listed, 0, PIECE, COLUMNS), COLUMNS, ALIKE)

    dq = tl.zeros((ROWS, WIDTH), tl.float32)
    for step in range(steps):
        key, coming = coming + pattern, look_up(keys_at, starts_of(listed, step + 1, PIECE, COLUMNS), COLUMNS, ALIKE)
        keys, values = gather(k_at, k[2], key, D, WIDTH, RAGGED), gather(v_at, v[2], key, D, WIDTH, RAGGED)
        scores = product(queries, tl.trans(keys), None, DTYPE)
        exponent = (scores - level[:, None]) * (scale * LOG2_E)
        p = tl.exp2(exponent - leftover[:, None] if tl.float32 == DTYPE else exponent)
        if RAGGED:  # an empty slot scores 0, which can be far above every real score
            p = tl.where(key[None, :] >= 0, p, 0.0)
        dq = product(p * (product(upstream, tl.trans(values), None, DTYPE) - delta[:, None]), keys, dq, WIDE)

    dq *= scale * mixed[:, None]
    if shared is not None:
        dq += block_vector(shared, own, D, WIDTH)
    scatter(head_of(dq_out, sample, head), dq_out[2], query, dq, D)


@triton.jit(do_not_specialize=["heads", "key_blocks", "query_blocks"])
def key_gradients(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    key_slots: tl.tuple,
    query_slots: tl.tuple,
    lists: tl.tuple,
    do: tl.tuple,
    levels: tl.tensor,
    leftovers: tl.tensor,
    deltas: tl.tensor,
    scale: tl.tensor,
    shared_dk: tl.tensor,
    shared_dv: tl.tensor,
    dk_out: tl.tuple,
    dv_out: tl.tuple,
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
    ALIKE: tl.constexpr,
) -> None:
    """Here rows are keys, so p and dp are transposed. The rows of empty slots are never stored."""
    DTYPE: tl.constexpr = q[0].dtype.element_ty
    WIDE: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float32
    sample, head, block, part = locate(heads, key_blocks, SLOTS // ROWS)
    key = tl.load(key_slots[0] + sample * key_slots[1] + block * SLOTS + part * ROWS + tl.arange(0, ROWS))
    keys = gather(head_of(k, sample, head), k[2], key, D, WIDTH, RAGGED)
    values = gather(head_of(v, sample, head), v[2], key, D, WIDTH, RAGGED)
    q_at, do_at = head_of(q, sample, head), head_of(do, sample, head)
    queries_at, first = query_slots[0] + sample * query_slots[1], (sample * heads + head) * (query_blocks + 1) * SLOTS
    levels, leftovers, deltas = levels + first, leftovers + first, deltas + first
    listed, steps = list_of(lists, sample, head, block, PIECE, COLUMNS)
    pattern, starts = pattern_of(queries_at, COLUMNS, ALIKE), starts_of(listed, 0, PIECE, COLUMNS)
    coming = look_up(queries_at, starts, COLUMNS, ALIKE)

    dk, dv = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)
    for step in range(steps):
        query, slot = coming + pattern, slots_from(starts, COLUMNS)
        starts = starts_of(listed, step + 1, PIECE, COLUMNS)
        coming = look_up(queries_at, starts, COLUMNS, ALIKE)
        queries, upstream = gather(q_at, q[2], query, D, WIDTH, RAGGED), gather(do_at, do[2], query, D, WIDTH, RAGGED)
        if tl.float32 == DTYPE:  # its three products would round differently with their operands swapped
            scores = tl.trans(product(queries, tl.trans(keys), None, DTYPE))
        else:
            scores = product(keys, tl.trans(queries), None, DTYPE)
        exponent = (scores - tl.load(levels + slot)[None, :]) * (scale * LOG2_E)
        p = tl.exp2(exponent - tl.load(leftovers + slot)[None, :] if tl.float32 == DTYPE else exponent)
        dv = product(p, upstream, dv, WIDE)
        dp, delta = product(values, tl.trans(upstream), None, DTYPE), tl.load(deltas + slot)[None, :]
        dk = product(tl.where(delta == _UNMIXED, 0.0, p * (dp - delta)), queries, dk, WIDE)

    dk *= scale
    if shared_dk is not None:
        own = (sample * heads + head) * key_blocks + block
        dk += block_vector(shared_dk, own, D, WIDTH)
        dv += block_vector(shared_dv, own, D, WIDTH)
    scatter(head_of(dk_out, sample, head), dk_out[2], key, dk, D)
    scatter(head_of(dv_out, sample, head), dv_out[2], key, dv, D)
