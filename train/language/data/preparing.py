"""Tokenise raw text into a prepared folder, a few batches at a time, and go on after a stop."""

import json
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from twinops.errors import UsageError
from twinops.terminal import say
from twinops.train.language.data.corpus import (
    MANIFEST,
    TEXT_COLUMN,
    Corpus,
    Extent,
    ShardWriter,
    manifest_checksum,
    tokenizer_checksums,
)
from twinops.train.language.data.encoding import Encoded, Oddities, encode_on_all_cores
from twinops.train.language.data.journal import Journal, Notes, journaled_folder
from twinops.train.language.data.readers import Document, DocumentReader, TextPiece, split_document
from twinops.train.language.data.sources import SOURCES, SourceFile, find_sources, write_sources
from twinops.train.language.data.tokenizer import StoredTokenizer, Tokenizer, load_tokenizer
from twinops.train.reporting.account import Account

BATCH_CHARS = 2**19
BATCH_PIECES = 4096

EncodeEach = Callable[[Iterable[list[str]]], Iterable[list[list[int]] | Encoded]]


@dataclass
class RawText:
    """The text to prepare, and the account of its files."""

    sources: list[SourceFile]
    made_from: dict[str, Any]  # `data`, and what else `prepare` would need to be told
    split: Callable[[Document, Tokenizer], Iterator[TextPiece]] = split_document
    built_in: Iterable[Document] = ()
    account: Account = field(default_factory=Account)


def prepare(
    raw: Path,
    out: Path,
    tokenizer: Tokenizer,
    *,
    encode_each: EncodeEach | None = None,
    format: str | None = None,
    text_column: str = TEXT_COLUMN,
) -> Corpus:
    """Tokenise a file or a folder into `out`, and say what became of each input.

    `out` must be new or empty, or hold what the same call had done when it was stopped. `encode_each` maps
    `tokenizer.encode_pieces` over batches, in order, and may share the work; without it, all cores do. `format` is
    "text", "jsonl", "parquet" or "arrow", for files whose names do not say. `text_column` is the key or column of a
    record's text.
    """
    account = Account()
    made_from = {"data": str(raw.absolute()), "format": format, "text_column": text_column}
    text = RawText(find_sources(raw, format, account, out), made_from, account=account)
    corpus = write_corpus(text, out, tokenizer, encode_each)
    for line in corpus.manifest["account"]:
        say(line)
    return corpus


def write_corpus(text: RawText, out: Path, tokenizer: Tokenizer, encode_each: EncodeEach | None = None) -> Corpus:
    made_from = text.made_from | {"tokenizer": getattr(tokenizer, "name", "TOKENIZER")}
    with journaled_folder(out, made_from, tokenizer.fingerprint) as journal:
        work = _Preparation(text, out, tokenizer, journal)
        work.resume()
        work.run(encode_each or partial(encode_on_all_cores, tokenizer))
        work.finish(made_from)
    return Corpus(out)


class _Batch(NamedTuple):
    pieces: list[TextPiece]
    reading: dict[str, Any]  # for the journal: how far the reader has come with it, and what it noted
    is_last: bool


class _Reading:
    """Reads the text in batches, from its start or from the end of the batches that it is told to skip."""

    def __init__(self, text: RawText, tokenizer: Tokenizer) -> None:
        self._text, self._tokenizer, self._notes = text, tokenizer, Notes()
        self._reader = DocumentReader(self._notes, text.made_from.get("text_column", TEXT_COLUMN))
        self._sources = self._pieces = 0  # how many sources are begun, and how many pieces the last of them has given

    def first_change(self, reading: dict[str, Any]) -> str | None:
        """Return the name of a source that the next batch of a journal began, and that is no longer in its place."""
        for number, then in enumerate(reading["sources"], self._sources):
            if number >= len(self._text.sources) or _identity(self._text.sources[number]) != then:
                return then[0]
        return None

    def skip(self, reading: dict[str, Any]) -> None:
        self._sources += len(reading["sources"])
        self._pieces = reading["pieces"]
        self._reader.other_fields |= dict.fromkeys(reading["fields"])

    def batches(self) -> Generator[_Batch, None, None]:
        sources, fields = self._sources, len(self._reader.other_fields)

        def batch(pieces: list[TextPiece], is_last: bool) -> _Batch:
            nonlocal sources, fields
            if self._sources:  # or else ids of a file's new text would be entered under the hash of its old
                self._text.sources[self._sources - 1].require_unchanged()
            reading = {
                "sources": [_identity(source) for source in self._text.sources[sources : self._sources]],
                "pieces": self._pieces,
                "fields": list(self._reader.other_fields)[fields:],
                "notes": self._notes.take(),
            }
            sources, fields = self._sources, len(self._reader.other_fields)
            return _Batch(pieces, reading, is_last)

        held, chars = [], 0
        with closing(self._read()) as pieces:
            for piece in pieces:
                held.append(piece)
                chars += len(piece.text)
                if chars >= BATCH_CHARS or len(held) >= BATCH_PIECES:
                    yield batch(held, is_last=False)
                    held, chars = [], 0
        yield batch(held, is_last=True)

    def _read(self) -> Generator[TextPiece, None, None]:
        """Yield the pieces of each source in turn, with a progress bar on a terminal."""
        yield from self._split(self._text.built_in)
        sources, first, console = self._text.sources, max(self._sources - 1, 0), Console(stderr=True)
        seen, done = {source.sha256 for source in sources[:first]}, sum(source.size for source in sources[:first])
        columns = ("tokenising", BarColumn(), DownloadColumn(), TimeRemainingColumn())
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task("", total=sum(source.size for source in sources), completed=done)
            for number, source in enumerate(sources[first:], first + 1):
                if source.size and source.sha256 in seen:
                    self._notes.noticed("file", "with the same content as an earlier one", source.name)
                seen.add(source.sha256)
                with source.opened(partial(progress.advance, task)) as file:
                    pieces = self._split(self._reader.read(source, file))
                    if number == self._sources:  # compressed text has no way into its middle but to read up to there
                        deque(islice(pieces, self._pieces), maxlen=0)
                        self._notes.take()
                    else:
                        self._sources, self._pieces = number, 0
                    for piece in pieces:
                        self._pieces += 1
                        yield piece
                progress.update(task, completed=(done := done + source.size))

    def _split(self, documents: Iterable[Document]) -> Iterator[TextPiece]:
        for document in documents:
            is_blank = True
            for piece in self._text.split(document, self._tokenizer):
                is_blank = False
                yield piece
            if is_blank:
                self._notes.skipped("document", "blank", document.where)


def _identity(source: SourceFile) -> list[str]:
    return [source.name, source.format, source.sha256]


class _Preparation:
    def __init__(self, text: RawText, out: Path, tokenizer: Tokenizer, journal: Journal) -> None:
        self._text, self._out, self._tokenizer, self._journal = text, out, tokenizer, journal
        tokenizer.save(out)
        self._reading, self._writer = _Reading(text, tokenizer), ShardWriter(out, tokenizer.vocab_size)
        self._oddities = Oddities(tokenizer if isinstance(tokenizer, StoredTokenizer) else load_tokenizer(out))
        # Apart, so that the order of their lines does not depend on where batches end.
        self._of_reading, self._of_ids = Notes(), Notes()

    def resume(self) -> None:
        """Keep the journal's batches, as far as their sources are the same and their ids are whole."""
        cause = None
        for done in self._journal.batches():
            if done is not None and (name := self._reading.first_change(done)):
                self._journal.require_same_place()
                cause = f"the files have changed from {name} on"
            elif done is None or not self._writer.keep([Extent(*extent) for extent in done["extents"]]):
                cause = f"some of the unfinished work in {self._out} is damaged"
            else:
                self._reading.skip(done)
                self._oddities.in_document = dict(done["in_document"])
                self._note(done)
                continue
            say(f"note: {cause}, so that part is prepared again")
            break
        self._journal.cut()
        self._writer.drop_the_rest()
        if self._writer.tokens:
            say(f"going on after the {self._writer.tokens:,} tokens that {self._out} holds")

    def run(self, encode_each: EncodeEach) -> None:
        waiting = deque[_Batch]()
        trailing: list[list[Any]] = []  # notes on what follows the last piece

        def texts(batches: Iterable[_Batch]) -> Iterator[list[str]]:
            for batch in batches:
                if batch.pieces:
                    waiting.append(batch)
                    yield [piece.context + piece.text for piece in batch.pieces]
                else:
                    trailing.extend(batch.reading["notes"])

        with ExitStack() as held:
            results = encode_each(texts(held.enter_context(closing(self._reading.batches()))))
            if isinstance(results, Generator):
                held.callback(results.close)  # which ends its threads
            for encoded in results:
                self._write(waiting.popleft(), encoded if isinstance(encoded, Encoded) else Encoded.of(encoded))
        if waiting:
            raise UsageError("encode_each gave fewer batches than it took")
        self._of_reading.extend(trailing)

    def finish(self, made_from: dict[str, Any]) -> None:
        account = [*self._text.account.lines(), *self._of_reading.lines(), *self._of_ids.lines()]
        account.sort(key=lambda line: line.startswith("note:"))
        if not self._writer.tokens:
            raise UsageError("; ".join([f"{made_from['data']} holds no text", *account]))
        manifest = self._writer.finish() | {
            "files": tokenizer_checksums(self._out) | {SOURCES: write_sources(self._out, self._text.sources)},
            "made_from": made_from,
            "account": account,
        }
        manifest["crc32"] = manifest_checksum(manifest)
        (self._out / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")

    def _write(self, batch: _Batch, encoded: Encoded) -> None:
        encoded, notes = _without_context(batch.pieces, encoded), Notes()
        self._oddities.look_at(batch.pieces, encoded, notes)
        extents = self._writer.add(*_with_marks(batch.pieces, encoded, self._tokenizer, self._writer.in_document))
        in_document = list(self._oddities.in_document.items())
        done = batch.reading | {"extents": extents, "oddities": notes.take(), "in_document": in_document}
        self._note(done)
        # The last batch has read past its last piece, which is no place to go on from.
        if done["pieces"] and not batch.is_last:
            self._journal.append(done)

    def _note(self, done: dict[str, Any]) -> None:
        self._of_reading.extend(done["notes"])
        self._of_ids.extend(done["oddities"])


def _without_context(pieces: Sequence[TextPiece], encoded: Encoded) -> Encoded:
    ids, lengths = encoded
    if len(lengths) != len(pieces):
        raise UsageError(f"the tokenizer gave {len(lengths)} lists of ids for {len(pieces)} texts")
    if not (context := np.minimum([piece.context_ids for piece in pieces], lengths)).any():
        return encoded
    runs = np.stack([context, lengths - context], axis=1).ravel()
    return Encoded(ids[np.repeat(np.tile([False, True], len(pieces)), runs)], lengths - context)


def _with_marks(
    pieces: Sequence[TextPiece], encoded: Encoded, tokenizer: Tokenizer, in_document: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids with each document's start and end tokens, and the offset just past each end."""
    is_end, stops = np.array([piece.ends_document for piece in pieces]), np.cumsum(encoded.lengths)
    ids = np.insert(encoded.ids, stops[is_end], tokenizer.eos_id)
    stops += np.cumsum(is_end)
    if tokenizer.bos_id is not None:
        is_start = np.append(not in_document, is_end[:-1])
        ids = np.insert(ids, np.append(0, stops[:-1])[is_start], tokenizer.bos_id)
        stops += np.cumsum(is_start)
    return ids, stops[is_end]
