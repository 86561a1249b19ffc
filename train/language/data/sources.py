"""Find the files of a raw corpus, tell from their names how to read each, and notice when they have changed since."""

import hashlib
import io
import json
import os
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from twinops.errors import UsageError, require_known
from twinops.models.weights import read_json_object
from twinops.train.checkpoint.run_folder import RunFolder
from twinops.train.language.data.corpus import JOURNAL, Corpus, is_prepared, require_finished
from twinops.train.reporting.account import Account

FORMATS = {"text": "text", "jsonl": "JSON Lines", "parquet": "parquet", "arrow": "Arrow"}
BY_SUFFIX = {".parquet": "parquet", ".pq": "parquet"} | dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl")
BY_SUFFIX |= dict.fromkeys((".txt", ".text", ".md", ".rst"), "text")
BY_SUFFIX |= dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow")
ZSTD_SUFFIXES = (".zst", ".zstd")
_COMPRESSED = (".gz", *ZSTD_SUFFIXES)

# These likely hold the user's data, so neither skipping them nor reading them as prose would be right.
_TABLES = (".csv", ".tsv", ".orc", ".avro", ".xlsx", ".xls")
_ARCHIVES = (".lz4", ".br", ".bz2", ".xz", ".lzma", ".zip", ".tar", ".tgz", ".7z", ".rar")

_MEDIA = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".svg", ".pdf", ".mp3", ".wav", ".mp4")
_LITTER = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini")
_UNFINISHED = (".part", ".partial", ".crdownload", ".download", ".incomplete", ".aria2")
_CHECKSUMS = re.compile(
    r"(.*[._-])?(md5|sha\d+|b2|check)sums?(\.txt|\.json)?|(.*\.)?(md5|sha\d+)\.txt|.*\.(md5|sha\d*|crc|sfv|sig)"
)
_NOTES = re.compile(
    r"((readme|licen[cs]e)([_-][a-z]+)?|copying|notice|authors|citation|changelog|contributing)(\.(md|txt|rst))?"
)
_SIDE_FILES = re.compile(
    r"(readme|licen[cs]e|dataset_(info|infos|dict)|(dataset-)?metadata|croissant|state|manifest|stats)\.json"
    r"|(requirements|manifest|urls|files|file_?list|hashes)\.txt|(data_?sheet|data(set)?_?card)\.md|makefile"
    r"|_(common_)?metadata|.*\.(py|ipynb|sh|yaml|yml|toml|cfg|cff|bib|lock)"
)
_DATASETS_CACHE = re.compile(r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")
_TRAINING_SPLIT = re.compile(r"(?<![a-z])train(?![a-z])", re.IGNORECASE)
_OTHER_SPLIT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.IGNORECASE)
_SNIFFED_BYTES = 8192

SOURCES = "sources.jsonl"
COMPARED_BYTES = 2**28  # the most raw text that is read to compare it; past that, sizes and dates must do


@dataclass(frozen=True)
class SourceFile:
    path: Path
    name: str  # within the raw folder
    format: str
    size: int
    modified: int  # in nanoseconds

    @classmethod
    def at(cls, path: Path, raw: Path, format: str) -> "SourceFile":
        status = path.stat()
        return cls(path, _name(path, raw), format, status.st_size, status.st_mtime_ns)

    @cached_property
    def sha256(self) -> str:
        with self.opened() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    @contextmanager
    def opened(self, report: Callable[[int], None] = lambda count: None) -> Iterator["io.BufferedReader[Any]"]:
        """Open the file, report how many bytes each read takes, and raise at the end if it has changed."""
        try:
            with io.BufferedReader(_WatchedFile(self.path, report), 2**18) as file:
                yield file
        except OSError as error:
            raise UsageError(f"cannot read {self.path}: {error.strerror}") from error
        self.require_unchanged()

    def require_unchanged(self) -> None:
        try:
            status = self.path.stat()
        except OSError as error:
            raise UsageError(f"cannot read {self.path}: {error.strerror}") from error
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
            raise UsageError(f"{self.path} changed while it was read: prepare it once it is complete")


class _WatchedFile(io.FileIO):
    def __init__(self, path: Path, report: Callable[[int], None]) -> None:
        super().__init__(path)
        self._report = report

    def readinto(self, buffer: Any) -> int:
        self._report(count := super().readinto(buffer) or 0)
        return count


def find_sources(raw: Path, format: str | None, account: Account, out: Path | None = None) -> list[SourceFile]:
    """Return the file itself, or a folder's files in name order. `format` is for those whose names do not say.

    `out` is where they are being prepared, and goes unmentioned if it is in the folder and unfinished.
    """
    if format is not None:
        require_known("format", format, FORMATS)
    try:
        if raw.is_file():
            if format != "text" or suffix_of(raw) not in (".csv", ".tsv"):
                _refuse_tables_and_archives(raw)
            formats = {raw: format or _format_by_name(raw) or _refuse_unnamed([raw])}
        elif not raw.is_dir():
            raise UsageError(f"{raw} is not a regular file or folder" if raw.exists() else f"{raw} does not exist")
        elif is_prepared(raw):
            require_finished(raw)
            raise UsageError(f"{raw} is already prepared: give it to train as --data")
        else:
            formats = _choose(raw, list_files(raw, account, out), format, account)
        sources = [SourceFile.at(path, raw, its_format) for path, its_format in formats.items()]
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error
    if not sources:
        raise UsageError("; ".join([f"{raw} holds no text, JSON Lines, parquet or Arrow files", *account.lines()]))
    has_splits = any(_TRAINING_SPLIT.search(source.name) for source in sources)
    for source in sources:
        account.read("file", FORMATS[source.format], source.name)
        if has_splits and _OTHER_SPLIT.search(source.name):
            account.noticed("file", "named as a test or validation split, and trained on like the rest", source.name)
    return sources


def _choose(raw: Path, paths: list[Path], format: str | None, account: Account) -> dict[Path, str]:
    """Return the format of each file of the folder that is to be read."""
    named = {path: _format_by_name(path) for path in paths}
    if format == "text":  # as for source code, in which a package.json is no data set
        named |= {path: None for path in named if suffix_of(path) == ".json"}
    has_records = format != "text" and (
        format is not None or any(named[path] not in (None, "text") and not _is_side_file(path) for path in named)
    )
    kept, left_over = {}, _left_over_by_datasets(named)
    for path, by_name in named.items():
        if format != "text":
            _refuse_tables_and_archives(path)
        if path in left_over:
            account.skipped("file", "beside a Hugging Face data set, and no part of it", _name(path, raw))
        elif reason := _reason_to_skip(path, by_name, format, has_records):
            account.skipped("file", reason, _name(path, raw))
        else:
            kept[path] = by_name
    unnamed = [path for path, by_name in kept.items() if by_name is None]
    if format is not None and not unnamed and set(kept.values()) == {"text"}:  # it can be meant for nothing else
        return dict.fromkeys(kept, format)
    return {path: by_name or format or _refuse_unnamed(unnamed) for path, by_name in kept.items()}


def _left_over_by_datasets(named: dict[Path, str | None]) -> set[Path]:
    """Return the Arrow files that `datasets` would not load: the results of a `map`, or shards of an earlier save."""
    tables = {path for path, by_name in named.items() if by_name == "arrow"}
    folders = {path.parent for path in tables}
    saved = {path.parent: _saved_shards(path) for path in named if path.name == "state.json"}
    left_over = {path for path in tables if (shards := saved.get(path.parent)) and path not in shards}
    described = {folder for folder in folders if folder / "dataset_info.json" in named and not saved.get(folder)}
    return left_over | {path for path in tables if path.parent in described and _DATASETS_CACHE.fullmatch(path.name)}


def _saved_shards(state: Path) -> set[Path]:
    """Return the files that `save_to_disk` lists in its state.json, and raise if one is missing."""
    if not state.with_name("dataset_info.json").is_file():  # some other program's
        return set()
    try:
        shards = [state.parent / one["filename"] for one in read_json_object(state).get("_data_files", ())]
    except (KeyError, TypeError) as error:
        raise UsageError(f"{state} is damaged: each of its _data_files needs a filename") from error
    for shard in shards:
        if not shard.exists():
            raise UsageError(f"{shard} is missing, and {state.name} lists it: fetch it, or move {state.name} away")
    return set(shards)


def _reason_to_skip(path: Path, by_name: str | None, format: str | None, has_records: bool) -> str | None:
    suffix = suffix_of(path)
    if _CHECKSUMS.fullmatch(path.name.lower()):
        return "checksums"
    if path.suffix.lower() in _UNFINISHED and _format_by_name(path.with_suffix("")):
        return "an unfinished download"
    if has_records and _is_side_file(path):  # among other text files, a README is text like the rest
        return "a note or a script beside the data"
    if not path.is_file():
        if by_name is not None:
            raise UsageError(f"{path} is a broken link or not a regular file: fetch its data, or move it away")
        return "a link that leads nowhere" if not path.exists() else "not a regular file"
    if by_name is not None:
        return None
    if not path.stat().st_size:
        return "empty"
    if suffix in _MEDIA and format != "text":
        return "not text"
    # Compressed files and tables are binary too, and may go by a name such as part-0.
    may_be_data = path.suffix.lower() in _COMPRESSED and suffix not in _ARCHIVES
    may_be_data |= format in ("parquet", "arrow") or (format != "text" and not suffix[1:2].isalpha())
    return "not text" if not may_be_data and is_binary(path) else None


def suffix_of(path: Path) -> str:
    """Return the suffix in lower case, or the one before that of gzip or zstd."""
    name = Path(path.name.lower())
    return name.with_suffix("").suffix if name.suffix in _COMPRESSED else name.suffix


def _format_by_name(path: Path) -> str | None:
    name = path.name.lower()
    if re.search(r"\.(jsonl?|ndjson)\.txt(\.gz|\.zstd?)?$", name):  # as a browser or Notepad may save it
        return None
    return "text" if _NOTES.fullmatch(name) else BY_SUFFIX.get(suffix_of(path))


def _is_side_file(path: Path) -> bool:
    return any(pattern.fullmatch(path.name.lower()) for pattern in (_NOTES, _SIDE_FILES, _CHECKSUMS))


def _refuse_tables_and_archives(path: Path) -> None:
    if (suffix := suffix_of(path)) in _TABLES + _ARCHIVES:
        how = "convert it to JSON Lines or parquet with a text column" if suffix in _TABLES else "unpack it first"
        raise UsageError(f"{path} cannot be read as it is: {how}, or move it away")


def _refuse_unnamed(paths: list[Path]) -> NoReturn:
    more = f", nor do those of {len(paths) - 1:,} more" if len(paths) > 1 else ""
    raise UsageError(
        f"the name of {paths[0]} does not say how to read it{more}: add --format jsonl, --format parquet, "
        "--format arrow, or --format text for one document a file, or move away what is not data"
    )


def is_binary(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(_SNIFFED_BYTES)
    return not start.startswith((b"\xff\xfe", b"\xfe\xff")) and (b"\0" in start or start.startswith(b"%PDF"))


def list_files(root: Path, account: Account, out: Path | None = None) -> list[Path]:
    """Return what a folder holds at any depth, but for hidden files, in an order that no file system changes."""
    return sorted(_walk(root, account, out), key=_name_order)


def _walk(root: Path, account: Account, out: Path | None) -> Iterator[Path]:
    def fail(error: OSError) -> NoReturn:
        raise error

    def visible(unit: str, folder: Path, names: list[str]) -> Iterator[str]:
        for name in sorted(names):
            if name.startswith("."):
                account.skipped(unit, "hidden", _name(folder / name, root))
            elif name.startswith("~$") or name.endswith("~") or name.lower() in _LITTER:
                account.skipped(unit, "left by an editor or the system", _name(folder / name, root))
            else:
                yield name

    visited = set()
    for name, folders, files in os.walk(root, onerror=fail, followlinks=True):
        folder = Path(name)
        if out is not None and JOURNAL in files and folder.resolve() == out.resolve():
            folders.clear()
            continue
        if reason := "read under another name" if folder.resolve() in visited else _reason_to_skip_folder(folder):
            account.skipped("folder", reason, _name(folder, root))
            folders.clear()
            continue
        visited.add(folder.resolve())
        folders[:] = visible("folder", folder, folders)
        yield from (folder / file for file in visible("file", folder, files))


def _reason_to_skip_folder(folder: Path) -> str | None:
    """Say which output of twinops a folder is, if any. With `--data .`, a run and its data are in one tree."""
    run = RunFolder(folder)
    if run.record.is_file() and run.config.is_file():
        return "a run"
    return "already prepared" if is_prepared(folder) else None


def _name(path: Path, raw: Path) -> str:
    return path.name if path == raw else path.relative_to(raw).as_posix()


def _name_order(path: Path) -> tuple[list[str], tuple[str, ...]]:
    # File systems differ in letter case and in how they spell accents; the order must not.
    return [unicodedata.normalize("NFC", part).casefold() for part in path.parts], path.parts


def write_sources(folder: Path, sources: list[SourceFile]) -> int:
    """Write a line for each source, and return the file's CRC-32."""
    keys = ("name", "format", "size", "modified", "sha256")
    content = "".join(json.dumps({key: getattr(source, key) for key in keys}) + "\n" for source in sources).encode()
    (folder / SOURCES).write_bytes(content)
    return zlib.crc32(content)


def differences(corpus: Corpus) -> Iterator[str]:
    """Yield lines that say how the raw text differs from what was prepared, if it is still where it was."""
    if not (made_from := corpus.manifest.get("made_from")):
        return
    raw, record, account = Path(made_from["data"]), corpus.folder / SOURCES, Account()
    try:
        if zlib.crc32(content := record.read_bytes()) != corpus.manifest["files"][SOURCES]:
            raise UsageError(f"{record} is damaged")
        if not raw.exists() or raw.samefile(corpus.folder):
            return
        before = {one["name"]: one for one in map(json.loads, content.splitlines())}
        sources, budget = find_sources(raw, made_from["format"], Account()), COMPARED_BYTES
        # Those with a new date first, since they are the likeliest to have changed.
        for source in sorted(sources, key=lambda one: one.modified == before.get(one.name, {}).get("modified")):
            if (old := before.pop(source.name, None)) is None:
                account.noticed("file", "added since", source.name)
            elif source.size != old["size"]:
                account.noticed("file", "changed since", source.name)
            elif source.size <= budget:
                budget -= source.size
                if source.sha256 != old["sha256"]:
                    account.noticed("file", "changed since", source.name)
            elif source.modified != old["modified"]:
                account.noticed("file", "with a new date, and too much to compare", source.name)
        for name in before:
            account.noticed("file", "removed since", name)
    except (UsageError, OSError) as error:
        yield f"note: {corpus.folder} may differ from {raw}, which it was made from: {error}"
        return
    if lines := list(account.lines()):
        yield f"note: {corpus.folder} differs from {raw}, which it was made from, and is used as it is"
        yield from lines
        yield f"note: to train on the present text, {corpus._mend}"
