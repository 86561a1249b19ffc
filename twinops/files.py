"""Where twinops keeps its cache, and how it finds, reads, locks, writes and recognises files."""

import hashlib
import itertools
import json
import os
import secrets
import shutil
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from twinops.errors import RunError, UsageError

LOCK = ".lock"
MAX_SETTINGS_BYTES = 2**24
_BLOCKS, _BLOCK_BYTES = 16, 2**14

PARTIAL = ".partial"


def cache_folder() -> Path:
    """Return $TWINOPS_CACHE, or `twinops` in the user's cache folder. Everything in it can be rebuilt."""
    if chosen := os.environ.get("TWINOPS_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "twinops"


@contextmanager
def replacing(path: Path, partial: Path | None = None) -> Iterator[Path]:
    """Yield a hidden file to write, which atomically replaces `path` on success."""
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


def find_path(name: str | Path, roots: Sequence[Path] = (Path(),)) -> Path:
    """Return the spelling of `name` that exists under one of `roots`, or else the name under the first root.

    Windows writes backslashes, and macOS stores accents apart from their letters.
    """
    forward = str(name).replace("\\", "/")
    spellings = [str(name), forward, *(unicodedata.normalize(form, forward) for form in ("NFC", "NFD"))]
    options = [root / os.path.expanduser(spelling) for spelling in spellings for root in roots]
    return next((path for path in options if os.path.exists(path)), options[len(roots)])


def read_text(path: Path, most_bytes: int = MAX_SETTINGS_BYTES) -> str:
    """Read UTF-8, UTF-16 or UTF-32 text, with or without a byte-order mark, and with any line ending."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            if size > most_bytes or len(data := file.read(size or most_bytes + 1)) > most_bytes:
                raise UsageError(f"{path} is over the limit of {most_bytes >> 20:,} MiB for such a file")
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8 or UTF-16 text: save it as UTF-8") from error


@contextmanager
def holding(folder: Path, record: str) -> Iterator[None]:
    """Make an output folder, and lock it against other processes. Unless it gets a `record`, nothing is left."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / LOCK)  # the system releases it when the process dies, however it dies
    try:
        created = list(itertools.takewhile(lambda path: not path.exists(), [folder, *folder.parents]))
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout as error:
        raise UsageError(f"{folder} is in use by another twinops process") from error
    except OSError as error:
        raise UsageError(f"cannot use {folder} as the output folder: {error.strerror}") from error
    try:
        yield
    finally:
        if not (folder / record).exists():
            (folder / LOCK).unlink(missing_ok=True)
            for made in created:
                with suppress(OSError):  # somebody else has put something in it
                    made.rmdir()
        lock.release()


def fingerprint_files(paths: Iterable[Path]) -> str:
    """Hash each file's size and blocks all over it, so that terabytes take seconds. Names and dates play no part."""
    digest = hashlib.sha256()
    for path in paths:
        try:
            with path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                digest.update(f"{size} ".encode())
                for block in range(_BLOCKS + 1):
                    file.seek(block * max(0, size - _BLOCK_BYTES) // _BLOCKS)
                    digest.update(file.read(_BLOCK_BYTES))
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from error
    return digest.hexdigest()


def require_unused(folder: Path) -> None:
    """Raise unless `folder` is absent or empty."""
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
