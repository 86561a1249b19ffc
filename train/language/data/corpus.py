"""A prepared folder: `corpus.json`, the tokenizer, and shards of whole documents.

Shard n is two headerless little-endian files. `0000n.tokens` holds its ids, and `0000n.ends` holds, as int64, the
offset in the shard just past each document. Every document ends with the tokenizer's `eos_id`.
"""

from bisect import bisect_right
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from twinops.errors import UsageError
from twinops.models.weights import read_json_object
from twinops.train.language.data.tokenizer import load_tokenizer

MANIFEST = "corpus.json"
FORMAT = "twinops-corpus"
FORMAT_VERSION = 1
TOKEN_DTYPES: dict[str, np.dtype] = {"uint16": np.dtype("<u2"), "uint32": np.dtype("<u4")}
END_DTYPE = np.dtype("<i8")


def shard_paths(folder: Path, shard: int) -> tuple[Path, Path]:
    return folder / f"{shard:05d}.tokens", folder / f"{shard:05d}.ends"


def is_prepared(folder: Path) -> bool:
    """Return whether `folder` is a prepared corpus, even a damaged one. A user's own corpus.json does not count."""
    if any(path.exists() for path in shard_paths(folder, 0)):
        return True
    if not (folder / MANIFEST).is_file():
        return False
    with (folder / MANIFEST).open("rb") as file:
        return f'"format": "{FORMAT}"'.encode() in file.read(64)


class Corpus:
    """One stream of token ids with document boundaries, mapped from a prepared folder."""

    def __init__(self, folder: Path) -> None:
        manifest = _read_manifest(folder / MANIFEST)
        self.folder = folder
        self.tokenizer = load_tokenizer(folder)
        self.fingerprint: str = manifest["fingerprint"]
        self.documents: int = sum(shard["documents"] for shard in manifest["shards"])
        self._largest_id: int = manifest["largest_id"]
        self._starts = [0, *accumulate(shard["tokens"] for shard in manifest["shards"])]
        self.tokens: int = self._starts[-1]
        self._shards = [
            _map_shard(folder, number, shard, TOKEN_DTYPES[manifest["dtype"]])
            for number, shard in enumerate(manifest["shards"])
        ]
        if self._largest_id >= self.tokenizer.vocab_size or self._shards[0][0][-1] != self.tokenizer.eos_id:
            raise UsageError(f"{folder}: the ids were not made by the tokenizer in the folder; prepare the data again")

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
        while at < stop:
            number = bisect_right(self._starts, at) - 1
            (tokens, ends), base = self._shards[number], self._starts[number]
            low, high = at - base, min(stop - base, len(tokens))
            if (largest := tokens[low:high].max()) > self._largest_id:
                path = shard_paths(self.folder, number)[0]
                raise UsageError(f"{path} is damaged: it has id {largest}, and none was above {self._largest_id}")
            ids[at - start : base + high - start] = tokens[low:high]
            first, past = np.searchsorted(ends, [low, high], side="right")
            is_last[ends[first:past] + base - start - 1] = True
            at = base + high
        return ids, is_last


def _read_manifest(path: Path) -> dict[str, Any]:
    manifest = read_json_object(path)
    if manifest.get("format") != FORMAT:
        raise UsageError(f"{path} was not written by twinops prepare")
    if (version := manifest.get("version")) != FORMAT_VERSION:
        raise UsageError(f"{path} has format {version!r}, and this release reads {FORMAT_VERSION}: upgrade twinops")
    if str(manifest.get("dtype")) not in TOKEN_DTYPES:
        raise UsageError(f"{path}: dtype must be {' or '.join(TOKEN_DTYPES)}, got {manifest.get('dtype')!r}")
    try:
        counts = [shard[key] for shard in manifest["shards"] for key in ("tokens", "documents")]
        sound = bool(counts) and all(type(count) is int and count > 0 for count in counts)
        sound = sound and type(manifest["largest_id"]) is int and type(manifest["fingerprint"]) is str
    except (KeyError, TypeError):
        sound = False
    if not sound:
        raise UsageError(f"{path} is damaged: its shards, largest_id or fingerprint are missing or invalid")
    return manifest


def _map_shard(folder: Path, number: int, shard: dict[str, int], dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    tokens_path, ends_path = shard_paths(folder, number)
    tokens, ends = _map(tokens_path, dtype, shard["tokens"]), _map(ends_path, END_DTYPE, shard["documents"])
    if ends[0] <= 0 or ends[-1] != len(tokens) or (ends[1:] <= ends[:-1]).any():
        raise UsageError(f"{ends_path} is damaged: its offsets must rise to the shard's {len(tokens)} tokens")
    return tokens, ends


def _map(path: Path, dtype: np.dtype, count: int) -> np.ndarray:
    try:
        if (size := path.stat().st_size) != count * dtype.itemsize:
            raise UsageError(f"{path} has {size} bytes, but {count} {dtype.name} values take {count * dtype.itemsize}")
        return np.asarray(np.memmap(path, dtype, mode="r"))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
