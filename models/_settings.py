"""Checks that model configs share. Each failure is one line that names the key."""

import math
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import Any

from twinops.errors import UsageError

MAX_SIZE, MAX_LAYERS = 2**24, 1024


def require(holds: bool, message: str) -> None:
    if not holds:
        raise UsageError(message)


def require_known(keys: Iterable[str], known: Collection[str], kind: str) -> None:
    for key in keys:
        if key not in known:
            nearest = "".join(f" (did you mean {match}?)" for match in get_close_matches(str(key), known, n=1))
            raise UsageError(f"unknown {kind} {key!r}{nearest}")


def require_integer(name: str, value: Any, least: int = 1, most: int = MAX_SIZE) -> None:
    valid = type(value) is int and least <= value <= most
    require(valid, f"{name} must be a whole number from {least} to {most}, got {value!r}")


def require_positive(name: str, value: Any, most: float = MAX_SIZE) -> None:
    valid = type(value) in (int, float) and 0 < value <= most and math.isfinite(value)
    require(valid, f"{name} must be a number above 0 and at most {most}, got {value!r}")


def require_flag(name: str, value: Any) -> None:
    require(type(value) is bool, f"{name} must be true or false, got {value!r}")
