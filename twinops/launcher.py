"""Read the rank and the world size that torchrun puts in the environment. This imports no torch."""

import os

from twinops.errors import UsageError


def _number(name: str, default: int) -> int:
    text = os.environ.get(name, "").strip() or str(default)
    if not text.isdecimal():
        raise UsageError(f"{name} is {text!r} in the environment, and must be a whole number")
    return int(text)


def world_size() -> int:
    return max(1, _number("WORLD_SIZE", 1))


def rank() -> int:
    return _number("RANK", 0) if world_size() > 1 else 0


def local_rank() -> int:
    return _number("LOCAL_RANK", 0) if world_size() > 1 else 0
