"""Between config dataclasses and plain tables: TOML files, `--set key=value` and the run's own record."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

import tomli_w

from twinops.errors import UsageError
from twinops.files import find_path, read_text

Config = TypeVar("Config")
Table = dict[str, Any]

_NONE = "none"  # TOML has no null
_PLACES = ("start_from", "encoders", "data.tokenizer", "distill.teacher", "distill.critic")  # a path or a name
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}


class _Typed(str):
    """Text from the command line. Whether `12` is a number or a prompt depends on the key it is given to."""


def to_table(config: Any) -> Table:
    """`config` in the types of JSON."""
    return {field.name: _plain(getattr(config, field.name)) for field in fields(config)}


def flatten(table: Mapping[str, Any], prefix: str = "") -> Table:
    flat: Table = {}
    for key, value in table.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def nest(dotted: Mapping[str, Any]) -> Table:
    table: Table = {}
    for path, value in dotted.items():
        *sections, key = path.split(".")
        inner = table
        for section in sections:
            inner = inner.setdefault(section, {})
            if not isinstance(inner, dict):
                raise UsageError(f"{path} is set, but so is the whole of {section}")
        inner[key] = value
    return table


def parse_assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (equals and key.strip()):
        raise UsageError(f"--set takes KEY=VALUE, such as optimizer.lr=3e-4, not {text!r}")
    return key.strip(), _Typed(value)


def override(config: Config, changes: Mapping[str, Any]) -> Config:
    """`config` with the values of the nested table `changes`, each checked for name, type and range."""
    return _override(config, changes, "", list(flatten(to_table(config))))


def read_toml(path: Path) -> Table:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = "; put a path with backslashes in single quotes" * any(
            word in str(error) for word in ("\\", "hex", "Unicode")
        )
        raise UsageError(f"{path} is not valid TOML: {error}{hint}") from error


def to_toml(table: Table) -> str:
    # A file name may hold bytes that are not text, which TOML cannot spell.
    return tomli_w.dumps(_swap(table, None, _NONE)).encode(errors="replace").decode()


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return to_table(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def _swap(value: Any, old: str | None, new: str | None) -> Any:
    if isinstance(value, dict):
        return {key: _swap(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [_swap(item, old, new) for item in value]
    return new if value == old else value


def _override(config: Any, changes: Mapping[str, Any], prefix: str, known: list[str]) -> Any:
    hints = get_type_hints(type(config))
    names = [field.name for field in fields(config)]
    values = {}
    for given, value in changes.items():
        if (key := given.lower()) not in names:
            raise UsageError(f"unknown key {prefix + given!r}{_suggestion(prefix, key, names, known)}")
        if key in values:
            raise UsageError(f"{prefix}{key} is set twice, in different letter case")
        current = getattr(config, key)
        if not is_dataclass(hints[key]):
            values[key] = _convert(value, hints[key], prefix + key, current)
        elif isinstance(value, dict):
            values[key] = _override(current, value, f"{prefix}{key}.", known)
        else:
            raise UsageError(f"{prefix}{key} is a section: set a key in it, such as {key}.{fields(current)[0].name}")
    if hasattr(config, "from_dict"):
        return config.from_dict(config.to_dict() | values)
    return replace(config, **values)


def _suggestion(prefix: str, key: str, siblings: list[str], known: list[str]) -> str:
    by_last_name = {path.rpartition(".")[2]: path for path in known} | {name: prefix + name for name in siblings}
    if nearest := get_close_matches(key, by_last_name, n=1):
        return f" (did you mean {by_last_name[nearest[0]]}?)"
    return f"; choose from {', '.join(siblings)}"


def _read(value: Any) -> Any:
    """Command-line text as the TOML value that it spells, or as it is."""
    if isinstance(value, dict):
        return {key: _read(item) for key, item in value.items()}
    if not isinstance(value, _Typed):
        return value
    try:
        return tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        try:
            return float(value)  # .5 and 1. are not TOML
        except ValueError:
            return str(value)


def _convert(given: Any, hint: Any, key: str, current: Any) -> Any:
    options = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    kinds = [option for option in options if option is not NoneType]
    in_quotes = isinstance(given, str) and {int, float, bool}.issuperset(kinds)
    value = _read(_Typed(given.lower()) if in_quotes else given)
    if NoneType in options and value in (None, _NONE):
        return None
    if isinstance(given, _Typed) and kinds in ([str], [Path]) and not isinstance(value, str):
        value = str(given)
    if len(kinds) == 1 and get_origin(kinds[0]) is tuple and ... not in (items := get_args(kinds[0])):
        if not isinstance(value, list | tuple) or len(value) != len(items):
            raise UsageError(f"{key} must be a list of {len(items)} values, not {value!r}")
        return tuple(_convert(item, kind, key, None) for item, kind in zip(value, items, strict=True))
    if len(kinds) == 1 and get_origin(kinds[0]) is tuple and not is_dataclass(items[0]):
        listed = value if isinstance(value, list | tuple) else [value]
        return tuple(_convert(item, items[0], key, None) for item in listed)
    if not all(kind in _KINDS for kind in kinds):
        # A structure that its own config checks, such as a model's `attn`.
        value, base = _swap(value, _NONE, None), _plain(current)
        base = base[0] if isinstance(base, list) and len(base) == 1 else base
        return base | value if isinstance(base, dict) and isinstance(value, dict) else value
    if isinstance(value, str) and (Path in kinds or key in _PLACES) and re.search("[\0\b\f\n\r\t]", value):
        raise UsageError(f"{key} is {value!r}: put a path with backslashes in single quotes")
    if type(value) in kinds:
        return value
    if float in kinds and type(value) is int and abs(value) < 1e300:
        return float(value)
    if Path in kinds and isinstance(value, str | Path) and value != "":
        return find_path(value).absolute()
    raise UsageError(f"{key} must be {' or '.join(_KINDS[kind] for kind in kinds)}, not {value!r}")
