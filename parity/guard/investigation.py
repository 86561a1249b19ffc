"""Why a step went wrong: it is run again with tracing, and the calls that stand out are judged."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from twinops._compat import tree_leaves
from twinops.ops import Ops
from twinops.parity.guard.capture import IN_THE_RUN, Capture
from twinops.parity.guard.tracing import Call, is_recomputing
from twinops.parity.judge.verdicts import OVERFLOW
from twinops.train.parallel.ranks import Ranks
from twinops.train.trainer import Rerun, Trainer

Cause = Literal["kernel", "maths", "data", "unknown"]
_CAUSES = "kernel", "data", "maths", "unknown"

# A finite result stands out if it has grown this much more than its inputs have, since the last sound step.
_GROWTH = 8.0
_MOST_FINITE_SUSPECTS = 3
_OUTLIER = 1000.0
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Finding:
    cause: Cause
    detail: str
    capture: Capture | None = None  # its facts name the layer and the pass
    rank: int = 0  # the one that found it, and alone has the capture's tensors

    @property
    def place(self) -> str:
        if self.capture is None:
            return ""
        return f"{self.capture.op} in {self.capture.facts['layer']}, {self.capture.facts['pass']}"

    def __str__(self) -> str:
        cause = "cause unknown" if self.cause == "unknown" else f"the {self.cause}"
        return f"{cause}: {self.place}{': ' * bool(self.place)}{self.detail}"


def clearest(own: Finding | None, ranks: Ranks) -> Finding | None:
    """Of all ranks' findings. A fault that began on one rank reaches the others as a value that no op made."""
    if ranks.size == 1:
        return own
    own = own and replace(own, detail=f"{own.detail} (on rank {ranks.rank})", rank=ranks.rank)
    bare = own and replace(own, capture=own.capture and replace(own.capture, arguments={}, upstream={}, results={}))
    found = [one for one in ranks.all_gather(bare, patient=True) if one is not None]
    best = min(
        found, key=lambda one: (one.cause != "kernel", one.capture is None, _CAUSES.index(one.cause)), default=None
    )
    return own if best is not None and best.rank == ranks.rank else best


def _peak(x: Tensor) -> float:
    """Infinite for a NaN too."""
    peak = x.detach().abs().max().item() if x.numel() else 0.0
    return math.inf if math.isnan(peak) else float(peak)


@dataclass
class _Suspect:
    number: int
    growth: float
    tensor: str
    capture: Capture


class _Search:
    """`usual` holds each tensor's peak on a sound step. With none, this pass only measures."""

    def __init__(self, usual: dict[tuple[str, ...], float] | None) -> None:
        self.usual, self.peaks = usual, dict[tuple[str, ...], float]()
        self.suspects: list[_Suspect] = []
        self.outside = ""  # where a value was first not finite, if no op made it so

    def forward(self, call: Call) -> None:
        self._look(call, "forward", call.inputs)

    def backward(self, call: Call) -> None:
        for suspect in self.suspects:
            if suspect.number == call.number:
                suspect.capture = replace(suspect.capture, upstream=call.capture(_CPU).upstream)
        self._look(call, "backward", call.inputs | call.upstream)

    def layer_ended(self, name: str, _module: Any, _inputs: Any, output: Any) -> None:
        tensors = (x for x in tree_leaves(output) if isinstance(x, Tensor) and x.is_floating_point())
        if not (self.outside or is_recomputing()) and any(_peak(x) == math.inf for x in tensors):
            self.outside = f"the output of {name}"

    def _look(self, call: Call, direction: str, inputs: dict[str, Tensor]) -> None:
        before, after = (self._growth(call, tensors) for tensors in (inputs, call.results))
        if self.usual is None or not after or any(one.growth == math.inf for one in self.suspects):
            return
        given, made = (max(growth, key=growth.__getitem__) for growth in (before, after))
        if before[given] == math.inf:
            if after[made] == math.inf and not self.outside:
                self.outside = f"the {given} that reaches {call.op} in {call.layer}"
        elif (growth := after[made] / max(1.0, before[given])) > _GROWTH:
            capture = call.capture(_CPU)
            self.suspects.append(
                _Suspect(call.number, growth, made, replace(capture, facts=capture.facts | {"pass": direction}))
            )
            finite = [one for one in self.suspects if one.growth < math.inf]
            if len(finite) > _MOST_FINITE_SUSPECTS:
                weakest = min(finite, key=lambda one: one.growth)
                self.suspects = [one for one in self.suspects if one is not weakest]

    def _growth(self, call: Call, tensors: dict[str, Tensor]) -> dict[str, float]:
        growth = {}
        for name, x in tensors.items():
            key, peak = (call.layer, call.op, name), _peak(x)
            self.peaks[key] = max(self.peaks.get(key, 0.0), peak)
            usual = (self.usual or {}).get(key) or math.inf
            growth[name] = peak if peak == math.inf else peak / usual
        return growth


def investigate(trainer: Trainer, step: int) -> Finding:
    """For a step that was not applied, so that the weights are still those that it had."""
    if finding := clearest(_in_the_batch(trainer, step), trainer.ranks):
        return finding
    try:
        own = _trace(trainer, step)
    except Exception as error:  # the weights are sound, and the run must live to save them
        if not trainer.ranks.all_raised(error):
            raise
        if isinstance(error, torch.OutOfMemoryError):
            return Finding("unknown", "the traced step does not fit in memory; lower --micro-batch-size")
        return Finding("unknown", f"tracing the step raised {type(error).__name__}: {error}")
    return clearest(own, trainer.ranks) or own


def _in_the_batch(trainer: Trainer, step: int) -> Finding | None:
    for name, x in (item for batch in trainer.batches(step) for item in batch.tensors.items()):
        if x.is_floating_point() and _peak(x) == math.inf:
            return Finding("data", f"{name} is not finite in the batch, which has {_samples(trainer, step)}")
    return None


def _samples(trainer: Trainer, step: int) -> str:
    return f"samples {(step - 1) * trainer.config.batch_size} to {step * trainer.config.batch_size - 1}"


def _outlier(trainer: Trainer, step: int) -> str:
    """Names a tensor of the batch that dwarfs the last sound batch's, if there is one."""

    def peaks(step: int) -> dict[str, float]:
        tensors = [item for batch in trainer.batches(step) for item in batch.tensors.items()]
        return dict(sorted(((name, _peak(x)) for name, x in tensors if x.is_floating_point()), key=lambda one: one[1]))

    usual = peaks(trainer.last_applied) if trainer.last_applied else {}
    for name, peak in peaks(step).items():
        if peak > _OUTLIER * (usual.get(name) or math.inf):
            return f"; {name} reaches {peak:.3g} in {_samples(trainer, step)}, and was {usual[name]:.3g} before"
    return ""


def _trace(trainer: Trainer, step: int) -> Finding:
    sound = _Search(None)
    earlier = trainer.rerun(trainer.last_applied, sound) if trainer.last_applied else None
    search = _Search({} if earlier is None or earlier.problem else sound.peaks)
    with ExitStack() as hooks:
        for name, layer in trainer.layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(search.layer_ended, name)))
        again = trainer.rerun(step, search)
    with trainer.ranks.together(patient=True):
        return _judge(trainer, step, search, again, earlier)


def _judge(trainer: Trainer, step: int, search: _Search, again: Rerun, earlier: Rerun | None) -> Finding:
    functions = Ops.parse(trainer.config.ops)
    for suspect in search.suspects:
        capture, backend = suspect.capture, trainer.gate.backends[suspect.capture.op]
        verdict = capture.judge(getattr(functions, capture.op), trainer.device)
        if verdict.status == "fail" and backend != "reference":
            once = "; run alone it is right, as with a race" * verdict.reason.startswith(IN_THE_RUN)
            return Finding("kernel", f"{verdict.reason}, and the reference is fine on the same inputs{once}", capture)
        if verdict.symptom == OVERFLOW:
            outlier = _outlier(trainer, step)
            return Finding(
                "data" if outlier else "maths", f"its inputs are finite, and {verdict.reason}{outlier}", capture
            )
    if not again.problem:
        return Finding("unknown", "it is sound when run again uncompiled: suspect a race, the compiler or the hardware")
    return _beyond_the_kernels(trainer, step, search, again, earlier)


def _beyond_the_kernels(trainer: Trainer, step: int, search: _Search, again: Rerun, earlier: Rerun | None) -> Finding:
    if not again.is_finite:
        first = search.outside or (f"the gradient of {again.not_finite[0]}" if again.not_finite else "the loss")
        outlier = _outlier(trainer, step)
        detail = f"no op call makes it so, and the first value that is not finite is {first}{outlier}"
        return Finding("data" if outlier else "maths", detail)
    strongest = max(search.suspects, key=lambda one: one.growth, default=None)
    grown = "no op call stands out"
    if strongest is not None:
        grown = f"{strongest.tensor} grew {strongest.growth:.3g} times more than its inputs, as the reference's does"
    capture = None if strongest is None else strongest.capture
    if earlier is not None and not earlier.problem:
        return Finding("data", f"{grown}; the last sound batch still is, so look at {_samples(trainer, step)}", capture)
    return Finding("maths", f"{grown}; the weights now spike on the last sound batch too", capture)
