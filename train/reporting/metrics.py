"""Write each step's row to metrics.jsonl, TensorBoard, and Weights & Biases."""

import json
import math
import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from twinops.errors import RunError, UsageError
from twinops.train.checkpoint.run_folder import RunFolder, RunRecord
from twinops.train.config import LoggingConfig
from twinops.train.recipe import Preview
from twinops.train.reporting.clips import as_gif, write_mp4

Row = Mapping[str, float | int | bool]


def import_wandb() -> ModuleType:
    with suppress(ImportError):
        import wandb

        if hasattr(wandb, "init"):  # a folder of old logs named wandb imports too
            return wandb
    raise UsageError('logging to Weights & Biases needs its library: pip install ".[wandb]"')


def drop_rows_after(path: Path, step: int) -> None:
    """Truncate the file after the row of `step`. Later rows, and half a row, belong to steps that will be run again."""
    with path.open("a+b") as file:
        file.seek(0)
        kept = 0
        for line in file:
            if not line.endswith(b"\n") or _step_of(line) > step:
                break
            kept += len(line)
        file.truncate(kept)


def _step_of(line: bytes) -> float:
    """Return a row's step, or -1 for a line that is no row, so that the rows after it are kept."""
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return math.inf if b"\0" in line else -1  # a power cut leaves zeros where unflushed rows were


class NoMetrics(ExitStack):
    """Logs nothing. Every rank but the first has this in place of `Metrics`."""

    def write(self, row: Row) -> None: ...

    def write_clip(self, step: int, number: int, preview: Preview, path: Path) -> None: ...

    def flush_to_disk(self) -> None: ...


class Metrics(NoMetrics):
    """The open logs of a run that continues after `steps_done`."""

    def __init__(self, run: RunFolder, record: RunRecord, config: LoggingConfig, steps_done: int) -> None:
        super().__init__()
        self._wandb = self._start_wandb(run, record, config.wandb_project) if config.wandb_project else None
        drop_rows_after(run.metrics, steps_done)
        self._file = self.enter_context(run.metrics.open("a", encoding="utf-8"))
        self._tensorboard: Any = None
        if config.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            writer = SummaryWriter(str(run.tensorboard), purge_step=steps_done + 1, flush_secs=10)
            self._tensorboard = self.enter_context(writer)

    def write(self, row: Row) -> None:
        strict = {key: value if math.isfinite(value) else None for key, value in row.items()}
        self._file.write(json.dumps(strict, allow_nan=False) + "\n")
        self._file.flush()
        step = int(row["step"])
        scalars = {key: float(value) for key, value in strict.items() if key != "step" and value is not None}
        if self._tensorboard:
            for key, value in scalars.items():
                self._tensorboard.add_scalar(key, value, step)
        if self._wandb:
            self._wandb.log(scalars, step=step)

    def write_clip(self, step: int, number: int, preview: Preview, path: Path) -> None:
        write_mp4(path, preview.frames, preview.fps)
        if self._tensorboard:
            from tensorboard.compat.proto.summary_pb2 import Summary

            # TensorBoard plays a GIF given as an image. `add_video` does the same, and would need moviepy.
            (_, height, width, _), gif = preview.frames.shape, as_gif(preview.frames, preview.fps)
            image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=gif)
            summary = Summary(value=[Summary.Value(tag=f"clips/{number}", image=image)])
            self._tensorboard.file_writer.add_summary(summary, step)
        if self._wandb:
            video = import_wandb().Video(str(path), caption=preview.caption, format="mp4")
            self._wandb.log({f"clips/{number}": video}, step=step)

    def flush_to_disk(self) -> None:
        """Sync the logs. This precedes a checkpoint, since the rows that it covers will not be written again."""
        os.fsync(self._file.fileno())
        if self._tensorboard:
            self._tensorboard.flush()

    def _start_wandb(self, run: RunFolder, record: RunRecord, project: str) -> Any:
        wandb = import_wandb()
        try:
            logger = wandb.init(
                project=project,
                id=record.run_id,
                name=run.path.resolve().name,
                dir=str(run.path),
                config=record.config,
                resume="allow",
                allow_val_change=True,
            )
        except wandb.Error as error:
            raise RunError(f"Weights & Biases did not start: {error}") from error
        self.push(lambda failure, *_: logger.finish(exit_code=1 if failure else 0))
        return logger
