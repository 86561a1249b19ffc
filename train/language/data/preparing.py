"""Tokenise raw text into a prepared folder, holding only one batch of it at a time."""

import hashlib
import io
import json
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from twinops.errors import UsageError
from twinops.files import staged_folder
from twinops.terminal import say
from twinops.train.language.data.corpus import (
    CRC_DTYPE,
    END_DTYPE,
    FORMAT,
    FORMAT_VERSION,
    MANIFEST,
    TOKEN_DTYPES,
    Corpus,
    checksums_path,
    fingerprint_of,
    manifest_checksum,
    shard_paths,
    tokenizer_checksums,
)
from twinops.train.language.data.oddities import Oddities
from twinops.train.language.data.provenance import SOURCES, write_sources
from twinops.train.language.data.readers import Document, DocumentReader, Piece, split_document
from twinops.train.language.data.sources import Source, find_sources
from twinops.train.language.data.tokenizer import Tokenizer, load_tokenizer
from twinops.train.reporting.account import Account

SHARD_TOKENS = 2**30
BLOCK_BYTES = 2**15  # to a checksum, and so the least that a row's check reads
BATCH_CHARS = 2**21
BATCH_PIECES = 4096

EncodeEach = Callable[[Iterable[list[str]]], Iterable[list[list[int]]]]


@dataclass
class RawText:
    """The text to prepare, and the account of its documents."""

    sources: list[Source]
    made_from: dict[str, Any]  # `data`, and what else `prepare` would need to be told
    split: Callable[[Document, Tokenizer], Iterator[Piece]] = split_document
    built_in: Iterable[Document] = ()
    account: Account = field(default_factory=Account)

    def pieces(self, tokenizer: Tokenizer) -> Iterator[Piece]:
        for document in self._documents():
            is_blank = True
            for piece in self.split(document, tokenizer):
                is_blank = False
                yield piece
            if is_blank:
                self.account.skipped("document", "blank", document.where)

    def _documents(self) -> Iterator[Document]:
        """Yield the documents of each source in turn, with a progress bar on a terminal."""
        yield from self.built_in
        column = self.made_from.get("text_column", "text")
        console, reader, seen = Console(stderr=True), DocumentReader(self.account, column), set()
        columns = ("tokenising", BarColumn(), DownloadColumn(), TimeRemainingColumn())
        try:
            with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
                task = progress.add_task("", total=sum(source.size for source in self.sources))
                for source in self.sources:
                    if source.size and source.sha256 in seen:
                        self.account.noticed("file", "with the same content as an earlier one", source.name)
                    seen.add(source.sha256)
                    with _WatchedFile(source.path, partial(progress.advance, task)) as raw:
                        yield from reader.read(source, io.BufferedReader(raw, 2**18))
                    status = source.path.stat()
                    if (status.st_size, status.st_mtime_ns) != (source.size, source.modified):
                        raise UsageError(f"{source.path} changed while it was read: prepare it once it is complete")
        except OSError as error:
            raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error


class _WatchedFile(io.FileIO):
    """A file that reports how many bytes each read takes."""

    def __init__(self, path: Path, report: Callable[[int], None]) -> None:
        super().__init__(path)
        self._report = report

    def readinto(self, buffer: Any) -> int:
        self._report(count := super().readinto(buffer) or 0)
        return count


def prepare(
    raw: Path,
    out: Path,
    tokenizer: Tokenizer,
    *,
    encode_each: EncodeEach | None = None,
    format: str | None = None,
    text_column: str = "text",
) -> Corpus:
    """Tokenise a file or a folder into `out`, which must be new or empty, and say what became of each input.

    `encode_each` maps `tokenizer.encode_pieces` over batches, in order, and may share the work. `format` is "text",
    "jsonl" or "parquet", for files whose names do not say. `text_column` is the key or column of a record's text.
    """
    account = Account()
    made_from = {"data": str(raw.absolute()), "format": format, "text_column": text_column}
    text = RawText(find_sources(raw, format, account), made_from, account=account)
    corpus = write_corpus(text, out, tokenizer, encode_each)
    for line in account.lines():
        say(line)
    return corpus


def write_corpus(text: RawText, out: Path, tokenizer: Tokenizer, encode_each: EncodeEach | None = None) -> Corpus:
    encode_each, waiting = encode_each or partial(map, tokenizer.encode_pieces), deque[list[Piece]]()

    def texts() -> Iterator[list[str]]:
        for batch in _batches(text.pieces(tokenizer)):
            waiting.append(batch)
            yield [piece.context + piece.text for piece in batch]

    with staged_folder(out, last=MANIFEST) as stage:
        tokenizer.save(stage)
        writer, oddities = _ShardWriter(stage, tokenizer), Oddities(load_tokenizer(stage), text.account)
        for encoded in encode_each(texts()):
            batch = waiting.popleft()
            by_piece = [ids[piece.context_ids :] for piece, ids in zip(batch, encoded, strict=True)]
            for piece, ids in zip(batch, by_piece, strict=True):
                oddities.look_at(piece, ids)
            writer.add(batch, by_piece)
        if not writer.shards:
            raise UsageError("; ".join([f"{text.made_from['data']} holds no text", *text.account.lines()]))
        manifest = writer.finish() | {
            "files": tokenizer_checksums(stage) | {SOURCES: write_sources(stage, text.sources)},
            "made_from": text.made_from | {"tokenizer": getattr(tokenizer, "name", "TOKENIZER")},
            "account": list(text.account.lines()),
        }
        manifest["crc32"] = manifest_checksum(manifest)
        (stage / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
    return Corpus(out)


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, chars = [], 0
    for piece in pieces:
        batch.append(piece)
        chars += len(piece.text)
        if chars >= BATCH_CHARS or len(batch) >= BATCH_PIECES:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch


class _ShardWriter:
    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self.folder, self.tokenizer = folder, tokenizer
        self.dtype = "uint16" if tokenizer.vocab_size <= 2**16 else "uint32"
        self.shards: list[dict[str, int]] = []
        self.checksums = _BlockChecksums(), _BlockChecksums()  # of the last shard's two files
        self.in_document = False
        self.largest_id = 0
        self.ids_hash, self.ends_hash = hashlib.sha256(), hashlib.sha256()

    def add(self, batch: list[Piece], by_piece: list[list[int]]) -> None:
        ids: list[int] = []
        ends: list[int] = []
        for piece, encoded in zip(batch, by_piece, strict=True):
            if not self.in_document:
                if not self.shards or self.shards[-1]["tokens"] + len(ids) >= SHARD_TOKENS:
                    self._append(ids, ends)
                    self._close_shard()
                    ids, ends = [], []
                    self.shards.append({"tokens": 0, "documents": 0})
                if self.tokenizer.bos_id is not None:
                    ids.append(self.tokenizer.bos_id)
            ids += encoded
            self.in_document = not piece.ends_document
            if piece.ends_document:
                ids.append(self.tokenizer.eos_id)
                ends.append(len(ids))
        self._append(ids, ends)

    def finish(self) -> dict[str, Any]:
        """Complete the last shard, and return what corpus.json says of the ids."""
        self._close_shard()
        return {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "dtype": self.dtype,
            "largest_id": self.largest_id,
            "fingerprint": fingerprint_of(self.ids_hash, self.ends_hash),
            "block_bytes": BLOCK_BYTES,
            "shards": self.shards,
        }

    def _close_shard(self) -> None:
        if self.shards:
            content = np.array([*self.checksums[0].values, *self.checksums[1].values], CRC_DTYPE).tobytes()
            checksums_path(self.folder, len(self.shards) - 1).write_bytes(content)
            self.shards[-1]["crc32"] = zlib.crc32(content)
            self.checksums = _BlockChecksums(), _BlockChecksums()

    def _append(self, ids: list[int], ends: list[int]) -> None:
        """Add to the last shard. `ends` count from the first of `ids`."""
        if not ids:
            return
        as_int64, offsets, shard = np.array(ids, np.int64), np.array(ends, END_DTYPE), self.shards[-1]
        if as_int64.min() < 0 or as_int64.max() >= self.tokenizer.vocab_size:
            raise UsageError(f"the tokenizer gave an id outside its own vocabulary of {self.tokenizer.vocab_size}")
        self.largest_id = max(self.largest_id, int(as_int64.max()))
        tokens = as_int64.astype(TOKEN_DTYPES[self.dtype]).tobytes()
        # Offsets in the whole corpus, so that the fingerprint does not depend on where shards end.
        self.ends_hash.update((offsets + sum(each["tokens"] for each in self.shards)).astype(END_DTYPE).tobytes())
        self.ids_hash.update(tokens)
        contents = (tokens, (offsets + shard["tokens"]).astype(END_DTYPE).tobytes())
        paths = shard_paths(self.folder, len(self.shards) - 1)
        for path, content, checksums in zip(paths, contents, self.checksums, strict=True):
            checksums.update(content)
            with path.open("ab") as file:
                file.write(content)
        shard["tokens"] += len(ids)
        shard["documents"] += len(ends)


class _BlockChecksums:
    """The CRC-32 of each block of a file, taken from what is meant to be written and not from the disk."""

    def __init__(self) -> None:
        self.values: list[int] = []
        self._room = 0  # in the last block

    def update(self, content: bytes) -> None:
        rest = memoryview(content)
        while rest:
            if not self._room:
                self.values.append(0)
                self._room = BLOCK_BYTES
            part, rest = rest[: self._room], rest[self._room :]
            self.values[-1] = zlib.crc32(part, self.values[-1])
            self._room -= len(part)
