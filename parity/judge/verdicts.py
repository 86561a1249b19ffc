"""The outcome of one case: its verdict, a heat map of its error, and the exceptions that lead to them."""

import math
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import max_pool2d

from twinops.parity.judge.tolerance import Score, Status

# The symptom of a case on which the reference is not finite either.
OVERFLOW = "overflow"
_MAX_CELLS = (24, 128)


@dataclass(frozen=True)
class Heat:
    """A coarse map of a tensor's error. `cells[row][column]` is the largest RMS error there, over the tolerance."""

    tensor: str
    axes: tuple[str, str]  # of the rows and the columns
    sizes: tuple[int, int]  # of those axes in the tensor
    strides: tuple[int, int]  # the elements that one cell spans
    cells: tuple[tuple[float, ...], ...]


def heat_map(name: str, difference: Tensor, allowed: float, tokens: tuple[int, ...]) -> Heat:
    """Return the heat map of a tensor's error, where `allowed` is the tolerance as an RMS error.

    `tokens` holds the call's batch size and sequence lengths, by which a token dim is recognised.
    """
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
    strides = -(-rows // _MAX_CELLS[0]), -(-columns // _MAX_CELLS[1])
    pooled = max_pool2d(grid.cpu()[None], strides, ceil_mode=True)[0].sqrt()
    cells = (pooled / allowed).nan_to_num(0.0, math.inf).tolist()
    return Heat(name, axes, sizes=(rows, columns), strides=strides, cells=tuple(map(tuple, cells)))


@dataclass(frozen=True)
class Verdict:
    """The outcome of one case, with the score of each output and gradient."""

    op: str
    case: str
    kinds: str
    call: str
    status: Status
    reason: str = ""
    scores: tuple[Score, ...] = ()
    backend: str = ""
    notes: tuple[str, ...] = ()  # strict rules that an outside function breaks
    symptom: str = ""  # a failure without its sizes: failures that share it count as one fault
    heat: Heat | None = None
    used: float = 0.0  # error over tolerance, for a numerical failure
    shrunk: str = ""  # a smaller call that fails alike, and how it fails
    command: str = ""  # reproduces a failure


class Fault(Exception):
    """The function under test did something wrong. The message names the tensor."""

    def __init__(self, reason: str, symptom: str = "", heat: Heat | None = None, used: float = 0.0) -> None:
        super().__init__(reason)
        self.symptom, self.heat, self.used = symptom or reason, heat, used


class BrokenContract(Fault):
    """The function's results have the wrong number, shape or dtype."""


class SkipCase(Exception):
    """The case cannot be run on this function, and is skipped. The message says why."""
