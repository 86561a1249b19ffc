"""What the guard has found, and how the ranks agree on it."""

import socket
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar, cast, get_args

from twinops.parity.guard.capture import Capture
from twinops.parity.guard.step import Collectives

Cause = Literal["hardware", "kernel", "data", "maths", "compiler", "transient", "unknown"]  # the most specific first
Value = TypeVar("Value")

_TITLES = {"unknown": "cause unknown", "transient": "a transient fault"}


@dataclass(frozen=True)
class Finding:
    """The cause of a bad step or of a failed audit."""

    cause: Cause
    detail: str
    capture: Capture | None = None  # its facts name the layer and the pass
    rank: int = 0  # the rank that found it, which alone has the capture's tensors
    facts: dict[str, Any] = field(default_factory=dict)  # more for its row, such as a layer at fault outside any op

    @property
    def row(self) -> dict[str, Any]:
        """Return the finding's fields for a row of incidents.jsonl."""
        call = {} if self.capture is None else {"op": self.capture.op, **self.capture.facts}
        return {"cause": self.cause, **self.facts, **call, "detail": self.detail}

    @property
    def place(self) -> str:
        if self.capture is None:
            return ""
        return f"{self.capture.op} in {self.capture.facts['layer']}, {self.capture.facts['pass']}"

    def __str__(self) -> str:
        return f"{_TITLES.get(self.cause, f'the {self.cause}')}: {self.place}{': ' * bool(self.place)}{self.detail}"

    def on_its_rank(self, ranks: Collectives, work: Callable[[], Value]) -> Value:
        """Run `work` on the rank that has the capture's tensors, and return its result on all ranks."""
        return cast(Value, ranks.broadcast(self.rank, work() if ranks.rank == self.rank else None))


def identify(rank: int, ranks: Collectives) -> dict[str, Any]:
    """Return a rank's number and host, on all ranks."""
    return {"rank": rank, "host": ranks.broadcast(rank, socket.gethostname())}


def agree_on_finding(own: Finding | None, ranks: Collectives) -> Finding | None:
    """Return the most specific of all ranks' findings.

    A fault that began on one rank reaches the others as a value that no op made, so they find a vaguer cause.
    """
    if ranks.size == 1:
        return own
    own = own and replace(own, detail=f"{own.detail} (on rank {ranks.rank})", rank=ranks.rank)
    bare = own and replace(own, capture=own.capture and replace(own.capture, arguments={}, upstream={}, results={}))

    def vagueness(one: Finding) -> tuple[Any, ...]:
        direction = one.facts.get("pass")
        order = get_args(Cause).index(one.cause)
        return one.cause != "kernel", one.capture is None, order, direction != "forward", direction is None

    best = min((one for one in ranks.all_gather(bare, patient=True) if one is not None), key=vagueness, default=None)
    return own if best is not None and best.rank == ranks.rank else best
