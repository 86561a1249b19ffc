"""Where twinops keeps its cache, and how it writes a file without risk of leaving half of one."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """$TWINOPS_CACHE, or `twinops` in the user's cache folder. Everything in it can be rebuilt."""
    if chosen := os.environ.get("TWINOPS_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "twinops"


def write_atomically(path: Path, text: str) -> None:
    """After a crash at any moment, `path` holds either its old content or all of `text`."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
