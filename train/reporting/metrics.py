"""Write each step's row to metrics.jsonl, TensorBoard, and Weights & Biases."""

import json
import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from twinops.errors import RunError, UsageError
from twinops.train.checkpoint.run_folder import RunFolder, RunRecord
from twinops.train.config import LoggingConfig
from twinops.train.recipe import Preview
from twinops.train.reporting.clips import as_gif, write_mp4

Row = Mapping[str, float | int | bool]

_WANDB = "to Weights & Biases"


def import_wandb() -> ModuleType:
    with suppress(ImportError):
        import wandb

        if hasattr(wandb, "init"):  # a folder of old logs named wandb imports too
            return wandb
    raise UsageError('logging to Weights & Biases needs its library: pip install ".[wandb]"')


@contextmanager
def _writing(log: object) -> Iterator[None]:
    """Name the log in any error of its own. TensorBoard's and wandb's are of many kinds."""
    try:
        yield
    except (RunError, UsageError):
        raise
    except Exception as error:
        raise RunError(f"cannot write {log}: {getattr(error, 'strerror', None) or repr(error)}") from error


@cache
def _mute_tensorboards_thread() -> None:
    """Keep TensorBoard's thread from printing a traceback. The writer raises the same error on its next call."""
    usual = threading.excepthook

    def hook(failure: threading.ExceptHookArgs) -> None:
        if not type(failure.thread).__module__.startswith("tensorboard."):
            usual(failure)

    threading.excepthook = hook


class NoMetrics(ExitStack):
    """Logs nothing. Every rank but the first has this in place of `Metrics`."""

    def write(self, row: Row) -> None: ...

    def write_clip(self, step: int, number: int, preview: Preview, path: Path) -> None: ...

    def flush_to_disk(self) -> None: ...


class Metrics(NoMetrics):
    """The open logs of a run that continues after `steps_done`. They do not change until a row or a clip is written."""

    def __init__(self, run: RunFolder, record: RunRecord, config: LoggingConfig, steps_done: int) -> None:
        super().__init__()
        self._run, self._config, self._steps_done = run, config, steps_done
        self._wandb = self._start_wandb(run, record, config.wandb_project) if config.wandb_project else None
        self._file: Any = None
        self._tensorboard: Any = None

    def write(self, row: Row) -> None:
        strict = {key: value if math.isfinite(value) else None for key, value in row.items()}
        with _writing(self._run.metrics):
            if self._file is None:
                self._file = self._run.metrics.open("a", encoding="utf-8")
                self._on_exit(self._run.metrics, lambda _: self._file.close())
            self._file.write(json.dumps(strict, allow_nan=False) + "\n")
            self._file.flush()
        step = int(row["step"])
        scalars = {key: float(value) for key, value in strict.items() if key != "step" and value is not None}
        if self._config.tensorboard:
            with _writing(self._run.tensorboard):
                self._tensorboard = self._tensorboard or self._start_tensorboard()
                for key, value in scalars.items():
                    self._tensorboard.add_scalar(key, value, step)
        if self._wandb:
            with _writing(_WANDB):
                self._wandb.log(scalars, step=step)

    def write_clip(self, step: int, number: int, preview: Preview, path: Path) -> None:
        write_mp4(path, preview.frames, preview.fps)
        if self._config.tensorboard:
            from tensorboard.compat.proto.summary_pb2 import Summary

            # TensorBoard plays a GIF given as an image. `add_video` does the same, and would need moviepy.
            (_, height, width, _), gif = preview.frames.shape, as_gif(preview.frames, preview.fps)
            image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=gif)
            summary = Summary(value=[Summary.Value(tag=f"clips/{number}", image=image)])
            with _writing(self._run.tensorboard):
                self._tensorboard = self._tensorboard or self._start_tensorboard()
                self._tensorboard.file_writer.add_summary(summary, step)
        if self._wandb:
            with _writing(_WANDB):
                video = import_wandb().Video(str(path), caption=preview.caption, format="mp4")
                self._wandb.log({f"clips/{number}": video}, step=step)

    def flush_to_disk(self) -> None:
        """Sync the logs. This precedes a checkpoint, since the rows that it covers will not be written again."""
        if self._file:
            with _writing(self._run.metrics):
                os.fsync(self._file.fileno())
        if self._tensorboard:
            with _writing(self._run.tensorboard):
                self._tensorboard.flush()

    def _on_exit(self, log: object, close: Callable[[bool], object]) -> None:
        """Call `close` on exit, with whether the run has failed. If it has, that error is the one to report."""

        def on_exit(failure: object, *_: object) -> None:
            with suppress(Exception) if failure else _writing(log):
                close(bool(failure))

        self.push(on_exit)

    def _start_tensorboard(self) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        _mute_tensorboards_thread()
        writer = SummaryWriter(str(self._run.tensorboard), purge_step=self._steps_done + 1, flush_secs=10)
        self._on_exit(self._run.tensorboard, lambda _: writer.close())
        return writer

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
        except (wandb.Error, OSError) as error:
            raise RunError(f"Weights & Biases did not start: {error}") from error
        self._on_exit(_WANDB, lambda failed: logger.finish(exit_code=int(failed)))
        return logger
