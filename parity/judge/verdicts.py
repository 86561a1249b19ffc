"""What a check says of one case."""

import math
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import max_pool2d

from twinops.parity.judge.tolerance import Score, Status

# The symptom of a case on which the reference is not finite either.
OVERFLOW = "overflow"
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


@dataclass(frozen=True)
class Verdict:
    op: str
    case: str
    kinds: str
    call: str
    status: Status
    reason: str = ""
    scores: tuple[Score, ...] = ()
    backend: str = ""
    notes: tuple[str, ...] = ()  # house rules that an outside function does not keep
    symptom: str = ""  # of a failure, without its sizes: two failures with one symptom are taken for one fault
    heat: Heat | None = None
    used: float = 0.0  # a failure's error over its bound, if it is one of value
    shrunk: str = ""  # a smaller call that fails alike, and how it fails
    command: str = ""  # reproduces a failure


class Fault(Exception):
    """The function under test did something wrong. The message names the tensor."""

    def __init__(self, reason: str, symptom: str = "", heat: Heat | None = None, used: float = 0.0) -> None:
        super().__init__(reason)
        self.symptom, self.heat, self.used = symptom or reason, heat, used


class BrokenContract(Fault):
    """Its results have the wrong number, shape or dtype."""


class Unjudged(Exception):
    """The case cannot be put to this function. The message says why."""
