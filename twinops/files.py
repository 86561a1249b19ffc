"""Where twinops keeps its cache, and how it finds, reads, locks, writes and recognises files."""

import hashlib
import itertools
import json
import os
import re
import secrets
import shutil
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from twinops.errors import RunError, UsageError
from twinops.signals import exiting_cleanly

LOCK = ".lock"
MAX_SETTINGS_BYTES = 2**24
_BLOCKS, _BLOCK_BYTES = 16, 2**14

PARTIAL = ".partial"
_NAME_CHARS = 64  # of a name, in that of its staging folder


def cache_folder() -> Path:
    """Return $TWINOPS_CACHE, or `twinops` in the user's cache folder. Everything in it can be rebuilt."""
    if chosen := os.environ.get("TWINOPS_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "twinops"


@contextmanager
def writing(place: object) -> Iterator[None]:
    """Turn a failure of the system into an error that names `place`."""
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {place}: {error.strerror or error}") from error


def flush_to_disk(path: Path) -> None:
    """Make a file's content, or a folder's list of names, survive a power cut."""
    on_windows = os.name == "nt"  # which opens no folder, and flushes only a file that is open for writing
    if on_windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if on_windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _staging(parent: Path, name: str) -> Iterator[Path]:
    """Yield a new hidden folder in `parent` in which to build `name`, and remove it however the block ends.

    Only SIGKILL or a power cut leaves it, and then the next attempt at `name` removes it.
    """
    _remove_abandoned(parent, name)
    stage = parent / f".{name[:_NAME_CHARS]}.{secrets.token_hex(4)}{PARTIAL}"
    with exiting_cleanly(), ExitStack() as held:
        with suppress(OSError, NotImplementedError):  # where locks do not work, no other process gets this one either
            held.enter_context(_owning(stage))
        held.callback(shutil.rmtree, stage, ignore_errors=True)
        stage.mkdir()
        yield stage


@contextmanager
def _owning(stage: Path) -> Iterator[None]:
    """Hold the lock that shows `stage` to be in use. Raise an OSError if another process has it."""
    from filelock import FileLock

    (path := stage.with_suffix(LOCK + PARTIAL)).touch()  # FileLock would also make the folders above it
    lock = FileLock(path)
    lock.acquire(timeout=0)
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            path.unlink()


def _remove_abandoned(parent: Path, name: str) -> None:
    pattern = re.compile(rf"\.{re.escape(name[:_NAME_CHARS])}\.[0-9a-f]+{re.escape(PARTIAL)}")
    for stage in parent.glob(f".*{PARTIAL}"):
        if pattern.fullmatch(stage.name):
            with suppress(OSError, NotImplementedError), _owning(stage):
                shutil.rmtree(stage) if stage.is_dir() else stage.unlink()


@contextmanager
def usual_mode(path: Path) -> Iterator[None]:
    """Give the file that is written in here a new file's mode. safetensors leaves its own to the owner alone."""
    path.touch()
    mode = path.stat().st_mode
    yield
    path.chmod(mode)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden file to write, which atomically replaces `path` on success."""
    # In a folder, since safetensors writes a temporary file of its own beside the one that it is given.
    with _staging(path.parent, path.name) as stage:
        partial = stage / PARTIAL
        with usual_mode(partial):
            yield partial
        flush_to_disk(partial)
        partial.replace(path)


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
        if is_unused := not (folder / record).exists():
            with suppress(OSError):  # Windows removes no file that is open, and there FileLock does it on release
                (folder / LOCK).unlink()
        lock.release()
        for made in created if is_unused else ():
            with suppress(OSError):  # somebody else has put something in it
                made.rmdir()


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
    with ExitStack() as held:
        try:
            place = Path(os.path.abspath(folder))
            _remove_abandoned(place.parent, place.name)
            require_unused(folder)
            exists = folder.is_dir()
            folder.parent.mkdir(parents=True, exist_ok=True)
            stage = held.enter_context(_staging(folder if exists else folder.parent, place.name))
        except OSError as error:
            raise UsageError(f"cannot make the folder {folder}: {error.strerror}") from error
        with writing(folder):
            yield stage
            for file in filter(Path.is_file, stage.rglob("*")):
                flush_to_disk(file)
            require_unused(folder)
            if exists:
                with ExitStack() as undo:  # some of the files would be of no use, and would bar a second attempt
                    for file in sorted(stage.iterdir(), key=lambda file: file.name == last):
                        undo.callback(file.rename(folder / file.name).rename, file)
                    undo.pop_all()
            else:
                stage.rename(folder)
