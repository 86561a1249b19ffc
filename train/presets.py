"""The named configs, and TOML files that start from one."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from twinops.errors import UsageError
from twinops.files import find_path
from twinops.train.checkpoint.resume import open_branch_point
from twinops.train.checkpoint.storage import FORMAT_VERSION, require_known_format
from twinops.train.config import LoopConfig, require_one_way_to_keep
from twinops.train.registry import RECIPES, find_recipe
from twinops.train.settings import override, read_toml

__all__ = ["PRESETS", "branch_config", "resolve"]

DEFAULT_PRESET = "lm-tiny"
_OWN_KEYS = "preset", "family", "recipe", "format_version", "branch_from"

PRESETS: dict[str, Any] = {name: config for row in RECIPES.values() for name, config in row.presets.items()}


def config_from(table: Mapping[str, Any]) -> Any:
    """Return the config for a table of settings, which is laid over the defaults of its recipe and over no preset."""
    return override(find_recipe(table).defaults(table), table)


def branch_config(checkpoint: str | Path) -> Any:
    """Return the config of a branch that changes nothing: that of a checkpoint, or of a run's latest."""
    progress = open_branch_point(find_path(checkpoint), ranks=None).progress
    try:
        return replace(config_from(progress.config), branch_from=progress.checkpoint)
    except UsageError as error:
        raise UsageError(f"{progress.checkpoint}: {error}") from error


def resolve(name_or_toml: str) -> Any:
    """Return a preset by name, or a TOML file laid over its `preset`, or else over its `branch_from`'s settings."""
    return resolve_over(name_or_toml, lambda checkpoint: checkpoint and branch_config(checkpoint))


def resolve_over(name_or_toml: str, inherited: Callable[[Path | None], Any], **defaults: Any) -> Any:
    """Resolve a preset or a file. `inherited` maps the file's `branch_from` to a branch's config, or to None.

    `defaults` replace a preset's settings, but not a file's or a branch's.
    """
    if name_or_toml in PRESETS:
        if inherited(None):
            raise _preset_in_a_branch(name_or_toml)
        return replace(PRESETS[name_or_toml], **defaults) if defaults else PRESETS[name_or_toml]
    path = find_path(name_or_toml)
    if path.suffix.lower() != ".toml" and not path.is_file():
        raise _unknown_preset(name_or_toml)
    try:
        table = {key.lower() if key.lower() in _OWN_KEYS else key: value for key, value in read_toml(path).items()}
    except UsageError as error:
        if path.suffix.lower() == ".toml":
            raise
        if path.suffix.lower() in (".yaml", ".yml", ".sh", ".slurm"):
            raise UsageError(f"{path} is not TOML: `twinops import-flags` converts FastVideo's files") from error
        # Likely the second file of `--data *.jsonl`.
        raise UsageError(f"{path} was taken for the config, since a flag takes one value only: {error}") from error
    if not table:
        raise UsageError(f"{path} holds no settings")
    is_of_a_run = {"format_version", "model"} <= table.keys()  # it has every key, and needs no checkpoint under it
    # What a run has stored has these keys beside its budget, which then decided.
    is_stored = {"format_version", "activation_checkpointing", "keep_attention", "recompute_ops"} <= table.keys()
    require_known_format(path, table.pop("format_version", FORMAT_VERSION))
    try:
        branch_from = override(LoopConfig(), {"branch_from": table.get("branch_from")}).branch_from
        if not is_of_a_run and (base := inherited(branch_from)):
            if "preset" in table:
                raise _preset_in_a_branch(table["preset"])
        elif "preset" not in table and ("family" in table or "recipe" in table):
            base = replace(find_recipe(table).defaults(table), **defaults)
        else:
            preset = table.pop("preset", DEFAULT_PRESET)
            if not isinstance(preset, str) or preset not in PRESETS:
                raise _unknown_preset(str(preset))
            base = replace(PRESETS[preset], **defaults)
        config = override(base, table)
        require_one_way_to_keep(config, () if is_stored else table)
        return config
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error


def _preset_in_a_branch(name: object) -> UsageError:
    return UsageError(
        f"a branch has its checkpoint's settings and data, which the preset {name} would replace: leave the preset out"
    )


def _unknown_preset(name: str) -> UsageError:
    nearest = "".join(f" (did you mean {match}?)" for match in get_close_matches(name, PRESETS, n=1))
    return UsageError(f"unknown preset {name!r}{nearest}; choose from {', '.join(PRESETS)}, or give a .toml file")
