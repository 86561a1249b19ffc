"""The one training loop, for any recipe: setting up, steps, metrics, validation, checkpoints, signals and errors."""

import signal
import time
import traceback
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import FrameType
from typing import NoReturn

import torch
from filelock import FileLock

from twinops.errors import RunError, UsageError
from twinops.files import writing
from twinops.ops import describe_backend, describe_choice, describe_idle
from twinops.signals import fatal_signals, handling
from twinops.terminal import say
from twinops.train.checkpoint.checkpoints import (
    folder_of_step,
    list_checkpoints,
    remove_partial_checkpoints,
    save_checkpoint,
    save_snapshot,
)
from twinops.train.checkpoint.resume import (
    allowed_changes,
    open_branch_point,
    refuse_if_checkpoints_are_gone,
    set_aside_after,
)
from twinops.train.checkpoint.run_folder import RunFolder, RunRecord, claim
from twinops.train.config import LoopConfig, OptimizerConfig
from twinops.train.optim.schedule import describe_jump, describe_schedule, learning_rate, require_schedule_fits
from twinops.train.parallel.ranks import ALONE, Ranks, is_collective_error
from twinops.train.recipe import Preview, Progress, Recipe
from twinops.train.reporting.display import Display
from twinops.train.reporting.metrics import Metrics, NoMetrics, Row, import_wandb
from twinops.train.settings import override, to_table
from twinops.train.step.bad_steps import BadStepPolicy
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
        with ranks.together(patient=True):  # each node may have fetched a model by now
            execution = Execution.plan(config, ranks.size)
            if config.logging.wandb_project and ranks.is_main:
                import_wandb()
        display = Display(deferring=True)
        with claim(None if out is None else Path(out), ranks) as run:
            advice = execution.ways_to_shrink
            try:
                trainer, record = _set_up(config, open_recipe, run, display, resume, ranks)
                advice = trainer._memory_advice
                return _Loop(trainer, run, record, display, started).run()
            except torch.OutOfMemoryError as error:
                raise RunError(f"out of memory: {advice()} ({error})") from error


class _StopRequest(ExitStack):
    """Turns Ctrl-C, SIGTERM and the like into a request to stop between steps. A second Ctrl-C interrupts at once."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self._ranks, self._received, self._received_at = ranks, 0, 0.0

    def received(self) -> signal.Signals | None:
        """Return the signal that any rank has received, or None. All ranks must call this."""
        [number] = self._ranks.all_reduce_max([self._received])
        return signal.Signals(number) if number else None

    def listen(self) -> None:
        self.enter_context(handling({signal.SIGINT, signal.SIGTERM, *fatal_signals()}, self._note))

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self._received:
            self._received, self._received_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _SAME_REQUEST_SECONDS:
            raise KeyboardInterrupt


def _row_of(result: StepResult, seconds: float, audit_seconds: float) -> dict[str, float]:
    return {
        "step": result.step,
        **result.scalars,
        "skipped": not result.applied,
        "tokens": result.tokens,
        "seconds": round(seconds, 6),
        "tokens_per_second": round(result.tokens / seconds, 1),
        **({"audit_seconds": round(audit_seconds, 6)} if audit_seconds else {}),
    }


class _Loop:
    """Takes the steps of a run that is set up, and logs, validates and saves between them."""

    def __init__(self, trainer: Trainer, run: RunFolder, record: RunRecord, display: Display, started: float) -> None:
        self.trainer, self.folder, self.display, self.started = trainer, run, display, started
        self.config, self.policy = trainer.config, BadStepPolicy(trainer, run, record, display.say)
        self.record = record
        self.first_step = trainer.steps_done + 1
        self.saved_step = self.logged_step = trainer.steps_done
        self.unlogged: Row | None = None  # of a step that is taken, and is still being validated
        self.skipped = self.certificate_entries = 0
        self.together = partial(trainer.ranks.together, patient=True)  # for rank 0's writes, to a disk of any speed

    def run(self) -> Outcome:
        trainer, steps = self.trainer, self.config.steps
        if trainer.steps_done >= steps:
            trainer.ranks.on_main(self._rewind)
            self._say(f"all {steps:,} steps are done: give a larger --steps to go on")
            return Outcome(self.folder.path, trainer.steps_done)
        self._admit()
        with self.together():
            logs = self.folder, self.record, self.config.logging, trainer.steps_done
            metrics = Metrics(*logs) if trainer.ranks.is_main else NoMetrics()
        with metrics, _StopRequest(trainer.ranks) as stop, self.display.progress(trainer.steps_done, steps):
            try:
                self._preview_start(metrics, stop)
                while trainer.steps_done < steps and not stop.received():
                    self._advance(metrics, stop)
                self._save(metrics)
            except Exception as error:
                self._rescue(metrics, error)
                raise
            with self.together():
                metrics.close()
        stopped_by = stop.received()
        if trainer.steps_done < steps:
            assert stopped_by
            again = self.policy.resume_command
            self._say(f"stopped by {stopped_by.name}, and saved step {trainer.steps_done}. To go on: {again}")
        else:
            self._conclude(with_sample=not stopped_by)
        return Outcome(self.folder.path, trainer.steps_done, stopped_by)

    def _advance(self, metrics: NoMetrics, stop: _StopRequest) -> None:
        self._admit()
        audited = self.policy.auditor.seconds
        result, seconds = self.policy.step()
        if result.step == self.first_step:
            stop.listen()  # until now there was nothing to save, and a signal could end a long compile at once
            self.trainer.ranks.on_main(self._begin)
        self.skipped += not result.applied
        self.unlogged = row = _row_of(result, seconds, self.policy.auditor.seconds - audited)
        self._update_certificate()
        if self._is_due(self.config.validation.every) and (losses := self.trainer.validation_losses()):
            row |= losses
            self.trainer.write_certificate(self.folder.certificate)
        self.unlogged = None
        with self.together():
            metrics.write(row)
            self.policy.log_incidents(result)
            self.display.show(row, self.config.steps, self.config.logging.every)
            self.display.raise_failure()
        self.logged_step, problem = result.step, result.problem
        if problem and self.config.guard.policy == "stop":
            self.trainer.take_back()  # so that a resumed run does not leave it out
            self._give_up(metrics, f"step {row['step']} was not applied, since {problem}")
        if (skipped := self.trainer.skipped_in_a_row) > self.config.max_skipped_in_a_row:
            self._give_up(metrics, f"{problem} on {skipped} steps in a row, up to step {row['step']}. None was applied")
        if self._is_due(self.config.checkpoint.snapshot_every):
            save_snapshot(self.trainer, self.folder.snapshots)
        if self._is_due(self.config.checkpoint.every) or self._is_due(self.config.checkpoint.keep_every):
            self._save(metrics)
        if self._is_due(self.config.validation.every):
            self._preview(self.trainer.recipe.previews(self.trainer.checked), metrics, stop)

    def _begin(self) -> None:
        """Store the settings and clear the way, on rank 0. Until a first step is taken, they may yet be refused."""
        self.display.say(f"first step done after {time.monotonic() - self.started:.1f} s")
        gate = self.trainer.gate
        for line in describe_idle(gate.choice, self.trainer.device, gate.called_ops, " on this step"):
            self.display.say(line)
        self._rewind()
        self.folder.write_record(replace(self.record, config=to_table(self.trainer.config)))

    def _rewind(self) -> None:
        with writing(self.folder.path):
            remove_partial_checkpoints(self.folder.checkpoints)
            remove_partial_checkpoints(self.folder.snapshots)
            if moved := set_aside_after(self.folder, self.first_step - 1):
                self.display.say(moved)

    def _say(self, text: str) -> None:
        with self.together():
            self.display.say(text)
            self.display.raise_failure()

    def _preview_start(self, metrics: NoMetrics, stop: _StopRequest) -> None:
        """Sample the starting weights. A run that takes its first steps again has those clips already."""
        trainer = self.trainer
        if trainer.steps_done or not self.config.validation.every or trainer.ranks.on_main(self.folder.has_steps):
            return
        trainer.ranks.on_main(self.folder.remove_first_clips)
        self._preview(trainer.recipe._previews_at_start(trainer.checked), metrics, stop)

    def _preview(self, previews: Iterable[Preview], metrics: NoMetrics, stop: _StopRequest) -> None:
        step = self.trainer.steps_done
        for number, preview in enumerate(previews):
            path = self.folder.clips / f"step-{step:08d}-{number}.mp4"
            with self.together():
                metrics.write_clip(step, number, preview, path)
            self.trainer.write_certificate(self.folder.certificate)
            self._say(f"step {step}  sampled {path}")
            if stop.received():
                break

    def _rescue(self, metrics: NoMetrics, error: Exception) -> None:
        trainer = self.trainer
        if trainer.steps_done > self.logged_step and trainer.skipped_in_a_row:
            trainer.take_back()  # so that a resumed run meets the bad step, and its policy, again
        if trainer.steps_done > self.saved_step:
            with suppress(RunError):  # a log may be what has failed
                if self.unlogged is not None:
                    metrics.write(self.unlogged)
                metrics.flush_to_disk()
            _save_after_error(trainer, self.folder, error, self.policy.resume_command)

    def _give_up(self, metrics: NoMetrics, reason: str) -> NoReturn:
        self._save(metrics)
        folder = self.folder.checkpoints
        saved = f", and the weights are saved in {folder}" * bool(list_checkpoints(folder))
        raise RunError(f"{reason}{saved}\n  {self.policy.finding}\n  {self.policy.advice()}")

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
            with self.together():
                metrics.flush_to_disk()
            self.saved_step = self.trainer.steps_done  # already, so that a failed save is not tried again
            save_checkpoint(self.trainer, self.folder.checkpoints)

    def _conclude(self, *, with_sample: bool) -> None:
        skipped = f", {self.skipped} skipped" if self.skipped else ""
        skipped += f", {count} audits unfinished" if (count := self.policy.auditor.unfinished) else ""
        seconds = time.monotonic() - self.started
        self._say(f"finished {self.config.steps:,} steps{skipped} in {seconds:.0f} s; saved in {self.folder.path}")
        self.trainer.settle()
        if (
            with_sample
            and (sample := self.trainer.recipe.sample(partial(self.trainer.checked, ranges=True))) is not None
        ):
            self.trainer.write_certificate(self.folder.certificate)
            self._say(f"sample:\n{sample}")


def _set_up(
    config: LoopConfig, open_recipe: Callable[[], Recipe], run: RunFolder, display: Display, resume: bool, ranks: Ranks
) -> tuple[Trainer, RunRecord]:
    """Check everything that can be refused, and only then write to the folder. A resumed run writes nothing yet."""
    with ranks.together(patient=True):
        run.require_no_foreign_files()
        if run.has_steps() and not resume:
            raise UsageError(f"{run.path} already holds a run: add --resume to continue it, or choose another --out")
        stored = run.read_record() if run.has_steps() else None
        changes = allowed_changes(stored.config, config) if stored else []
        checkpoint = own = run.latest_checkpoint(ranks=ranks)
        if stored and not own:
            refuse_if_checkpoints_are_gone(run, stored.config)
        if not own and config.branch_from is not None:
            checkpoint = open_branch_point(config.branch_from, ranks)
            changes = _changes_of_branch(checkpoint.progress, config)
        progress = checkpoint.progress if checkpoint else None
        require_schedule_fits(config.optimizer, config.steps, progress.step if progress else 0)
    with ranks.together(patient=True):
        recipe = open_recipe()
        is_other = stored and stored.data_fingerprint != recipe.fingerprint
        # A run that starts again from step 1 need not read its data as the release that began it did.
        if stored and is_other and (checkpoint or not recipe._has_fingerprint(stored.data_fingerprint)):
            raise UsageError(
                "--resume cannot change the data: its content, its tokenizer or the weights of its sources are not "
                f"what {run.path} was trained on"
            )
        notes = recipe._continue_from(progress) if progress else []
    trainer = Trainer(config, recipe, log=display.say, resuming=checkpoint is not None)
    with ranks.together(patient=True):
        if checkpoint:
            checkpoint.restore(trainer)

    record = RunRecord(stored.run_id if stored else uuid.uuid4().hex, recipe.fingerprint, to_table(config))
    with ranks.together(patient=True):
        if ranks.is_main and not (resume and run.record.exists()):
            run.write_record(record)
        _print_summary(trainer, run, display)
        if own:
            display.say(f"resuming after step {own.step}")
        elif checkpoint:
            display.say(f"branching after step {checkpoint.step} of {checkpoint.folder}")
        elif resume:
            display.say("no checkpoint yet: starting at step 1")
        if trainer.steps_done < config.steps:
            jump = _jump_in_rate(progress, trainer) if progress else None
            for line in filter(None, [*(f"changed {change}" for change in changes), *notes, jump]):
                display.say(line)
        display.raise_failure()
    return trainer, record


def _changes_of_branch(parent: Progress, config: LoopConfig) -> list[str]:
    changes = allowed_changes(parent.config, config, branching=True)
    if config.steps <= parent.step:
        raise UsageError(
            f"{parent.checkpoint} is at step {parent.step}, and steps is {config.steps}: "
            "a branch counts on from its checkpoint, so give a larger --steps"
        )
    return changes


def _jump_in_rate(progress: Progress, trainer: Trainer) -> str | None:
    config = trainer.config
    earlier = now = trainer.parts.objectives[0].optimizer
    if now == config.optimizer:  # a recipe may have an optimizer of its own, which no setting changes
        earlier = override(OptimizerConfig(), progress.config.get("optimizer", {}))
    before = learning_rate(earlier, progress.step, progress.config.get("steps", config.steps))
    return describe_jump(before, now, progress.step, config.steps)


def _print_summary(trainer: Trainer, run: RunFolder, display: Display) -> None:
    config, execution = trainer.config, trainer.execution
    parameters = sum(p.numel() for optimizer in trainer.optimizers for p in optimizer.parameters)
    split = f" in micro-batches of {execution.micro_batch_size}" * (execution.micro_batch_size < config.batch_size)
    display.say(f"run: {run.path}")
    display.say(f"training {parameters:,} parameters for {config.steps:,} steps of {config.batch_size} samples{split}")
    if data := trainer.recipe.describe():
        display.say(f"data: {data}")
    display.say(f"learning rate: {describe_schedule(trainer.parts.objectives[0].optimizer, config.steps)}")
    display.say(f"device: {execution.describe()}")
    if trainer.ranks.size > 1 or execution.layout.fsdp:
        display.say(f"ranks: {execution.layout}")
    if matrices := [x for one in trainer.optimizers if one.muon for x in one.muon.matrices.values()]:
        display.say(f"Muon has {sum(x.numel() for x in matrices):,} of the parameters, in {len(matrices):,} matrices")
    backends = defaultdict(list)
    for op, backend in describe_choice(config.ops, trainer.device).items():
        backends[backend].append(op)
    for backend, ops in backends.items():
        display.say(f"ops ({describe_backend(backend, trainer.device)}): {', '.join(ops)}")


def _save_after_error(trainer: Trainer, run: RunFolder, error: Exception, resume_command: str) -> None:
    """Try to save a checkpoint after `error`, and say how that went. It is left to the caller to raise `error`."""
    ranks, step = trainer.ranks, trainer.steps_done
    is_shared = ranks.all_raised(error)
    if not is_shared and is_collective_error(error):  # the cause is on another rank, and the watchdog names it
        return
    if isinstance(error, MemoryError | RuntimeError):  # if memory ran out, the failed pass still holds it
        traceback.clear_frames(error.__traceback__)
    trainer._updater.clear_gradients()
    try:
        news = (
            f"saved step {step}. To go on: {resume_command}" if _save_with_survivors(trainer, run, is_shared) else None
        )
    except Exception as failure:
        news = f"the steps since the last checkpoint could not be saved: {str(failure) or type(failure).__name__}"
    if news and (ranks.is_main or not is_shared):
        with suppress(OSError):
            say(news, error=True)  # standard output may be what has failed


def _save_with_survivors(trainer: Trainer, run: RunFolder, is_shared: bool) -> bool:
    """Save with all ranks, or alone if this one has all of the state. Return whether this rank led the saving."""
    if trainer._updater.is_updating:
        raise RunError("the error came while the weights were being updated")
    is_sharded = trainer.execution.layout.shards_weights or any(one.muon for one in trainer.optimizers)
    if is_shared or (is_sharded and trainer.ranks.all_failed_after(trainer.steps_done)):
        save_checkpoint(trainer, run.checkpoints)
        return trainer.ranks.is_main
    if is_sharded:
        raise RunError("other ranks hold shards of it, and are still in the step")
    with FileLock(run.path / ".rescue.lock"):  # several may have failed, and the first to exit ends the job
        if is_first := not folder_of_step(run.checkpoints, trainer.steps_done).exists():
            save_checkpoint(trainer, run.checkpoints, ALONE)
    return is_first
