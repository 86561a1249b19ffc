"""Tokenise raw text into a prepared folder, a few batches at a time, and go on after a stop."""

import json
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from twinops.errors import UsageError
from twinops.files import LOCK, flush_to_disk, holding, require_unused, writing
from twinops.signals import exiting_cleanly
from twinops.terminal import say
from twinops.train.language.data.corpus import (
    JOURNAL,
    MANIFEST,
    TEXT_COLUMN,
    Corpus,
    Extent,
    ShardWriter,
    manifest_checksum,
    parse_journal_line,
    prepare_command,
    shard_files,
    tokenizer_checksums,
)
from twinops.train.language.data.encoding import Encoded, Oddities, encode_on_all_cores
from twinops.train.language.data.readers import READING_VERSION, Document, DocumentReader, TextPiece, split_document
from twinops.train.language.data.sources import SOURCES, SourceFile, find_sources, write_sources
from twinops.train.language.data.tokenizer import SETTINGS, TOKENIZER, StoredTokenizer, Tokenizer, load_tokenizer
from twinops.train.reporting.account import Account

_JOURNAL_FORMAT = "twinops-corpus-journal"
_JOURNAL_VERSION = 1

BATCH_CHARS = 2**19
BATCH_PIECES = 4096

EncodeEach = Callable[[Iterable[list[str]]], Iterable[list[list[int]] | Encoded]]


class OtherWork(UsageError):
    """A folder holds unfinished work that this command cannot go on with."""


class Notes(Account):
    """An account that is stored a batch at a time."""

    def take(self) -> list[list[Any]]:
        """Return the entries as JSON, and forget them."""
        entries = [[*key, count, self._examples[key]] for key, count in self._counts.items()]
        self._counts.clear()
        self._examples.clear()
        return entries

    def extend(self, entries: list[list[Any]]) -> None:
        for verb, unit, detail, count, (*examples, last) in entries:
            for example in examples:
                self._add(verb, unit, detail, example, 1)
            self._add(verb, unit, detail, last, count - len(examples))


class Journal:
    """The record of finished batches, by which a stopped `prepare` goes on. A folder that has one is unfinished.

    Its first line says what is being prepared, and each later line is appended after a batch's ids. Nothing is flushed
    on the way: every line has a checksum of itself and of its ids, and work is kept only as far as they hold.
    """

    def __init__(self, folder: Path, made_from: dict[str, Any], tokenizer: str) -> None:
        """Open the journal of `folder`, or begin one. `tokenizer` is a fingerprint."""
        self._folder, self._path = folder, folder / JOURNAL
        self._header: dict[str, Any] = {
            "format": _JOURNAL_FORMAT,
            "version": _JOURNAL_VERSION,
            "reading": READING_VERSION,
            "tokenizer": tokenizer,
            "made_from": made_from,
        }
        if self.has_batches(folder):
            with self._path.open("rb") as file:
                self._header = self._checked(file.readline(), self._header)
        else:
            self._path.write_bytes(_line(self._header))
        self._is_elsewhere = self._header["made_from"]["data"] != made_from["data"]

    @staticmethod
    def has_batches(folder: Path) -> bool:
        if not (folder / JOURNAL).exists():
            return False
        with (folder / JOURNAL).open("rb") as file:
            return file.readline().endswith(b"\n") and file.readline().endswith(b"\n")

    def batches(self) -> Iterator[dict[str, Any] | None]:
        """Yield each line in turn, or None for a damaged one. `cut` keeps those that the caller has gone past."""
        with self._path.open("rb") as file:
            self._kept_bytes = len(file.readline())
            for line in file:
                if line.endswith(b"\n"):  # or else the stop came while it was written
                    yield parse_journal_line(line)
                    self._kept_bytes += len(line)

    def cut(self) -> None:
        os.truncate(self._path, self._kept_bytes)

    def append(self, batch: dict[str, Any]) -> None:
        with self._path.open("ab") as file:
            file.write(_line(batch))

    def require_same_place(self) -> None:
        """Raise if the work began on text in another place. With other files too, a wrong --data is likely."""
        if self._is_elsewhere:
            raise self._refusal(self._header, "from other text")

    def _checked(self, line: bytes, wanted: dict[str, Any]) -> dict[str, Any]:
        again = f"remove {self._folder} to start again"
        if (found := parse_journal_line(line)) is None or found.get("format") != _JOURNAL_FORMAT:
            raise OtherWork(f"{self._path} is damaged: {again}")
        if (found["version"], found.get("reading")) != (_JOURNAL_VERSION, READING_VERSION):
            raise OtherWork(f"{self._folder} was begun by another release of twinops: finish it with that, or {again}")
        if found["tokenizer"] != wanted["tokenizer"]:
            raise self._refusal(found, "with another tokenizer")
        if found["made_from"].get("text_column") != wanted["made_from"].get("text_column"):
            raise self._refusal(found, "from another column")
        return found

    def _refusal(self, header: dict[str, Any], how: str) -> OtherWork:
        return OtherWork(
            f"{self._folder} is partly prepared, {how}: remove it to start again, choose another --out, "
            f"or finish it: {prepare_command(header['made_from'], self._folder)}"
        )


@contextmanager
def journaled_folder(folder: Path, made_from: dict[str, Any], tokenizer: str) -> Iterator[Journal]:
    """Lock a new, empty or unfinished folder, and mark it as finished if the block succeeds.

    Otherwise it stays unfinished, or is left as it was found if no batch is done.
    """
    # A process that is killed at its very start leaves the lock alone.
    if not ((folder / JOURNAL).exists() or (folder.is_dir() and os.listdir(folder) == [LOCK])):
        require_unused(folder)
    with exiting_cleanly(), holding(folder, JOURNAL), writing(folder):
        if (folder / MANIFEST).exists() and not (folder / JOURNAL).exists():  # another process has just finished it
            require_unused(folder)
        try:
            yield Journal(folder, made_from, tokenizer)
            for path in (*_own_files(folder), folder):
                flush_to_disk(path)
        except BaseException as error:
            if not Journal.has_batches(folder):
                for path in (*_own_files(folder), folder / JOURNAL):
                    with suppress(OSError):
                        path.unlink()
            elif not isinstance(error, OtherWork):
                say(f"note: what is done is kept in {folder}, and the same command goes on from there", error=True)
            raise
        (folder / JOURNAL).unlink()


def _own_files(folder: Path) -> list[Path]:
    named = (folder / name for name in (MANIFEST, SOURCES, TOKENIZER, SETTINGS))
    return [*filter(Path.exists, named), *(path for _, path in shard_files(folder))]


def _line(record: dict[str, Any]) -> bytes:
    return json.dumps(record | {"crc32": manifest_checksum(record)}).encode() + b"\n"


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
        console.quiet = not console.is_terminal  # in older versions of rich a disabled bar still prints a blank line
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
