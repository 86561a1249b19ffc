"""Tokenise raw text into a prepared folder or the cache, holding only one batch of it at a time."""

import hashlib
import json
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from twinops.errors import UsageError
from twinops.files import PARTIAL, cache_folder, staged_folder
from twinops.train.language.data.corpus import (
    END_DTYPE,
    FORMAT,
    FORMAT_VERSION,
    MANIFEST,
    TOKEN_DTYPES,
    Corpus,
    is_prepared,
    shard_paths,
)
from twinops.train.language.data.readers import Piece, Source, find_sources, read_pieces, split_documents
from twinops.train.language.data.tokenizer import Tokenizer, open_tokenizer

SHARD_TOKENS = 2**30
BATCH_CHARS = 2**21
BATCH_PIECES = 4096

EncodeEach = Callable[[Iterable[list[str]]], Iterable[list[list[int]]]]


def prepare(raw: Path, out: Path, tokenizer: Tokenizer, *, encode_each: EncodeEach | None = None) -> Corpus:
    """Tokenise a file or a folder of text, JSON Lines and parquet into `out`, which must be new or empty.

    `encode_each` maps `tokenizer.encode_pieces` over batches, in order, and may share the work.
    """
    return write_corpus(read_sources(find_sources(raw)), out, tokenizer, origin=str(raw), encode_each=encode_each)


def read_sources(sources: list[Source]) -> Iterator[Piece]:
    """Yield the pieces of each source in turn, with a progress bar on a terminal."""
    console = Console(stderr=True)
    columns = ("tokenising", BarColumn(), DownloadColumn(), TimeRemainingColumn())
    try:
        sizes = [source.path.stat().st_size for source in sources]
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            task, done = progress.add_task("", total=sum(sizes)), 0
            for source, size in zip(sources, sizes, strict=True):
                with source.path.open("rb") as file:
                    shown = 0
                    for piece in read_pieces(source, file):
                        if (position := file.tell()) > shown:
                            progress.update(task, completed=done + (shown := position))
                        yield piece
                done += size
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error


def write_corpus(
    pieces: Iterable[Piece], out: Path, tokenizer: Tokenizer, *, origin: str, encode_each: EncodeEach | None = None
) -> Corpus:
    encode_each, waiting = encode_each or partial(map, tokenizer.encode_pieces), deque[list[Piece]]()

    def texts() -> Iterator[list[str]]:
        for batch in _batches(pieces):
            waiting.append(batch)
            yield [piece.text for piece in batch]

    with staged_folder(out, last=MANIFEST) as stage:
        writer = _ShardWriter(stage, tokenizer)
        for encoded in encode_each(texts()):
            writer.add(waiting.popleft(), encoded)
        if not writer.shards:
            raise UsageError(f"{origin} holds no text")
        tokenizer.save(stage)
        writer.write_manifest()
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

    def write_manifest(self) -> None:
        manifest = {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "dtype": self.dtype,
            "largest_id": self.largest_id,
            "fingerprint": hashlib.sha256(self.ids_hash.digest() + self.ends_hash.digest()).hexdigest(),
            "shards": self.shards,
        }
        (self.folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")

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
        for path, content in zip(shard_paths(self.folder, len(self.shards) - 1), contents, strict=True):
            with path.open("ab") as file:
                file.write(content)
        shard["tokens"] += len(ids)
        shard["documents"] += len(ends)


def open_corpus(data: Path | None, tokenizer: str | None = None) -> Corpus:
    """Open a prepared folder, or prepare raw text into the cache with `tokenizer` (bytes by default).

    With no `data`, the text is the topics of Python's built-in help, one document each.
    """
    try:
        if data is not None and is_prepared(data):
            return _open_prepared(data, tokenizer)
        if data is None:
            from pydoc_data.topics import topics

            texts = [topics[name] for name in sorted(topics)]
            return _cached(texts, split_documents(texts), open_tokenizer(tokenizer or "bytes"), "pydoc_data")
        sources, chosen = find_sources(data), open_tokenizer(tokenizer or "bytes")
        contents = [f"{source.kind} {_file_hash(source.path)}" for source in sources]
        return _cached(contents, read_sources(sources), chosen, str(data))
    except OSError as error:
        raise UsageError(f"cannot open {error.filename}: {error.strerror}") from error


def _open_prepared(folder: Path, tokenizer: str | None) -> Corpus:
    corpus = Corpus(folder)
    if tokenizer is not None and open_tokenizer(tokenizer).fingerprint != corpus.tokenizer.fingerprint:
        raise UsageError(
            f"{folder} was prepared with another tokenizer than {tokenizer}: "
            "leave the tokenizer unset, or prepare the raw text again"
        )
    return corpus


def _cached(contents: list[str], pieces: Iterable[Piece], tokenizer: Tokenizer, origin: str) -> Corpus:
    key = hashlib.sha256(json.dumps([FORMAT_VERSION, tokenizer.fingerprint, contents]).encode()).hexdigest()[:32]
    root = cache_folder() / "corpora"
    root.mkdir(parents=True, exist_ok=True)
    # Runs that start together wait for one of them to do the work.
    with FileLock(root / f"{key}.lock"):
        try:
            return Corpus(root / key)
        except UsageError:  # absent or damaged, and the raw text is at hand
            for stale in (root / key, *root.glob(f".{key}.*{PARTIAL}")):
                shutil.rmtree(stale, ignore_errors=True)
        return write_corpus(pieces, root / key, tokenizer, origin=origin)


def _file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
