"""Compare the settings of a stored run with those that it is to resume with."""

import json
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

from twinops.errors import UsageError
from twinops.models._settings import annotations_of
from twinops.train.settings import Mark, flatten, to_plain, to_table


def allowed_changes(stored: Mapping[str, Any], config: Any) -> list[str]:
    """Return a line for each setting of `config` that differs from the table `stored`.

    Raise unless each is marked `MAY_CHANGE`, or `MAY_GROW` and has grown. A key that `stored` lacks is newer than the
    run, and counts as its default.
    """
    before, after = flatten(_with_defaults(stored, config)), flatten(to_table(config))
    allowed, refused = [], []
    for key in before | after:
        old, new = before.get(key), after.get(key)
        if old == new:
            continue
        change = f"{key} from {json.dumps(old, ensure_ascii=False)} to {json.dumps(new, ensure_ascii=False)}"
        marks = _marks(config, key)
        if Mark.MAY_CHANGE in marks:
            allowed.append(change)
        elif Mark.MAY_GROW in marks and isinstance(old, int | float) and new is not None and new > old:
            allowed.append(change + ", which stretches the learning-rate schedule" * (key == "steps"))
        else:
            refused.append(change)
    if refused:
        raise UsageError(
            f"--resume cannot change {', '.join(refused)}: give only --out and --resume to keep the run's settings, "
            "or start a new run from its weights with --model"
        )
    return allowed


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
            filled[field.name] = to_plain(inner)
    return filled
