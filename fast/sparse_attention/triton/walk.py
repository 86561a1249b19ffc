"""A kernel's walk along its list: first the whole runs, and then the loose pieces.

A walk reads its list ahead, so that the compiler can load the next tiles while it multiplies these. A column with
no token repeats another of its step, and its weight is then set to zero. That is cheaper than a mask on every load.
"""

import triton
import triton.language as tl

from twinops.fast.sparse_attention.triton.rows import gather, head_of


@triton.jit
def list_of(lists: tl.tuple, sample: tl.tensor, head: tl.tensor, block: tl.tensor) -> tl.tensor:
    return lists[0] + sample * lists[1] + head * lists[2] + block.to(tl.int64) * lists[3]


@triton.jit
def _entries(listed: tl.tensor, count: tl.tensor, step: tl.tensor, EACH: tl.constexpr) -> tl.tuple:
    """Beyond the list, its last entry comes again. As a piece, it then has no tokens."""
    entries = ()  # type: tl.tuple
    for part in tl.static_range(EACH):
        entry = tl.load(listed + tl.minimum(step * EACH + part, count - 1), mask=count > 0, other=0)
        entries += (entry if part == 0 else tl.where(step * EACH + part < count, entry, entry & ~255),)
    return entries


@triton.jit
def _is_real(counts: tl.tensor, PIECE: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, COLUMNS)
    return column % PIECE < (counts >> column // PIECE * 8) & 255


@triton.jit
def _look_up(table: tl.tensor, entries: tl.tuple, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """(each column's token, the pieces' counts in a byte each)"""
    PIECE: tl.constexpr = COLUMNS // len(entries)
    column = tl.arange(0, COLUMNS)
    piece, counts = entries[0] >> 8, 0
    for part in tl.static_range(len(entries)):
        piece = tl.where(column // PIECE == part, entries[part] >> 8, piece)
        counts |= (entries[part] & 255) << 8 * part
    return tl.load(table + (piece * PIECE + column % PIECE)), counts


@triton.jit
def start_walk(
    listed: tl.tensor, table: tl.tensor, LOOSE: tl.constexpr, PIECE: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tuple, tl.tuple]:
    """(the number of steps, what stays the same, what is read ahead)"""
    EACH: tl.constexpr = COLUMNS // PIECE if LOOSE else 1
    count, first = tl.load(listed + LOOSE), listed + 2 + (tl.load(listed) if LOOSE else 0)
    ahead = _entries(first, count, 0, EACH)
    if LOOSE:
        ahead = _look_up(table, ahead, COLUMNS), _entries(first, count, 1, EACH)
    return tl.cdiv(count, EACH), (first, count, table), ahead


@triton.jit
def take_step(
    walk: tl.tuple, ahead: tl.tuple, step: tl.tensor, LOOSE: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tuple]:
    """(a whole run's first token, or each column's token; whether each column has one; what is read ahead)"""
    first, count, table = walk
    if LOOSE:
        token, counts, coming = ahead[0][0], ahead[0][1], ahead[1]
        is_real = _is_real(counts, COLUMNS // len(coming), COLUMNS)  # `token >= 0` would need a second layout of it
        ahead = _look_up(table, coming, COLUMNS), _entries(first, count, step + 2, len(coming))
    else:
        token, is_real, ahead = ahead[0], True, _entries(first, count, step + 1, 1)
    return token, is_real, ahead


@triton.jit
def fetch(
    x: tl.tuple,
    boxes: tl.tensor_descriptor,
    sample: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """[COLUMNS, WIDTH]: the rows of a step."""
    if len(token.shape) == 0:
        tile = boxes.load([sample.to(tl.int32), 0, 0, token, (head * x[3]).to(tl.int32)]).reshape(COLUMNS, WIDTH)
    else:
        tile = gather(head_of(x, sample, head), x[2], token, D, WIDTH, False)
    return tile
