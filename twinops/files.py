"""Where twinops keeps its cache, how it writes a file whole or not at all, and how it knows one again."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from twinops.errors import UsageError

_PIECES, _PIECE_BYTES = 16, 2**14


def cache_folder() -> Path:
    """$TWINOPS_CACHE, or `twinops` in the user's cache folder. Everything in it can be rebuilt."""
    if chosen := os.environ.get("TWINOPS_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "twinops"


@contextmanager
def replacing(path: Path, partial: Path | None = None) -> Iterator[Path]:
    """Yield a hidden file to write. After a crash at any moment, `path` holds either its old content or all of that."""
    partial = partial or path.with_name(f".{path.name[:64]}.{os.getpid()}.partial")
    try:
        partial.touch()
        usual_mode = partial.stat().st_mode  # safetensors leaves its file readable by the owner alone
        yield partial
        partial.chmod(usual_mode)
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def fingerprint_files(paths: Iterable[Path]) -> str:
    """From each file's size and pieces all over it, so that terabytes take seconds. Names and dates play no part."""
    digest = hashlib.sha256()
    for path in paths:
        try:
            with path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                digest.update(f"{size} ".encode())
                for piece in range(_PIECES + 1):
                    file.seek(piece * max(0, size - _PIECE_BYTES) // _PIECES)
                    digest.update(file.read(_PIECE_BYTES))
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from error
    return digest.hexdigest()
