"""One warpgroup makes a chunk's factors, P and A in shared memory. ../triton/chunks.py defines them.

A = (I + lower)^-1 comes from doubling diagonal blocks: with X the inverse of the blocks and J = -lower where two of
them join, X + X J X is the inverse of blocks twice as large. Up to 16, each warp does that for its own block, in
registers. The last two doublings are matmuls of whole tiles.

Unit keys keep A near 1, so fp16 has the range for it. Without the L2 norm, each chunk decides for itself: the norm of A
is at most exp((1 + sum(lower^2)) / 2), by Carleman's inequality. Where that sum is large, as for long or repeated keys,
a matrix is the sum of two parts in bf16, which takes three matmuls for one.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, mma_v2, warpgroup_mma_wait

from twinops.fast.common.hopper import (
    MMA,
    ROWS,
    TILE,
    TILE_BYTES,
    Descriptor,
    Shared,
    allocate_barriers,
    allocate_tiles,
    diagonal_sides,
    fetch_pair,
    hidden_zero,
    inner_products,
    invalidate_barriers,
    matmul,
    operand,
    pair,
    positions,
    publish,
    rounded,
    sync_threads,
    upcast,
)
from twinops.fast.common.kernels import LOG2_E
from twinops.fast.common.launching import Kernel
from twinops.fast.delta_rule.gluon.chunks import (
    PARTS,
    SIZES,
    Piece,
    allocate_factors,
    block_of,
    chunk_rows,
    decay_mask,
    decay_to_end,
    factor,
    for_columns,
    for_rows,
    own_piece,
    save_factors,
    save_triangle,
    triangles_at,
)
from twinops.fast.delta_rule.triton.chunks import BETA, HIGH, L2_EPS, LOW, Q_IN, RK, A

_GATES = gl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))  # each warp has them all
_BLOCKS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1, 1], [1, 16, 8]))  # [warp, 16, 16]
_ROUNDING = gl.constexpr(1.5 * 2**15)  # adding it leaves multiples of 2^-8, whose sum over a chunk is exact
_MOST_SQUARES = gl.constexpr(16.0)  # then A is below 4,915
# Four vectors, of which each of the four threads that share a row has one.
_FOUR = gl.constexpr(
    gl.DistributedLinearLayout([[0, 8]], [[1, 0], [2, 0], [0, 1], [0, 2], [0, 4]], [[0, 16], [0, 32]], [], [4, 64])
)


@gluon.jit
def load_gates(gates: gl.tuple, piece: Piece, chunk: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Return a chunk's g and beta."""
    row, rows = chunk_rows(piece, chunk)
    token = gl.arange(0, TILE, _GATES)
    at = (row * piece.heads + piece.head) + token * piece.heads
    return gl.load(gates[0] + at, mask=token < rows, other=0.0), gl.load(gates[1] + at, mask=token < rows, other=0.0)


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def store_gates(gates: gl.tuple, factors: Shared) -> None:
    """Store HIGH, LOW and BETA. Sums in fp64 would wait for the tensor cores, whose pipe they share."""
    # exp(-128) is already 0 in fp32, and the floor keeps -inf out of the differences.
    g = gates[0].to(gl.float32)
    g = gl.where(g < -128.0, -128.0, g) * LOG2_E
    coarse = (g + _ROUNDING) - _ROUNDING
    coarse, fine = gl.associative_scan(coarse, 0, _add), gl.associative_scan(g - coarse, 0, _add)
    high = coarse + fine
    factor(factors, HIGH).store(high)
    factor(factors, LOW).store((coarse - high) + fine)
    factor(factors, BETA).store(gates[1].to(gl.float32))


@gluon.jit
def _parts(x: gl.tensor, FP16: gl.constexpr) -> gl.tuple:
    if FP16:
        parts: gl.tuple = (rounded(x, gl.float16),)
    else:
        high = rounded(x)
        parts = high, rounded(x - upcast(high))
    return parts


@gluon.jit
def _store_parts(tiles: gl.tuple, parts: gl.tuple) -> None:
    for part in gl.static_range(len(parts)):
        tiles[part].store(parts[part])


@gluon.jit
def _block_products(a: gl.tuple, b: gl.tuple, acc: gl.tensor) -> gl.tensor:
    """Return acc + a @ b^T for each warp's block. The transpose is what lets both stay in their registers."""
    for i in gl.static_range(len(a)):
        for j in gl.static_range(len(b) - i):
            left = gl.convert_layout(a[i], gl.DotOperandLayout(0, _BLOCKS, 2), assert_trivial=True)
            right = gl.convert_layout(b[j].permute(0, 2, 1), gl.DotOperandLayout(1, _BLOCKS, 2), assert_trivial=True)
            acc = mma_v2(left, right, acc)
    return acc


@gluon.jit
def _tile_product(a: gl.tuple, b: gl.tuple, acc: gl.base_value) -> gl.base_value:
    started = matmul(operand(a[0]), b[0], acc)
    if len(a) == 2:
        started = matmul(operand(a[1]), b[0], matmul(operand(a[0]), b[1], started))
    return started


@gluon.jit
def _diagonal_blocks(tile: gl.tensor) -> gl.tensor:
    """Return each warp's diagonal block of 16, which is in its own registers."""
    even, odd = gl.split(tile.reshape([4, 16, 2, 2, 16]).permute(0, 1, 4, 2, 3))
    columns = gl.split(even) + gl.split(odd)
    warp = gl.arange(0, 4, gl.SliceLayout(1, gl.SliceLayout(2, _BLOCKS)))[:, None, None]
    blocks = gl.convert_layout(columns[0], _BLOCKS, assert_trivial=True)
    for index in gl.static_range(1, 4):
        other = gl.convert_layout(columns[index % 2 * 2 + index // 2], _BLOCKS, assert_trivial=True)
        blocks = gl.where(warp == index, other, blocks)
    return blocks


@gluon.jit
def _apart() -> gl.tensor:
    """Return row ^ column in a block. Its highest bit is the size of the blocks that the element joins."""
    row = gl.arange(0, 16, gl.SliceLayout(0, gl.SliceLayout(2, _BLOCKS)))
    return row[None, :, None] ^ gl.arange(0, 16, gl.SliceLayout(0, gl.SliceLayout(1, _BLOCKS)))[None, None, :]


@gluon.jit
def _invert_blocks(blocks: gl.tensor, FP16: gl.constexpr) -> gl.tensor:
    """Return a tile with the inverses of I - blocks on its diagonal."""
    row, column = positions()
    apart = _apart()
    zeros = gl.zeros([4, 16, 16], gl.float32, _BLOCKS)
    identity = gl.where(apart == 0, 1.0, zeros)
    inverse = gl.where(apart == 1, blocks, identity)
    transpose = _block_products(_parts(identity, FP16)[:1], _parts(inverse, FP16), zeros)
    for level in gl.static_range(1, 4):
        joins = _parts(gl.where(apart >> level == 1, blocks, 0.0), FP16)
        held, half_done = _parts(inverse, FP16), _parts(_block_products(_parts(transpose, FP16), joins, zeros), FP16)
        inverse = _block_products(held, half_done, inverse)
        if level < 3:
            transpose = _block_products(half_done, held, transpose)
    doubled = gl.join(inverse, inverse)
    repeated = gl.join(doubled, doubled).permute(0, 1, 3, 4, 2).reshape([TILE, TILE])
    return gl.where(row // 16 == column // 16, gl.convert_layout(repeated, MMA, assert_trivial=True), 0.0)


@gluon.jit
def _join_blocks(inverse: gl.tensor, joining_tiles: gl.tuple, inverse_tiles: gl.tuple, FP16: gl.constexpr) -> gl.tensor:
    """Return (I - joining)^-1, given the inverse of its diagonal blocks of 16."""
    row, column = positions()
    for level in gl.static_range(4, 6):
        held = _parts(inverse, FP16)
        _store_parts(inverse_tiles, held)
        publish()
        left = warpgroup_mma_wait(0, [_tile_product(held, joining_tiles, None)])
        joins = (column >> level & 1 == 0) & (row >> level == (column >> level) + 1)
        left = _parts(gl.where(joins, left, 0.0), FP16)
        inverse = warpgroup_mma_wait(0, [_tile_product(left, inverse_tiles, inverse)])
        sync_threads()
    return inverse


@gluon.jit
def _invert(joining: gl.tensor, triangles: gl.tuple, zero: gl.tensor, FP16: gl.constexpr) -> gl.tensor:
    """Return (I - joining)^-1, computed in fp16 or in two parts, which use the tiles of A."""
    spare = pair(allocate_tiles(2, gl.float16 if FP16 else gl.bfloat16), zero)
    joining_tiles, inverse_tiles = (spare[:1], spare[1:]) if FP16 else (spare, triangles[1:])
    _store_parts(joining_tiles, _parts(joining, FP16))
    return _join_blocks(_invert_blocks(_diagonal_blocks(joining), FP16), joining_tiles, inverse_tiles, FP16)


@gluon.jit
def _store_first_factors(vectors: gl.tuple, factors: Shared) -> None:
    """Store Q_IN, K_IN, K_OUT and RQ at once, with one thread for each number."""
    which, four = gl.arange(0, 4, gl.SliceLayout(1, _FOUR))[:, None], gl.zeros([4, TILE], gl.float32, _FOUR)
    for index in gl.static_range(4):
        vector = gl.convert_layout(vectors[index], gl.SliceLayout(0, _FOUR), assert_trivial=True)
        four = gl.where(which == index, vector[None, :], four)
    factors.slice(Q_IN * TILE, 4 * TILE).store(four.reshape([4 * TILE]))


@gluon.jit
def _reciprocal_norm(products: gl.tensor) -> gl.tensor:
    squares = gl.sum(gl.where(_apart() == 0, _diagonal_blocks(products), 0.0), 2).reshape([TILE])
    return gl.rsqrt(gl.convert_layout(squares, ROWS, assert_trivial=True) + L2_EPS)


@gluon.jit
def prepare_chunk(
    q: gl.tuple,
    k: gl.tuple,
    scale: gl.tensor,
    factors: Shared,
    triangles: gl.tuple,
    chunk: gl.tensor,
    L2NORM: gl.constexpr,
) -> None:
    """Write a chunk's `factors` and `triangles` (P, A and A's residual) to shared memory. Call `store_gates` first."""
    kk = inner_products(k, k)
    if L2NORM:
        qq = inner_products(q, q)
        kk = warpgroup_mma_wait(2, [kk])
        rk = _reciprocal_norm(kk)
        rq = _reciprocal_norm(warpgroup_mma_wait(0, [qq]))
    else:
        kk = warpgroup_mma_wait(0, [kk])
        rq = gl.full([TILE], 1.0, gl.float32, ROWS)
        rk = rq
    factor(factors, RK).store(rk)
    sync_threads()

    gamma, rho_beta = gl.exp2(for_rows(factors, HIGH)), decay_to_end(factors) * for_rows(factors, BETA)
    _store_first_factors((scale * gamma * rq, gamma * rk, rho_beta * rk, rq), factors)
    i, j = diagonal_sides(hidden_zero(chunk, 0))
    decay_beta = decay_mask(factors, i >= j) * (for_columns(factors, BETA) * for_columns(factors, RK))
    qk = inner_products(q, k)
    joining = gl.where(i > j, kk * decay_beta * -rk[:, None], 0.0)
    fits_fp16 = L2NORM or gl.sum(gl.sum(joining * joining, 1), 0) <= _MOST_SQUARES
    triangles[0].store(rounded(warpgroup_mma_wait(0, [qk]) * decay_beta * (scale * rq)[:, None]))
    # The zeros differ, since ptxas 12.8 can make a descriptor that both sides share on one side only.
    if L2NORM or fits_fp16:
        inverse = _invert(joining, triangles, hidden_zero(chunk, 0), True)
    else:
        inverse = _invert(joining, triangles, hidden_zero(chunk, 1), False)
    _store_parts(triangles[1:], _parts(inverse, False))
    publish()


@Kernel
@gluon.jit(do_not_specialize=SIZES)
def hopper_prepare(
    q_in: Descriptor,
    k_in: Descriptor,
    g_in: gl.tensor,
    beta_in: gl.tensor,
    cu_seqlens: gl.tensor,
    triangles_out: gl.tensor,
    factors_out: gl.tensor,
    scale: gl.tensor,
    sequences: gl.tensor,
    tokens: gl.tensor,
    piece_len: gl.tensor,
    boundaries: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    L2NORM: gl.constexpr,
    SHARING: gl.constexpr,
) -> None:
    """Write what `hopper_maps` reads of each piece that ends at a boundary. `SHARING` programs take turns on one."""
    split = sequences, tokens, piece_len, boundaries
    piece = own_piece(gl.program_id(0) // SHARING, cu_seqlens, None, split, heads, group, True)
    inputs, tiles = allocate_tiles(4), allocate_tiles(PARTS)
    factors, barriers = allocate_factors(1).index(0), allocate_barriers(1, 1)
    loaded = barriers.index(0)
    publish()
    for chunk in range(gl.program_id(0) % SHARING, gl.cdiv(piece.length, TILE), SHARING):
        zero = hidden_zero(chunk, 0)
        q, k, triangles = pair(inputs, zero), pair(inputs, zero + 1), triangles_at(tiles, zero)
        row, rows = chunk_rows(piece, chunk)
        mbarrier.expect(loaded, 4 * TILE_BYTES)
        fetch_pair(k_in, row, rows, piece.key_column, k, loaded)
        fetch_pair(q_in, row, rows, piece.key_column, q, loaded)
        store_gates(load_gates((g_in, beta_in), piece, chunk), factors)
        mbarrier.wait(loaded, chunk // SHARING & 1)
        prepare_chunk(q, k, scale, factors, triangles, chunk, L2NORM)
        for part in gl.static_range(A, PARTS):
            save_triangle(triangles_out, block_of(piece, chunk), part, triangles[part])
        save_factors(factors_out, block_of(piece, chunk), factors)
        sync_threads()
    invalidate_barriers(barriers, 1)
