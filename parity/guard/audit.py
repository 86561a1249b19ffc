"""Audits: now and then, compare live calls of the fast ops with their references on the real activations."""

import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from twinops.parity.guard.capture import Capture
from twinops.parity.guard.finding import Finding, agree_on_finding, cross_examine
from twinops.parity.guard.step import TrainingStep
from twinops.parity.guard.tracing import Call

# Without a fixed interval, audits take about this share of the steps' time.
_TIME_SHARE = 0.005
_FIRST_AUDIT_STEPS = 15  # what an op's first audit is expected to cost
# An error below this many times its bound is printed, but does not stop the run.
_MARGIN = 1.5
_CPU = torch.device("cpu")


class _Sampler:
    """Captures one call of each op, drawn uniformly by reservoir sampling."""

    def __init__(self, ops: Sequence[str], rng: random.Random, device: torch.device) -> None:
        self._seen, self._rng, self._device = dict.fromkeys(ops, 0), rng, device
        self._numbers: dict[str, int] = {}
        self.captures: dict[str, Capture] = {}

    def forward(self, call: Call) -> None:
        if call.op in self._seen:
            self._seen[call.op] += 1
            if self._rng.random() * self._seen[call.op] < 1:
                self._numbers[call.op], self.captures[call.op] = call.number, call.capture(self._device)

    def backward(self, call: Call) -> None:
        if self._numbers.get(call.op) == call.number:
            whole = call.capture(self._device)
            self.captures[call.op] = replace(whole, results=self.captures[call.op].results | whole.results)


class _Audit(NamedTuple):
    ops: list[str]
    seed: int  # chooses the calls


class Auditor:
    """Audits all ops every `every` steps, or never with 0. With None, it audits one op at a time within a time budget.

    `seconds` is the time that audits have taken, and `unfinished` counts those that raised.
    """

    def __init__(self, say: Callable[[str], None], *, every: int | None = None, seed: int = 0) -> None:
        self._say, self._every, self._seed = say, every, seed
        self.seconds, self.unfinished = 0.0, 0
        self._step_seconds, self._steps, self._audits = 0.0, 0, 0
        self._costs: dict[str, float] = {}
        self._failed: _Audit | None = None

    def count_step(self, seconds: float) -> None:
        """Add an applied step's time to the budget."""
        self._step_seconds += seconds
        self._steps += 1

    def audit(self, step: TrainingStep, ops: Sequence[str]) -> Finding | None:
        """Run the audit that is due before `step`, if any. `ops` are those that the model calls.

        After a failure, the same call is audited on each step until it passes.
        """
        model = step.model
        # Rank 0 decides, since the ranks' clocks differ.
        due = self._failed or _Audit(model.ranks.broadcast(0, self._due(step.number, ops)), step.number)
        self._failed = None
        if not (ops := [op for op in due.ops if model.backend(op) != "reference"]):
            return None
        began = time.monotonic()
        try:
            finding = self.judge(step, ops, due.seed)
        except Exception as error:  # a broken audit must not end the run
            if not model.ranks.all_raised(error):
                raise
            self._say_unfinished(step, ", ".join(ops), error)
            finding = None
        self._costs[ops[0]] = time.monotonic() - began
        self.seconds += self._costs[ops[0]]
        self._audits += 1
        self._failed = _Audit(ops, due.seed) if finding else None
        return finding

    def judge(self, step: TrainingStep, ops: Sequence[str], seed: int) -> Finding | None:
        """Run `step` again, and compare one random call of each op with its reference. Return the first fault."""
        model = step.model
        sampler = _Sampler(ops, random.Random(f"{self._seed} {seed}"), _CPU if step.captures_on_host else model.device)
        step.rerun(sampler)
        with model.ranks.together(patient=True):
            finding = self._judge_captures(step, sampler.captures)
        finding = agree_on_finding(finding, model.ranks)
        return finding and cross_examine(finding, model)

    def _due(self, step: int, ops: Sequence[str]) -> list[str]:
        if not ops or self._every == 0:
            return []
        if self._every is not None:
            return list(ops) if step % self._every == 0 else []
        op = ops[self._audits % len(ops)]
        expected = self._costs.get(op, _FIRST_AUDIT_STEPS * self._step_seconds / max(1, self._steps))
        return [op] if self.seconds + expected < _TIME_SHARE * self._step_seconds else []

    def _judge_captures(self, step: TrainingStep, captures: Mapping[str, Capture]) -> Finding | None:
        shares = []
        for op, capture in captures.items():
            function, how = step.model.function_of(capture), ""
            try:
                verdict = capture.judge(function, step.model.device)
                # Where tokens are alike, attention's dq and dk are all rounding in 16 bits, and would hide any fault.
                if verdict.status == "inconclusive":
                    capture, how = capture.redrawn(), f" (on drawn values, since on the run's {verdict.reason})"
                    verdict = capture.judge(function, step.model.device)
            except Exception as error:  # an error in one op's audit must not hide another op's fault
                self._say_unfinished(step, op, error)
                continue
            if verdict.status == "fail" and 1 < verdict.used < _MARGIN:
                place = f"{op} in {capture.facts['layer']}"
                self._say(f"step {step.number} audited: {place}: {verdict.reason}; that is too narrow to stop for")
                continue
            if verdict.status == "fail":
                outputs = capture.spec.outputs(capture.case.template)
                direction = "forward" if verdict.symptom.rpartition(" ")[2] in outputs else "backward"
                capture = replace(capture.to(_CPU), facts=capture.facts | {"pass": direction})
                return Finding("kernel", verdict.reason + how, capture)
            used = max((score.used for score in verdict.scores), default=0.0)
            result = f"{used:.0%}{how}" if verdict.status == "pass" else f"{verdict.status} ({verdict.reason})"
            shares.append(f"{op} {result}")
        if shares:
            self._say(f"step {step.number} audited, share of the bound used: {', '.join(shares)}")
        return None

    def _say_unfinished(self, step: TrainingStep, ops: str, error: Exception) -> None:
        self.unfinished += 1
        why = f"raised {type(error).__name__}: {error}"
        if isinstance(error, torch.OutOfMemoryError):
            why = "does not fit in memory: lower the micro-batch size"
        self._say(f"step {step.number} is not audited, since the audit of {ops} {why}. The next is due as usual")
