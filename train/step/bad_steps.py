"""Take a step under the guard: audit it, find why it was not applied, and pin a kernel that is at fault."""

import math
import shlex
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from twinops.errors import RunError
from twinops.ops import Ops, describe_choice, with_pin
from twinops.parity.guard.audit import Auditor
from twinops.parity.guard.finding import Finding
from twinops.parity.guard.incidents import Incidents
from twinops.parity.guard.investigation import investigate
from twinops.parity.guard.step import Rerun, TappedModel
from twinops.parity.guard.stragglers import Stragglers
from twinops.train.checkpoint.run_folder import RunFolder, RunRecord
from twinops.train.settings import to_table
from twinops.train.trainer import StepResult, Trainer


class BadStepPolicy:
    """Takes each step under the guard, and pins an op at fault if the policy says so.

    `finding` explains the latest step that was not applied.
    """

    def __init__(self, trainer: Trainer, run: RunFolder, record: RunRecord, say: Callable[[str], None]) -> None:
        self._trainer, self._run, self._record, self._say = trainer, run, record, say
        config = trainer.config
        self.auditor = Auditor(say, every=config.guard.audit_every, seed=config.seed)
        self._incidents = Incidents(run.path, say, max_captures=config.guard.captures)
        self._stragglers = Stragglers()
        self.finding: Finding | None = None

    def step(self) -> tuple[StepResult, float]:
        """Take the next step. Return its result, and its seconds without those of an audit or an investigation."""
        trainer, number = self._trainer, self._trainer.steps_done + 1
        sample = trainer.for_guard(number, micro_batches=1)
        finding = self.auditor.audit(sample, trainer.gate.certified_ops)
        began = time.monotonic()
        result = trainer.step(withheld="an audit failed" if finding else None)
        seconds = time.monotonic() - began
        if result.applied:
            self.auditor.count_step(seconds)
            if trainer.config.guard.audit_every != 0 and (slow := self._stragglers.check(sample)):
                self._incidents.log_slow_rank(sample, slow)
            return result, seconds

        self._say(f"step {number} is not applied: {result.problem}")
        step = trainer.for_guard(number)
        if self._assess(result).problem:  # and not only withheld
            step = replace(step, repeat=partial(self._repeat, step.model))
        last_sound = trainer.for_guard(trainer.last_applied) if trainer.last_applied else None
        self.finding = finding = finding or investigate(step, last_sound)
        self._say(f"  {finding}")
        capture = self._incidents.save_capture(step, finding)
        pin = self._pin_for(finding) if trainer.config.guard.policy == "pin" else None
        with trainer.ranks.together(patient=True):
            self._incidents.log_bad_step(step, result.problem, finding, capture=capture, pin=pin)
        if pin is None:
            return result, seconds
        self._say(f"  pinned: the step is taken again, and the run goes on, with --ops {pin}")
        trainer.take_back()
        trainer.use_ops(pin)
        trainer.admit()
        trainer.write_certificate(self._run.certificate)
        taken_again = self.step()
        trainer.ranks.on_main(lambda: self._run.write_record(replace(self._record, config=to_table(trainer.config))))
        return taken_again

    def _repeat(self, model: TappedModel) -> Rerun:
        """Take the step that was just skipped again, just as before, and withhold it."""
        self._trainer.take_back()
        with model.restoring_buffers():
            return self._assess(self._trainer.step(withheld="it is only repeated"))

    def _assess(self, result: StepResult) -> Rerun:
        problem = self._trainer._updater.problem(result.step, result.scalars)
        return Rerun(problem, all(map(math.isfinite, result.scalars.values())), [])

    def log_incidents(self, result: StepResult) -> None:
        """Log a step's zero gradients, and raise if any incident could not be written."""
        if result.silent:
            self._incidents.log_zero_gradients(self._trainer.for_guard(result.step), result.silent)
        if self._incidents.failure:
            raise RunError(self._incidents.failure)

    @property
    def resume_command(self) -> str:
        command = "twinops" if self._trainer.ranks.size == 1 else "torchrun ... -m twinops"
        return f"{command} train --out {shlex.quote(str(self._run.path))} --resume"

    def advice(self) -> str:
        """Return how to go on with a run that has stopped on a bad step."""
        again, finding = self.resume_command, self.finding
        if finding is not None:
            if pin := self._pin_for(finding):
                return f"To go on without that kernel: {again} --ops {pin}"
            if finding.cause == "hardware":
                return "Replace the card of rank {rank} on {host}, and then: ".format(**finding.facts) + again
            if finding.cause == "transient":
                return f"To take the step again: {again}"
            if finding.cause in ("compiler", "unknown"):
                return f"To rule out the kernels and the compiler: {again} --ops reference --no-compile"
        passing = f"--on-bad-step skip --set max_skipped_in_a_row={2 * self._trainer.skipped_in_a_row + 10}"
        return f"Mend the data, or lower the learning rate in a new run. To pass it by: {again} {passing}"

    def _pin_for(self, finding: Finding) -> str | None:
        """Return the choice of ops without the kernel at fault, or None if no kernel is."""
        return finding.on_its_rank(self._trainer.ranks, lambda: self._choose_pin(finding))

    def _choose_pin(self, finding: Finding) -> str | None:
        """Return --ops with the faulty op pinned: to `compiled` if that is other code and passes, or to `reference`."""
        trainer, capture = self._trainer, finding.capture
        if finding.cause != "kernel" or capture is None:
            return None
        op, backend = capture.op, "reference"
        if describe_choice("compiled", trainer.device)[op] not in (trainer.gate.backends[op], "reference"):
            verdict = capture.inputs_only().judge(getattr(Ops.parse("compiled"), op), trainer.device)
            backend = "compiled" if verdict.status == "pass" else "reference"
        return with_pin(trainer.config.ops, op, backend)
