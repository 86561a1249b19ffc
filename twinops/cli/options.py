"""Checks on what several commands take."""

from collections.abc import Collection, Sequence
from pathlib import Path

from twinops.errors import UsageError, require_known


def chosen(kind: str, words: Sequence[str] | None, known: Collection[str]) -> list[str]:
    """`words` without repeats, or all of `known` if there are none."""
    for word in words or ():
        require_known(kind, word, known)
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
