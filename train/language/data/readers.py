"""Read documents from text, JSON Lines, parquet and Arrow, and cut the long ones where that changes no token."""

import codecs
import gzip
import io
import json
import mmap
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

from twinops.errors import UsageError
from twinops.extras import import_extra
from twinops.train.language.data.corpus import TEXT_COLUMN
from twinops.train.language.data.sources import FORMATS, ZSTD_SUFFIXES, SourceFile
from twinops.train.language.data.tokenizer import Tokenizer
from twinops.train.reporting.account import Account

READING_VERSION = 2  # in the cache's keys and in journals: raise it when the same files would give other ids or pieces

PIECE_CHARS = 2**18
CONTEXT_CHARS = 2**10  # how far a character is taken to bear on the tokens around it
MAX_LINE_CHARS = 2**28
_CUTS_TRIED = 32
_MAX_FIELDS = 1000
_NAMES_SHOWN = 50
_LFS_POINTER = b"version https://git-lfs"
# Not `zstandard`, whose reader takes a truncated file for a whole one.
ZSTD_MODULE = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"

# Undecodable bytes become a lone surrogate, which valid text never holds, so the error can name their line.
codecs.register_error("twinops.mark", lambda error: ("\udc80", error.end))  # type: ignore[attr-defined]
_JSON = json.JSONDecoder(strict=False)
_BETWEEN_WORDS = re.compile(r"(?<=\S) (?=\S)")

Choose = Callable[[list[str]], str]  # a column, from the names of all

_ROWS = 256
_ARROW_FILE = b"ARROW1"  # the IPC file form starts with this, and the stream form goes by the same suffix
_END_MARKERS = b"\xff\xff\xff\xff\0\0\0\0", b"\0\0\0\0"  # of a stream, since and before Arrow 0.15


class Document(NamedTuple):
    where: str  # a file, and a line or a row of it
    blocks: Iterable[str]  # its text, to be read before the next document


class TextPiece(NamedTuple):
    """A document, or a stretch of a long one."""

    where: str
    text: str
    ends_document: bool
    context: str = ""  # what comes before it, and is encoded with it
    context_ids: int = 0


def in_blocks(text: str) -> Iterator[str]:
    return (text[start : start + PIECE_CHARS] for start in range(0, len(text), PIECE_CHARS))


def split_document(document: Document, tokenizer: Tokenizer) -> Iterator[TextPiece]:
    """Yield pieces whose ids add up to those of the whole document, or nothing if it is blank.

    A tokenizer treats the start of a text specially, so each later piece is encoded behind the end of the one before.
    """
    held, context, context_ids = "", "", 0
    for block in document.blocks:
        held += block
        is_long = len(held) >= PIECE_CHARS + 2 * CONTEXT_CHARS
        if is_long and not held.isspace() and (cut := _find_cut(held, tokenizer)):
            yield TextPiece(document.where, held[:cut], False, context, context_ids)
            held, context = held[cut:], held[cut - CONTEXT_CHARS : cut]
            context_ids = len(tokenizer.encode_pieces([context])[0])
    if context or (held and not held.isspace()):
        yield TextPiece(document.where, held, True, context, context_ids)


def _find_cut(text: str, tokenizer: Tokenizer) -> int | None:
    """Return a place near the end of `text` where what follows changes none of the tokens before it."""
    last = len(text) - CONTEXT_CHARS
    first = max(CONTEXT_CHARS, last - CONTEXT_CHARS)
    spaces = [match.start() for match in _BETWEEN_WORDS.finditer(text, first, last)]
    for cut in chain(spaces[: -_CUTS_TRIED - 1 : -1], range(last, first, -1)[:_CUTS_TRIED]):
        # From two starts, since the tokens of a long run, as of digits, depend on where it began.
        starts, stops = (cut - CONTEXT_CHARS, cut - CONTEXT_CHARS + 1), (cut, cut + CONTEXT_CHARS)
        ids = tokenizer.encode_pieces([text[start:stop] for start in starts for stop in stops])
        # A side whose characters the tokenizer drops has no token but a leading space, and shows nothing.
        pairs = ids[:2], ids[2:]
        if all(1 < len(before) < len(across) and across[: len(before)] == before for before, across in pairs):
            return cut
    return None


class DocumentReader:
    """Reads the documents of files, and enters in an account what it passes over."""

    def __init__(self, account: Account, column: str) -> None:
        self._account, self._column = account, column
        self.other_fields: dict[str, None] = {}  # in the order met

    def read(self, source: SourceFile, file: BinaryIO) -> Iterator[Document]:
        """Yield one document for a text file, and one for each record or row that has a text."""
        if _first_bytes(file, len(_LFS_POINTER)) == _LFS_POINTER:
            raise UsageError(f"{source.path} is a Git LFS pointer, not the data: run git lfs pull")
        if source.format == "text":
            if self._column != TEXT_COLUMN:
                self._account.noticed("file", f"read whole, with no column {self._column}", source.name)
            yield Document(source.name, _text_blocks(source.path, file))
            return
        if source.format == "jsonl":
            unit, texts = "line", self._records(source.path, file)
        else:
            unit, texts = "row", read_column(source, file, lambda names: self._text_field(names, source.path, "column"))
        number = 0
        for number, text in texts:
            where = f"{source.name} {unit} {number}"
            if text is None:
                self._account.skipped("document", "the text is null", where)
            else:
                yield Document(where, in_blocks(text))
        if not number:
            self._account.noticed("file", "with no records", source.name)

    def _records(self, path: Path, raw: BinaryIO) -> Iterator[tuple[int, str | None]]:
        with _decoded(path, raw) as file:
            keys, key = None, ""
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARS), ""), start=1):
                where = f"{path}, line {number}"
                if len(line) == MAX_LINE_CHARS:
                    raise UsageError(f"{where}: over the limit of {MAX_LINE_CHARS} characters for one record")
                _require_text(path, number, line, file.encoding)
                # Files joined with cat keep their byte-order marks, and DOS tools end a file with Ctrl-Z.
                if line := line.lstrip("\ufeff").rstrip("\x1a").strip():
                    record = _parse_record(line, where)
                    if (its_keys := list(record)) != keys:
                        keys, key = its_keys, self._text_field(its_keys, where, "key")
                    yield number, _checked_text(record[key], where)

    def _text_field(self, names: list[str], where: object, noun: str) -> str:
        column = self._column
        matches = [n for n in names if n == column] or [n for n in names if n.strip().lower() == column.lower()]
        if len(matches) != 1:
            shown = [name[:60] for name in names[:_NAMES_SHOWN]]
            more = f" and {len(names) - len(shown):,} more" if len(names) > len(shown) else ""
            raise UsageError(
                f"{where}: needs one {noun} called {column}, and has {shown}{more}; --text-column names the one to read"
            )
        for name in names:
            if name != matches[0] and name not in self.other_fields and len(self.other_fields) < _MAX_FIELDS:
                self.other_fields[name] = None
                self._account.skipped("field", f"only {column} is read", name[:40])
        return matches[0]


@contextmanager
def _decoded(path: Path, raw: BinaryIO) -> Iterator[TextIO]:
    """Decompress, find the encoding from the first bytes, drop a byte-order mark, and read CRLF and CR as LF."""
    stream: Any = raw
    damage: tuple[type[Exception], ...] = (gzip.BadGzipFile, EOFError, zlib.error)
    if path.suffix.lower() in ZSTD_SUFFIXES:
        zstd = import_extra(ZSTD_MODULE, f"reading {path}")
        window = zstd.DecompressionParameter.window_log_max  # by default, too short for what `zstd --long=31` writes
        stream, damage = zstd.ZstdFile(raw, options={window: window.bounds()[1]}), (zstd.ZstdError, EOFError)
    elif _first_bytes(raw).startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=raw)
    try:
        encoding = json.detect_encoding(_first_bytes(stream))
        with io.TextIOWrapper(stream, encoding=encoding, errors="twinops.mark") as file:
            yield file
    except damage as error:
        raise UsageError(f"{path} is truncated or damaged: {error}") from error
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from error


def _first_bytes(file: BinaryIO, count: int = 4) -> bytes:
    start = file.read(count)
    file.seek(0)
    return start


def _require_text(path: Path, line: int, text: str, encoding: str) -> None:
    if "\0" in text or "\udc80" in text:
        at = min(text.index(bad) for bad in "\0\udc80" if bad in text)
        line += text.count("\n", 0, at)
        if text[at] == "\0":
            raise UsageError(f"{path}, line {line}: a zero byte, so this is binary data and not text")
        name = encoding.removesuffix("-sig").upper()
        raise UsageError(f"{path}, line {line}: bytes that are not {name}; if this is text, save it as UTF-8")


def _text_blocks(path: Path, raw: BinaryIO) -> Iterator[str]:
    line = 1
    with _decoded(path, raw) as file:
        while block := file.read(PIECE_CHARS):
            _require_text(path, line, block, file.encoding)
            line += block.count("\n")
            yield block


def _parse_record(line: str, where: str) -> dict[str, Any]:
    form = 'JSON Lines has one object on each line, such as {"text": "..."}'
    try:
        record = _JSON.decode(line)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where}: not valid JSON ({getattr(error, 'msg', error)}); {form}") from error
    if not isinstance(record, dict):
        raise UsageError(f"{where}: not a JSON object; {form}")
    return record


def _checked_text(text: object, where: str) -> str | None:
    if text is None:
        return None
    if not isinstance(text, str):
        raise UsageError(f"{where}: text must be a string, got {json.dumps(text):.40}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"{where}: {text[error.start]!a} is half of a surrogate pair, and not a character") from error
    return text


def read_column(source: SourceFile, file: BinaryIO, choose: Choose) -> Iterator[tuple[int, str | None]]:
    """Yield each row's number, from 1, and its text."""
    path, row = source.path, 0
    arrow = import_extra("pyarrow", f"reading {path}")
    read = _parquet_chunks if source.format == "parquet" else _arrow_chunks
    try:
        for chunk in read(path, file, choose):
            for text in chunk.to_pylist():
                row += 1
                if not isinstance(text, str | bytes | None):
                    raise UsageError(f"{path}, row {row}: text must be a string, got {text!r:.40}")
                yield row, text.decode() if isinstance(text, bytes) else text
    except UnicodeDecodeError as error:
        raise UsageError(f"{path}, near row {max(row, 1)}: bytes that are not UTF-8") from error
    except (arrow.ArrowException, OSError) as error:
        cause = " ".join(str(error).split())
        raise UsageError(f"{path} is damaged, is truncated or is not {FORMATS[source.format]}: {cause}") from error


def _parquet_chunks(path: Path, file: BinaryIO, choose: Choose) -> Iterator[Any]:
    parquet = import_extra("pyarrow.parquet", f"reading {path}")
    # Without a buffer size and with pre-buffering, a whole row group's column is read at once.
    table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
    column = choose(table.schema_arrow.names)
    for batch in table.iter_batches(batch_size=_ROWS, columns=[column], use_threads=False):
        yield batch.column(column)


def _arrow_chunks(path: Path, file: BinaryIO, choose: Choose) -> Iterator[Any]:
    arrow = import_extra("pyarrow", f"reading {path}")
    read = _file_columns if file.read(len(_ARROW_FILE)) == _ARROW_FILE else _stream_columns
    if not file.tell():
        raise arrow.ArrowInvalid("the file is empty")
    mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)  # since one record batch may hold the whole table
    for column in read(arrow, arrow.BufferReader(mapped), choose):
        # The reader trusts the offsets, and a damaged one would crash the process. Every slice has a whole dictionary.
        is_dictionary = arrow.types.is_dictionary(column.type)
        column.validate(full=is_dictionary)
        for start in range(0, len(column), _ROWS):
            (chunk := column.slice(start, _ROWS)).validate(full=not is_dictionary)
            yield chunk
            if hasattr(mmap, "MADV_DONTNEED"):  # the pages that were read would count as this process's memory
                mapped.madvise(mmap.MADV_DONTNEED)


def _file_columns(arrow: Any, mapped: Any, choose: Choose) -> Iterator[Any]:
    names = arrow.ipc.open_file(mapped).schema.names
    alone = arrow.ipc.IpcReadOptions(included_fields=[names.index(choose(names))])  # so no other is decompressed
    reader = arrow.ipc.open_file(mapped, options=alone)
    for number in range(reader.num_record_batches):
        yield reader.get_batch(number).column(0)


def _stream_columns(arrow: Any, mapped: Any, choose: Choose) -> Iterator[Any]:
    while True:  # files joined with cat hold several streams
        reader = arrow.ipc.open_stream(mapped)
        column, read_to = choose(reader.schema.names), mapped.tell()
        for batch in reader:
            read_to = mapped.tell()
            yield batch.column(column)
        # pyarrow takes a file that stops between two messages for a whole one.
        if mapped.read_at(mapped.tell() - read_to, read_to) not in _END_MARKERS:
            raise arrow.ArrowInvalid("the stream has no end marker")
        if mapped.tell() == mapped.size():
            return
