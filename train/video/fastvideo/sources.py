"""Read what the user gave, with its overrides and drops, and convert it as the program that it is for would."""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from twinops.errors import UsageError
from twinops.extras import import_extra
from twinops.files import find_path, read_text
from twinops.train.video.fastvideo.conversion import Conversion, Imported
from twinops.train.video.fastvideo.flags import Flags, is_entry_point, normal_name
from twinops.train.video.fastvideo.legacy import LegacyConversion, PreprocessingConversion
from twinops.train.video.fastvideo.modular import ModularConversion
from twinops.train.video.fastvideo.script import BACKEND, MAX_BYTES, TRAINER, YAML, gap, read_command, unwrapped

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_MOST_KEYS = 10_000  # a few aliases can stand for any number


def convert(words: Sequence[str], drops: Sequence[str] = ()) -> Imported:
    """Convert `[NAME=VALUE ...] [FILE] [NAME=VALUE ...] [flags]`, or a whole command."""
    variables, words = _leading_variables(unwrapped(words))
    script, overrides = None, list[str]()
    if words and _is_file(words):
        more, overrides = _leading_variables(words[1:])
        variables |= more
        if YAML.fullmatch(words[0]):
            words = [TRAINER, "--config", words[0]]
        else:
            words = read_command(script := Path(words[0]).expanduser(), variables)
    if script is None and (unused := variables.keys() - {BACKEND}):
        raise UsageError(f"{min(unused)} is a variable, and only a script has any but {BACKEND}")
    flags = Flags([*words, *(f"{name}={value}" for name, value in variables.items() if name == BACKEND)], overrides)
    kind: type[Conversion] = LegacyConversion
    if "config" in flags.left and flags.entry_point in (TRAINER, "train.py", ""):
        _lay_over_config(flags, script)
        kind = ModularConversion
    elif "preprocess" in flags.entry_point or flags.under("preprocess") or "data_merge_path" in flags.left:
        kind = PreprocessingConversion
    for name in dict.fromkeys(drops):
        flags.drop(name)
    return kind(flags).result()


def _leading_variables(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    assignments = [word.split("=", 1) for word in takewhile(_ASSIGNMENT.match, words)]
    return dict(assignments), list(words[len(assignments) :])


def _is_file(words: Sequence[str]) -> bool:
    """Return whether the words start with a script or a config, and not with a command such as torchrun."""
    if re.fullmatch(r"[^-].*\.(sh|bash|slurm|sbatch|ya?ml)", words[0], re.IGNORECASE):
        return True
    return not words[0].startswith("-") and not any(map(is_entry_point, words))


def _lay_over_config(flags: Flags, script: Path | None) -> None:
    """Put the keys of the file in --config under the other flags, which override them."""
    if (name := flags.take("config", str, None)) is None:
        raise UsageError(flags.problems[0])
    # FastVideo's scripts name their configs from the root of its repository.
    keys = _read_keys(find_path(name, [Path(), *(script.absolute().parents if script else ())]))
    kept = {key: values for key, values in keys.items() if not any(key.startswith(f"{one}.") for one in flags.left)}
    unset = {name for name, values in flags.left.items() if [value.lower() for value in values] in (["null"], ["none"])}
    flags.left = {name: values for name, values in (kept | flags.left).items() if name not in unset}


def _read_keys(path: Path) -> dict[str, list[str]]:
    yaml = import_extra("yaml", "reading a YAML config", "video")
    keys: dict[str, list[str]] = {}
    try:
        if not isinstance(table := yaml.safe_load(read_text(path, MAX_BYTES)), dict) or "method" not in table:
            raise UsageError(f"{path} is no config of FastVideo's trainer, which has models, method and training")
        for seen, (key, values) in enumerate(_flattened(table, "")):
            if seen > _MOST_KEYS:
                raise UsageError(f"{path} has over {_MOST_KEYS:,} keys")
            if values is not None:
                keys[key] = values
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply") from None
    except UsageError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        # Without the line that it quotes, which may hold a secret.
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        raise UsageError(f"{path}{f', line {mark.line + 1}' if mark else ''} is not valid YAML: {problem}") from None
    return keys


def _flattened(table: dict[Any, Any], prefix: str) -> Iterator[tuple[str, list[str] | None]]:
    """Yield each dotted key with the words that would set it on a command line, or with None if it is unset."""
    for name, value in table.items():
        key = prefix + normal_name(str(name))
        if isinstance(value, dict):
            # A callback's name is enough to turn it on.
            yield key, ["true"] if prefix == "callbacks." else None
            yield from _flattened(value, f"{key}.")
        elif value in (None, "", []):
            yield key, None
        else:
            items = value if isinstance(value, list) else [value]
            yield key, [gap("it is nested") if isinstance(one, list | dict | tuple) else str(one) for one in items]
