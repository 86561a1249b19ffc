"""A prepared folder: `corpus.json`, the tokenizer, and shards of whole documents.

Shard n is three headerless little-endian files. `0000n.tokens` holds its ids, and `0000n.ends` holds, as int64, the
offset in the shard just past each document. Every document ends with the tokenizer's `eos_id`. `0000n.crc` holds the
CRC-32 of each block of the first and then of the second, and `corpus.json` holds that file's own. The first release
wrote no checksums, and reads a folder that has them.
"""

import hashlib
import json
import mmap
import os
import re
import shlex
import zlib
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from twinops.errors import UsageError
from twinops.files import read_text
from twinops.models.weights import read_json_object
from twinops.train.language.data.tokenizer import MAX_BYTES, SETTINGS, TOKENIZER, load_tokenizer

MANIFEST = "corpus.json"
JOURNAL = "corpus.journal"  # there until the folder is finished
FORMAT = "twinops-corpus"
FORMAT_VERSION = 1
TEXT_COLUMN = "text"
TOKEN_DTYPES: dict[str, np.dtype] = {"uint16": np.dtype("<u2"), "uint32": np.dtype("<u4")}
END_DTYPE = np.dtype("<i8")
CRC_DTYPE = np.dtype("<u4")

# Up to these sizes, all of a corpus is checked on opening. Without checksums, that is the only chance.
VERIFIED_BYTES, VERIFIED_BYTES_WITHOUT_CHECKSUMS = 2**27, 2**30

SHARD_TOKENS = 2**30
BLOCK_BYTES = 2**15  # to a checksum, and so the least that a row's check reads

_SHARD_FILE = re.compile(r"(\d{5,})\.(tokens|ends|crc)")


def shard_paths(folder: Path, shard: int) -> tuple[Path, Path]:
    return folder / f"{shard:05d}.tokens", folder / f"{shard:05d}.ends"


def checksums_path(folder: Path, shard: int) -> Path:
    return folder / f"{shard:05d}.crc"


def tokenizer_checksums(folder: Path) -> dict[str, int]:
    return {name: zlib.crc32(read_text(folder / name, MAX_BYTES).encode()) for name in (TOKENIZER, SETTINGS)}


def manifest_checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest | {"crc32": None}, sort_keys=True).encode())


def parse_journal_line(line: bytes) -> dict[str, Any] | None:
    """Return a line of a journal, or None if it does not match its checksum."""
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and record.get("crc32") == manifest_checksum(record) else None


def is_prepared(folder: Path) -> bool:
    """Return whether `folder` is a prepared corpus, even a damaged or unfinished one. A user's corpus.json is not."""
    if any(path.exists() for path in (*shard_paths(folder, 0), checksums_path(folder, 0), folder / JOURNAL)):
        return True
    if not (folder / MANIFEST).is_file():
        return False
    with (folder / MANIFEST).open("rb") as file:
        return f'"format": "{FORMAT}"'.encode() in file.read(64)


def prepare_command(made_from: dict[str, Any], folder: Path) -> str:
    words = ["twinops", "prepare"]
    for key, default in {"data": None, "format": None, "text_column": TEXT_COLUMN, "tokenizer": None}.items():
        if (value := made_from.get(key, default)) != default:
            words += [f"--{key.replace('_', '-')}", str(value)]
    return shlex.join([*words, "--out", str(folder)])


def require_finished(folder: Path) -> None:
    try:
        with (folder / JOURNAL).open("rb") as file:
            made_from = (parse_journal_line(file.readline()) or {}).get("made_from")
    except (FileNotFoundError, NotADirectoryError):
        return
    command = prepare_command(made_from, folder) if made_from else "the command that began it"
    raise UsageError(f"{folder} is only partly prepared: wait for prepare to end, or if it has stopped, run {command}")


class Corpus:
    """One stream of token ids with document boundaries, mapped from a prepared folder and checked as it is read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest: dict[str, Any] = {}
        require_finished(folder)
        with self._naming_the_mend():
            manifest = read_json_object(folder / MANIFEST)
        _require_known_format(manifest, folder / MANIFEST)
        self.has_checksums = "crc32" in manifest or "block_bytes" in manifest
        with self._naming_the_mend():
            _require_sound(manifest, folder / MANIFEST)
            if is_intact := manifest.get("crc32") == manifest_checksum(manifest):
                self.manifest = manifest  # from here on, a refusal can say what made the corpus
            self._shards = [_Shard(folder, number, manifest) for number in range(len(manifest["shards"]))]
            if self.has_checksums and not is_intact:
                raise UsageError(f"{folder / MANIFEST} is damaged: it does not match its checksum")
            for name, found in tokenizer_checksums(folder).items() if self.has_checksums else ():
                if found != manifest["files"][name]:
                    raise UsageError(f"{folder / name} is damaged or was replaced: it does not match its checksum")
        self.manifest, self.tokenizer = manifest, load_tokenizer(folder)
        self.fingerprint: str = manifest["fingerprint"]
        self.documents: int = sum(shard["documents"] for shard in manifest["shards"])
        self._largest_id: int = manifest["largest_id"]
        self._starts = [0, *accumulate(shard["tokens"] for shard in manifest["shards"])]
        self.tokens: int = self._starts[-1]

        self.is_verified = False
        size = sum(shard.tokens.nbytes + shard.ends.nbytes for shard in self._shards)
        if size <= (VERIFIED_BYTES if self.has_checksums else VERIFIED_BYTES_WITHOUT_CHECKSUMS):
            self._verify()
        with self._naming_the_mend():
            fits = self.has_checksums or self._shards[0].tokens[-1] == self.tokenizer.eos_id
            if self._largest_id >= self.tokenizer.vocab_size or not fits:
                raise UsageError(f"{folder}: the ids were not made by the tokenizer in the folder")

    def require_vocabulary(self, vocab_size: int) -> None:
        if self._largest_id >= vocab_size:
            raise UsageError(
                f"the data has token id {self._largest_id}, beyond the model's vocabulary of {vocab_size}: "
                f"set vocab_size to at least {self.tokenizer.vocab_size}, or prepare it with the model's tokenizer"
            )

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids from `start` up to `stop`, and for each whether it is the last of its document."""
        if not 0 <= start <= stop <= self.tokens:
            raise IndexError(f"tokens {start} to {stop} are outside a corpus of {self.tokens}")
        ids, is_last = np.empty(stop - start, np.int64), np.zeros(stop - start, bool)
        at = start
        with self._naming_the_mend():
            while at < stop:
                number = bisect_right(self._starts, at) - 1
                shard, base = self._shards[number], self._starts[number]
                low, high = at - base, min(stop - base, len(shard.tokens))
                tokens, ends = shard.read(low, high)
                if (largest := tokens.max()) > self._largest_id:
                    path = shard.paths[0]
                    raise UsageError(f"{path} is damaged: it has id {largest}, and none was above {self._largest_id}")
                ids[at - start : base + high - start] = tokens
                is_last[ends + base - start - 1] = True
                at = base + high
        return ids, is_last

    def _verify(self) -> None:
        """Check all of the corpus against its checksums, or without them against its fingerprint."""
        if self.is_verified:
            return
        ids_hash, ends_hash = hashlib.sha256(), hashlib.sha256()
        with self._naming_the_mend():
            for shard, base in zip(self._shards, self._starts, strict=False):
                shard.read(0, len(shard.tokens))
                if not self.has_checksums:
                    ids_hash.update(shard.tokens.data)
                    ends_hash.update((shard.ends + base).astype(END_DTYPE).data)
            if not self.has_checksums and fingerprint_of(ids_hash, ends_hash) != self.fingerprint:
                files = " or ".join(map(str, self._shards[0].paths)) if len(self._shards) == 1 else self.folder
                raise UsageError(f"{files} is damaged: the corpus does not match its fingerprint")
        self.is_verified = True

    @property
    def _mend(self) -> str:
        """Advice on how to prepare the corpus again. The same text gives the same fingerprint, so its runs resume."""
        made_from = self.manifest.get("made_from") or {"data": "TEXT", "tokenizer": "TOKENIZER"}
        if made_from.get("cached"):
            return "it is in the cache, and the same command prepares it again"
        return f"move the folder away, and make it again: {prepare_command(made_from, self.folder)}"

    @contextmanager
    def _naming_the_mend(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise UsageError(f"{error}; {self._mend}") from error


def fingerprint_of(ids_hash: Any, ends_hash: Any) -> str:
    """Return a corpus's fingerprint, from the SHA-256 of its ids and that of its documents' ends among them."""
    return hashlib.sha256(ids_hash.digest() + ends_hash.digest()).hexdigest()


class _Shard:
    def __init__(self, folder: Path, number: int, manifest: dict[str, Any]) -> None:
        record, dtype = manifest["shards"][number], TOKEN_DTYPES[manifest["dtype"]]
        self.paths, self._checksums_path = shard_paths(folder, number), checksums_path(folder, number)
        self._maps = _map(self.paths[0], dtype, record["tokens"]), _map(self.paths[1], END_DTYPE, record["documents"])
        self.tokens, self.ends = np.frombuffer(self._maps[0], dtype), np.frombuffer(self._maps[1], END_DTYPE)
        self._block, self._crc = manifest.get("block_bytes"), record.get("crc32")
        if self._block:
            self._blocks = [-(-len(mapped) // self._block) for mapped in self._maps]
            _map(self._checksums_path, CRC_DTYPE, sum(self._blocks)).close()
        elif self.ends[0] <= 0 or self.ends[-1] != len(self.tokens) or (self.ends[1:] <= self.ends[:-1]).any():
            raise UsageError(
                f"{self.paths[1]} is damaged: its offsets must rise to the shard's {len(self.tokens)} tokens"
            )

    def read(self, low: int, high: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids from `low` up to `high`, and the ends of documents among them."""
        for path, mapped in zip(self.paths, self._maps, strict=True):
            if mapped.size() < len(mapped):  # to touch a page that is gone would kill the process
                raise UsageError(f"{path} was cut short while it was in use")
        first, past = np.searchsorted(self.ends, [low, high], side="right").tolist()
        if self._block:
            self._check(0, low * self.tokens.itemsize, high * self.tokens.itemsize, self._block)
            # With the offset on either side, which shows that no damage elsewhere has misled the search.
            self._check(1, max(first - 1, 0) * END_DTYPE.itemsize, (past + 1) * END_DTYPE.itemsize, self._block)
        return self.tokens[low:high], self.ends[first:past]

    def _check(self, file: int, start: int, stop: int, size: int) -> None:
        mapped, checksums = self._maps[file], self._checksums[file]
        for block in range(start // size, min(-(-stop // size), len(checksums))):
            low, high = block * size, min((block + 1) * size, len(mapped))
            if zlib.crc32(mapped[low:high]) != checksums[block]:
                raise UsageError(
                    f"{self.paths[file]} is damaged: bytes {low:,} to {high:,} do not match their checksum"
                )

    @cached_property
    def _checksums(self) -> list[np.ndarray]:
        with _map(self._checksums_path, CRC_DTYPE, sum(self._blocks)) as mapped:
            content = mapped.read()
        if zlib.crc32(content) != self._crc:
            raise UsageError(f"{self._checksums_path} is damaged: it does not match its checksum")
        return np.split(np.frombuffer(content, CRC_DTYPE), self._blocks[:1])


def _map(path: Path, dtype: np.dtype, count: int) -> mmap.mmap:
    try:
        if (size := path.stat().st_size) != count * dtype.itemsize:
            raise UsageError(f"{path} has {size} bytes, but {count} {dtype.name} values take {count * dtype.itemsize}")
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error


def _require_known_format(manifest: dict[str, Any], path: Path) -> None:
    if manifest.get("format") != FORMAT:
        raise UsageError(f"{path} was not written by twinops prepare")
    if (version := manifest.get("version")) != FORMAT_VERSION:
        raise UsageError(f"{path} has format {version!r}, and this release reads {FORMAT_VERSION}: upgrade twinops")


def _require_sound(manifest: dict[str, Any], path: Path) -> None:
    if str(manifest.get("dtype")) not in TOKEN_DTYPES:
        raise UsageError(f"{path}: dtype must be {' or '.join(TOKEN_DTYPES)}, got {manifest.get('dtype')!r}")
    try:
        counts = [shard[key] for shard in manifest["shards"] for key in ("tokens", "documents")]
        sound = bool(counts) and all(type(n) is int and n > 0 for n in (*counts, manifest.get("block_bytes", 1)))
        sound = sound and type(manifest["largest_id"]) is int and type(manifest["fingerprint"]) is str
    except (KeyError, TypeError):
        sound = False
    if not sound:
        raise UsageError(f"{path} is damaged: its shards, largest_id or fingerprint are missing or invalid")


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
