"""Find why a step went wrong: run it again with tracing, and judge the op calls that stand out."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar, cast, get_args

import torch
from torch import Tensor

from twinops._compat import tree_leaves
from twinops.parity.guard.capture import IN_THE_RUN, Capture
from twinops.parity.guard.step import Ranks, Rerun, Step
from twinops.parity.guard.tracing import Call, is_recomputing
from twinops.parity.judge.verdicts import OVERFLOW

Cause = Literal["kernel", "data", "maths", "unknown"]  # the most specific first
Value = TypeVar("Value")

# A finite result is suspect if, since the last sound step, it has grown this many times more than its inputs.
_GROWTH = 8.0
_MAX_FINITE_SUSPECTS = 3
_OUTLIER = 1000.0  # times the last sound batch's max abs
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Finding:
    """The cause of a bad step or of a failed audit."""

    cause: Cause
    detail: str
    capture: Capture | None = None  # its facts name the layer and the pass
    rank: int = 0  # the rank that found it, which alone has the capture's tensors

    @property
    def place(self) -> str:
        if self.capture is None:
            return ""
        return f"{self.capture.op} in {self.capture.facts['layer']}, {self.capture.facts['pass']}"

    def __str__(self) -> str:
        cause = "cause unknown" if self.cause == "unknown" else f"the {self.cause}"
        return f"{cause}: {self.place}{': ' * bool(self.place)}{self.detail}"

    def on_its_rank(self, ranks: Ranks, work: Callable[[], Value]) -> Value:
        """Run `work` on the rank that has the capture's tensors, and return its result on all ranks."""
        return cast(Value, ranks.broadcast(self.rank, work() if ranks.rank == self.rank else None))


def agree_on_finding(own: Finding | None, ranks: Ranks) -> Finding | None:
    """Return the most specific of all ranks' findings.

    A fault that began on one rank reaches the others as a value that no op made, so they find a vaguer cause.
    """
    if ranks.size == 1:
        return own
    own = own and replace(own, detail=f"{own.detail} (on rank {ranks.rank})", rank=ranks.rank)
    bare = own and replace(own, capture=own.capture and replace(own.capture, arguments={}, upstream={}, results={}))
    best = min(
        (one for one in ranks.all_gather(bare, patient=True) if one is not None),
        key=lambda one: (one.cause != "kernel", one.capture is None, get_args(Cause).index(one.cause)),
        default=None,
    )
    return own if best is not None and best.rank == ranks.rank else best


def investigate(step: Step, last_sound: Step | None = None) -> Finding:
    """Return the cause of a bad step. It must not have been applied, so that the weights are those that it had.

    `last_sound` is the latest applied step. It gives the usual sizes, without which a finite fault cannot be found.
    """
    ranks = step.model.ranks
    if finding := agree_on_finding(_check_batch(step), ranks):
        return finding
    try:
        own = _trace(step, last_sound)
    except Exception as error:  # the weights are sound, and the run must live to save them
        if not ranks.all_raised(error):
            raise
        if isinstance(error, torch.OutOfMemoryError):
            return Finding("unknown", "the traced step does not fit in memory; lower --micro-batch-size")
        return Finding("unknown", f"tracing the step raised {type(error).__name__}: {error}")
    return agree_on_finding(own, ranks) or own


def _max_abs(x: Tensor) -> float:
    """Return the largest magnitude in `x`, or infinity if it holds a NaN."""
    size = x.detach().abs().max().item() if x.numel() else 0.0
    return math.inf if math.isnan(size) else float(size)


class _Site(NamedTuple):
    layer: str
    op: str
    tensor: str


@dataclass
class _Suspect:
    number: int  # of the call
    growth: float
    tensor: str
    capture: Capture


class _Search:
    """Captures the calls whose results grew more than their inputs did.

    `usual` holds each tensor's max abs on a sound step. With None, this pass only fills `max_abs`.
    """

    def __init__(self, usual: dict[_Site, float] | None) -> None:
        self.usual, self.max_abs = usual, dict[_Site, float]()
        self.suspects: list[_Suspect] = []
        self.first_not_finite = ""  # names the first value that is not finite, if no op made it so

    def forward(self, call: Call) -> None:
        self._inspect(call, "forward", call.inputs)

    def backward(self, call: Call) -> None:
        for suspect in self.suspects:
            if suspect.number == call.number:
                suspect.capture = replace(suspect.capture, upstream=call.capture(_CPU).upstream)
        self._inspect(call, "backward", call.inputs | call.upstream)

    def layer_ended(self, name: str, _module: Any, _inputs: Any, output: Any) -> None:
        tensors = (x for x in tree_leaves(output) if isinstance(x, Tensor) and x.is_floating_point())
        if not (self.first_not_finite or is_recomputing()) and any(_max_abs(x) == math.inf for x in tensors):
            self.first_not_finite = f"the output of {name}"

    def _inspect(self, call: Call, direction: str, inputs: dict[str, Tensor]) -> None:
        before, after = (self._growth(call, tensors) for tensors in (inputs, call.results))
        if self.usual is None or not after or any(one.growth == math.inf for one in self.suspects):
            return
        given, made = (max(growth, key=growth.__getitem__) for growth in (before, after))
        if before[given] == math.inf:
            if after[made] == math.inf and not self.first_not_finite:
                self.first_not_finite = f"the {given} that reaches {call.op} in {call.layer}"
        elif (growth := after[made] / max(1.0, before[given])) > _GROWTH:
            capture = call.capture(_CPU)
            capture = replace(capture, facts=capture.facts | {"pass": direction})
            self.suspects.append(_Suspect(call.number, growth, made, capture))
            finite = [one for one in self.suspects if one.growth < math.inf]
            if len(finite) > _MAX_FINITE_SUSPECTS:
                weakest = min(finite, key=lambda one: one.growth)
                self.suspects = [one for one in self.suspects if one is not weakest]

    def _growth(self, call: Call, tensors: dict[str, Tensor]) -> dict[str, float]:
        """Return each tensor's max abs over its usual one: infinity if it is not finite, and 0 with no usual one."""
        growth = {}
        for name, x in tensors.items():
            site, size = _Site(call.layer, call.op, name), _max_abs(x)
            self.max_abs[site] = max(self.max_abs.get(site, 0.0), size)
            usual = (self.usual or {}).get(site) or math.inf
            growth[name] = size if size == math.inf else size / usual
        return growth


def _batch_sizes(step: Step) -> Iterator[tuple[str, float]]:
    """Yield the name and max abs of each floating-point tensor in each micro-batch."""
    for batch in step.micro_batches():
        yield from ((name, _max_abs(x)) for name, x in batch.items() if x.is_floating_point())


def _check_batch(step: Step) -> Finding | None:
    for name, size in _batch_sizes(step):
        if size == math.inf:
            return Finding("data", f"{name} is not finite in the batch, which has {step.samples}")
    return None


def _trace(step: Step, last_sound: Step | None) -> Finding:
    baseline = _Search(usual=None)
    is_still_sound = last_sound is not None and not last_sound.rerun(baseline).problem
    search = _Search(baseline.max_abs if is_still_sound else {})
    with ExitStack() as hooks:
        for name, layer in step.model.layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(search.layer_ended, name)))
        rerun = step.rerun(search)
    with step.model.ranks.together(patient=True):
        return _Evidence(step, last_sound, search, rerun, is_still_sound).conclude()


@dataclass(frozen=True)
class _Evidence:
    step: Step
    last_sound: Step | None
    search: _Search
    rerun: Rerun
    is_still_sound: bool  # the last sound step, on the present weights

    def conclude(self) -> Finding:
        if finding := self._judge_suspects():
            return finding
        if not self.rerun.problem:
            return Finding(
                "unknown", "it is sound when run again uncompiled: suspect a race, the compiler or the hardware"
            )
        if self.rerun.is_finite:
            return self._explain_spike()
        names = self.rerun.not_finite
        first = self.search.first_not_finite or (f"the gradient of {names[0]}" if names else "the loss")
        return self._data_or_maths(f"no op call makes it so, and the first value that is not finite is {first}")

    def _judge_suspects(self) -> Finding | None:
        model = self.step.model
        for capture in (suspect.capture for suspect in self.search.suspects):
            verdict = capture.judge(model.function(capture.op), model.device)
            if verdict.status == "fail" and model.backend(capture.op) != "reference":
                once = "; run alone it is right, as with a race" * verdict.reason.startswith(IN_THE_RUN)
                detail = f"{verdict.reason}, and the reference is fine on the same inputs{once}"
                return Finding("kernel", detail, capture)
            if verdict.symptom == OVERFLOW:
                return self._data_or_maths(f"its inputs are finite, and {verdict.reason}", capture)
        return None

    def _explain_spike(self) -> Finding:
        grown, capture = "no op call stands out", None
        if strongest := max(self.search.suspects, key=lambda one: one.growth, default=None):
            capture = strongest.capture
            grown = (
                f"{strongest.tensor} grew {strongest.growth:.3g} times more than its inputs, as the reference's does"
            )
        if self.is_still_sound:
            return Finding("data", f"{grown}; the last sound batch still is, so look at {self.step.samples}", capture)
        return Finding("maths", f"{grown}; the weights now spike on the last sound batch too", capture)

    def _data_or_maths(self, detail: str, capture: Capture | None = None) -> Finding:
        """Blame the data if a tensor of the batch dwarfs the last sound batch's, and otherwise the maths."""

        def largest(step: Step) -> dict[str, float]:
            return dict(sorted(_batch_sizes(step), key=lambda one: one[1]))

        usual = largest(self.last_sound) if self.last_sound else {}
        for name, size in largest(self.step).items():
            if size > _OUTLIER * (usual.get(name) or math.inf):
                outlier = f"{name} reaches {size:.3g} in {self.step.samples}, and was {usual[name]:.3g} before"
                return Finding("data", f"{detail}; {outlier}", capture)
        return Finding("maths", detail, capture)
