"""Keep a guarded run's evidence in a folder.

A bad step gets a row in incidents.jsonl, and a capture of the call at fault. The shapes, strides and dtypes of the
model's calls are recorded for `twinops check --from`.
"""

import filecmp
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from twinops.errors import UsageError
from twinops.ops import op_names
from twinops.parity.check.recorded import RecordedCall, calls_file, read_calls, write_calls
from twinops.parity.environment import describe_environment
from twinops.parity.guard.bug_report import write_bug_report
from twinops.parity.guard.capture import Capture, how_to_replay
from twinops.parity.guard.finding import Finding
from twinops.parity.guard.step import TappedModel, TrainingStep
from twinops.parity.guard.tracing import Call

_FORMAT_VERSION = 1
_NAMES_SHOWN = 8
_LONGEST_NAME = 64  # of an op or a backend in a file's name


class Incidents:
    """Writes into `folder`, which must exist. A failed write is printed and not raised: the run still has to save."""

    def __init__(self, folder: Path, say: Callable[[str], None], *, max_captures: int) -> None:
        self._folder, self._say, self._max_captures = folder, say, max_captures
        self._log, self._captures = folder / "incidents.jsonl", folder / "captures"
        self.failure: str | None = None  # why the log could not be written

    def save_capture(self, step: TrainingStep, finding: Finding) -> Path | None:
        """Save the finding's capture, if it has one, and say how to replay it. Return its path on all ranks."""
        path, note = finding.on_its_rank(step.model.ranks, lambda: self._save(step, finding))
        if note:
            self._say(f"  {note}")
        return path

    def log_bad_step(
        self,
        step: TrainingStep,
        problem: str | None,
        finding: Finding,
        *,
        capture: Path | None = None,
        pin: str | None = None,
    ) -> None:
        """Add the row of a step that was not applied. `pin` is the choice of ops with which the run goes on."""
        file = capture and capture.relative_to(self._folder).as_posix()
        self._append(step, problem=problem, **finding.row, capture=file, pin=pin)

    def log_slow_rank(self, step: TrainingStep, finding: Finding) -> None:
        """Print and log what `Stragglers.check` has found."""
        self._say(f"step {step.number}: {finding.detail}")
        self._append(step, problem="a rank is slow", **finding.facts, detail=finding.detail)

    def log_zero_gradients(self, step: TrainingStep, found: Mapping[str, str]) -> None:
        """Print and log what `ZeroGradients.check` has found."""
        for how in dict.fromkeys(found.values()):
            names = [name for name, its in found.items() if its == how]
            more = f", and {len(names) - _NAMES_SHOWN} more in {self._log.name}" * (len(names) > _NAMES_SHOWN)
            self._say(f"step {step.number}: the gradient is {how} for {', '.join(names[:_NAMES_SHOWN])}{more}")
            self._append(step, problem=f"the gradient is {how}", parameters=names)

    def _save(self, step: TrainingStep, finding: Finding) -> tuple[Path | None, str]:
        """Return the capture's path, and what to print."""
        if (capture := finding.capture) is None:
            return None, ""
        # `twinops replay` saves what it has shrunk in the same folder.
        saved = [path for path in self._captures.glob("*.safetensors") if not path.stem.endswith("-shrunk")]
        if len(saved) >= self._max_captures:
            return (
                None,
                f"no capture is saved, since {self._captures} holds the most that are allowed, {self._max_captures}",
            )
        backend = step.model.backend_of(capture)
        environment = describe_environment(step.model.device, backend)
        facts = {"step": step.number, "cause": finding.cause, "environment": environment}
        stem = f"step-{step.number:08d}-{_file_safe(capture.op)}-{_file_safe(backend)}"
        capture = replace(capture, facts=capture.facts | facts)
        try:
            self._captures.mkdir(exist_ok=True)
            path = _save_beside_others(capture, self._captures, stem)
        except OSError as error:
            return None, f"the capture could not be written: {error}"
        report = [_report_bug(path, capture, step)] if finding.cause == "kernel" else []
        return path, "\n  ".join([*report, f"to reproduce it: {how_to_replay(path, backend)}"])

    def _append(self, step: TrainingStep, /, **facts: Any) -> None:
        if step.model.ranks.rank != 0:
            return
        known = {key: value for key, value in facts.items() if value is not None}
        try:
            with self._log.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"format_version": _FORMAT_VERSION, "step": step.number, **known}) + "\n")
        except OSError as error:
            self.failure = f"cannot write {self._log}: {error.strerror}"
            self._say(f"  {self._log} could not be written: {error.strerror}")


def _save_beside_others(capture: Capture, folder: Path, stem: str) -> Path:
    """Save `capture` under a new name, or return its copy: a restarted run meets steps whose rows name a capture."""
    earlier = []
    for number in count(1):
        if not (path := folder / f"{stem}{f'-{number}' * (number > 1)}.safetensors").is_file():
            break
        earlier.append(path)
    capture.save(path)
    if same := next((one for one in earlier if filecmp.cmp(one, path, shallow=False)), None):
        path.unlink()
    return same or path


def _report_bug(path: Path, capture: Capture, step: TrainingStep) -> str:
    """Write the report beside a saved capture, and return a line to print."""
    try:
        folder = write_bug_report(path, capture, step.model.function_of(capture), step.model.device)
    except Exception as error:  # it runs a kernel that is known to be faulty
        return f"no bug report is written, since that raised {type(error).__name__}: {error}"
    return f"for a bug tracker: {folder / 'report.md'}"


def _file_safe(name: str) -> str:
    """Return `name` as part of a file's name. A user's backend may be called kernels/scan.py:forward."""
    return re.sub(r"\W+", "_", name, flags=re.ASCII)[-_LONGEST_NAME:]


@contextmanager
def record_calls(model: TappedModel, folder: Path) -> Iterator[set[str]]:
    """Add the calls of the passes that are traced in here to those in `folder`, and yield the names of their ops.

    Raise OSError if the file cannot be read or written.
    """
    seen: dict[str, RecordedCall] = {}
    ops: set[str] = set()

    def record(call: Call) -> None:
        recorded = RecordedCall.of(call.op, call.kernel.source if call.kernel else None, call.arguments)
        seen.setdefault(recorded.key, recorded)
        ops.add(call.op)

    model.taps.listeners.append(record)
    try:
        yield ops
    finally:
        model.taps.listeners.remove(record)
    path = calls_file(folder, model.ranks.rank)
    try:
        earlier = read_calls(path) if seen and path.exists() else []
    except UsageError as error:
        raise OSError(str(error)) from error
    known = {call.key for call in earlier if call.op in op_names()}
    if new := [call for key, call in seen.items() if key not in known]:
        write_calls(path, [*earlier, *new])
