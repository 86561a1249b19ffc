"""The two passes along time. One program takes a piece of a sequence, a value head and a block of value channels.

The state stays in registers, transposed to [VALUES, KEYS], and so is every other tile that a program computes. Each
product then has a computed tile on its left and a loaded one on its right, which is the form that tensor cores take
without a trip through shared memory.

A launch covers `round_heads` heads from `first_head`, and its buffers of states hold only those. Stores come
late in a step: one through a descriptor first waits for the loads that the step before it began.
"""

import triton
import triton.language as tl

from twinops.fast.common.kernels import load_tile, product, store_tile
from twinops.fast.common.launching import Kernel
from twinops.fast.delta_rule.triton.chunk import (
    HIGH,
    K_IN,
    K_OUT,
    Q_IN,
    P,
    load_factor,
    load_last,
    load_triangle,
    skip_chunks,
    times_inverse,
)
from twinops.fast.delta_rule.triton.pieces import locate_piece
from twinops.fast.delta_rule.triton.tiles import load_rows, store_rows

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
