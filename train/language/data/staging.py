"""Fill a new folder so that it appears whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from twinops.errors import RunError, UsageError

PARTIAL = ".partial"


def require_unused(folder: Path) -> None:
    if folder.is_dir():
        # What a killed attempt left behind is nobody's data.
        if any(not (entry.name.startswith(".") and entry.suffix == PARTIAL) for entry in folder.iterdir()):
            raise UsageError(f"{folder} is not empty, and is never overwritten: choose another --out, or remove it")
    elif folder.exists() or folder.is_symlink():
        raise UsageError(f"{folder} is a file: --out must be a new or empty folder")


@contextmanager
def staged_folder(folder: Path, *, last: str) -> Iterator[Path]:
    """Yield a hidden folder to write files in, which becomes `folder` on success.

    An empty `folder` that exists may be a mount point or somebody's working directory, so it is kept and the files
    move into it, ending with the one called `last`, by which readers know it.
    """
    try:
        require_unused(folder)
        exists = folder.is_dir()
        stage = (folder if exists else folder.parent) / f".{folder.name[:64]}.{secrets.token_hex(4)}{PARTIAL}"
        stage.mkdir(parents=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {folder}: {error.strerror}") from error
    try:
        yield stage
        files = sorted(stage.iterdir(), key=lambda file: file.name == last)
        for file in filter(Path.is_file, stage.rglob("*")):
            with file.open("rb") as handle:
                os.fsync(handle.fileno())
        require_unused(folder)
        if exists:
            for file in files:
                file.rename(folder / file.name)
        else:
            stage.rename(folder)
    except OSError as error:
        raise RunError(f"cannot write {folder}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(stage, ignore_errors=True)
