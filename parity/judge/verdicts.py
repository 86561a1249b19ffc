"""What a check says of one case."""

from dataclasses import dataclass

from twinops.parity.judge.heat import Heat
from twinops.parity.judge.tolerance import Score, Status

# The symptom of a case on which the reference is not finite either.
OVERFLOW = "overflow"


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
