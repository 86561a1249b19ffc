"""Take the same steps under two choices of ops, and find the first call on which they diverge."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from twinops.ops import Ops, describe_choice
from twinops.parity.guard.capture import Capture
from twinops.parity.guard.tracing import Call
from twinops.train.config import LoopConfig
from twinops.train.recipe import Recipe
from twinops.train.trainer import StepResult, Trainer

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Divergence:
    """The first op call that is wrong under one of the choices."""

    order: tuple[int, int]  # the pass, and the place within it
    choice: str  # the one that is off
    reason: str
    capture: Capture  # its facts name the layer and the pass


class ComparedStep(NamedTuple):
    first: StepResult
    second: StepResult
    divergence: Divergence | None


class _Judge:
    """Judges both choices on the inputs of each call of the first, so that no difference builds up over layers."""

    def __init__(self, choices: tuple[str, str], device: torch.device) -> None:
        backends = {choice: describe_choice(choice, device) for choice in choices}
        first, second = (backends[choice] for choice in choices)
        self._sides = {
            op: [(choice, getattr(Ops.parse(choice), op)) for choice in choices if backends[choice][op] != "reference"]
            for op in first
            if first[op] != second[op]
        }
        self._device, self.calls, self.unsure = device, 0, 0
        self.called: set[str] = set()
        self._forward_only: list[tuple[int, Capture]] = []
        self._first: Divergence | None = None

    def forward(self, call: Call) -> None:
        self.called.add(call.op)
        if call.op in self._sides and not call.has_backward:
            self._forward_only.append((call.number, call.capture(_CPU)))

    def backward(self, call: Call) -> None:
        if call.op in self._sides:
            self._judge(call.number, call.capture(self._device))

    def divergence(self) -> Divergence | None:
        while self._forward_only:
            self._judge(*self._forward_only.pop())
        return self._first

    def _judge(self, number: int, capture: Capture) -> None:
        self.calls += 1
        outputs, capture = capture.spec.outputs(capture.case.template), capture.inputs_only()
        verdicts = [(choice, capture.judge(function, self._device)) for choice, function in self._sides[capture.op]]
        self.unsure += any(verdict.status == "inconclusive" for _, verdict in verdicts)
        for choice, verdict in verdicts:
            # Any forward pass comes before every backward pass, and those come in the order in which they are seen.
            order = (0, number) if verdict.symptom in outputs else (1, self.calls)
            if verdict.status == "fail" and (self._first is None or order < self._first.order):
                facts = capture.facts | {"pass": "backward" if order[0] else "forward"}
                self._first = Divergence(order, choice, verdict.reason, replace(capture.to(_CPU), facts=facts))


class Comparison:
    """Trains under two choices side by side. It bypasses the gate, since it seeks a wrong op and keeps no weights."""

    def __init__(self, config: LoopConfig, open_recipe: Callable[[], Recipe], choices: tuple[str, str]) -> None:
        self._trainers = []
        unfused = tuple({op for choice in choices for op in Ops.parse(choice).unfused})  # so both make the same calls
        for choice in choices:
            trainer = Trainer(replace(config, ops=choice, compile=False), open_recipe())
            trainer.taps.serving = Ops(**Ops.parse(choice).by_name, unfused=unfused)
            self._trainers.append(trainer)
        self.judge = _Judge(choices, self._trainers[0].device)

    def steps(self, count: int) -> Iterator[ComparedStep]:
        """Yield up to `count` steps, ending with the one on which the choices diverge."""
        first, second = self._trainers
        for _ in range(count):
            first.admit()
            with first.taps.tracing(first.layers, self.judge):
                result = first.step()
            divergence = self.judge.divergence()
            yield ComparedStep(result, second.step(), divergence)
            if divergence is not None:
                return
