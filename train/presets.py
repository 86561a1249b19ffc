"""The named configs, and TOML files that start from one."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from twinops.errors import UsageError
from twinops.files import find_path
from twinops.train.checkpoint.storage import FORMAT_VERSION, require_known_format
from twinops.train.registry import RECIPES, find_recipe
from twinops.train.settings import override, read_toml

__all__ = ["PRESETS", "resolve"]

DEFAULT_PRESET = "lm-tiny"
_OWN_KEYS = "preset", "family", "recipe", "format_version"

PRESETS: dict[str, Any] = {name: config for row in RECIPES.values() for name, config in row.presets.items()}


def config_from(table: Mapping[str, Any]) -> Any:
    """Return the config for a table of settings, which is laid over the defaults of its recipe and over no preset."""
    return override(find_recipe(table).defaults(table), table)


def resolve(name_or_toml: str) -> Any:
    """Return a preset by name, or a TOML file laid over the preset that its `preset` key names."""
    if name_or_toml in PRESETS:
        return PRESETS[name_or_toml]
    path = find_path(name_or_toml)
    if path.suffix.lower() != ".toml" and not path.is_file():
        raise _unknown_preset(name_or_toml)
    try:
        table = {key.lower() if key.lower() in _OWN_KEYS else key: value for key, value in read_toml(path).items()}
    except UsageError as error:
        if path.suffix.lower() == ".toml":
            raise
        # Likely the second file of `--data *.jsonl`.
        raise UsageError(f"{path} was taken for the config, since a flag takes one value only: {error}") from error
    if not table:
        raise UsageError(f"{path} holds no settings")
    require_known_format(path, table.pop("format_version", FORMAT_VERSION))
    try:
        if "preset" not in table and ("family" in table or "recipe" in table):
            return config_from(table)
        preset = table.pop("preset", DEFAULT_PRESET)
        if not isinstance(preset, str) or preset not in PRESETS:
            raise _unknown_preset(str(preset))
        return override(PRESETS[preset], table)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error


def _unknown_preset(name: str) -> UsageError:
    nearest = "".join(f" (did you mean {match}?)" for match in get_close_matches(name, PRESETS, n=1))
    return UsageError(f"unknown preset {name!r}{nearest}; choose from {', '.join(PRESETS)}, or give a .toml file")
