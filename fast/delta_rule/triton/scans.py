"""The two passes along time. One program takes a piece of a sequence, a value head and a block of value channels.

The state stays in registers, transposed to [VALUES, KEYS], and so is every other tile that a program computes. Each
product then has a computed tile on its left and a loaded one on its right, which is the form that tensor cores take
without a trip through shared memory.

A launch covers `round_heads` heads from `first_head`, and its buffers of states hold only those. Stores come
late in a step: one through a descriptor first waits for the loads that the step before it began.

Long sequences, cut into pieces that are scanned side by side and joined exactly.

A piece changes the state by an affine map, S+ = M S + N, and its gradient by dS = M^T dS+ + N'. A scan from zero gives
N or N', and a scan of the identity with no values gives M. `join_pieces` chains the maps, which leaves the true state
at every joint.

A sequence of more than two pieces is cut every `piece` tokens from its start. Such joints lie at least `piece` rows
apart in the whole batch, so the one at row r has the number r // piece - 1, and the device needs no table.

One token, for decoding, in fp32:  S' = exp(g) S;  S = S' + beta k (v - S'^T k)^T;  o = scale S^T q.
"""

import triton
import triton.language as tl

from twinops.fast.common.kernels import load_tile, product, sequence_at, sequence_span, store_tile
from twinops.fast.common.launching import Kernel
from twinops.fast.delta_rule.triton.chunks import (
    HIGH,
    K_IN,
    K_OUT,
    Q_IN,
    P,
    load_factor,
    load_last,
    load_rows,
    load_triangle,
    reciprocal_norm,
    skip_chunks,
    store_rows,
    times_inverse,
)

_SIZES = ["sequences", "tokens", "piece", "joints", "heads", "group", "first_head", "round_heads"]


@triton.jit
def _first_state(
    given: tl.tensor,
    at_joints: tl.tensor,
    sequence: tl.tensor,
    joint: tl.tensor,
    heads: tl.tensor,
    place: tl.tensor,
    values: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> tl.tensor:
    """The joint's state, or with no joint the one that the caller gave, or zeros."""
    state = tl.zeros((KEYS, VALUES), tl.float32)
    if given is not None:
        at = given + sequence.to(tl.int64) * heads * (K * V) + place
        state += load_tile(at, V, tl.where(joint < 0, K, 0), values, KEYS, VALUES)
    if at_joints is not None:
        at = at_joints + joint * heads * (K * V) + place
        state += load_tile(at, V, tl.where(joint < 0, 0, K), values, KEYS, VALUES)
    return tl.trans(state)


@Kernel
@triton.jit(do_not_specialize=_SIZES)
def scan_forward(
    q_in: tl.tensor_descriptor | tl.tuple,
    k_in: tl.tensor_descriptor | tl.tuple,
    v_in: tl.tensor_descriptor | tl.tuple,
    triangles: tl.tensor,
    factors: tl.tensor,
    offsets: tl.tensor,
    order: tl.tensor,
    initial: tl.tensor,
    at_joints: tl.tensor,
    maps: tl.tensor,
    final: tl.tensor,
    result: tl.tensor_descriptor | tl.tuple,
    states: tl.tensor_descriptor | tl.tuple,
    sequences: tl.tensor,
    tokens: tl.tensor,
    piece: tl.tensor,
    joints: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    first_head: tl.tensor,
    round_heads: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Write O to `result`; or, for the backward pass, E to `result` and each chunk's S to `states`; or, with no
    `result`, each piece's N to `at_joints` and M to `maps`. For M, the identity follows the value channels.
    """
    DTYPE: tl.constexpr = triangles.dtype.element_ty
    SUMMARY: tl.constexpr = result is None
    PADDED: tl.constexpr = (V + VALUES - 1) // VALUES * VALUES
    across: tl.constexpr = (PADDED + SUMMARY * K + VALUES - 1) // VALUES
    pair, channel = tl.program_id(0) // across, tl.program_id(0) % across * VALUES
    head, values = first_head + pair % round_heads, V - channel
    sequence, first_row, length, first_slot, before, after = locate_piece(
        offsets, order, (sequences, tokens, piece, joints), pair // round_heads, SUMMARY, CHUNK
    )
    if (length < 0) | ((channel >= PADDED) & (before < 0)):
        return
    place = head.to(tl.int64) * (K * V) + channel
    joined = None if SUMMARY else at_joints
    state = _first_state(initial, joined, sequence, before, heads, place, values, K, V, KEYS, VALUES)
    if SUMMARY:
        state = tl.where(tl.arange(0, VALUES)[:, None] + (channel - PADDED) == tl.arange(0, KEYS)[None, :], 1.0, state)

    triangles, factors = skip_chunks(triangles, factors, first_slot * heads + head, CHUNK)
    key_column, value_column = head // group * K, head * V + channel
    state_row = (first_slot * round_heads + head - first_head) * V + channel
    if states is not None:
        store_rows(states, state_row, tl.where(length > 0, values, 0), 0, K, state)
    for chunk in tl.range(tl.cdiv(length, CHUNK), num_stages=STAGES):
        row, rows = first_row + chunk * CHUNK, length - chunk * CHUNK
        decay = load_last(factors, HIGH, CHUNK)
        k = load_rows(k_in, row, rows, key_column, K, CHUNK, KEYS)
        v = load_rows(v_in, row, tl.where(values > 0, rows, 0), value_column, values, CHUNK, VALUES)
        rounded = state.to(DTYPE)
        recalled = product(rounded, tl.trans(k), None, DTYPE)
        if states is None and not SUMMARY:
            q = load_rows(q_in, row, rows, key_column, K, CHUNK, KEYS)
            out = product(rounded, tl.trans(q), None, DTYPE) * load_factor(factors, Q_IN, CHUNK)[None, :]
        e = times_inverse(tl.trans(v) - recalled * load_factor(factors, K_IN, CHUNK)[None, :], triangles, True, CHUNK)
        if states is not None:
            store_rows(result, row, rows, value_column, values, tl.trans(e.to(DTYPE)))
        elif not SUMMARY:
            out = product(e, tl.trans(load_triangle(triangles, P, CHUNK)), out, DTYPE)
            store_rows(result, row, rows, value_column, values, tl.trans(out.to(v.dtype)))
        state = product(e * load_factor(factors, K_OUT, CHUNK)[None, :], k, state * tl.exp2(decay), DTYPE)
        if states is not None:
            state_row += round_heads * V
            store_rows(states, state_row, tl.where(rows > CHUNK, values, 0), 0, K, state)
        triangles, factors = skip_chunks(triangles, factors, heads, CHUNK)

    if SUMMARY:
        if channel < PADDED:
            store_tile(at_joints + after * heads * (K * V) + place, V, K, values, tl.trans(state))
        else:
            column = channel - PADDED
            store_tile(maps + (after * heads + head) * (K * K) + column, K, K, K - column, tl.trans(state))
    elif final is not None:
        at = final + sequence.to(tl.int64) * heads * (K * V) + place
        store_tile(at, V, tl.where(after < 0, K, 0), values, tl.trans(state))


@Kernel
@triton.jit(do_not_specialize=_SIZES)
def scan_reverse(
    q_in: tl.tensor_descriptor | tl.tuple,
    k_in: tl.tensor_descriptor | tl.tuple,
    do_in: tl.tensor_descriptor | tl.tuple,
    triangles: tl.tensor,
    factors: tl.tensor,
    offsets: tl.tensor,
    order: tl.tensor,
    dfinal: tl.tensor,
    at_joints: tl.tensor,
    dinitial: tl.tensor,
    dv_out: tl.tensor_descriptor | tl.tuple,
    dstates: tl.tensor_descriptor | tl.tuple,
    sequences: tl.tensor,
    tokens: tl.tensor,
    piece: tl.tensor,
    joints: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    first_head: tl.tensor,
    round_heads: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Write dV, and each chunk's dS+ to `dstates`; or, with neither, each piece's N' to `at_joints`."""
    DTYPE: tl.constexpr = triangles.dtype.element_ty
    SUMMARY: tl.constexpr = dv_out is None
    across: tl.constexpr = (V + VALUES - 1) // VALUES
    pair, channel = tl.program_id(0) // across, tl.program_id(0) % across * VALUES
    head, values = first_head + pair % round_heads, V - channel
    sequence, first_row, length, first_slot, before, after = locate_piece(
        offsets, order, (sequences, tokens, piece, joints), pair // round_heads, False, CHUNK
    )
    if length < 0:
        return
    place = head.to(tl.int64) * (K * V) + channel
    joined = None if SUMMARY else at_joints
    dstate = _first_state(dfinal, joined, sequence, after, heads, place, values, K, V, KEYS, VALUES)

    last = tl.cdiv(length, CHUNK) - 1
    triangles, factors = skip_chunks(triangles, factors, (first_slot + last) * heads + head, CHUNK)
    key_column, value_column = head // group * K, head * V + channel
    state_row = ((first_slot + last) * round_heads + head - first_head) * V + channel
    if not SUMMARY:
        store_rows(dstates, state_row, tl.where(length > 0, values, 0), 0, K, dstate)
    for done in tl.range(last + 1, num_stages=STAGES):
        chunk = last - done
        row, rows = first_row + chunk * CHUNK, length - chunk * CHUNK
        decay = load_last(factors, HIGH, CHUNK)
        q = load_rows(q_in, row, rows, key_column, K, CHUNK, KEYS)
        k = load_rows(k_in, row, rows, key_column, K, CHUNK, KEYS)
        do = tl.trans(load_rows(do_in, row, rows, value_column, values, CHUNK, VALUES))
        de = product(dstate, tl.trans(k), None, DTYPE) * load_factor(factors, K_OUT, CHUNK)[None, :]
        de = product(do, load_triangle(triangles, P, CHUNK), de, DTYPE)
        dv = times_inverse(de, triangles, False, CHUNK)
        dstate = product(do * load_factor(factors, Q_IN, CHUNK)[None, :], q, dstate * tl.exp2(decay), DTYPE)
        if not SUMMARY:
            store_rows(dv_out, row, rows, value_column, values, tl.trans(dv.to(k.dtype)))
        dstate = product(dv * -load_factor(factors, K_IN, CHUNK)[None, :], k, dstate, DTYPE)
        if not SUMMARY:
            state_row -= round_heads * V
            store_rows(dstates, state_row, tl.where(chunk > 0, values, 0), 0, K, dstate)
        triangles, factors = skip_chunks(triangles, factors, -heads, CHUNK)

    if SUMMARY:
        store_tile(at_joints + before * heads * (K * V) + place, V, K, values, tl.trans(dstate))
    elif dinitial is not None:
        at = dinitial + sequence.to(tl.int64) * heads * (K * V) + place
        store_tile(at, V, tl.where(before < 0, K, 0), values, tl.trans(dstate))


@triton.jit
def locate_piece(
    offsets: tl.tensor,
    order: tl.tensor,
    cutting: tl.tuple,
    number: tl.tensor,
    ENDS_THERE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """(sequence, first row, length, first slot, the joints before and after it or -1).

    Piece `number` starts or ends at that joint, and has a length of -1 if there is none. The numbers after the joints'
    are the first pieces of the sequences.
    """
    sequences, tokens, piece, joints = cutting
    reach = (number + 1).to(tl.int64) * piece
    if number < joints:
        sequence = sequence_at(offsets, reach - 1, sequences, tokens)
    elif order is None:
        sequence = number - joints
    else:
        sequence = tl.load(order + (number - joints))
    start, length, slot = sequence_span(offsets, sequence, tokens, CHUNK)
    is_cut, skipped = length > 2 * piece, 0
    if number < joints:
        skipped = (tl.cdiv(reach - start, piece) * piece).to(tl.int32)
        length = tl.where(is_cut & (reach > start) & (skipped < length), length, -1)
        skipped = tl.where(length < 0, 0, skipped - ENDS_THERE * piece)
    size = tl.where(is_cut, tl.minimum(length - skipped, piece), length)
    after = (start + skipped) // piece
    before = tl.where(skipped > 0, after - 1, -1)
    return (
        sequence,
        start + skipped,
        size,
        slot + skipped // CHUNK,
        before,
        tl.where(skipped + size < length, after, -1),
    )


@Kernel
@triton.jit(do_not_specialize=["sequences", "tokens", "piece", "joints", "heads"])
def join_pieces(
    at_joints: tl.tensor,
    maps: tl.tensor,
    offsets: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    piece: tl.tensor,
    joints: tl.tensor,
    heads: tl.tensor,
    REVERSE: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    KEYS: tl.constexpr,
    INNER: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """In `at_joints` [joints, HV, K, V], turn each N into S, or each N' into dS. The program of a sequence's first
    joint does them all. `maps` [joints, HV, K, K] holds the M of the piece that ends at each.
    """
    across: tl.constexpr = (V + VALUES - 1) // VALUES
    pair, channel = tl.program_id(0) // across, tl.program_id(0) % across * VALUES
    first, head = pair // heads, pair % heads
    sequence, _, size, _, before, _ = locate_piece(offsets, None, (sequences, tokens, piece, joints), first, True, 1)
    if (size < 0) | (before >= 0):
        return
    _, length, _ = sequence_span(offsets, sequence, tokens, 1)
    links = (length - 1) // piece - 1
    for link in range(links):
        later = (first + (links - link if REVERSE else link + 1)).to(tl.int64) * heads + head
        source = at_joints + (later if REVERSE else later - heads) * (K * V) + channel
        target = at_joints + (later - heads if REVERSE else later) * (K * V) + channel
        total = load_tile(target, V, K, V - channel, KEYS, VALUES)
        for key in range(0, K, INNER):
            if REVERSE:
                m = tl.trans(load_tile(maps + (later * K + key) * K, K, K - key, K, INNER, KEYS))
            else:
                m = load_tile(maps + later * (K * K) + key, K, K, K - key, KEYS, INNER)
            total = product(m, load_tile(source + key * V, V, K - key, V - channel, INNER, VALUES), total, tl.float32)
        store_tile(target, V, K, V - channel, total)
        tl.debug_barrier()  # other threads read it next


@Kernel
@triton.jit(do_not_specialize=["heads", "group"])
def one_token(
    q_in: tl.tensor,
    k_in: tl.tensor,
    v_in: tl.tensor,
    g_in: tl.tensor,
    beta_in: tl.tensor,
    initial: tl.tensor,
    final: tl.tensor,
    o: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    NORMALISE: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    pair, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * VALUES
    row, head = pair // heads, pair % heads
    key = tl.arange(0, KEYS)
    q = tl.load(q_in + row * q_stride + head // group * K + key, mask=key < K, other=0.0).to(tl.float32)
    k = tl.load(k_in + row * k_stride + head // group * K + key, mask=key < K, other=0.0).to(tl.float32)
    if NORMALISE:
        q *= reciprocal_norm(q)
        k *= reciprocal_norm(k)
    v = load_tile(v_in + row * v_stride + head * V + channel, 0, 1, V - channel, 1, VALUES).to(tl.float32)
    state = tl.zeros((KEYS, VALUES), tl.float32)
    if initial is not None:
        state += load_tile(initial + pair * (K * V) + channel, V, K, V - channel, KEYS, VALUES)
        state *= tl.exp(tl.load(g_in + pair).to(tl.float32))
    error = v - tl.sum(state * k[:, None], 0, keep_dims=True)
    state += k[:, None] * (tl.load(beta_in + pair).to(tl.float32) * error)
    store_tile(o + pair * V + channel, 0, 1, V - channel, scale * tl.sum(state * q[:, None], 0, keep_dims=True))
    if final is not None:
        store_tile(final + pair * (K * V) + channel, V, K, V - channel, state)
