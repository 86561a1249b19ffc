"""What a run wrote after the checkpoint that it resumes from: it is moved aside, and never overwritten."""

import itertools
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from twinops.errors import UsageError
from twinops.files import replacing
from twinops.train.checkpoint.run_folder import RunFolder


def refuse_if_checkpoints_are_gone(run: RunFolder, settings: Mapping[str, Any]) -> None:
    """Raise if a run that has no checkpoint got past the step on which it saved one, by its stored `settings`."""
    steps, every = settings.get("steps", math.inf), settings.get("checkpoint", {}).get("every", 0)
    taken = [*_files_by_step(run).values(), *(step for step in map(_step_of, _rows(run)) if 0 < step < math.inf)]
    reached, start = max(taken, default=0), min(taken, default=1) - 1 if settings.get("branch_from") else 0
    was_killed_saving = any(run.checkpoints.glob(".step-*.partial"))
    if (every and start // every < (reached - 1) // every) or (reached >= steps and not was_killed_saving):
        raise UsageError(
            f"{run.path} reached step {reached}, but {run.checkpoints} holds no checkpoint to resume from: "
            f"put one back, or {run.way_to_start_anew()}"
        )


def set_aside_after(run: RunFolder, step: int) -> str | None:
    """Move the metrics, snapshots and clips of later steps into a new folder. Return a line that says so, if any."""
    rows = _rows(run)
    kept = list(itertools.takewhile(lambda row: _step_of(row) <= step, rows))
    later_rows = [row for row in rows[len(kept) :] if _step_of(row) < math.inf]
    later_files = [path for path, its_step in _files_by_step(run).items() if its_step > step]
    folder = next(path for number in itertools.count(1) if not (path := run.superseded / str(number)).exists())
    if later_rows:
        folder.mkdir(parents=True)
        with replacing(folder / run.metrics.name) as partial:
            partial.write_bytes(b"".join(later_rows))
    for path in later_files:
        (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
        path.rename(folder / path.parent.name / path.name)
    if len(kept) < len(rows):
        with run.metrics.open("r+b") as file:
            file.truncate(sum(map(len, kept)))
    moved = ["metrics"] * bool(later_rows) + sorted({path.parent.name for path in later_files})
    return f"moved the earlier {' and '.join(moved)} from after step {step} to {folder}" if moved else None


def _files_by_step(run: RunFolder) -> dict[Path, int]:
    paths = (*run.snapshots.glob("step-*"), *run.clips.glob("step-*"))
    return {path: int(match[1]) for path in paths if (match := re.fullmatch(r"step-(\d+)(-\d+\.mp4)?", path.name))}


def _rows(run: RunFolder) -> list[bytes]:
    return run.metrics.read_bytes().splitlines(keepends=True) if run.metrics.is_file() else []


def _step_of(line: bytes) -> float:
    """Return a row's step: infinity for half a row, and -1 for a line that is no row, so that later rows are kept."""
    if not line.endswith(b"\n") or b"\0" in line:  # a power cut leaves zeros where unflushed rows were
        return math.inf
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return -1
