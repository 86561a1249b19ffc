"""What a run prints: a progress bar on a terminal, and plain lines anywhere else."""

import math
import os
import sys
import time
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from twinops import launcher
from twinops.train.reporting.metrics import Row

_SECONDS_BETWEEN_REDRAWS = 0.2
_SECONDS_BETWEEN_LINES = 10


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # Ctrl-C also ends the `tee` of `twinops train | tee log`, and the run still has to save.
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class Display:
    """Prints lines and progress, on rank 0 only."""

    def __init__(self) -> None:
        self._console = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=launcher.rank() > 0)
        self._bar: Progress | None = None
        self._redrawn = 0.0

    def say(self, text: str) -> None:
        """Print `text` as it is, except for control characters, which an untrained model samples freely."""
        shown = "".join("?" if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in text)
        encoding = self._console.encoding
        self._console.print(shown.encode(encoding, "replace").decode(encoding))

    @contextmanager
    def progress(self, steps_done: int, steps: int) -> Iterator[None]:
        if self._console.quiet or not self._console.is_interactive:
            yield
            return
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
        # Redrawn between steps: a drawing thread would take the GIL from the code that feeds the GPU.
        with Progress(*columns, console=self._console, auto_refresh=False) as self._bar:
            self._bar.add_task("starting", total=steps, completed=steps_done)
            yield
        self._bar = None

    @contextmanager
    def counting(self, work: str, total: int) -> Iterator[Callable[[], None]]:
        """Show progress through `total` items. Yield a function to call after each."""
        done, said = 0, -math.inf

        def advance() -> None:
            nonlocal done, said
            done += 1
            if self._bar is not None:
                self._bar.update(self._bar.task_ids[0], completed=done, description=work, refresh=True)
            elif done == total or time.monotonic() - said > _SECONDS_BETWEEN_LINES:
                self.say(f"{work} {done}/{total}")
                said = time.monotonic()

        with self.progress(0, total) if total else nullcontext():
            yield advance

    def show(self, row: Row, steps: int, every: int) -> None:
        step = int(row["step"])
        figures = [
            f"{key} {value:{'.2e' if 0 < value < 1e-3 else '.4f'}}"
            for key, value in row.items()
            if key.endswith("loss")
        ]
        figures.append(f"{row['tokens_per_second']:,.0f} tokens/s")
        summary = "  ".join(figures)
        if row["skipped"]:
            self.say(f"step {step}/{steps}  skipped")
        elif "validation_loss" in row or (self._bar is None and (step % every == 0 or step in (1, steps))):
            self.say(f"step {step}/{steps}  {summary}")
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=step, description=summary)
            if time.monotonic() - self._redrawn > _SECONDS_BETWEEN_REDRAWS:
                self._bar.refresh()
                self._redrawn = time.monotonic()
