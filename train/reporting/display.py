"""What a run prints: a progress bar on a terminal, and plain lines anywhere else."""

import errno
import io
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import IO, Any, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from twinops import launcher
from twinops.errors import RunError
from twinops.terminal import printable
from twinops.train.reporting.metrics import Row

_SECONDS_BETWEEN_REDRAWS = 0.2
_SECONDS_BETWEEN_LINES = 10


class _Output:
    """Standard output, which keeps the error of a failed write and from then on discards all text."""

    def __init__(self) -> None:
        # A progress bar puts a proxy in its place, and a process that was started without one has None.
        self._file: Any = getattr(sys.stdout, "rich_proxied_file", sys.stdout) or io.StringIO()
        self._is_terminal = self._file.isatty()
        self.failure: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def write(self, text: str) -> None:
        try:
            self._file.write(text)
            self._file.flush()
        except OSError as error:
            # That nobody reads is no failure: Ctrl-C also ends the `tee` of `twinops train | tee log`.
            if not (isinstance(error, BrokenPipeError) or (self._is_terminal and error.errno == errno.EIO)):
                self.failure = error
            with suppress(OSError), open(os.devnull, "wb") as nowhere:  # Python flushes once more on exit
                os.dup2(nowhere.fileno(), self._file.fileno())

    def flush(self) -> None: ...


class Display:
    """Prints lines and progress, on rank 0 only.

    A line that cannot be written is an error. If `deferring`, it waits for `raise_failure`, so that no step is cut off.
    """

    def __init__(self, *, deferring: bool = False) -> None:
        self._output, self._deferring = _Output(), deferring
        file, quiet = cast(IO[str], self._output), launcher.rank() > 0
        self._console = Console(file=file, markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet)
        self._bar: Progress | None = None
        self._redrawn = 0.0

    def say(self, text: str) -> None:
        """Print `text` as it is, except for control characters, which file names and samples may hold."""
        encoding = self._console.encoding
        self._console.print(printable(text).encode(encoding, "backslashreplace").decode(encoding))
        if not self._deferring:
            self.raise_failure()

    def write(self, text: str) -> None:
        """Print part of a line at once, with control characters escaped as in `say`."""
        encoding = self._console.encoding
        if not self._console.quiet:
            self._output.write(printable(text).encode(encoding, "backslashreplace").decode(encoding))
        self.raise_failure()

    def raise_failure(self) -> None:
        if (error := self._output.failure) is not None:
            raise RunError(f"cannot write to standard output: {error.strerror or error}") from error

    @contextmanager
    def progress(self, steps_done: int, steps: int) -> Iterator[None]:
        if self._console.quiet or not self._console.is_interactive:
            yield
            return
        figures = TextColumn("{task.description}", markup=False)  # they have the names of users' validation sets
        columns = BarColumn(), MofNCompleteColumn(), figures, TimeRemainingColumn()
        # Redrawn between steps: a drawing thread would take the GIL from the code that feeds the GPU.
        with Progress(*columns, console=self._console, auto_refresh=False) as self._bar:
            self._bar.add_task("starting", total=steps, completed=steps_done)
            yield
        self._bar = None

    @contextmanager
    def counting(self, work: str, total: int) -> Iterator[Callable[..., None]]:
        """Show progress through `total` items. Yield a function to call after each, or with a number of them."""
        done, said = 0, -math.inf

        def advance(items: int = 1) -> None:
            nonlocal done, said
            done += items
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
            if key.endswith("loss") or key.startswith("validation_loss/")
        ]
        figures.append(f"{row['tokens_per_second']:,.0f} tokens/s")
        summary = "  ".join(figures)
        is_validated = any(key.startswith("validation_loss") for key in row)
        if row["skipped"]:
            self.say(f"step {step}/{steps}  skipped")
        elif is_validated or (self._bar is None and (step % every == 0 or step in (1, steps))):
            self.say(f"step {step}/{steps}  {summary}")
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=step, description=printable(summary))
            if time.monotonic() - self._redrawn > _SECONDS_BETWEEN_REDRAWS:
                self._bar.refresh()
                self._redrawn = time.monotonic()
