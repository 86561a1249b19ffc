"""Compare the settings of a stored run with those that it is to resume or branch with."""

import json
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

from twinops.errors import UsageError
from twinops.models._settings import annotations_of
from twinops.train.settings import Mark, flatten, to_plain, to_table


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
            filled[field.name] = to_plain(inner)
    return filled
