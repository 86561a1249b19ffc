"""Read one column of a parquet or an Arrow file, a few rows at a time."""

import mmap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from twinops.errors import UsageError
from twinops.extras import import_extra
from twinops.train.language.data.sources import FORMATS, SourceFile

Choose = Callable[[list[str]], str]  # a column, from the names of all

_ROWS = 256
_ARROW_FILE = b"ARROW1"  # the IPC file form starts with this, and the stream form goes by the same suffix
_END_MARKERS = b"\xff\xff\xff\xff\0\0\0\0", b"\0\0\0\0"  # of a stream, since and before Arrow 0.15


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
