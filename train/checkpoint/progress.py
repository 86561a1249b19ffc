"""`progress.json`: the settings that a checkpoint was trained under, and its place in the data."""

from pathlib import Path

from twinops.errors import UsageError
from twinops.train.checkpoint.storage import read_record, write_record
from twinops.train.recipe import Progress
from twinops.train.settings import to_table
from twinops.train.trainer import Trainer

PROGRESS = "progress.json"


def write_progress(trainer: Trainer, folder: Path) -> None:
    record = {
        "samples": trainer._batches.first_sample(trainer.steps_done + 1),
        "data_fingerprint": trainer.recipe.fingerprint,
        "place": trainer.recipe._place,
        "config": to_table(trainer.config),
    }
    write_record(folder / PROGRESS, record)


def read_progress(folder: Path, step: int) -> Progress:
    kinds = {"samples": int, "data_fingerprint": str, "place": dict, "config": dict}
    return Progress(folder, step, **read_record(folder / PROGRESS, kinds))


def progress_from_run(folder: Path, step: int, record: Path) -> Progress:
    """Return the progress of a checkpoint that has no such file, from its run's `record`."""
    if not record.is_file():
        raise UsageError(
            f"{folder} is from an earlier release, which kept the settings in the run's {record.name} alone: "
            "put the checkpoint back into the checkpoints/ of its run"
        )
    stored = read_record(record, {"data_fingerprint": str, "config": dict})
    if type(batch_size := stored["config"].get("batch_size")) is not int:
        raise UsageError(f"{record} is damaged: it has no valid 'batch_size'")
    return Progress(folder, step, samples=step * batch_size, place={}, **stored)
