"""Long sequences, cut into pieces that are scanned side by side and joined exactly.

A piece changes the state by an affine map, S+ = M S + N, and its gradient by dS = M^T dS+ + N'. A scan from zero gives
N or N', and a scan of the identity with no values gives M. `join_pieces` chains the maps, which leaves the true state
at every joint.

A sequence of more than two pieces is cut every `piece` tokens from its start. Such joints lie at least `piece` rows
apart in the whole batch, so the one at row r has the number r // piece - 1, and the device needs no table.
"""

import triton
import triton.language as tl

from twinops.fast.common.kernels import load_tile, product, store_tile
from twinops.fast.common.launching import Kernel
from twinops.fast.common.segments import sequence_at, sequence_span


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
