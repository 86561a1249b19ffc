"""Now and then, live calls of the fast ops are compared with their references on the real activations."""

import random
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from twinops.ops import Ops
from twinops.parity.guard.capture import Capture
from twinops.parity.guard.investigation import Finding, clearest
from twinops.parity.guard.tracing import Call
from twinops.train.trainer import Trainer

# With no `audit_every`, audits take about this share of the steps' time. An op's first is expected to cost 15 steps.
_SHARE = 0.005
_FIRST_GUESS = 15
# An error under this many times its bound is shown, and is not worth a run.
_NARROW = 1.5
_CPU = torch.device("cpu")


class _Sampler:
    """One call of each op, all equally likely."""

    def __init__(self, ops: list[str], draws: random.Random, device: torch.device) -> None:
        self._seen, self._draws, self._device = dict.fromkeys(ops, 0), draws, device
        self.kept: dict[str, tuple[int, Capture]] = {}

    def forward(self, call: Call) -> None:
        if call.op in self._seen:
            self._seen[call.op] += 1
            if self._draws.random() * self._seen[call.op] < 1:
                self.kept[call.op] = call.number, call.capture(self._device)

    def backward(self, call: Call) -> None:
        number, capture = self.kept.get(call.op, (None, None))
        if capture is not None and number == call.number:
            whole = call.capture(self._device)
            self.kept[call.op] = number, replace(whole, results=capture.results | whole.results)


class Auditor:
    def __init__(self, trainer: Trainer, say: Callable[[str], None]) -> None:
        self._trainer, self._say = trainer, say
        self.seconds, self.unfinished = 0.0, 0
        self._step_seconds, self._steps, self._audits = 0.0, 0, 0
        self._costs: dict[str, float] = {}
        self._failed: tuple[list[str], int] | None = None

    def count_step(self, seconds: float) -> None:
        self._step_seconds += seconds
        self._steps += 1

    def audit(self, step: int) -> Finding | None:
        """Before `step`, if one is due. After a failure the same call is audited on each step, until it passes."""
        ops, seed = self._failed or (self._trainer.ranks.broadcast(0, self._due(step)), step)  # ranks' clocks differ
        self._failed = None
        if not (ops := [op for op in ops if self._trainer.gate.backends[op] != "reference"]):
            return None
        began = time.monotonic()
        try:
            finding = self.judge(step, ops, seed)
        except Exception as error:  # an audit is not worth the run
            if not self._trainer.ranks.all_raised(error):
                raise
            self._say_unfinished(step, ", ".join(ops), error)
            finding = None
        self._costs[ops[0]] = time.monotonic() - began
        self.seconds += self._costs[ops[0]]
        self._audits += 1
        self._failed = (ops, seed) if finding else None
        return finding

    def _say_unfinished(self, step: int, ops: str, error: Exception) -> None:
        self.unfinished += 1
        why = f"raised {type(error).__name__}: {error}"
        if isinstance(error, torch.OutOfMemoryError):
            why = "does not fit in memory: lower --micro-batch-size"
        self._say(f"step {step} is not audited, since the audit of {ops} {why}. The next is due as usual")

    def _due(self, step: int) -> list[str]:
        every, ops = self._trainer.config.guard.audit_every, self._trainer.gate.certified_ops
        if not ops or every == 0:
            return []
        if every is not None:
            return ops if step % every == 0 else []
        op = ops[self._audits % len(ops)]
        expected = self._costs.get(op, _FIRST_GUESS * self._step_seconds / max(1, self._steps))
        return [op] if self.seconds + expected < _SHARE * self._step_seconds else []

    def judge(self, step: int, ops: list[str], seed: int) -> Finding | None:
        trainer = self._trainer
        sampler = _Sampler(ops, random.Random(f"{trainer.config.seed} {seed}"), trainer.device)
        trainer.rerun(step, sampler, micro_batches=1)
        with trainer.ranks.together(patient=True):
            finding = self._judge_kept(step, sampler)
        return clearest(finding, trainer.ranks)

    def _judge_kept(self, step: int, sampler: _Sampler) -> Finding | None:
        trainer = self._trainer
        functions, shares = Ops.parse(trainer.config.ops), []
        for op, (_, capture) in sampler.kept.items():
            try:
                verdict = capture.judge(getattr(functions, op), trainer.device)
            except Exception as error:  # one op's trouble must not hide another's fault
                self._say_unfinished(step, op, error)
                continue
            if verdict.status == "fail" and 1 < verdict.used < _NARROW:
                place = f"{op} in {capture.facts['layer']}"
                self._say(f"step {step} audited: {place}: {verdict.reason}; that is too narrow to stop for")
                continue
            if verdict.status == "fail":
                outputs = capture.spec.outputs(capture.case.template)
                direction = "forward" if verdict.symptom.rpartition(" ")[2] in outputs else "backward"
                capture = replace(capture.to(_CPU), facts=capture.facts | {"pass": direction})
                return Finding("kernel", verdict.reason, capture)
            used = max((score.used for score in verdict.scores), default=0.0)
            shares.append(f"{op} {used:.0%}" if verdict.status == "pass" else f"{op} {verdict.status}")
        if shares:
            self._say(f"step {step} audited, share of the bound used: {', '.join(shares)}")
        return None
