"""The one training loop: steps, bad steps, metrics, validation, checkpoints and signals, for any recipe."""

import shlex
import signal
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import FrameType
from typing import NoReturn

import torch

from twinops.errors import RunError, UsageError
from twinops.ops import Ops, describe_choice, with_pin
from twinops.outside import is_outside
from twinops.parity import ParityFailure
from twinops.parity.guard.audit import Auditor
from twinops.parity.guard.incidents import Incidents
from twinops.parity.guard.investigation import Finding, investigate
from twinops.train.checkpoint.checkpoints import remove_partial_checkpoints, save_checkpoint, save_snapshot
from twinops.train.checkpoint.resume import allowed_changes
from twinops.train.checkpoint.run_folder import RunFolder, RunRecord, claim
from twinops.train.config import LoopConfig
from twinops.train.parallel.ranks import Ranks
from twinops.train.recipe import Recipe
from twinops.train.reporting.display import Display
from twinops.train.reporting.metrics import Metrics, NoMetrics, Row, drop_rows_after, import_wandb
from twinops.train.settings import to_table
from twinops.train.step.execution import Execution
from twinops.train.trainer import StepResult, Trainer

__all__ = ["Outcome", "run_recipe"]

# A launcher may forward a signal that the whole process group also gets, so a repeat this soon is the same request.
_SAME_REQUEST_SECONDS = 1.0


@dataclass(frozen=True)
class Outcome:
    """How a run ended."""

    folder: Path
    steps_done: int
    stopped_by: signal.Signals | None = None


def run_recipe(
    config: LoopConfig,
    open_recipe: Callable[[], Recipe],
    out: str | Path | None = None,
    *,
    resume: bool = False,
    started: float | None = None,
) -> Outcome:
    """Train into `out`. `open_recipe` may prepare data, so it is called after the quick checks.

    `started` is the `time.monotonic()` from which the time to the first step is counted.
    """
    started = time.monotonic() if started is None else started
    if resume and out is None:
        raise UsageError("--resume needs --out, the folder of the run to continue")
    with Ranks.join(config.parallel.timeout).watched() as ranks:
        with ranks.together():
            Execution.plan(config, ranks.size)
            if config.logging.wandb_project and ranks.is_main:
                import_wandb()
        display = Display()
        with claim(None if out is None else Path(out), ranks) as run:
            try:
                trainer, record = _set_up(config, open_recipe, run, display, resume, ranks)
                return _Loop(trainer, run, record, display, started).run()
            except torch.OutOfMemoryError as error:
                ways = "lower --micro-batch-size, or add --activation-checkpointing" + " or --shard" * (ranks.size > 1)
                raise RunError(f"out of memory: {ways} ({error})") from error


def _set_up(
    config: LoopConfig, open_recipe: Callable[[], Recipe], run: RunFolder, display: Display, resume: bool, ranks: Ranks
) -> tuple[Trainer, RunRecord]:
    """Check everything that can be refused, and only then write to the folder."""
    with ranks.together(patient=True):
        run.require_no_foreign_files()
        if run.has_steps() and not resume:
            raise UsageError(f"{run.path} already holds a run: add --resume to continue it, or choose another --out")
        stored = run.read_record() if run.has_steps() else None
        changes = allowed_changes(stored.config, config) if stored else []
        checkpoint = run.latest_checkpoint(ranks=ranks)
    with ranks.together(patient=True):
        recipe = open_recipe()
        if stored and stored.data_fingerprint != recipe.fingerprint:
            raise UsageError(
                f"--resume cannot change the data: its content or its tokenizer is not what {run.path} was trained on"
            )
    trainer = Trainer(config, recipe, log=display.say, resuming=checkpoint is not None)
    with ranks.together(patient=True):
        if checkpoint:
            checkpoint.restore(trainer)

    record = RunRecord(stored.run_id if stored else uuid.uuid4().hex, recipe.fingerprint, to_table(config))
    with ranks.together(patient=True):
        if ranks.is_main:
            run.write_record(record)
            remove_partial_checkpoints(run.checkpoints)
            remove_partial_checkpoints(run.snapshots)
    _print_summary(trainer, run, display)
    if resume:
        display.say(f"resuming after step {checkpoint.step}" if checkpoint else "no checkpoint yet: starting at step 1")
    for change in changes:
        display.say(f"changed {change}")
    return trainer, record


def _print_summary(trainer: Trainer, run: RunFolder, display: Display) -> None:
    config, execution = trainer.config, trainer.execution
    parameters = sum(p.numel() for optimizer in trainer.optimizers for p in optimizer.parameters)
    split = f" in micro-batches of {execution.micro_batch_size}" * (execution.micro_batch_size < config.batch_size)
    display.say(f"run: {run.path}")
    display.say(f"training {parameters:,} parameters for {config.steps:,} steps of {config.batch_size} samples{split}")
    if data := trainer.recipe.describe():
        display.say(f"data: {data}")
    display.say(f"device: {execution.describe()}")
    if trainer.ranks.size > 1 or execution.layout.fsdp:
        display.say(f"ranks: {execution.layout}")
    if matrices := [x for one in trainer.optimizers if one.muon for x in one.muon.matrices.values()]:
        display.say(f"Muon has {sum(x.numel() for x in matrices):,} of the parameters, in {len(matrices):,} matrices")
    backends = defaultdict(list)
    for op, backend in describe_choice(config.ops, trainer.device).items():
        backends[backend].append(op)
    for backend, ops in backends.items():
        reason = ", since no C++ compiler was found" if backend == "uncompiled" else ""
        display.say(f"ops ({backend}{reason}): {', '.join(ops)}")


class _StopRequest(ExitStack):
    """Turns Ctrl-C and SIGTERM into a request to stop between steps. A second Ctrl-C interrupts at once."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self._ranks, self._received, self._received_at = ranks, 0, 0.0

    def received(self) -> signal.Signals | None:
        """Return the signal that any rank has received, or None. All ranks must call this."""
        [number] = self._ranks.all_reduce_max([self._received])
        return signal.Signals(number) if number else None

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():  # only it can have handlers
            for number in (signal.SIGINT, signal.SIGTERM):
                previous = signal.signal(number, self._note)
                self.callback(signal.signal, number, signal.SIG_DFL if previous is None else previous)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self._received:
            self._received, self._received_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _SAME_REQUEST_SECONDS:
            raise KeyboardInterrupt


class BadStepPolicy:
    """Takes each step under the guard, and pins an op at fault if the policy says so.

    `finding` explains the latest step that was not applied.
    """

    def __init__(self, trainer: Trainer, run: RunFolder, record: RunRecord, say: Callable[[str], None]) -> None:
        self._trainer, self._run, self._record, self._say = trainer, run, record, say
        config = trainer.config
        self.auditor = Auditor(say, every=config.guard.audit_every, seed=config.seed)
        self._incidents = Incidents(run.path, say, max_captures=config.guard.captures)
        self.finding: Finding | None = None

    def step(self) -> tuple[StepResult, float]:
        """Take the next step. Return its result, and its seconds without those of an audit or an investigation."""
        trainer, number = self._trainer, self._trainer.steps_done + 1
        finding = self.auditor.audit(trainer.for_guard(number, micro_batches=1), trainer.gate.certified_ops)
        began = time.monotonic()
        result = trainer.step(withheld="an audit failed" if finding else None)
        seconds = time.monotonic() - began
        step = trainer.for_guard(number)
        self._incidents.log_zero_gradients(step, result.silent)
        if result.applied:
            self.auditor.count_step(seconds)
            return result, seconds

        self._say(f"step {number} is not applied: {result.problem}")
        last_sound = trainer.for_guard(trainer.last_applied) if trainer.last_applied else None
        self.finding = finding = finding or investigate(step, last_sound)
        self._say(f"  {finding}")
        capture = self._incidents.save_capture(step, finding)
        pin = self._pin_for(finding) if trainer.config.guard.policy == "pin" else None
        self._incidents.log_bad_step(step, result.problem, finding, capture=capture, pin=pin)
        if pin is None:
            return result, seconds
        self._say(f"  pinned: the step is taken again, and the run goes on, with --ops {pin}")
        trainer.take_back()
        trainer.use_ops(pin)
        trainer.ranks.on_main(lambda: self._run.write_record(replace(self._record, config=to_table(trainer.config))))
        trainer.admit()
        trainer.write_certificate(self._run.certificate)
        return self.step()

    @property
    def resume_command(self) -> str:
        command = "twinops" if self._trainer.ranks.size == 1 else "torchrun ... -m twinops"
        return f"{command} train --out {shlex.quote(str(self._run.path))} --resume"

    def advice(self) -> str:
        """Return how to go on with a run that has stopped on a bad step."""
        again = self.resume_command
        if self.finding is not None and (pin := self._pin_for(self.finding)):
            return f"To go on without that kernel: {again} --ops {pin}"
        if self.finding is not None and self.finding.cause == "unknown":
            return f"To rule out the kernels and the compiler: {again} --ops reference --no-compile"
        passing = f"--on-bad-step skip --set max_skipped_in_a_row={2 * self._trainer.skipped_in_a_row + 10}"
        return f"Mend the data, or lower the learning rate in a new run. To pass it by: {again} {passing}"

    def _pin_for(self, finding: Finding) -> str | None:
        """Return the choice of ops without the kernel at fault, or None if no kernel is."""
        return finding.on_its_rank(self._trainer.ranks, lambda: self._choose_pin(finding))

    def _choose_pin(self, finding: Finding) -> str | None:
        """Prefer the compiled backend, if it is other code and is right on the capture, to the reference."""
        trainer, capture = self._trainer, finding.capture
        if finding.cause != "kernel" or capture is None:
            return None
        op, backend = capture.op, "reference"
        if describe_choice("compiled", trainer.device)[op] not in (trainer.gate.backends[op], "reference"):
            verdict = capture.inputs_only().judge(getattr(Ops.parse("compiled"), op), trainer.device)
            backend = "compiled" if verdict.status == "pass" else "reference"
        return with_pin(trainer.config.ops, op, backend)


class _Loop:
    """Takes the steps of a run that is set up, and logs, validates and saves between them."""

    def __init__(self, trainer: Trainer, run: RunFolder, record: RunRecord, display: Display, started: float) -> None:
        self.trainer, self.folder, self.display, self.started = trainer, run, display, started
        self.config, self.policy = trainer.config, BadStepPolicy(trainer, run, record, display.say)
        self.record = record
        self.first_step = trainer.steps_done + 1
        self.saved_step = trainer.steps_done
        self.skipped = self.certificate_entries = 0

    def run(self) -> Outcome:
        trainer, steps = self.trainer, self.config.steps
        if trainer.steps_done >= steps:
            trainer.ranks.on_main(lambda: drop_rows_after(self.folder.metrics, trainer.steps_done))
            self.display.say(f"all {steps:,} steps are done: give a larger --steps to go on")
            return Outcome(self.folder.path, trainer.steps_done)
        self._admit()
        with trainer.ranks.together():
            logs = self.folder, self.record, self.config.logging, trainer.steps_done
            metrics = Metrics(*logs) if trainer.ranks.is_main else NoMetrics()
        with metrics, _StopRequest(trainer.ranks) as stop, self.display.progress(trainer.steps_done, steps):
            while trainer.steps_done < steps and not stop.received():
                self._advance(metrics, stop)
            self._save(metrics)
        stopped_by = stop.received()
        if trainer.steps_done < steps:
            assert stopped_by
            again = self.policy.resume_command
            self.display.say(f"stopped by {stopped_by.name}, and saved step {trainer.steps_done}. To go on: {again}")
        else:
            self._conclude(with_sample=not stopped_by)
        return Outcome(self.folder.path, trainer.steps_done, stopped_by)

    def _advance(self, metrics: NoMetrics, stop: _StopRequest) -> None:
        try:
            self._admit()
            row, problem = self._step(stop)
        except (ParityFailure, UsageError) as error:
            if self.trainer.ranks.all_raised(error):
                self._save(metrics)
            raise
        metrics.write(row)
        self.display.show(row, self.config.steps, self.config.logging.every)
        if problem and self.config.guard.policy == "stop":
            self.trainer.take_back()  # so that a resumed run does not leave it out
            self._give_up(metrics, f"step {row['step']} was not applied, since {problem}")
        if (skipped := self.trainer.skipped_in_a_row) > self.config.max_skipped_in_a_row:
            self._give_up(metrics, f"{problem} on {skipped} steps in a row, up to step {row['step']}. None was applied")
        if self._is_due(self.config.checkpoint.snapshot_every):
            save_snapshot(self.trainer, self.folder.snapshots)
        if self._is_due(self.config.checkpoint.every):
            self._save(metrics)
        if self._is_due(self.config.validation.every):
            self._preview(metrics, stop)

    def _preview(self, metrics: NoMetrics, stop: _StopRequest) -> None:
        step = self.trainer.steps_done
        try:
            for number, preview in enumerate(self.trainer.recipe.previews(self.trainer.checked)):
                path = self.folder.clips / f"step-{step:08d}-{number}.mp4"
                with self.trainer.ranks.together(patient=True):
                    metrics.write_clip(step, number, preview, path)
                self.trainer.write_certificate(self.folder.certificate)
                self.display.say(f"step {step}  sampled {path}")
                if stop.received():
                    break
        except Exception as error:
            if self.trainer.ranks.all_raised(error):
                self._save(metrics)
            raise

    def _give_up(self, metrics: NoMetrics, reason: str) -> NoReturn:
        self._save(metrics)
        saved = f", and the weights are saved in {self.folder.checkpoints}" * bool(self.trainer.steps_done)
        raise RunError(f"{reason}{saved}\n  {self.policy.finding}\n  {self.policy.advice()}")

    def _step(self, stop: _StopRequest) -> tuple[Row, str | None]:
        """Take a step. Return its metrics, and why it was not applied if it was not."""
        audited = self.policy.auditor.seconds
        result, seconds = self.policy.step()
        self._update_certificate()
        self.skipped += not result.applied
        if result.step == self.first_step:
            stop.listen()  # until now there was nothing to save, and a signal could end a long compile at once
            self.display.say(f"first step done after {time.monotonic() - self.started:.1f} s")
            gate = self.trainer.gate
            for op, backend in gate.backends.items():
                if is_outside(backend) and op not in gate.certified_ops:
                    self.display.say(f"the model has not called {op}, so {backend} has neither run nor been checked")
        row = {
            "step": result.step,
            **result.scalars,
            "skipped": not result.applied,
            "tokens": result.tokens,
            "seconds": round(seconds, 6),
            "tokens_per_second": round(result.tokens / seconds, 1),
        }
        if audit_seconds := self.policy.auditor.seconds - audited:
            row["audit_seconds"] = round(audit_seconds, 6)
        if self._is_due(self.config.validation.every) and (loss := self.trainer.validate()) is not None:
            row["validation_loss"] = loss
            self.trainer.write_certificate(self.folder.certificate)
        return row, result.problem

    def _is_due(self, every: int) -> bool:
        step = self.trainer.steps_done
        return every > 0 and (step % every == 0 or step == self.config.steps)

    def _admit(self) -> None:
        if self.trainer.admit():
            self.trainer.write_certificate(self.folder.certificate)

    def _update_certificate(self) -> None:
        """Write the certificate if the step has added to it: for a compiled block, a new build or a new top-k."""
        before = self.certificate_entries
        self.certificate_entries = len(self.trainer.gate.entries) + len(self.trainer.compile_check.entries)
        if self.trainer.ranks.all_reduce_max([self.certificate_entries != before])[0]:
            self.trainer.write_certificate(self.folder.certificate)

    def _save(self, metrics: NoMetrics) -> None:
        if self.trainer.steps_done > self.saved_step:
            metrics.flush_to_disk()
            save_checkpoint(self.trainer, self.folder.checkpoints)
            self.saved_step = self.trainer.steps_done

    def _conclude(self, *, with_sample: bool) -> None:
        skipped = f", {self.skipped} skipped" if self.skipped else ""
        skipped += f", {count} audits unfinished" if (count := self.policy.auditor.unfinished) else ""
        seconds = time.monotonic() - self.started
        self.display.say(
            f"finished {self.config.steps:,} steps{skipped} in {seconds:.0f} s; saved in {self.folder.path}"
        )
        self.trainer.settle()
        if (
            with_sample
            and (sample := self.trainer.recipe.sample(partial(self.trainer.checked, ranges=True))) is not None
        ):
            self.trainer.write_certificate(self.folder.certificate)
            self.display.say(f"sample:\n{sample}")
