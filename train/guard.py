"""What a run does about a bad step: find the cause, keep the evidence, and follow the policy."""

import json
import shlex
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast

from twinops.ops import Ops, with_pin
from twinops.parity.environment import describe_environment
from twinops.parity.guard.audit import Auditor
from twinops.parity.guard.investigation import Finding, investigate
from twinops.train.checkpoint.run_folder import RunFolder, RunRecord
from twinops.train.checkpoint.storage import FORMAT_VERSION
from twinops.train.settings import to_table
from twinops.train.trainer import StepResult, Trainer

_NAMES_SHOWN = 8

Result = TypeVar("Result")


class Guard:
    """`finding` is about the latest step that was not applied."""

    def __init__(self, trainer: Trainer, run: RunFolder, record: RunRecord, say: Callable[[str], None]) -> None:
        self._trainer, self._run, self._record, self._say = trainer, run, record, say
        self.auditor = Auditor(trainer, say)
        self.finding: Finding | None = None

    def step(self) -> tuple[StepResult, float]:
        """(the next step, the seconds that it took without any audit or search)"""
        trainer, step = self._trainer, self._trainer.steps_done + 1
        finding = self.auditor.audit(step)
        began = time.monotonic()
        result = trainer.step(withheld="an audit failed" if finding else None)
        seconds = time.monotonic() - began
        self._report_silence(result)
        if result.applied:
            self.auditor.count_step(seconds)
            return result, seconds

        self._say(f"step {step} is not applied: {result.problem}")
        self.finding = finding = finding or investigate(trainer, step)
        self._say(f"  {finding}")
        path, note = self._on_finder(finding, lambda: self._keep_capture(step, finding))
        if note:
            self._say(f"  {note}")
        pin = self._pin_for(finding) if trainer.config.guard.policy == "pin" else None
        facts = {} if finding.capture is None else {"op": finding.capture.op, **finding.capture.facts}
        capture = path and path.relative_to(self._run.path).as_posix()
        self._log(
            step, problem=result.problem, cause=finding.cause, **facts, detail=finding.detail, capture=capture, pin=pin
        )
        if pin is None:
            return result, seconds
        self._say(f"  pinned: the step is taken again, and the run goes on, with --ops {pin}")
        trainer.take_back()
        trainer.use_ops(pin)
        trainer.ranks.on_lead(lambda: self._run.write_record(replace(self._record, config=to_table(trainer.config))))
        trainer.admit()
        trainer.write_certificate(self._run.certificate)
        return self.step()

    @property
    def resume_command(self) -> str:
        command = "twinops" if self._trainer.ranks.size == 1 else "torchrun ... -m twinops"
        return f"{command} train --out {shlex.quote(str(self._run.path))} --resume"

    def way_out(self) -> str:
        again = self.resume_command
        if self.finding is not None and (pin := self._pin_for(self.finding)):
            return f"To go on without that kernel: {again} --ops {pin}"
        if self.finding is not None and self.finding.cause == "unknown":
            return f"To rule out the kernels and the compiler: {again} --ops reference --no-compile"
        passing = f"--on-bad-step skip --set max_skipped_in_a_row={2 * self._trainer.skipped_in_a_row + 10}"
        return f"Mend the data, or lower the learning rate in a new run. To pass it by: {again} {passing}"

    def _on_finder(self, finding: Finding, work: Callable[[], Result]) -> Result:
        """Only the rank that has the capture can do it, and all get the result."""
        ranks = self._trainer.ranks
        return cast(Result, ranks.broadcast(finding.rank, work() if ranks.rank == finding.rank else None))

    def _pin_for(self, finding: Finding) -> str | None:
        return self._on_finder(finding, lambda: self._choose_pin(finding))

    def _choose_pin(self, finding: Finding) -> str | None:
        """The compiled form, if it is another code and is right on the capture, and otherwise the reference."""
        trainer, capture = self._trainer, finding.capture
        if finding.cause != "kernel" or capture is None:
            return None
        compiled, right = getattr(Ops.parse("compiled"), capture.op), False
        if trainer.gate.backends[capture.op] == "triton":
            right = capture.inputs_only().judge(compiled, trainer.device).status == "pass"
        return with_pin(trainer.config.ops, capture.op, "compiled" if right else "reference")

    def _keep_capture(self, step: int, finding: Finding) -> tuple[Path | None, str]:
        """(its path, what to say). A run that cannot write it still has its weights to save."""
        trainer, capture, folder = self._trainer, finding.capture, self._run.captures
        if capture is None:
            return None, ""
        if len(list(folder.glob("*.safetensors"))) >= trainer.config.guard.captures:
            return None, f"no capture is saved, since {folder} holds as many as guard.captures allows"
        backend = trainer.gate.backends[capture.op]
        facts = {"step": step, "cause": finding.cause, "environment": describe_environment(trainer.device, backend)}
        path = folder / f"step-{step:08d}-{capture.op}-{backend}.safetensors"
        try:
            folder.mkdir(exist_ok=True)
            replace(capture, facts=capture.facts | facts).save(path)
        except OSError as error:
            return None, f"the capture could not be written: {error}"
        return path, f"to reproduce it: twinops replay {shlex.quote(str(path))}"

    def _report_silence(self, result: StepResult) -> None:
        for how in dict.fromkeys(result.silent.values()):
            names = [name for name, its in result.silent.items() if its == how]
            more = f", and {len(names) - _NAMES_SHOWN} more in {self._run.incidents.name}" * (len(names) > _NAMES_SHOWN)
            self._say(f"step {result.step}: the gradient is {how} for {', '.join(names[:_NAMES_SHOWN])}{more}")
            self._log(result.step, problem=f"the gradient is {how}", parameters=names)

    def _log(self, step: int, **facts: Any) -> None:
        if not self._trainer.ranks.leads:
            return
        row = {"format_version": FORMAT_VERSION, "step": step, **{key: x for key, x in facts.items() if x is not None}}
        try:
            with self._run.incidents.open("a", encoding="utf-8") as file:
                file.write(json.dumps(row) + "\n")
        except OSError as error:
            self._say(f"  {self._run.incidents} could not be written: {error.strerror}")
