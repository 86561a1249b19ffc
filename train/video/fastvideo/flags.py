"""A FastVideo command's flags, or a YAML config's keys, and readers for their values."""

import math
import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from twinops.errors import UsageError
from twinops.train.video.fastvideo.script import BACKEND, gap_in

Value = TypeVar("Value")

_SWITCHES = dict.fromkeys(("true", "1", "yes"), True) | dict.fromkeys(("false", "0", "no"), False)


class Flags:
    """Values by their names, in lower case with `_`. `problems` collects refusals, so that all are shown at once."""

    def __init__(self, words: Sequence[str], overrides: Sequence[str] = ()) -> None:
        entry = next((n for n, word in enumerate(words) if is_entry_point(word)), None)
        launcher, own = (words[:entry], words[entry + 1 :]) if entry is not None else ((), words)
        self.entry_point = "" if entry is None else re.split(r"[/\\]", words[entry])[-1].lower()
        self.backend = next(
            (word.partition("=")[2] for word in reversed(words) if word.startswith(f"{BACKEND}=")), None
        )
        self.problems: list[str] = []
        self.left = _parsed([word for word in own if not word.startswith(f"{BACKEND}=")], strict=True)
        self.left |= _parsed(overrides, strict=True)
        self._launcher = _parsed(launcher, strict=False)

    @property
    def launched(self) -> int | None:
        """The number of ranks that torchrun starts, if the command says."""
        nodes, each = (
            self._launcher.get(name, default)[:1] for name, default in (("nnodes", ["1"]), ("nproc_per_node", []))
        )
        counts = [int(word) for word in nodes + each if re.fullmatch("[1-9][0-9]{0,5}", word)]
        return math.prod(counts) if len(counts) == 2 else None

    def under(self, name: str) -> list[str]:
        """Return the names that are left of this key and of those below it."""
        return [one for one in self.left if f"{one}.".startswith(f"{name}.")]

    def drop(self, given: str) -> None:
        if given == BACKEND and self.backend is not None:
            self.backend = None
        elif not (names := self.under(normal_name(given))):
            raise UsageError(f"--drop {given}: there is no such flag or key")
        else:
            self.left = {name: values for name, values in self.left.items() if name not in names}

    def take(self, name: str, read: Callable[[str], Value], default: Value) -> Value:
        if (values := self.left.pop(name, None)) is None:
            return default
        try:
            if why := next(filter(None, map(gap_in, values)), None):
                raise ValueError(f"its value is not known, since {why}")
            if read in (numbers, counts, names) and values:
                return read(" ".join(values))
            if len(values) != 1 and (values or read is not switch):
                raise ValueError(f"it takes one value, and has {len(values)}")
            return read(values[0] if values else "true")
        except ValueError as error:
            self.refuse(name, str(error))
            return default

    def refuse(self, name: str, why: str) -> None:
        self.problems.append(f"--{name}: {why}")


def is_entry_point(word: str) -> bool:
    return re.fullmatch(r"[^-].*\.py|fastvideo(\.\w+)+", word) is not None


def normal_name(name: str) -> str:
    return name.removeprefix("--").replace("-", "_").lower()


def _parsed(words: Sequence[str], *, strict: bool) -> dict[str, list[str]]:
    """Return each flag's values. A flag that is given twice has its last value, as under argparse."""
    flags: dict[str, list[str]] = {}
    values: list[str] | None = None
    for word in words:
        name, equals, value = word.partition("=")
        if re.fullmatch(r"--[A-Za-z][\w.-]*", name):
            flags[normal_name(name)] = values = [value] * bool(equals)
        elif strict and (values is None or values) and (why := gap_in(word)):
            raise UsageError(f"the command has words that are not known, since {why}")
        elif values is not None:
            values.append(word)
        elif strict:
            raise UsageError(
                f"{word!r} belongs to no flag: give a launch script, a YAML config or FastVideo's flags, "
                "and then only NAME=VALUE and more flags"
            )
    return flags


def switch(text: str) -> bool:
    if text.lower() not in _SWITCHES:
        raise ValueError(f"it must be true or false, not {text!r}")
    return _SWITCHES[text.lower()]


def number(text: str) -> float:
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise ValueError(f"it must be one number, not {text!r}")


def whole(text: str) -> int:
    if not (value := number(text)).is_integer():
        raise ValueError(f"it must be a whole number, not {text!r}")
    return int(text) if text.isdecimal() else int(value)


def count(text: str) -> int:
    if (value := whole(text)) < 1:
        raise ValueError(f"it must be at least 1, not {text!r}")
    return value


def names(text: str) -> list[str]:
    return [part.strip("'\"") for part in text.strip("[]() ").replace(",", " ").split()]


def numbers(text: str) -> list[float]:
    return [number(part) for part in names(text)]


def counts(text: str) -> list[int]:
    return [count(part) for part in names(text)]
