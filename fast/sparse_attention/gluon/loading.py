"""The ring of tiles in shared memory: how two warps fill it, and how the warpgroup takes its steps from it.

A stage holds a step's two tiles: keys and values, or queries and dO. Each of the two has its own loading warp and its
own barriers. A turn is 2 stage + the parity of the lap. On a ragged grid a step also has a mask, with a byte for each
of its pieces: the low byte of that piece's entry in the list.
"""

from typing import NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from twinops.fast.common.hopper import (
    COLUMNS,
    HAND_OVER,
    TILE_BYTES,
    Descriptor,
    Shared,
    allocate_barriers,
    hand_over,
    positions,
    publish,
    sync_threads,
    tma_load,
)
from twinops.fast.sparse_attention.gluon.planning import HEADER, PIECE, PIECES, PIECES_AT, RUN, WIDTH

FIRST, SECOND = gl.constexpr(0), gl.constexpr(1)
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
BOXED = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=5))
STRIP = gl.constexpr(64)  # the columns of a tile that lie together in shared memory
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_LANES = gl.constexpr(32)
_WARP = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
_WARPGROUP = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class TileRing(NamedTuple):
    """A ring buffer of loaded tiles in shared memory, with a `full` and a `free` barrier for each."""

    tiles: Shared
    stats: Shared  # the queries' lse beside the first tile, and their delta beside the second
    masks: Shared
    full: Shared
    free: Shared


class Sources(NamedTuple):
    """A program's list of steps, and what locates their tiles in global memory."""

    listed: gl.tensor
    corners: gl.tensor
    sample: gl.tensor
    columns: gl.tuple  # the head's first channel in each of the two tensors
    runs: gl.tensor
    loose: gl.tensor
    pair: gl.tensor  # of sample and head


@gluon.jit
def allocate_ring(STAGES: gl.constexpr, MASKED: gl.constexpr) -> TileRing:
    """Return an empty ring. Where threads pass each other masks, each also arrives, which racecheck needs to see."""
    ring = TileRing(
        gl.allocate_shared_memory(gl.bfloat16, [2 * STAGES, RUN, WIDTH], SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [2 * STAGES, RUN], _PLAIN),
        gl.allocate_shared_memory(gl.int32, [STAGES, 1], _PLAIN),
        allocate_barriers(2 * STAGES, 1 + _LANES if MASKED else 1),
        allocate_barriers(2 * STAGES, HAND_OVER if MASKED else 1),
    )
    publish()
    return ring


@gluon.jit
def _following(ring: TileRing, turn: gl.tensor) -> gl.tensor:
    return gl.where(turn >= ring.tiles.shape[0] - 2, (turn & 1) ^ 1, turn + 2)


@gluon.jit
def _claim(ring: TileRing, turn: gl.tensor, stats: gl.tensor, SIDE: gl.constexpr) -> Shared:
    """Wait until a tile is free, and put any stats beside it. Return its barrier `full`."""
    mbarrier.wait(ring.free.index((turn & -2) + SIDE), (turn & 1) ^ 1)
    if stats is not None:
        ring.stats.index((turn & -2) + SIDE).store(stats)
    return ring.full.index((turn & -2) + SIDE)


@gluon.jit
def _store_mask(ring: TileRing, mask: gl.tensor, stage: gl.tensor) -> gl.tensor:
    """Store a step's mask, and return the next one's stage."""
    STAGES: gl.constexpr = ring.masks.shape[0]
    ring.masks.index(stage & 15).store(gl.zeros([1], gl.int32, _WARP) + mask)
    return stage + gl.where(stage & 15 == STAGES - 1, 1 - STAGES, 1)


@gluon.jit
def _expect_tile(full: Shared, MASKED: gl.constexpr) -> None:
    sync_threads()
    mbarrier.expect(full, 2 * TILE_BYTES)
    if MASKED:
        async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def _load_boxes(
    ring: TileRing, sources: Sources, boxed: Descriptor, lse_delta: gl.tensor, SIDE: gl.constexpr, MASKED: gl.constexpr
) -> gl.tuple:
    """Load each box from token order. The list is read two steps ahead, and the boxes' corners one."""
    listed, boxes = sources.listed + HEADER, gl.load(sources.listed)
    turn, stage = boxes * 0, boxes * 0
    entry, upcoming = gl.load(listed, mask=boxes > 0, other=0), gl.load(listed + 1, mask=boxes > 1, other=0)
    token = gl.load(sources.corners + (entry >> 15))
    for step in range(boxes):
        next_token = gl.load(sources.corners + (upcoming >> 15))
        later = gl.load(listed + step + 2, mask=step + 2 < boxes, other=0)
        stats = (
            None
            if lse_delta is None
            else gl.load(lse_delta + ((entry >> 15) * 2 + SIDE) * RUN + gl.arange(0, RUN, _WARP))
        )
        full = _claim(ring, turn, stats, SIDE)
        if SIDE == FIRST and MASKED and (entry >> 12 & 1) != 0:
            stage = _store_mask(ring, (entry & 15) * 0x01010101, stage)
        _expect_tile(full, MASKED)
        tile = tile_of(ring, turn, SIDE)._reinterpret(gl.bfloat16, boxed.block_shape, BOXED)
        tma_load(boxed, [sources.sample, 0, 0, token, sources.columns[SIDE]], full, tile)
        turn, entry, upcoming, token = _following(ring, turn), upcoming, later, next_token
    return turn, stage


@gluon.jit
def _row_of(entry: gl.tensor) -> gl.tensor:
    """Return a listed piece's first row in [runs, 2, RUN]."""
    return ((entry >> 8) + (entry >> 8 & -PIECES)) * PIECE


@gluon.jit
def _load_pieces(
    ring: TileRing, sources: Sources, packed: Descriptor, lse_delta: gl.tensor, start: gl.tuple, SIDE: gl.constexpr
) -> None:
    """Load four pieces a step from `pack_runs`' copy, each as two strips."""
    turn, stage = start
    first_row = ((sources.pair + 1) * sources.loose - sources.runs) * 2 * RUN + SIDE * RUN
    for step in range(gl.maximum(gl.load(sources.listed + PIECES_AT), 0) // PIECES):
        if step * PIECES < gl.load(sources.listed + PIECES_AT):
            listed = sources.listed + (HEADER + sources.runs + step * PIECES)
            mask, slot = 0, gl.arange(0, RUN, _WARP)
            rows = ()  # type: gl.tuple
            for part in gl.static_range(PIECES):
                entry = gl.load(listed + part)
                rows += (first_row + _row_of(entry),)
                mask |= (entry & 255) << 8 * part
            stats = (
                None
                if lse_delta is None
                else gl.load(lse_delta + (_row_of(gl.load(listed + slot // PIECE)) + SIDE * RUN + slot % PIECE))
            )
            full = _claim(ring, turn, stats, SIDE)
            if SIDE == FIRST:
                stage = _store_mask(ring, mask, stage)
            _expect_tile(full, True)
            parts = tile_of(ring, turn, SIDE)._reinterpret(gl.bfloat16, [2 * PIECES, PIECE, STRIP], SWIZZLED)
            for part in gl.static_range(2 * PIECES):
                tma_load(packed, [rows[part % PIECES], part // PIECES * STRIP], full, parts.index(part))
            turn = _following(ring, turn)


@gluon.jit
def load_steps(
    ring: TileRing, sources: Sources, boxed: Descriptor, packed: Descriptor, lse_delta: gl.tensor, SIDE: gl.constexpr
) -> None:
    """Fill one side of the ring: first with boxes, and then with pieces."""
    reached = _load_boxes(ring, sources, boxed, lse_delta, SIDE, packed is not None)
    if packed is not None:
        _load_pieces(ring, sources, packed, lse_delta, reached, SIDE)


@gluon.jit
def begin_step(ring: TileRing, turn: gl.tensor, MASKED: gl.constexpr) -> gl.tuple:
    """Wait for a step's first tile. Return this turn, the step's mask, and the next turn."""
    stage, mask = turn >> 1, 0
    mbarrier.wait(ring.full.index(turn & -2), turn & 1)
    if MASKED:
        mask = gl.max(ring.masks.index(stage).load(_WARPGROUP), 0)
    return turn, mask, _following(ring, turn)


@gluon.jit
def masked(scores: gl.tensor, mask: gl.tensor, MASKED: gl.constexpr) -> gl.tensor:
    """Return the scores with -inf for empty slots, and between pieces whose blocks do not see each other."""
    if MASKED and mask != 0:
        row, column = positions()
        byte = mask >> column // PIECE * 8
        real = gl.where((byte >> row // PIECE & 1) == 0, PIECE - (byte >> 4 & 15), 0)
        scores = gl.where(column % PIECE < real, scores, float("-inf"))
    return scores


@gluon.jit
def tile_of(ring: TileRing, turn: gl.tensor, SIDE: gl.constexpr) -> Shared:
    return ring.tiles.index((turn & -2) + SIDE)


@gluon.jit
def second_tile(ring: TileRing, turn: gl.tensor) -> Shared:
    """Wait for a step's second tile, and return it."""
    mbarrier.wait(ring.full.index((turn & -2) + SECOND), turn & 1)
    return tile_of(ring, turn, SECOND)


@gluon.jit
def stats_of(ring: TileRing, turn: gl.tensor, SIDE: gl.constexpr) -> gl.tensor:
    return ring.stats.index((turn & -2) + SIDE).load(COLUMNS)[None, :]


@gluon.jit
def release(ring: TileRing, turn: gl.tensor, SIDE: gl.constexpr, MASKED: gl.constexpr) -> None:
    free = ring.free.index((turn & -2) + SIDE)
    sync_threads()
    if MASKED:
        hand_over(free)
    else:
        mbarrier.arrive(free)
