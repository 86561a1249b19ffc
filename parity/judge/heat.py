"""Where in a tensor the error lies, coarsely enough to draw."""

import math
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import max_pool2d

_MOST_CELLS = (24, 128)


@dataclass(frozen=True)
class Heat:
    """`cells[row][column]` is the largest RMS error there, over the allowance. `sizes` are what the cells span."""

    tensor: str
    axes: tuple[str, str]  # of the rows and the columns
    sizes: tuple[int, int]
    strides: tuple[int, int]
    cells: tuple[tuple[float, ...], ...]


def heat_of(name: str, difference: Tensor, allowed: float, tokens: tuple[int, ...]) -> Heat:
    """`allowed` is an RMS error. `tokens` are the batch and the lengths of the call's tensors, to tell what is what."""
    error = difference.double().square().nan_to_num(math.inf, math.inf)
    by_token = error.ndim > 2 and error.shape[0] == tokens[0] and error.shape[1] in tokens[1:]
    if error.ndim > 3:
        error = error.flatten(3).mean(3)
    if error.ndim == 3:
        grid = error.amax(0).T
        axes = ("head" if difference.ndim > 3 else "channel", "token") if by_token else ("axis 2", "axis 1")
    elif error.ndim == 2:
        grid, axes = error.T, ("column", "row")
    else:
        grid, axes = error.reshape(1, -1), ("", "element")
    rows, columns = grid.shape
    strides = -(-rows // _MOST_CELLS[0]), -(-columns // _MOST_CELLS[1])
    pooled = max_pool2d(grid.cpu()[None], strides, ceil_mode=True)[0].sqrt()
    cells = (pooled / allowed).nan_to_num(0.0, math.inf).tolist()
    return Heat(name, axes, (rows, columns), strides, tuple(map(tuple, cells)))
