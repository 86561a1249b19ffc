"""The two passes along time. One program takes a sequence, a value head and a block of value channels.

The state stays in registers, transposed to [VALUES, KEYS], and so is every other tile that a program computes. Each
product then has a computed tile on its left and a loaded one on its right, which is the form that tensor cores take
without a trip through shared memory.
"""

import triton
import triton.language as tl

from twinops.fast.kernels.delta_rule.chunk import K_IN, K_OUT, Q_IN, load_decay, load_factor, load_square, times_inverse
from twinops.fast.kernels.layout import load_tile, product, store_tile
from twinops.fast.kernels.segments import sequence_span


@triton.jit
def _locate(
    order: tl.tensor, heads: tl.tensor, V: tl.constexpr, VALUES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's sequence, value head and first value channel."""
    across: tl.constexpr = (V + VALUES - 1) // VALUES
    pair = tl.program_id(0) // across
    sequence = pair // heads
    if order is not None:
        sequence = tl.load(order + sequence)
    return sequence, pair % heads, tl.program_id(0) % across * VALUES


@triton.jit
def _first_state(
    states: tl.tensor,
    at: tl.tensor,
    values: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> tl.tensor:
    if states is None:
        state = tl.zeros((VALUES, KEYS), tl.float32)
    else:
        state = tl.trans(load_tile(states + at, V, K, values, KEYS, VALUES)).to(tl.float32)
    return state


@triton.jit(do_not_specialize=["tokens", "heads", "group"])
def scan_forward(
    q_in: tl.tensor,
    k_in: tl.tensor,
    v_in: tl.tensor,
    a_in: tl.tensor,
    p_in: tl.tensor,
    factors: tl.tensor,
    offsets: tl.tensor,
    order: tl.tensor,
    initial: tl.tensor,
    final: tl.tensor,
    result: tl.tensor,
    states: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Write O to `result`; or, for the backward pass, E to `result` and each chunk's S to `states`."""
    DTYPE: tl.constexpr = a_in.dtype.element_ty
    sequence, head, channel = _locate(order, heads, V, VALUES)
    values = V - channel
    first_row, length, first_slot = sequence_span(offsets, sequence, tokens, CHUNK)
    state_at = (sequence.to(tl.int64) * heads + head) * (K * V) + channel
    state = _first_state(initial, state_at, values, K, V, KEYS, VALUES)

    for chunk in range(tl.cdiv(length, CHUNK)):
        row, rows = first_row + chunk * CHUNK, length - chunk * CHUNK
        block = (first_slot + chunk) * heads + head
        k = load_tile(k_in + row * k_stride + head // group * K, k_stride, rows, K, CHUNK, KEYS)
        v = load_tile(v_in + row * v_stride + head * V + channel, v_stride, rows, values, CHUNK, VALUES)
        rounded = state.to(DTYPE)
        recalled = product(rounded, tl.trans(k), None, DTYPE) * load_factor(factors, block, K_IN, CHUNK)[None, :]
        e = times_inverse(tl.trans(v) - recalled, a_in, block, True, CHUNK)
        if states is None:
            q = load_tile(q_in + row * q_stride + head // group * K, q_stride, rows, K, CHUNK, KEYS)
            out = product(rounded, tl.trans(q), None, DTYPE) * load_factor(factors, block, Q_IN, CHUNK)[None, :]
            out = product(e, tl.trans(load_square(p_in, block, CHUNK)), out, DTYPE)
        else:
            store_tile(states + (block * V + channel) * K, K, values, K, state)
            out = e
        out = out.to(result.dtype.element_ty)
        store_tile(result + (row * heads + head) * V + channel, heads * V, rows, values, tl.trans(out))
        state *= load_decay(factors, block, CHUNK)
        state = product(e * load_factor(factors, block, K_OUT, CHUNK)[None, :], k, state, DTYPE)

    if final is not None:
        store_tile(final + state_at, V, K, values, tl.trans(state))


@triton.jit(do_not_specialize=["tokens", "heads", "group"])
def scan_reverse(
    q_in: tl.tensor,
    k_in: tl.tensor,
    do_in: tl.tensor,
    a_in: tl.tensor,
    p_in: tl.tensor,
    factors: tl.tensor,
    offsets: tl.tensor,
    order: tl.tensor,
    dfinal: tl.tensor,
    dinitial: tl.tensor,
    dv_out: tl.tensor,
    dstates: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    do_stride: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Write dV, and each chunk's dS+ to `dstates`."""
    DTYPE: tl.constexpr = a_in.dtype.element_ty
    sequence, head, channel = _locate(order, heads, V, VALUES)
    values = V - channel
    first_row, length, first_slot = sequence_span(offsets, sequence, tokens, CHUNK)
    state_at = (sequence.to(tl.int64) * heads + head) * (K * V) + channel
    dstate = _first_state(dfinal, state_at, values, K, V, KEYS, VALUES)

    chunks = tl.cdiv(length, CHUNK)
    for done in range(chunks):
        chunk = chunks - 1 - done
        row, rows = first_row + chunk * CHUNK, length - chunk * CHUNK
        block = (first_slot + chunk) * heads + head
        q = load_tile(q_in + row * q_stride + head // group * K, q_stride, rows, K, CHUNK, KEYS)
        k = load_tile(k_in + row * k_stride + head // group * K, k_stride, rows, K, CHUNK, KEYS)
        do = tl.trans(load_tile(do_in + row * do_stride + head * V + channel, do_stride, rows, values, CHUNK, VALUES))
        rounded = dstate.to(DTYPE)
        store_tile(dstates + (block * V + channel) * K, K, values, K, dstate)
        de = product(rounded, tl.trans(k), None, DTYPE) * load_factor(factors, block, K_OUT, CHUNK)[None, :]
        de = product(do, load_square(p_in, block, CHUNK), de, DTYPE)
        dv = times_inverse(de, a_in, block, False, CHUNK)
        narrow = dv.to(dv_out.dtype.element_ty)
        store_tile(dv_out + (row * heads + head) * V + channel, heads * V, rows, values, tl.trans(narrow))
        dstate *= load_decay(factors, block, CHUNK)
        dstate = product(do * load_factor(factors, block, Q_IN, CHUNK)[None, :], q, dstate, DTYPE)
        dstate = product(dv * -load_factor(factors, block, K_IN, CHUNK)[None, :], k, dstate, DTYPE)

    if dinitial is not None:
        store_tile(dinitial + state_at, V, K, values, tl.trans(dstate))
