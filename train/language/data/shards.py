"""Write a stream of ids into shards, with its checksums and its fingerprint."""

import hashlib
import os
import re
import zlib
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from twinops.errors import UsageError
from twinops.train.language.data.corpus import (
    CRC_DTYPE,
    END_DTYPE,
    FORMAT,
    FORMAT_VERSION,
    TOKEN_DTYPES,
    checksums_path,
    fingerprint_of,
    shard_paths,
)

SHARD_TOKENS = 2**30
BLOCK_BYTES = 2**15  # to a checksum, and so the least that a row's check reads

_SHARD_FILE = re.compile(r"(\d{5,})\.(tokens|ends|crc)")


class Extent(NamedTuple):
    """What was appended to one shard at one time."""

    shard: int
    tokens: int
    documents: int
    crc32: int  # of its bytes in `.tokens`, and then those in `.ends`


class ShardWriter:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._folder, self._vocab_size = folder, vocab_size
        self._dtype = "uint16" if vocab_size <= 2**16 else "uint32"
        self._shards: list[dict[str, int]] = []
        self._checksums = _BlockChecksums(), _BlockChecksums()  # of the last shard's two files
        self._largest_id = 0
        self._ids_hash, self._ends_hash = hashlib.sha256(), hashlib.sha256()
        self.tokens = 0
        self.in_document = False

    def add(self, ids: np.ndarray, ends: np.ndarray) -> list[Extent]:
        """Append ids. `ends` are the offsets among them just past each document."""
        if len(ids) and ids.max() >= self._vocab_size:
            raise UsageError(f"the tokenizer gave an id outside its own vocabulary of {self._vocab_size}")
        extents = []
        while len(ids):
            shard, held = len(self._shards) - 1, self._shards[-1]["tokens"] if self._shards else 0
            if not self._shards or (held >= SHARD_TOKENS and not self.in_document):
                shard, held = shard + 1, 0
            documents = min(int(np.searchsorted(ends, SHARD_TOKENS - held)) + 1, len(ends))  # up to one that fills it
            fills = documents > 0 and held + ends[documents - 1] >= SHARD_TOKENS
            tokens = int(ends[documents - 1]) if fills else len(ids)
            contents = (
                ids[:tokens].astype(TOKEN_DTYPES[self._dtype]).tobytes(),
                (ends[:documents] + held).astype(END_DTYPE).tobytes(),
            )
            for path, content in zip(shard_paths(self._folder, shard), contents, strict=True):
                with path.open("ab") as file:
                    file.write(content)
            self._count(shard, *contents)
            extents.append(Extent(shard, tokens, documents, _crc32(*contents)))
            ids, ends = ids[tokens:], ends[documents:] - tokens
        return extents

    def keep(self, extents: list[Extent]) -> bool:
        """Take as written what an earlier process appended next. If the files differ, take none and return False."""
        found = []
        for extent in extents:
            is_last = extent.shard == len(self._shards) - 1
            starts = self._sizes(**self._shards[-1]) if is_last else (0, 0)
            places = zip(shard_paths(self._folder, extent.shard), starts, self._sizes(*extent[1:3]), strict=True)
            found.append([_read(*place) for place in places])
            if _crc32(*found[-1]) != extent.crc32:
                return False
        for extent, contents in zip(extents, found, strict=True):
            self._count(extent.shard, *contents)
        return True

    def drop_the_rest(self) -> None:
        """Remove whatever the folder's shards hold beyond what was added or kept."""
        for number, path in shard_files(self._folder):
            if number >= len(self._shards):
                path.unlink()
        if self._shards:
            paths = shard_paths(self._folder, len(self._shards) - 1)
            for path, size in zip(paths, self._sizes(**self._shards[-1]), strict=True):
                path.touch()
                os.truncate(path, size)

    def finish(self) -> dict[str, Any]:
        """Complete the last shard, and return what corpus.json says of the ids."""
        self._close_shard()
        return {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "dtype": self._dtype,
            "largest_id": self._largest_id,
            "fingerprint": fingerprint_of(self._ids_hash, self._ends_hash),
            "block_bytes": BLOCK_BYTES,
            "shards": self._shards,
        }

    def _sizes(self, tokens: int, documents: int) -> tuple[int, int]:
        return tokens * TOKEN_DTYPES[self._dtype].itemsize, documents * END_DTYPE.itemsize

    def _count(self, number: int, tokens: bytes, ends: bytes) -> None:
        """Enter in the counts, checksums and hashes what a shard's two files have gained."""
        if number == len(self._shards):
            self._close_shard()
            self._shards.append({"tokens": 0, "documents": 0})
        shard = self._shards[-1]
        ids, offsets = np.frombuffer(tokens, TOKEN_DTYPES[self._dtype]), np.frombuffer(ends, END_DTYPE)
        self._largest_id = max(self._largest_id, int(ids.max()))
        self._ids_hash.update(tokens)
        # Offsets in the whole corpus, so that the fingerprint does not depend on where shards end.
        self._ends_hash.update((offsets + (self.tokens - shard["tokens"])).astype(END_DTYPE).tobytes())
        for checksums, content in zip(self._checksums, (tokens, ends), strict=True):
            checksums.update(content)
        self.tokens += len(ids)
        shard["tokens"] += len(ids)
        shard["documents"] += len(offsets)
        self.in_document = not len(offsets) or int(offsets[-1]) != shard["tokens"]

    def _close_shard(self) -> None:
        if self._shards:
            content = np.array(self._checksums[0].values + self._checksums[1].values, CRC_DTYPE).tobytes()
            checksums_path(self._folder, len(self._shards) - 1).write_bytes(content)
            self._shards[-1]["crc32"] = zlib.crc32(content)
            self._checksums = _BlockChecksums(), _BlockChecksums()


def shard_files(folder: Path) -> Iterator[tuple[int, Path]]:
    for path in list(folder.iterdir()):
        if match := _SHARD_FILE.fullmatch(path.name):
            yield int(match[1]), path


def _crc32(tokens: bytes, ends: bytes) -> int:
    return zlib.crc32(ends, zlib.crc32(tokens))


def _read(path: Path, start: int, size: int) -> bytes:
    if not path.exists():
        return b""
    with path.open("rb") as file:
        file.seek(start)
        return file.read(size)


class _BlockChecksums:
    """The CRC-32 of each block of a file, taken from what is meant to be written and not from the disk."""

    def __init__(self) -> None:
        self.values = array("I")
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
