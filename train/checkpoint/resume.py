"""Go on from a checkpoint: the settings that may change, a branch's starting point, and what was written since.

What a run wrote after the checkpoint that it resumes from is moved aside, and never overwritten.
"""

import itertools
import json
import math
import re
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from typing import Any

from twinops.errors import UsageError
from twinops.files import replacing
from twinops.models._settings import annotations_of
from twinops.train.checkpoint.checkpoints import MANIFEST, Checkpoint, list_checkpoints
from twinops.train.checkpoint.run_folder import RunFolder
from twinops.train.parallel.ranks import ALONE, Ranks
from twinops.train.settings import Mark, flatten, to_table


def allowed_changes(stored: Mapping[str, Any], config: Any, *, branching: bool = False) -> list[str]:
    """Return a line for each setting of `config` that differs from the table `stored`.

    Raise unless each is marked `MAY_CHANGE`, or `MAY_GROW` and has grown, or `MAY_BRANCH` when `branching`. A key that
    `stored` lacks is newer than the run, and counts as its default.
    """
    before, after = flatten(_with_defaults(stored, config)), flatten(to_table(config))
    allowed, refused, branchable = [], [], True
    for key in before | after:
        old, new = before.get(key), after.get(key)
        if old == new:
            continue
        change = f"{key} from {_shown(old)} to {_shown(new)}"
        marks = _marks(config, key)
        may_branch = Mark.MAY_BRANCH in marks and Mark.FIXED not in marks
        if Mark.MAY_CHANGE in marks or (branching and may_branch):
            allowed += [change] * (key != "branch_from")
        elif Mark.MAY_GROW in marks and isinstance(old, int | float) and new is not None and new > old:
            allowed.append(change + ", which stretches the learning-rate schedule" * (key == "steps"))
        else:
            refused.append(change)
            branchable &= may_branch
    if refused and branching:
        raise UsageError(
            f"a branch cannot change {', '.join(refused)}. For that, start a new run from the checkpoint's weights: "
            "with --model, and without --branch-from (over a branch's config.toml, add --set branch_from=none)"
        )
    if refused:
        way = "a branch of it with --branch-from" if branchable else "a new run from its weights with --model"
        raise UsageError(
            f"--resume cannot change {', '.join(refused)}: give only --out and --resume to keep the run's settings, "
            f"or start {way}"
        )
    return allowed


def _shown(value: Any) -> str:
    if isinstance(value, list):  # a table in a list is shown without the keys that it leaves unset
        value = [{k: v for k, v in one.items() if v is not None} if isinstance(one, dict) else one for one in value]
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _marks(config: Any, key: str) -> list[Any]:
    """Return the metadata of the field at the dotted `key`, and of the sections around it."""
    name, _, rest = key.partition(".")
    if not (is_dataclass(config) and name in {field.name for field in fields(config)}):
        return []
    return annotations_of(type(config), name) + _marks(getattr(config, name), rest)


def _with_defaults(stored: Any, value: Any, default: Any = None) -> Any:
    """Return `stored`, the table of an earlier `value`, with a default for each key that it lacks.

    `default` is the default of the field that holds `value`. A section's may differ from that of its class.
    """
    if isinstance(stored, list) and isinstance(value, list | tuple) and len(stored) == len(value):
        return [_with_defaults(*pair) for pair in zip(stored, value, strict=True)]
    if not (isinstance(stored, Mapping) and is_dataclass(value)):
        return stored
    filled = dict(stored)
    for field in fields(value):
        if type(default) is type(value):
            inner = getattr(default, field.name)
        else:
            inner = field.default if field.default_factory is MISSING else field.default_factory()
        if field.name in stored:
            filled[field.name] = _with_defaults(stored[field.name], getattr(value, field.name), inner)
        elif inner is not MISSING:
            filled[field.name] = to_table(inner)
    return filled


def open_branch_point(path: Path, ranks: Ranks | None = ALONE) -> Checkpoint:
    """Open a checkpoint, or a run's latest. With no `ranks`, its files are not checked."""
    folder = _folder_of(path.absolute())
    checkpoint = Checkpoint.read(folder) if ranks is None else Checkpoint.open(folder, ranks=ranks)
    if not any(name.startswith("optimizer-") for name in checkpoint.files):
        raise UsageError(
            f"{path} is a snapshot, with no optimizer state: branch from a checkpoint, "
            "or start a new run from these weights with --model"
        )
    return checkpoint


def _folder_of(path: Path) -> Path:
    if (path / MANIFEST).is_file():
        return path
    if RunFolder(path).record.is_file():
        if folders := list_checkpoints(RunFolder(path).checkpoints):
            return folders[-1]
        raise UsageError(f"the run in {path} has no checkpoint to branch from")
    if path.exists():
        raise UsageError(
            f"--branch-from takes a checkpoint or a run, and {path} is neither. For weights alone, use --model"
        )
    kept = ", ".join(one.name for one in list_checkpoints(path.parent))
    hint = f": its run has {kept}. checkpoint.keep_every keeps others" if kept else ""
    raise UsageError(f"{path}, the checkpoint to branch from, does not exist{hint}")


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
