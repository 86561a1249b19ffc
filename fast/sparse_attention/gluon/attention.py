"""The three passes of ../triton/attention.py, which has their equations, with a program for each run of 64 slots.

The operands that stay, such as the queries, are held in registers where there is room: beside TMA's writes, shared
memory has no bandwidth for both sides of a matmul that is 64 wide.
"""

from typing import NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from twinops.fast.common.hopper import LEFT, ROWS, Descriptor, Shared, matmul, publish, rounded, transposed, upcast
from twinops.fast.common.kernels import LOG2_E
from twinops.fast.common.launching import Kernel
from twinops.fast.sparse_attention.gluon.loading import (
    FIRST,
    SECOND,
    SWIZZLED,
    Sources,
    TileRing,
    allocate_ring,
    begin_step,
    load_steps,
    masked,
    release,
    second_tile,
    stats_of,
    tile_of,
)
from twinops.fast.sparse_attention.gluon.planning import PIECE, PIECES, RUN, STEPS_AT, WIDTH, count_runs, of_sample
from twinops.fast.sparse_attention.triton.attention import LOWEST, ONE_HOT

_WIDE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
_WIDE_LEFT = gl.constexpr(gl.DotOperandLayout(0, _WIDE.value, 2))
_WIDE_ROWS = gl.constexpr(gl.SliceLayout(1, _WIDE.value))
_COPY = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
# A matmul's result after one exchange between lanes, so that four lanes cover 32 bytes of a row.
_SECTORS = gl.constexpr(
    gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [8, 0], [0, 16], [0, 32], [0, 64]], [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]],
        [[16, 0], [32, 0]], [], [64, 128],
    )
)  # fmt: skip
_SIZES = ["heads", "blocks", "loose"]
# Two programs share a multiprocessor, so that one's softmax runs beside the other's matmuls.
REGISTERS = 128  # of each thread at launch: the warpgroup then takes all but the loading warps'
_LOADER_REGISTERS = gl.constexpr(24)
_STAGES, _KEY_STAGES = gl.constexpr(3), gl.constexpr(2)


class Own(NamedTuple):
    """The run that a program owns, among the `runs` and `blocks` of its sample and head."""

    sample: gl.tensor
    head: gl.tensor
    pair: gl.tensor  # of sample and head
    run: gl.tensor
    runs: gl.tensor
    blocks: gl.tensor
    tokens: gl.tensor
    origins: gl.tensor
    steps: gl.tensor


@gluon.jit
def _locate(plan: gl.tuple, heads: gl.tensor, blocks: gl.tensor, loose: gl.tensor) -> tuple[Own, Sources]:
    order, lists, own_side, other_side, head_strides = plan
    index = gl.program_id(0) if order is None else gl.load(order + gl.program_id(0)).to(gl.int32)
    pair, run = index // count_runs(own_side), index % count_runs(own_side)
    sample, head = pair // heads, pair % heads
    listed = lists[0] + sample.to(gl.int64) * lists[1] + head.to(gl.int64) * lists[2] + run.to(gl.int64) * lists[3]
    tokens, origins, _, _, own_runs = of_sample(own_side, sample)
    _, _, corners, _, runs = of_sample(other_side, sample)
    own = Own(sample, head, pair, run, own_runs, blocks, tokens, origins, listed + STEPS_AT)
    return own, Sources(listed, corners, sample, (head * head_strides[0], head * head_strides[1]), runs, loose, pair)


@gluon.jit
def _tokens(own: Own, LAYOUT: gl.constexpr) -> gl.tensor:
    slot = own.run * RUN + gl.arange(0, RUN, gl.SliceLayout(1, LAYOUT))
    return gl.load(own.tokens + slot, mask=own.run < own.runs, other=-1)


@gluon.jit
def _columns(LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _rows_at(x: gl.tuple, own: Own, token: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    head = x[0] + own.sample.to(gl.int64) * x[1] + own.head.to(gl.int64) * x[3]
    return head + token.to(gl.int64)[:, None] * x[2] + _columns(LAYOUT)


@gluon.jit
def _gather(x: gl.tuple, own: Own, token: gl.tensor, LAYOUT: gl.constexpr = _SECTORS) -> gl.tensor:
    return gl.load(_rows_at(x, own, token, LAYOUT), mask=token[:, None] >= 0, other=0.0)


@gluon.jit
def _scatter(x: gl.tuple, own: Own, token: gl.tensor, tile: gl.tensor) -> None:
    gl.store(_rows_at(x, own, token, _SECTORS), gl.convert_layout(tile, _SECTORS), mask=token[:, None] >= 0)


@gluon.jit
def _block_vectors(vectors: gl.tensor, own: Own, LAYOUT: gl.constexpr) -> gl.tensor:
    piece = own.run * PIECES + gl.arange(0, RUN, gl.SliceLayout(1, LAYOUT)) // PIECE
    block = own.pair.to(gl.int64) * own.blocks + (gl.load(own.origins + piece) >> 5)
    return gl.load(vectors + block[:, None] * WIDTH + _columns(LAYOUT))


@gluon.jit
def _gated_coarse(gate: gl.tuple, coarse: gl.tensor, own: Own, token: gl.tensor) -> gl.tensor:
    added = _block_vectors(coarse, own, _SECTORS)
    if gate is not None:
        added = added * upcast(_gather(gate, own, token))
    return added


@gluon.jit
def _run_index(own: Own) -> gl.tensor:
    return own.pair.to(gl.int64) * own.runs + own.run


@gluon.jit
def _weights(x: gl.tensor) -> gl.tensor:
    return gl.convert_layout(rounded(x), _WIDE_LEFT, assert_trivial=True)


@gluon.jit
def _by_row(x: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, _WIDE_ROWS, assert_trivial=True)[:, None]


@gluon.jit
def _softmax_step(scores: gl.tensor, row_max: gl.tensor, row_sum: gl.tensor, scale: gl.tensor) -> gl.tuple:
    new_max = gl.maximum(row_max, gl.max(scores, 1))
    p, alpha = gl.exp2((scores - new_max[:, None]) * scale), gl.exp2((row_max - new_max) * scale)
    return p, alpha, new_max, row_sum * alpha + gl.sum(p, 1)


@gluon.jit
def _before_the_next_wait(p: gl.tensor, ring: TileRing, turn: gl.tensor) -> gl.tensor:
    """Return p, computed while one matmul still runs.

    The assembler moves a wait for a matmul above any arithmetic, but not above a wait at a barrier, even a passed one.
    """
    p = warpgroup_mma_wait(1, [p])
    second_tile(ring, turn)
    return p


@gluon.jit
def _attend(ring: TileRing, own: Own, tensors: gl.tuple, scale: gl.tensor, MASKED: gl.constexpr) -> None:
    """Write a run's o and softmax stats. Each step's softmax overlaps the previous step's matmul with the values."""
    q, gate, coarse, o, o_residual, row_maxes, log_sums = tensors
    queries = gl.convert_layout(_gather(q, own, _tokens(own, _SECTORS)), LEFT)
    steps = gl.load(own.steps)
    row_max, row_sum = gl.full([RUN], LOWEST, gl.float32, ROWS), gl.zeros([RUN], gl.float32, ROWS)
    acc, upcoming = gl.zeros([RUN, WIDTH], gl.float32, _WIDE), steps * 0
    if steps > 0:
        last, mask, upcoming = begin_step(ring, upcoming, MASKED)
        scores = warpgroup_mma_wait(0, [matmul(queries, transposed(tile_of(ring, last, FIRST)))])
        release(ring, last, FIRST, MASKED)
        p, alpha, row_max, row_sum = _softmax_step(masked(scores, mask, MASKED), row_max, row_sum, scale)
        weights = _weights(p)
        for _step in range(1, steps):
            turn, mask, upcoming = begin_step(ring, upcoming, MASKED)
            started = matmul(queries, transposed(tile_of(ring, turn, FIRST)))
            adding = matmul(weights, second_tile(ring, last), acc * _by_row(alpha))
            scores = warpgroup_mma_wait(1, [started])
            release(ring, turn, FIRST, MASKED)
            p, alpha, row_max, row_sum = _softmax_step(masked(scores, mask, MASKED), row_max, row_sum, scale)
            p = _before_the_next_wait(p, ring, last)
            acc = warpgroup_mma_wait(0, [adding])
            release(ring, last, SECOND, MASKED)
            weights, last = _weights(p), turn
        acc = warpgroup_mma_wait(0, [matmul(weights, second_tile(ring, last), acc * _by_row(alpha))])

    if own.run < own.runs:
        row_sum = gl.where(row_sum == 0, 1.0, row_sum)  # a row with no keys
        slot, query = _run_index(own) * RUN + gl.arange(0, RUN, ROWS), _tokens(own, _SECTORS)
        gl.store(row_maxes + slot, gl.where(gl.convert_layout(query, ROWS) < 0, float("inf"), row_max))
        gl.store(log_sums + slot, gl.log2(row_sum))
        result = gl.convert_layout(acc * _by_row(1.0 / row_sum), _SECTORS)
        if coarse is not None:
            result += _gated_coarse(gate, coarse, own, query)
        nearest = rounded(result)
        _scatter(o, own, query, nearest)
        _scatter(o_residual, own, query, rounded(result - upcast(nearest)))


@Kernel
@gluon.jit(do_not_specialize=_SIZES)
def hopper_attend(
    plan: gl.tuple,
    heads: gl.tensor,
    blocks: gl.tensor,
    loose: gl.tensor,
    k_tma: Descriptor,
    v_tma: Descriptor,
    packed: Descriptor,
    scale: gl.tensor,
    tensors: gl.tuple,
) -> None:
    """Write o, its residual and the softmax stats of a run of queries. `packed` is None unless the grid is ragged."""
    MASKED: gl.constexpr = packed is not None
    own, sources = _locate(plan, heads, blocks, loose)
    ring = allocate_ring(_STAGES, MASKED)
    gl.warp_specialize(
        [
            (_attend, (ring, own, tensors, scale * LOG2_E, MASKED)),
            (load_steps, (ring, sources, k_tma, packed, None, FIRST)),
            (load_steps, (ring, sources, v_tma, packed, None, SECOND)),
        ],
        [1, 1],
        [_LOADER_REGISTERS, _LOADER_REGISTERS],
    )


@gluon.jit
def _query_gradients(ring: TileRing, own: Own, tensors: gl.tuple, scale: gl.tensor) -> None:
    q, gate, coarse, o, o_residual, row_maxes, log_sums, do, lse_delta, dq_means, dq_out = tensors
    if own.run < own.runs:
        query, run, slot = _tokens(own, _SECTORS), _run_index(own), gl.arange(0, RUN, ROWS)
        do_rows = _gather(do, own, query)
        fine = upcast(_gather(o, own, query)) + upcast(_gather(o_residual, own, query))
        if coarse is not None:
            fine -= _gated_coarse(gate, coarse, own, query)
        row_max, log_sum = gl.load(row_maxes + run * RUN + slot), gl.load(log_sums + run * RUN + slot)
        has_gradient, lse = (log_sum != 0).to(gl.float32), row_max + log_sum / (scale * LOG2_E)
        delta = has_gradient * gl.convert_layout(gl.sum(upcast(do_rows) * fine, 1), ROWS, assert_trivial=True)
        gl.store(lse_delta + 2 * run * RUN + slot, lse)
        gl.store(lse_delta + (2 * run + 1) * RUN + slot, gl.where(log_sum != 0, delta, ONE_HOT))
        queries, do_tile = gl.convert_layout(_gather(q, own, query), LEFT), gl.convert_layout(do_rows, LEFT)

        steps = gl.load(own.steps)
        dq, upcoming = gl.zeros([RUN, WIDTH], gl.float32, _WIDE), steps * 0
        for _step in range(steps):
            turn, mask, upcoming = begin_step(ring, upcoming, True)
            keys = tile_of(ring, turn, FIRST)
            scores = matmul(queries, transposed(keys))
            dp = matmul(do_tile, transposed(second_tile(ring, turn)))
            p = gl.exp2((masked(warpgroup_mma_wait(1, [scores]), mask, True) - lse[:, None]) * (scale * LOG2_E))
            p = _before_the_next_wait(p, ring, turn)
            adding = matmul(_weights(p * (warpgroup_mma_wait(0, [dp]) - delta[:, None])), keys, dq)
            release(ring, turn, SECOND, True)
            dq = warpgroup_mma_wait(0, [adding])
            release(ring, turn, FIRST, True)

        dq *= _by_row(scale * has_gradient)
        if dq_means is not None:
            dq += _block_vectors(dq_means, own, _WIDE)
        _scatter(dq_out, own, _tokens(own, _SECTORS), rounded(dq))


@Kernel
@gluon.jit(do_not_specialize=_SIZES)
def hopper_query_gradients(
    plan: gl.tuple,
    heads: gl.tensor,
    blocks: gl.tensor,
    loose: gl.tensor,
    k_tma: Descriptor,
    v_tma: Descriptor,
    packed: Descriptor,
    scale: gl.tensor,
    tensors: gl.tuple,
) -> None:
    """Write dq for a run of queries on a ragged grid, and their lse and delta for `hopper_key_gradients`."""
    own, sources = _locate(plan, heads, blocks, loose)
    ring = allocate_ring(_STAGES, True)
    gl.warp_specialize(
        [
            (_query_gradients, (ring, own, tensors, scale)),
            (load_steps, (ring, sources, k_tma, packed, None, FIRST)),
            (load_steps, (ring, sources, v_tma, packed, None, SECOND)),
        ],
        [1, 1],
        [_LOADER_REGISTERS, _LOADER_REGISTERS],
    )


@gluon.jit
def _key_gradients(ring: TileRing, own: Own, held: Shared, tensors: gl.tuple, scale: gl.tensor) -> None:
    k, v, dk_means, dv_means, dk_out, dv_out = tensors
    key, keys, values = _tokens(own, _COPY), held.index(0), held.index(1)
    k_rows, v_rows = _gather(k, own, key, _COPY), _gather(v, own, key, _COPY)
    keys.store(k_rows)
    values.store(v_rows)
    publish()
    steps = gl.load(own.steps)
    dk, dv = gl.zeros([RUN, WIDTH], gl.float32, _WIDE), gl.zeros([RUN, WIDTH], gl.float32, _WIDE)
    upcoming = steps * 0
    for _step in range(steps):
        turn, mask, upcoming = begin_step(ring, upcoming, True)
        queries = tile_of(ring, turn, FIRST)
        scores = matmul(keys, transposed(queries))
        do_tile = second_tile(ring, turn)
        dp = matmul(values, transposed(do_tile))
        lse = stats_of(ring, turn, FIRST)
        p = gl.exp2((masked(warpgroup_mma_wait(1, [scores]), mask, True) - lse) * (scale * LOG2_E))
        delta = stats_of(ring, turn, SECOND)
        ds = _weights(gl.where(delta == ONE_HOT, 0.0, p * (warpgroup_mma_wait(0, [dp]) - delta)))
        to_dv, to_dk = matmul(_weights(p), do_tile, dv), matmul(ds, queries, dk)
        dv = warpgroup_mma_wait(1, [to_dv])
        release(ring, turn, SECOND, True)
        dk = warpgroup_mma_wait(0, [to_dk])
        release(ring, turn, FIRST, True)

    dk *= scale
    if dk_means is not None:
        dk += _block_vectors(dk_means, own, _WIDE)
        dv += _block_vectors(dv_means, own, _WIDE)
    token = _tokens(own, _SECTORS)
    _scatter(dk_out, own, token, rounded(dk))
    _scatter(dv_out, own, token, rounded(dv))


@Kernel
@gluon.jit(do_not_specialize=_SIZES)
def hopper_key_gradients(
    plan: gl.tuple,
    heads: gl.tensor,
    blocks: gl.tensor,
    loose: gl.tensor,
    q_tma: Descriptor,
    do_tma: Descriptor,
    packed: Descriptor,
    scale: gl.tensor,
    tensors: gl.tuple,
    lse_delta: gl.tensor,
) -> None:
    """Write dk and dv for a run of keys on a ragged grid. Here rows are keys, so p and dp are transposed."""
    own, sources = _locate(plan, heads, blocks, loose)
    ring, held = allocate_ring(_KEY_STAGES, True), gl.allocate_shared_memory(gl.bfloat16, [2, RUN, WIDTH], SWIZZLED)
    lse_delta += own.pair.to(gl.int64) * sources.runs * 2 * RUN
    gl.warp_specialize(
        [
            (_key_gradients, (ring, own, held, tensors, scale)),
            (load_steps, (ring, sources, q_tma, packed, lse_delta, FIRST)),
            (load_steps, (ring, sources, do_tma, packed, lse_delta, SECOND)),
        ],
        [1, 1],
        [_LOADER_REGISTERS, _LOADER_REGISTERS],
    )
