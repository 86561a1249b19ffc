"""Which files make up a raw corpus, and in what order."""

import os
import sys
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from twinops import launcher
from twinops.errors import UsageError
from twinops.train.language.data.corpus import is_prepared

_KINDS = {".parquet": "parquet", ".pq": "parquet"} | dict.fromkeys((".jsonl", ".ndjson", ".json"), "records")
_KINDS |= dict.fromkeys((".txt", ".text", ".md", ".rst"), "text")

# These likely hold the user's data, so neither skipping them nor reading them as prose would be right.
_REFUSED = dict.fromkeys((".csv", ".tsv", ".arrow", ".xlsx"), "convert it to JSON Lines or parquet with a text column")
_REFUSED |= dict.fromkeys((".zst", ".bz2", ".xz", ".zip", ".tar", ".tgz", ".7z"), "unpack it first")

_LITTER = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini")
_ABOUT_A_DATA_SET = ("readme", "license", "dataset_info", "dataset_infos")
_SNIFFED_BYTES = 8192


@dataclass(frozen=True)
class Source:
    path: Path
    kind: str  # text, records or parquet


def find_sources(raw: Path) -> list[Source]:
    """The file itself, or a folder's files in name order. Says on stderr what it leaves out, hidden files aside."""
    try:
        if raw.is_file():
            return [Source(raw, _kind(raw) or "text")]
        if not raw.is_dir():
            raise UsageError(f"{raw} is not a regular file or folder" if raw.exists() else f"{raw} does not exist")
        if is_prepared(raw):
            raise UsageError(f"{raw} is already prepared: give it to train as --data")
        kinds = {path: _kind(path) for path in sorted(_walk(raw), key=_name_order)}
        binary = [path for path, kind in kinds.items() if kind is None and not _looks_like_text(path)]
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error

    notes = [path for path in kinds if path.stem.lower() in _ABOUT_A_DATA_SET]
    if not any(kind in ("records", "parquet") and path not in notes for path, kind in kinds.items()):
        notes = []  # among other text files, a README is text like the rest
    _report_skipped(binary, "not text")
    _report_skipped(notes, "notes on the data set")
    skipped = {*binary, *notes}
    sources = [Source(path, kind or "text") for path, kind in kinds.items() if path not in skipped]
    if not sources:
        raise UsageError(f"{raw} holds no text, JSON Lines or parquet files")
    return sources


def _kind(path: Path) -> str | None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _REFUSED:
        raise UsageError(f"{path} cannot be read as it is: {_REFUSED[suffix]}, or move it away")
    return _KINDS.get(suffix, "text" if path.suffix.lower() == ".gz" else None)


def _walk(root: Path) -> Iterator[Path]:
    def fail(error: OSError) -> NoReturn:
        raise error

    visited = set()
    for name, folders, files in os.walk(root, onerror=fail, followlinks=True):
        folder = Path(name)
        if folder.resolve() in visited or is_prepared(folder):
            _report_skipped([folder], "a folder already read or already prepared")
            folders.clear()
            continue
        visited.add(folder.resolve())
        folders[:] = sorted(filter(_is_visible, folders))
        for path in (folder / file for file in filter(_is_visible, files)):
            if not path.is_file():
                raise UsageError(f"{path} is a broken link or not a regular file")
            yield path


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "~$")) and not name.endswith("~") and name.lower() not in _LITTER


def _name_order(path: Path) -> tuple[list[str], tuple[str, ...]]:
    # File systems differ in letter case and in how they spell accents; the order must not.
    return [unicodedata.normalize("NFC", part).casefold() for part in path.parts], path.parts


def _looks_like_text(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(_SNIFFED_BYTES)
    return start.startswith((b"\xff\xfe", b"\xfe\xff")) or not (b"\0" in start or start.startswith(b"%PDF"))


def _report_skipped(paths: list[Path], reason: str) -> None:
    if paths and not launcher.rank():
        more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        print(f"skipped {paths[0]}{more}: {reason}", file=sys.stderr)
