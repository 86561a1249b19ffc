"""Errors that the command line shows without a traceback."""

import errno
from collections.abc import Collection
from difflib import get_close_matches

from twinops import __version__


class UsageError(ValueError):
    """Bad input from the user. The message is one line that names the cause. Exit status 2."""


class RunError(RuntimeError):
    """Sound input, but the work could not be finished. Exit status 1."""


def is_out_of_host_memory(error: BaseException) -> bool:
    """Return whether the host refused an allocation. torch reports that as a plain RuntimeError."""
    if isinstance(error, RuntimeError):
        return any(words in str(error) for words in ("DefaultCPUAllocator", "bad_alloc", "Cannot allocate memory"))
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)


def require_known(kind: str, word: str, known: Collection[str], prefix: str = "") -> None:
    if word not in known:
        nearest = "".join(f" (did you mean {match}?)" for match in get_close_matches(word, list(known), n=1))
        raise UsageError(f"{prefix}unknown {kind} {word!r}{nearest}; choose from {', '.join(known)}")


def require_version(path: object, version: int, newest: int) -> None:
    """Refuse a stored file whose format is newer than this release reads."""
    if version > newest:
        raise UsageError(
            f"{path} has format version {version}, and twinops {__version__} reads up to {newest}: upgrade twinops"
        )
