"""Convert between config dataclasses and plain tables: TOML files, `--set key=value` and run.json."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from difflib import get_close_matches
from enum import Enum, auto
from functools import cache
from itertools import islice
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

import tomli_w
from pydantic import TypeAdapter, ValidationError

from twinops.errors import UsageError, require_known
from twinops.files import find_path, read_text
from twinops.models._settings import annotations_of, as_tuples
from twinops.models.language import LANGUAGE_MODELS, LanguageConfig
from twinops.terminal import printable

Config = TypeVar("Config")
Table = dict[str, Any]

_NONE = "none"  # TOML has no null
_DEFAULT_MODEL_TYPE = "gated_deltanet"
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}
_adapter: Any = cache(TypeAdapter)

_MOST_LEVELS = 16
_MOST_DOTS = 10_000
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DOTTED_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}\.){{1,{_MOST_LEVELS}}}+", re.MULTILINE)
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}\.){{{_MOST_LEVELS}}}", re.MULTILINE)
_MOST_ITEMS = 20_000  # tables, lists and keys
_MOST_COMMAS = 1_000_000  # a list of prompts may be long
_ITEM = re.compile(rf"(?:^|(?<=[=\[{{,]))[ \t]*+(?:[\[{{]|{_KEY_PART}=)", re.MULTILINE)


class Mark(Enum):
    """What a field can say of itself in its `Annotated` metadata."""

    MAY_CHANGE = auto()  # in a resumed run. On a section, it covers every key within
    MAY_GROW = auto()  # in a resumed run
    MAY_BRANCH = auto()  # may change in a branch, as may all that a resumed run may change
    FIXED = auto()  # may not change, whatever its section says
    PATH_OR_NAME = auto()  # text that may be a path, in which a control character is a backslash that TOML has read


@dataclass(frozen=True)
class Clears:
    """Metadata of a field that is another way to say `other`. A table that sets only this one resets that one.

    With `when`, only that value does.
    """

    other: str
    when: object = None


class _Argument(str):
    """Text from the command line. Whether `12` is a number or a prompt depends on the key it is given to."""


def flatten(table: Mapping[str, Any], prefix: str = "") -> Table:
    """Return a nested table's values by their dotted keys."""
    flat: Table = {}
    for key, value in table.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def nest(dotted: Mapping[str, Any]) -> Table:
    """Return the nested table for values under dotted keys."""
    table: Table = {}
    for path, value in dotted.items():
        *sections, key = path.split(".")
        if len(sections) >= _MOST_LEVELS:
            raise UsageError(f"the key {_shortened(path)} has more than {_MOST_LEVELS} parts")
        inner = table
        for section in sections:
            inner = inner.setdefault(section, {})
            if not isinstance(inner, dict):
                raise UsageError(f"{path} is set, but so is the whole of {section}")
        if isinstance(inner.get(key), dict):
            raise UsageError(f"{path}.{next(iter(inner[key]))} is set, but so is the whole of {key}")
        inner[key] = value
    return table


def parse_assignment(text: str) -> tuple[str, str]:
    """Split the argument of `--set` into its key and its value, which `override` parses by the key's type."""
    key, equals, value = text.partition("=")
    if not (equals and key.strip()):
        raise UsageError(f"--set takes KEY=VALUE, such as optimizer.lr=3e-4, not {text!r}")
    return key.strip(), _Argument(value)


def override(config: Config, changes: Mapping[str, Any]) -> Config:
    """Return `config` with the values of the nested table `changes`, each checked for name, type and range."""
    return _override(config, changes, "", list(flatten(to_table(config))))


def read_toml(path: Path) -> Table:
    text = read_text(path)
    try:
        return _load_toml(text)
    except UsageError as error:
        raise UsageError(f"{path} {error}") from None
    except tomllib.TOMLDecodeError as error:
        hint = "; put a path with backslashes in single quotes" * bool(re.search(r"\\|hex|Unicode", str(error)))
        raise UsageError(f"{path} is not valid TOML: {error}{hint}") from error


def _load_toml(text: str) -> Table:
    """Parse TOML that could be settings. tomllib's cost grows with the square of a key's parts, so those come first."""
    too_deep = UsageError(f"nests keys or lists more than {_MOST_LEVELS} deep")
    if _LONG_KEY.search(text):
        raise too_deep
    if sum(match[0].count(".") for match in _DOTTED_KEY.finditer(text)) > _MOST_DOTS:
        raise UsageError("has thousands of keys, which no config has")
    if text.count(",") > _MOST_COMMAS or next(islice(_ITEM.finditer(text), _MOST_ITEMS, None), None):
        raise UsageError("has thousands of keys or values, which no config has")
    too_large = UsageError("has a whole number of more than 64 bits")
    try:
        table = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except tomllib.TOMLDecodeError:
        raise
    except ValueError:  # Python's limit on the digits of an int
        raise too_large from None
    values: list[Any] = [table]
    for _ in range(_MOST_LEVELS + 1):
        if any(isinstance(value, int) and value.bit_length() > 64 for value in values):
            raise too_large
        nested = [one.values() if isinstance(one, dict) else one for one in values if isinstance(one, dict | list)]
        values = [value for items in nested for value in items]
    if values:
        raise too_deep
    return table


def to_toml(table: Table) -> str:
    # A file name may hold bytes that are not text, which TOML cannot spell.
    text = tomli_w.dumps(_substitute(table, None, _NONE)).encode(errors="replace").decode()
    # tomli_w escapes ASCII's control characters only, and a terminal obeys others too.
    return "".join(one if printable(one) == one else f"\\u{ord(one):04x}" for one in text)


def to_table(value: Any) -> Any:
    """Return a config as nested dicts of JSON's types, or a field's value as such a table holds it."""
    if is_dataclass(value):
        # Gated DeltaNet's model_type is left out, as in the runs that were stored before there was a choice.
        model_type = getattr(value, "model_type", _DEFAULT_MODEL_TYPE)
        tag = {} if model_type == _DEFAULT_MODEL_TYPE else {"model_type": to_table(model_type)}
        return tag | {field.name: to_table(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {key: to_table(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_table(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def _substitute(value: Any, old: str | None, new: str | None) -> Any:
    if isinstance(value, dict):
        return {key: _substitute(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [_substitute(item, old, new) for item in value]
    return new if value == old else value


def _override(config: Any, changes: Mapping[str, Any], prefix: str, known: list[str]) -> Any:
    hints, names = get_type_hints(type(config)), [field.name for field in fields(config)]
    values = {}
    for given, value in changes.items():
        if (name := given.lower()) not in names:
            raise UsageError(f"unknown key {_shortened(prefix + given)}{_suggestion(prefix, name, names, known)}")
        key, current = prefix + name, getattr(config, name)
        if name in values:
            raise UsageError(f"{key} is set twice, in different letter case")
        if get_origin(hints[name]) is tuple and is_dataclass(item_type := get_args(hints[name])[0]):
            values[name] = _convert_tables(value, item_type, key)
            continue
        if not is_dataclass(current):
            values[name] = _convert(value, hints[name], key, current)
            if Mark.PATH_OR_NAME in annotations_of(type(config), name):
                _require_no_escapes(key, values[name])
            continue
        if not isinstance(value, dict):
            raise UsageError(f"{key} is a section: set a key in it, such as {key}.{fields(current)[0].name}")
        if hints[name] is LanguageConfig:
            current, value = _choose_model(current, value, key)
        values[name] = _override(current, value, f"{key}.", known)
    for name in [name for name, value in values.items() if value not in (None, ())]:
        for mark in annotations_of(type(config), name):
            if isinstance(mark, Clears) and mark.when in (None, values[name]):
                values.setdefault(mark.other, getattr(type(config), mark.other))
    try:
        return replace(config, **values)
    except UsageError as error:
        # A model's config names its keys as config.json does, without the section.
        if re.split(r"[ .]", str(error))[0] in names:
            raise UsageError(f"{prefix}{error}") from None
        raise


def _choose_model(current: Any, table: Table, key: str) -> tuple[Any, Table]:
    """Return the config that the rest of `table` applies to, and that rest. Another model keeps the keys it shares."""
    rest = dict(table)
    if given := next((name for name in table if name.lower() == "model_type"), None):
        model_type = _convert(rest.pop(given), str, f"{key}.model_type")
        require_known(f"{key}.model_type", model_type, LANGUAGE_MODELS)
        if model_type != current.model_type:
            before, current = to_table(current), LANGUAGE_MODELS[model_type].config_type()
            shared = {field.name for field in fields(current)} - {name.lower() for name in rest}
            rest |= {name: value for name, value in before.items() if name in shared}
    # fla's config.json has keys that are no settings here, and people copy it whole.
    foreign = {name: rest.pop(name) for name in list(rest) if current._is_foreign(name.lower())}
    try:
        current._require_implemented({name.lower(): _as_json(value) for name, value in foreign.items()})
    except UsageError as error:
        raise UsageError(f"{key}.{error}") from None
    return current, rest


def _as_json(given: Any) -> Any:
    """Return a table's value of no declared type as config.json would have it."""
    value = _unquote(_parse(given))
    return None if value == _NONE else value


def _convert_tables(given: Any, item_type: Any, key: str) -> tuple[Any, ...]:
    """Return a list of tables as configs. Text stands for a table with that as its first field."""
    value, first = _parse(given), fields(item_type)[0].name
    items = [] if value in (None, _NONE) else value if isinstance(value, list | tuple) else [value]
    tables = [item if isinstance(item, dict) else {first: item} for item in items]
    known = [field.name for field in fields(item_type)]
    return tuple(_override(item_type(), table, f"{key}[{at}].", known) for at, table in enumerate(tables))


def _suggestion(prefix: str, name: str, siblings: list[str], known: list[str]) -> str:
    by_last_name = {path.rpartition(".")[2]: path for path in known} | {one: prefix + one for one in siblings}
    if nearest := get_close_matches(name[:100], by_last_name, n=1):
        return f" (did you mean {by_last_name[nearest[0]]}?)"
    return f"; choose from {', '.join(siblings)}"


def _convert(given: Any, hint: Any, key: str, current: Any = None) -> Any:
    """Return a table's value as the type `hint`. pydantic's lax mode would take `true` and "1.000" for numbers."""
    options = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    types, value = _leaf_types(hint), _parse(given)
    if not types <= _TYPE_NAMES.keys():
        # A structure that its own config checks, such as a model's `attn`. A table is merged into the present one.
        value, base = _substitute(value, _NONE, None), to_table(current)
        base = base[0] if isinstance(base, list) and len(base) == 1 else base
        return base | value if isinstance(base, dict) and isinstance(value, dict) else value
    is_list = any(get_origin(option) is tuple for option in options)
    if types <= {bool, int, float}:
        value = _unquote(value)
    elif isinstance(given, _Argument) and not is_list and not isinstance(value, str):
        value = str(given)
    if NoneType in options and value in (None, _NONE):
        return None
    if any(... in get_args(option) for option in options) and not isinstance(value, list | tuple):
        value = [value]
    if Path in types and isinstance(value, str | Path) and value != "":
        _require_no_escapes(key, value)
        value = find_path(value).absolute()
    try:
        return _adapter(hint).validate_python(as_tuples(value), strict=True)
    except ValidationError:
        raise UsageError(f"{key} must be {_describe(hint)}, not {_shortened(value)}") from None


def _shortened(value: Any) -> str:
    return text if len(text := repr(value)) <= 200 else f"{text[:200]}..."


def _leaf_types(hint: Any) -> set[Any]:
    if get_origin(hint) in (Union, UnionType, tuple):
        return {leaf for inner in get_args(hint) if inner not in (NoneType, ...) for leaf in _leaf_types(inner)}
    return {hint}


def _describe(hint: Any) -> str:
    items = [item for item in get_args(hint) if item is not NoneType]
    if get_origin(hint) is tuple:
        return f"a list of {f'{len(items)} ' * (... not in items)}values, each {_describe(items[0])}"
    return " or ".join(map(_describe, items)) or _TYPE_NAMES[hint]


def _parse(value: Any) -> Any:
    """Return command-line text as the TOML value that it spells, or else as it is."""
    if isinstance(value, dict):
        return {key: _parse(item) for key, item in value.items()}
    if not isinstance(value, _Argument):
        return value
    try:
        table = _load_toml(f"value = {value}")
        return table["value"] if len(table) == 1 else str(value)
    except ValueError:  # it may be a prompt, and is otherwise refused for its type
        try:
            return float(value)  # .5 and 1. are not TOML
        except ValueError:
            return str(value)


def _unquote(value: Any) -> Any:
    """Parse numbers and flags that were saved in quotes, in any letter case."""
    if isinstance(value, list | tuple):
        return [_unquote(item) for item in value]
    return _parse(_Argument(value.lower())) if isinstance(value, str) else value


def _require_no_escapes(key: str, value: Any) -> None:
    if isinstance(value, str) and re.search("[\0\b\f\n\r\t]", value):
        raise UsageError(f"{key} is {value!r}: put a path with backslashes in single quotes")
