"""Set a run up: anew, from its own checkpoint, or as a branch from another run's. Say what it will do."""

import uuid
from collections import defaultdict
from collections.abc import Callable

from twinops.errors import UsageError
from twinops.ops import describe_backend, describe_choice
from twinops.train.checkpoint.branching import open_branch_point
from twinops.train.checkpoint.resume import allowed_changes
from twinops.train.checkpoint.rewinding import refuse_if_checkpoints_are_gone
from twinops.train.checkpoint.run_folder import RunFolder, RunRecord
from twinops.train.config import LoopConfig, OptimizerConfig
from twinops.train.optim.schedule import describe_jump, describe_schedule, learning_rate, require_schedule_fits
from twinops.train.parallel.ranks import Ranks
from twinops.train.recipe import Progress, Recipe
from twinops.train.reporting.display import Display
from twinops.train.settings import override, to_table
from twinops.train.trainer import Trainer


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
