"""Save the steps since the last checkpoint when an error ends a run."""

import traceback
from contextlib import suppress

from twinops.errors import RunError
from twinops.terminal import say
from twinops.train.checkpoint.checkpoints import folder_of_step, save_checkpoint
from twinops.train.checkpoint.run_folder import RunFolder
from twinops.train.parallel.ranks import ALONE, is_collective_error
from twinops.train.trainer import Trainer


def rescue(trainer: Trainer, run: RunFolder, error: Exception, resume_command: str) -> None:
    """Try to save a checkpoint after `error`, and say how that went. It is left to the caller to raise `error`."""
    ranks, step = trainer.ranks, trainer.steps_done
    is_shared = ranks.all_raised(error)
    if not is_shared and is_collective_error(error):  # the cause is on another rank, and the watchdog names it
        return
    if isinstance(error, MemoryError | RuntimeError):  # if memory ran out, the failed pass still holds it
        traceback.clear_frames(error.__traceback__)
    for optimizer in trainer.optimizers:
        optimizer.clear_gradients()
    try:
        news = f"saved step {step}. To go on: {resume_command}" if _save(trainer, run, is_shared) else None
    except Exception as failure:
        news = f"the steps since the last checkpoint could not be saved: {str(failure) or type(failure).__name__}"
    if news and (ranks.is_main or not is_shared):
        with suppress(OSError):
            say(news, error=True)  # standard output may be what has failed


def _save(trainer: Trainer, run: RunFolder, is_shared: bool) -> bool:
    """Save with all ranks, or alone if this one has all of the state. Return whether this rank led the saving."""
    from filelock import FileLock

    if trainer._is_updating:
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
