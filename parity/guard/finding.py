"""What the guard has found, how the ranks agree on it, and how repeating it tells hardware from software."""

import math
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar, cast, get_args

from twinops.parity.environment import describe_environment
from twinops.parity.guard.capture import Capture
from twinops.parity.guard.step import Collectives, Rerun, TappedModel, TrainingStep

Cause = Literal["hardware", "kernel", "data", "maths", "compiler", "transient", "unknown"]  # the most specific first
Value = TypeVar("Value")

_TITLES = {"unknown": "cause unknown", "transient": "a transient fault"}
REPEATS = 4
BEYOND_ROUNDING = 0.01  # atomic adds change a sum by far less than this share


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


def cross_examine(finding: Finding, model: TappedModel) -> Finding:
    """Repeat the call of a kernel at fault on every rank, and blame the card if it is wrong on one rank only."""
    if finding.cause != "kernel" or (capture := finding.capture) is None:
        return finding
    ranks = model.ranks
    call, backend = finding.on_its_rank(ranks, lambda: (capture.inputs_only(), model.backend_of(capture)))
    reports = ranks.all_gather(_repeat(model.received(call), backend, model), patient=True)
    if (own := reports[finding.rank]) is None:
        return finding
    environment, failures = own
    if failures < REPEATS:
        detail = f"{finding.detail}. It does not repeat: alone, it is wrong on {failures} of {REPEATS} runs"
        return replace(finding, detail=detail, facts=finding.facts | {"repeats": False})
    # Another kind of card runs other code, so its being right clears no kernel.
    peers = [one[1] for rank, one in enumerate(reports) if one and one[0] == environment and rank != finding.rank]
    if not peers or any(peers):
        return finding
    card = identify(finding.rank, ranks)
    detail = (
        f"{finding.detail}. The call is wrong every time on rank {card['rank']}, on the host {card['host']}, "
        f"and right every time on {len(peers)} other rank{'s' * (len(peers) > 1)} with the same device and software"
    )
    return replace(finding, cause="hardware", detail=detail, facts=finding.facts | card)


def _repeat(call: Capture, backend: str, model: TappedModel) -> tuple[dict[str, str], int] | None:
    """Return this rank's environment and how often the call is wrong here, or None if it cannot tell."""
    try:
        statuses = [call.judge(model.function_of(call), model.device).status for _ in range(REPEATS)]
        environment = describe_environment(model.device, backend)
    except Exception:  # such as a lack of memory. The first verdict stands, and the other ranks are waiting
        return None
    return (environment, statuses.count("fail")) if {*statuses} <= {"pass", "fail"} else None


def explain_sound_reruns(step: TrainingStep, repeats: Sequence[Rerun]) -> Finding:
    """Return the cause of a bad step that is sound whenever it is traced. `repeats` ran untraced, as the step did."""
    bad, losses = sum(bool(one.problem) for one in repeats), [one.loss for one in repeats]
    if bad == len(repeats):
        detail = "it goes wrong every time, but never uncompiled and traced. A race that tracing hides looks the same"
        return Finding("compiler", detail)
    if bad:
        detail = f"it goes wrong again on {bad} of {len(repeats)} runs, and never when traced: suspect a race or a card"
        return Finding("unknown", detail, facts={"repeats": False})
    if not math.isclose(min(losses), max(losses), rel_tol=BEYOND_ROUNDING):
        detail = (
            "each run of the step gives another loss, so it cannot be traced: it must repeat its data and its draws"
        )
        return Finding("unknown", detail)
    detail = f"the step is sound on {len(repeats)} more runs, and when traced: suspect the hardware, or a rare race"
    if (rank := 0 if step.model.ranks.size == 1 else step.began_on) is None:
        return Finding("transient", detail)
    card = identify(rank, step.model.ranks)
    return Finding("transient", f"{detail}. It began on rank {rank}, on the host {card['host']}", facts=card)
