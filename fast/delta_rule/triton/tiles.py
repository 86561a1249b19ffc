"""Tiles of a matrix whose rows are tokens, moved by Hopper's copy engine or else through pointers.

The copy engine needs no address, mask or register for each element. Those are half of a scan's instructions otherwise.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged, to_ragged_indices

from twinops.fast.common.kernels import load_tile, store_tile


def in_tiles(matrix: Tensor | None, rows: int, columns: int, described: bool) -> Any:
    """What a kernel takes. A descriptor is for one shape of tile, and cannot end a tile early along a row."""
    if matrix is None:
        return None
    return create_ragged_descriptor(matrix, [rows, columns]) if described else (matrix, matrix.stride(0))


@triton.jit
def load_rows(
    matrix: tl.tensor_descriptor | tl.tuple,
    row: tl.tensor,
    rows: tl.tensor,
    column: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """[ROWS, COLUMNS] from a 64-bit `row` and `column`, with zeros beyond `rows` and `columns`."""
    if isinstance(matrix, tl.tensor_descriptor):
        tile = load_ragged(matrix, row.to(tl.int32), rows, [0, column])
    else:
        tile = load_tile(matrix[0] + row * matrix[1] + column, matrix[1], rows, columns, ROWS, COLUMNS)
    return tile


@triton.jit
def store_rows(
    matrix: tl.tensor_descriptor | tl.tuple,
    row: tl.tensor,
    rows: tl.tensor,
    column: tl.tensor,
    columns: tl.tensor,
    tile: tl.tensor,
) -> None:
    if isinstance(matrix, tl.tensor_descriptor):
        # Triton's interpreter cannot run `store_ragged`. A negative row is an illegal instruction, even with no rows.
        wrap, end, first = to_ragged_indices(tl.maximum(row.to(tl.int32), 0), rows, 0)
        matrix.store([wrap, end, first, column], tile.to(matrix.dtype).reshape(matrix.block_shape))
    else:
        store_tile(matrix[0] + row * matrix[1] + column, matrix[1], rows, columns, tile)
