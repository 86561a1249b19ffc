"""Checks on what several commands take."""

from collections.abc import Collection, Sequence
from difflib import get_close_matches
from pathlib import Path

from twinops.errors import UsageError


def chosen(kind: str, words: Sequence[str] | None, known: Collection[str]) -> list[str]:
    """`words` without repeats, or all of `known` if there are none."""
    for word in words or ():
        if word not in known:
            nearest = "".join(f" (did you mean {match}?)" for match in get_close_matches(word, list(known), n=1))
            raise UsageError(f"unknown {kind} {word!r}{nearest}; choose from {', '.join(known)}")
    return list(dict.fromkeys(words or known))


def require_writable(flag: str, path: Path | None) -> None:
    """Before the work, so that its result is not lost."""
    if path is None:
        return
    if path.is_dir():
        raise UsageError(f"{flag} {path} is a folder: give a file name")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        existed = path.exists()
        path.open("a").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise UsageError(f"{flag} {path} cannot be written: {error.strerror}") from error
