"""Find the files of a raw corpus, and read documents from text, JSON Lines and parquet, a piece at a time."""

import codecs
import gzip
import io
import json
import os
import re
import sys
import unicodedata
import zlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NoReturn, TextIO

from twinops import launcher
from twinops.errors import UsageError
from twinops.extras import import_extra
from twinops.train.language.data.corpus import is_prepared

_KINDS = {".parquet": "parquet", ".pq": "parquet"} | dict.fromkeys((".jsonl", ".ndjson", ".json"), "records")
_KINDS |= dict.fromkeys((".txt", ".text", ".md", ".rst"), "text")

# These likely hold the user's data, so neither skipping them nor reading them as prose would be right.
_REFUSED = dict.fromkeys((".csv", ".tsv", ".arrow", ".xlsx"), "convert it to JSON Lines or parquet with a text column")
_REFUSED |= dict.fromkeys((".zst", ".bz2", ".xz", ".zip", ".tar", ".tgz", ".7z"), "unpack it first")

_LITTER = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini")
_ABOUT_A_DATA_SET = ("readme", "license", "dataset_info", "dataset_infos")
_SNIFFED_BYTES = 8192

PIECE_CHARS = 2**18
MAX_LINE_CHARS = 2**28

# Undecodable bytes become a lone surrogate, which valid text never holds, so the error can name their line.
codecs.register_error("twinops.mark", lambda error: ("\udc80", error.end))  # type: ignore[attr-defined]
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_THROUGH_LAST_WORD = re.compile(r".*\S(?= \S)", re.DOTALL)


@dataclass(frozen=True)
class Source:
    path: Path
    kind: str  # text, records or parquet


def find_sources(raw: Path) -> list[Source]:
    """Return the file itself, or a folder's files in name order. Say on stderr what is skipped, unless hidden."""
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


class Piece(NamedTuple):
    """A document, or a stretch of a long one."""

    text: str
    ends_document: bool


def read_pieces(source: Source, file: BinaryIO) -> Iterator[Piece]:
    """Yield a file's documents in pieces: one for a text file, and one for each record or row that is not blank."""
    try:
        if source.kind == "parquet":
            yield from split_documents(_parquet_texts(source.path, file))
        elif source.kind == "records":
            with _decoded(file) as text:
                yield from split_documents(_record_texts(source.path, text))
        else:
            with _decoded(file) as text:
                yield from _split(_text_blocks(source.path, text))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(f"{source.path} is truncated or damaged: {error}") from error
    except OSError as error:
        raise UsageError(f"cannot read {source.path}: {error.strerror or error}") from error


def split_documents(texts: Iterable[str]) -> Iterator[Piece]:
    for text in texts:
        yield from _split(text[start : start + PIECE_CHARS] for start in range(0, len(text), PIECE_CHARS))


def _split(blocks: Iterable[str]) -> Iterator[Piece]:
    """Yield one document's pieces. A long one is split before a space between words, as tokenizers would split it."""
    held, started = "", False
    for block in blocks:
        if held:
            word = _THROUGH_LAST_WORD.match(held)
            end = word.end() if word else len(held)
            yield Piece(held[:end], False)
            held, started = held[end:], True
        held += block
    if started or held.strip():
        yield Piece(held, True)


def _decoded(file: BinaryIO) -> TextIO:
    """Undo gzip, find the encoding from the first bytes, drop a byte-order mark, and read CRLF and CR as LF."""
    stream: Any = gzip.GzipFile(fileobj=file) if _first_bytes(file).startswith(b"\x1f\x8b") else file
    return io.TextIOWrapper(stream, encoding=json.detect_encoding(_first_bytes(stream)), errors="twinops.mark")


def _first_bytes(file: BinaryIO) -> bytes:
    start = file.read(4)
    file.seek(0)
    return start


def _require_text(path: Path, line: int, text: str, encoding: str) -> None:
    if bad := _NOT_TEXT.search(text):
        line += text.count("\n", 0, bad.start())
        if bad.group() == "\0":
            raise UsageError(f"{path}, line {line}: a zero byte, so this is binary data and not text")
        name = encoding.removesuffix("-sig").upper()
        raise UsageError(f"{path}, line {line}: bytes that are not {name}; if this is text, save it as UTF-8")


def _text_blocks(path: Path, file: TextIO) -> Iterator[str]:
    line = 1
    while block := file.read(PIECE_CHARS):
        _require_text(path, line, block, file.encoding)
        if line == 1 and block.startswith("version https://git-lfs"):
            raise UsageError(f"{path} is a Git LFS pointer, not the data: run git lfs pull")
        line += block.count("\n")
        yield block


def _record_texts(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS), ""), start=1):
        where = f"{path}, line {number}"
        if len(line) == MAX_LINE_CHARS:
            raise UsageError(f"{where}: over the limit of {MAX_LINE_CHARS} characters for one record")
        _require_text(path, number, line, file.encoding)
        # Files joined with cat keep their byte-order marks, and DOS tools end a file with Ctrl-Z.
        if line := line.lstrip("\ufeff").rstrip("\x1a").strip():
            yield _text_of_record(line, where)


def _text_of_record(line: str, where: str) -> str:
    form = 'JSON Lines has one object on each line, such as {"text": "..."}'
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where}: not valid JSON ({getattr(error, 'msg', error)}); {form}") from error
    if not isinstance(record, dict):
        raise UsageError(f"{where}: not a JSON object; {form}")
    text = record[_text_key(record, where, "key")]
    if not isinstance(text, str | None):
        raise UsageError(f"{where}: text must be a string, got {json.dumps(text):.40}")
    if half := _SURROGATE.search(text or ""):
        raise UsageError(f"{where}: {half.group()!a} is half of a surrogate pair, and not a character")
    return text or ""


def _text_key(names: Collection[str], where: str, noun: str) -> str:
    if "text" in names:
        return "text"
    matches = [name for name in names if name.strip().lower() == "text"]
    if len(matches) != 1:
        raise UsageError(f"{where}: needs one {noun} called text, and has {list(names)!r:.200}")
    return matches[0]


def _parquet_texts(path: Path, file: BinaryIO) -> Iterator[str]:
    arrow, parquet = (import_extra(module, f"reading {path}") for module in ("pyarrow", "pyarrow.parquet"))
    try:
        # Without a buffer size and with pre-buffering, a whole row group's column is read at once.
        table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        column = _text_key(table.schema_arrow.names, str(path), "column")
        row = 0
        for batch in table.iter_batches(batch_size=256, columns=[column], use_threads=False):
            for text in batch.column(0).to_pylist():
                row += 1
                if not isinstance(text, str | bytes | None):
                    raise UsageError(f"{path}, row {row}: text must be a string, got {text!r:.40}")
                yield text.decode() if isinstance(text, bytes) else text or ""
    except UnicodeDecodeError as error:
        raise UsageError(f"{path}, near row {max(row, 1)}: bytes that are not UTF-8") from error
    except (arrow.ArrowException, OSError) as error:
        raise UsageError(f"{path} is truncated or is not parquet: {' '.join(str(error).split())}") from error
