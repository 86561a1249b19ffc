"""The scans along time. A program takes a piece of a sequence, a value head and BLOCK_V value channels. In each chunk,

    e      = A (v - K_IN k state)                   dv     = A^T (P^T do + K_OUT k dstate)
    out    = Q_IN q state + P e                     dstate = decay dstate + (Q_IN q)^T do - (K_IN k)^T dv
    state  = decay state + (K_OUT k)^T e

The state stays in registers, transposed to [BLOCK_V, BLOCK_K], and so is every other tile that a program computes. Each
matmul then has a computed tile on its left and a loaded one on its right, which tensor cores take without a trip
through shared memory. Stores come late in a step, since a TMA store waits for the loads that the step before began.
A launch covers `round_heads` heads from `first_head`, and its buffers of states hold only those.
With a decay for each key channel, q and k come with their decay from the chunk's start, `k_out_in` is k with its decay
to the chunk's end, and `decays` [slots, HV, K] is that of the whole chunk.

Long sequences are split into pieces, which are scanned in parallel and joined exactly. A piece changes the state by an
affine map, S+ = M S + N, and its gradient by dS = M^T dS+ + N'. A scan from zero gives N or N', and a scan of the
identity with no values gives M. `join_pieces` chains the maps, which leaves the true state at every boundary.
A sequence of over two pieces is split every `piece_len` tokens from its start. Boundaries thus lie at least `piece_len`
rows apart in the whole batch, so the one at row r has the index r // piece_len - 1, and the device needs no table.
"""

import triton
import triton.language as tl

from twinops.fast.common.kernels import load_tile, matmul, sequence_at, sequence_span, store_tile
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

_SIZES = ["sequences", "tokens", "piece_len", "boundaries", "heads", "group", "first_head", "round_heads"]


@triton.jit
def locate_piece(
    cu_seqlens: tl.tensor,
    order: tl.tensor,
    split: tl.tuple,
    index: tl.tensor,
    ENDS_AT_BOUNDARY: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return a piece's (sequence, first row, length, first slot, boundary before it or -1, boundary after it or -1).

    Piece `index` starts or ends at that boundary, and has a length of -1 if there is none. The indices after the
    boundaries' are the first pieces of the sequences.
    """
    sequences, tokens, piece_len, boundaries = split
    reach = (index + 1).to(tl.int64) * piece_len
    if index < boundaries:
        sequence = sequence_at(cu_seqlens, reach - 1, sequences, tokens)
    elif order is None:
        sequence = index - boundaries
    else:
        sequence = tl.load(order + (index - boundaries))
    start, length, slot = sequence_span(cu_seqlens, sequence, tokens, CHUNK)
    is_split, skipped = length > 2 * piece_len, 0
    if index < boundaries:
        skipped = (tl.cdiv(reach - start, piece_len) * piece_len).to(tl.int32)
        length = tl.where(is_split & (reach > start) & (skipped < length), length, -1)
        skipped = tl.where(length < 0, 0, skipped - ENDS_AT_BOUNDARY * piece_len)
    size = tl.where(is_split, tl.minimum(length - skipped, piece_len), length)
    after = (start + skipped) // piece_len
    before = tl.where(skipped > 0, after - 1, -1)
    return (
        sequence,
        start + skipped,
        size,
        slot + skipped // CHUNK,
        before,
        tl.where(skipped + size < length, after, -1),
    )


@triton.jit
def _first_state(
    given: tl.tensor,
    boundary_states: tl.tensor,
    sequence: tl.tensor,
    boundary: tl.tensor,
    heads: tl.tensor,
    offset: tl.tensor,
    values: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> tl.tensor:
    """Return the state at `boundary`. With none, return the one that the caller gave, or zeros."""
    state = tl.zeros((BLOCK_K, BLOCK_V), tl.float32)
    if given is not None:
        at = given + sequence.to(tl.int64) * heads * (K * V) + offset
        state += load_tile(at, V, tl.where(boundary < 0, K, 0), values, BLOCK_K, BLOCK_V)
    if boundary_states is not None:
        at = boundary_states + boundary * heads * (K * V) + offset
        state += load_tile(at, V, tl.where(boundary < 0, 0, K), values, BLOCK_K, BLOCK_V)
    return tl.trans(state)


@triton.jit
def _chunk_decay(
    factors: tl.tensor, decays: tl.tensor, block: tl.tensor, K: tl.constexpr, CHUNK: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Return gamma_last: one number, or a row with one for each key channel."""
    if decays is None:
        decay = tl.exp2(load_last(factors, HIGH, CHUNK))
    else:
        key = tl.arange(0, BLOCK_K)
        decay = tl.load(decays + block * K + key, mask=key < K, other=0.0)[None, :]
    return decay


@Kernel
@triton.jit(do_not_specialize=_SIZES)
def scan_forward(
    q_in: tl.tensor_descriptor | tl.tuple,
    k_in: tl.tensor_descriptor | tl.tuple,
    v_in: tl.tensor_descriptor | tl.tuple,
    triangles: tl.tensor,
    factors: tl.tensor,
    cu_seqlens: tl.tensor,
    order: tl.tensor,
    initial: tl.tensor,
    boundary_states: tl.tensor,
    maps: tl.tensor,
    final: tl.tensor,
    result: tl.tensor_descriptor | tl.tuple,
    states: tl.tensor_descriptor | tl.tuple,
    sequences: tl.tensor,
    tokens: tl.tensor,
    piece_len: tl.tensor,
    boundaries: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    first_head: tl.tensor,
    round_heads: tl.tensor,
    k_out_in: tl.tensor_descriptor | tl.tuple,
    decays: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Scan a piece forward in time, and write its outputs, its states for the backward, or its affine map.

    With `result` alone, write O to it. With `states` too, for the backward, write E to `result` and each chunk's S to
    `states`. With neither, write each piece's N to `boundary_states` and M to `maps`; for M, the identity follows the
    value channels.
    """
    DTYPE: tl.constexpr = triangles.dtype.element_ty
    MAP_ONLY: tl.constexpr = result is None
    PADDED: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V * BLOCK_V
    value_blocks: tl.constexpr = (PADDED + MAP_ONLY * K + BLOCK_V - 1) // BLOCK_V
    pair, channel = tl.program_id(0) // value_blocks, tl.program_id(0) % value_blocks * BLOCK_V
    head, values = first_head + pair % round_heads, V - channel
    sequence, first_row, length, first_slot, before, after = locate_piece(
        cu_seqlens, order, (sequences, tokens, piece_len, boundaries), pair // round_heads, MAP_ONLY, CHUNK
    )
    if (length < 0) | ((channel >= PADDED) & (before < 0)):
        return
    offset = head.to(tl.int64) * (K * V) + channel
    start_states = None if MAP_ONLY else boundary_states
    state = _first_state(initial, start_states, sequence, before, heads, offset, values, K, V, BLOCK_K, BLOCK_V)
    if MAP_ONLY:
        identity = tl.arange(0, BLOCK_V)[:, None] + (channel - PADDED) == tl.arange(0, BLOCK_K)[None, :]
        state = tl.where(identity, 1.0, state)

    triangles, factors = skip_chunks(triangles, factors, first_slot * heads + head, CHUNK)
    key_column, value_column = head // group * K, head * V + channel
    state_row = (first_slot * round_heads + head - first_head) * V + channel
    if states is not None:
        store_rows(states, state_row, tl.where(length > 0, values, 0), 0, K, state)
    for chunk in tl.range(tl.cdiv(length, CHUNK), num_stages=STAGES):
        row, rows = first_row + chunk * CHUNK, length - chunk * CHUNK
        decay = _chunk_decay(factors, decays, (first_slot + chunk) * heads + head, K, CHUNK, BLOCK_K)
        k = load_rows(k_in, row, rows, key_column, K, CHUNK, BLOCK_K)
        k_out = k if k_out_in is None else load_rows(k_out_in, row, rows, key_column, K, CHUNK, BLOCK_K)
        v = load_rows(v_in, row, tl.where(values > 0, rows, 0), value_column, values, CHUNK, BLOCK_V)
        rounded = state.to(DTYPE)
        k_state = matmul(rounded, tl.trans(k), None, DTYPE)
        if states is None and not MAP_ONLY:
            q = load_rows(q_in, row, rows, key_column, K, CHUNK, BLOCK_K)
            out = matmul(rounded, tl.trans(q), None, DTYPE) * load_factor(factors, Q_IN, CHUNK)[None, :]
        e = times_inverse(tl.trans(v) - k_state * load_factor(factors, K_IN, CHUNK)[None, :], triangles, True, CHUNK)
        if states is not None:
            store_rows(result, row, rows, value_column, values, tl.trans(e.to(DTYPE)))
        elif not MAP_ONLY:
            out = matmul(e, tl.trans(load_triangle(triangles, P, CHUNK)), out, DTYPE)
            store_rows(result, row, rows, value_column, values, tl.trans(out.to(v.dtype)))
        state = matmul(e * load_factor(factors, K_OUT, CHUNK)[None, :], k_out, state * decay, DTYPE)
        if states is not None:
            state_row += round_heads * V
            store_rows(states, state_row, tl.where(rows > CHUNK, values, 0), 0, K, state)
        triangles, factors = skip_chunks(triangles, factors, heads, CHUNK)

    if MAP_ONLY:
        if channel < PADDED:
            store_tile(boundary_states + after * heads * (K * V) + offset, V, K, values, tl.trans(state))
        else:
            column = channel - PADDED
            store_tile(maps + (after * heads + head) * (K * K) + column, K, K, K - column, tl.trans(state))
    elif final is not None:
        at = final + sequence.to(tl.int64) * heads * (K * V) + offset
        store_tile(at, V, tl.where(after < 0, K, 0), values, tl.trans(state))


@Kernel
@triton.jit(do_not_specialize=_SIZES)
def scan_reverse(
    q_in: tl.tensor_descriptor | tl.tuple,
    k_in: tl.tensor_descriptor | tl.tuple,
    do_in: tl.tensor_descriptor | tl.tuple,
    triangles: tl.tensor,
    factors: tl.tensor,
    cu_seqlens: tl.tensor,
    order: tl.tensor,
    dfinal: tl.tensor,
    boundary_dstates: tl.tensor,
    dinitial: tl.tensor,
    dv_out: tl.tensor_descriptor | tl.tuple,
    dstates: tl.tensor_descriptor | tl.tuple,
    sequences: tl.tensor,
    tokens: tl.tensor,
    piece_len: tl.tensor,
    boundaries: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    first_head: tl.tensor,
    round_heads: tl.tensor,
    k_out_in: tl.tensor_descriptor | tl.tuple,
    decays: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Write dV, and each chunk's dS+ to `dstates`. With neither, write each piece's N' to `boundary_dstates`."""
    DTYPE: tl.constexpr = triangles.dtype.element_ty
    MAP_ONLY: tl.constexpr = dv_out is None
    value_blocks: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    pair, channel = tl.program_id(0) // value_blocks, tl.program_id(0) % value_blocks * BLOCK_V
    head, values = first_head + pair % round_heads, V - channel
    sequence, first_row, length, first_slot, before, after = locate_piece(
        cu_seqlens, order, (sequences, tokens, piece_len, boundaries), pair // round_heads, False, CHUNK
    )
    if length < 0:
        return
    offset = head.to(tl.int64) * (K * V) + channel
    start_states = None if MAP_ONLY else boundary_dstates
    dstate = _first_state(dfinal, start_states, sequence, after, heads, offset, values, K, V, BLOCK_K, BLOCK_V)

    last = tl.cdiv(length, CHUNK) - 1
    triangles, factors = skip_chunks(triangles, factors, (first_slot + last) * heads + head, CHUNK)
    key_column, value_column = head // group * K, head * V + channel
    state_row = ((first_slot + last) * round_heads + head - first_head) * V + channel
    if not MAP_ONLY:
        store_rows(dstates, state_row, tl.where(length > 0, values, 0), 0, K, dstate)
    for done in tl.range(last + 1, num_stages=STAGES):
        chunk = last - done
        row, rows = first_row + chunk * CHUNK, length - chunk * CHUNK
        decay = _chunk_decay(factors, decays, (first_slot + chunk) * heads + head, K, CHUNK, BLOCK_K)
        q = load_rows(q_in, row, rows, key_column, K, CHUNK, BLOCK_K)
        k = load_rows(k_in, row, rows, key_column, K, CHUNK, BLOCK_K)
        k_out = k if k_out_in is None else load_rows(k_out_in, row, rows, key_column, K, CHUNK, BLOCK_K)
        do = tl.trans(load_rows(do_in, row, rows, value_column, values, CHUNK, BLOCK_V))
        de = matmul(dstate, tl.trans(k_out), None, DTYPE) * load_factor(factors, K_OUT, CHUNK)[None, :]
        de = matmul(do, load_triangle(triangles, P, CHUNK), de, DTYPE)
        dv = times_inverse(de, triangles, False, CHUNK)
        dstate = matmul(do * load_factor(factors, Q_IN, CHUNK)[None, :], q, dstate * decay, DTYPE)
        if not MAP_ONLY:
            store_rows(dv_out, row, rows, value_column, values, tl.trans(dv.to(k.dtype)))
        dstate = matmul(dv * -load_factor(factors, K_IN, CHUNK)[None, :], k, dstate, DTYPE)
        if not MAP_ONLY:
            state_row -= round_heads * V
            store_rows(dstates, state_row, tl.where(chunk > 0, values, 0), 0, K, dstate)
        triangles, factors = skip_chunks(triangles, factors, -heads, CHUNK)

    if MAP_ONLY:
        store_tile(boundary_dstates + before * heads * (K * V) + offset, V, K, values, tl.trans(dstate))
    elif dinitial is not None:
        at = dinitial + sequence.to(tl.int64) * heads * (K * V) + offset
        store_tile(at, V, tl.where(before < 0, K, 0), values, tl.trans(dstate))


@Kernel
@triton.jit(do_not_specialize=["sequences", "tokens", "piece_len", "boundaries", "heads"])
def join_pieces(
    boundary_states: tl.tensor,
    maps: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    piece_len: tl.tensor,
    boundaries: tl.tensor,
    heads: tl.tensor,
    REVERSE: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_INNER: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """In `boundary_states`, turn each N into S, or each N' into dS.

    The program of a sequence's first boundary does them all. `maps` holds the M of the piece that ends at each.
    With several stages, whole maps are loaded ahead and the state stays on the chip. With one, it goes through memory.
    """
    value_blocks: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    pair, channel = tl.program_id(0) // value_blocks, tl.program_id(0) % value_blocks * BLOCK_V
    first, head = pair // heads, pair % heads
    sequence, _, size, _, before, _ = locate_piece(
        cu_seqlens, None, (sequences, tokens, piece_len, boundaries), first, True, 1
    )
    if (size < 0) | (before >= 0):
        return
    _, length, _ = sequence_span(cu_seqlens, sequence, tokens, 1)
    links = (length - 1) // piece_len - 1
    if STAGES > 1:
        tl.static_assert(not REVERSE, "transposing the maps takes longer than loading them ahead saves")
        start = first.to(tl.int64) * heads + head
        state = load_tile(boundary_states + start * (K * V) + channel, V, K, V - channel, BLOCK_K, BLOCK_V)
        for link in tl.range(links.to(tl.int32), num_stages=STAGES):
            later = start + (link + 1) * heads.to(tl.int64)
            m = load_tile(maps + later * (K * K), K, K, K, BLOCK_K, BLOCK_K)
            target = boundary_states + later * (K * V) + channel
            state = matmul(m, state, load_tile(target, V, K, V - channel, BLOCK_K, BLOCK_V), tl.float32)
            store_tile(target, V, K, V - channel, state)
    else:
        for link in range(links):
            later = (first + (links - link if REVERSE else link + 1)).to(tl.int64) * heads + head
            source = boundary_states + (later if REVERSE else later - heads) * (K * V) + channel
            target = boundary_states + (later - heads if REVERSE else later) * (K * V) + channel
            acc = load_tile(target, V, K, V - channel, BLOCK_K, BLOCK_V)
            for key in range(0, K, BLOCK_INNER):
                if REVERSE:
                    m = tl.trans(load_tile(maps + (later * K + key) * K, K, K - key, K, BLOCK_INNER, BLOCK_K))
                else:
                    m = load_tile(maps + later * (K * K) + key, K, K, K - key, BLOCK_K, BLOCK_INNER)
                state = load_tile(source + key * V, V, K - key, V - channel, BLOCK_INNER, BLOCK_V)
                acc = matmul(m, state, acc, tl.float32)
            store_tile(target, V, K, V - channel, acc)
            tl.debug_barrier()  # other threads read it next


@triton.jit
def decode_token(
    q_in: tl.tensor,
    k_in: tl.tensor,
    v_in: tl.tensor,
    g: tl.tensor,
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
    L2NORM: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """Decode one token, in fp32:  S' = exp(g) S;  S = S' + beta k (v - S'^T k)^T;  o = scale S^T q."""
    pair, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_V
    row, head = pair // heads, pair % heads
    key = tl.arange(0, BLOCK_K)
    q = tl.load(q_in + row * q_stride + head // group * K + key, mask=key < K, other=0.0).to(tl.float32)
    k = tl.load(k_in + row * k_stride + head // group * K + key, mask=key < K, other=0.0).to(tl.float32)
    if L2NORM:
        q *= reciprocal_norm(q)
        k *= reciprocal_norm(k)
    v = load_tile(v_in + row * v_stride + head * V + channel, 0, 1, V - channel, 1, BLOCK_V).to(tl.float32)
    state = tl.zeros((BLOCK_K, BLOCK_V), tl.float32)
    if initial is not None:
        state += load_tile(initial + pair * (K * V) + channel, V, K, V - channel, BLOCK_K, BLOCK_V)
        state *= tl.exp(g)
    error = v - tl.sum(state * k[:, None], 0, keep_dims=True)
    state += k[:, None] * (tl.load(beta_in + pair).to(tl.float32) * error)
    store_tile(o + pair * V + channel, 0, 1, V - channel, scale * tl.sum(state * q[:, None], 0, keep_dims=True))
    if final is not None:
        store_tile(final + pair * (K * V) + channel, V, K, V - channel, state)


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
    L2NORM: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    g = tl.load(g_in + tl.program_id(0)).to(tl.float32)
    decode_token(
        q_in, k_in, v_in, g, beta_in, initial, final, o, q_stride, k_stride, v_stride, scale, heads, group, L2NORM, K,
        V, BLOCK_K, BLOCK_V,
    )  # fmt: skip
