"""The record of finished batches, by which a stopped `prepare` goes on. A folder that has one is unfinished.

Its first line says what is being prepared, and each later line is appended after a batch's ids. Nothing is flushed to
the disk on the way: every line has a checksum of itself and of its ids, and work is kept only as far as they hold.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from twinops.errors import UsageError
from twinops.files import LOCK, flush_to_disk, holding, require_unused, writing
from twinops.signals import exiting_cleanly
from twinops.terminal import say
from twinops.train.language.data.corpus import (
    JOURNAL,
    MANIFEST,
    manifest_checksum,
    parse_journal_line,
    prepare_command,
    shard_files,
)
from twinops.train.language.data.readers import READING_VERSION
from twinops.train.language.data.sources import SOURCES
from twinops.train.language.data.tokenizer import SETTINGS, TOKENIZER
from twinops.train.reporting.account import Account

FORMAT = "twinops-corpus-journal"
FORMAT_VERSION = 1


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
    def __init__(self, folder: Path, made_from: dict[str, Any], tokenizer: str) -> None:
        """Open the journal of `folder`, or begin one. `tokenizer` is a fingerprint."""
        self._folder, self._path = folder, folder / JOURNAL
        self._header: dict[str, Any] = {
            "format": FORMAT,
            "version": FORMAT_VERSION,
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
        if (found := parse_journal_line(line)) is None or found.get("format") != FORMAT:
            raise OtherWork(f"{self._path} is damaged: {again}")
        if (found["version"], found.get("reading")) != (FORMAT_VERSION, READING_VERSION):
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
