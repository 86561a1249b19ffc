"""What prepared clips record of themselves: `prepared.json`, and a record in each chunk's footer."""

import json
import shlex
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from torch import Tensor

from twinops.errors import UsageError
from twinops.models.weights import reading_safetensors
from twinops.train.checkpoint.storage import read_record, write_record
from twinops.train.video.fingerprints import digest

MANIFEST, NEGATIVE = "prepared.json", "negative_prompt.safetensors"
VERSION = 2
FINGERPRINT_PREFIX = f"v{VERSION}-"
VERSION_1_KEY = b"twinops.sources"  # in a chunk's footer

_KEY = b"twinops.chunk"
_ENTRIES = {"format_version": int, "settings": dict, "encoders": str, "complete": bool, "skipped": list}
_ADDED_IN_2: dict[str, Any] = {
    "source": "",  # the --data that it was made from
    "made_by": {},  # a fingerprint of each encoder
    "chunks": {},  # a checksum of each chunk's record
    "samples": {},  # each sample's source, in the order in which they are read
    "negative": 0,  # a CRC-32 of its file
}


class Damaged(UsageError):
    """Prepared clips are not as they were written. `prepare` mends them."""


class Sample(NamedTuple):
    source: str  # a hash of the clip's file and its caption
    checksum: int
    size: str  # "" for text alone
    is_cut: bool  # whether the caption fills a text encoder


@dataclass(frozen=True)
class Chunk:
    settings: Mapping[str, Any]
    made_by: Mapping[str, str]
    samples: Mapping[str, Sample]  # by id, in the rows' order

    @classmethod
    def from_footer(cls, path: Path, metadata: Mapping[bytes, bytes]) -> "Chunk | None":
        """Return the record in a parquet file's metadata. FastVideo's files and those of version 1 have none."""
        if _KEY not in metadata:
            return None
        try:
            settings, made_by, samples = json.loads(metadata[_KEY])
            return cls(dict(settings), dict(made_by), {name: Sample(*facts) for name, facts in samples})
        except (ValueError, TypeError) as error:
            raise UsageError(f"{path} has a damaged footer") from error

    def to_footer(self) -> dict[str, str]:
        return {_KEY.decode(): json.dumps([self.settings, self.made_by, list(self.samples.items())], sort_keys=True)}

    @property
    def checksum(self) -> str:
        return digest(self.to_footer())[:32]


def read_manifest(folder: Path) -> dict[str, Any] | None:
    if not (folder / MANIFEST).is_file():
        return None
    entries = _ENTRIES | {key: type(default) for key, default in _ADDED_IN_2.items()}
    return read_record(folder / MANIFEST, entries, _ADDED_IN_2 | {"skipped": []}, VERSION)


def write_manifest(folder: Path, manifest: Mapping[str, Any]) -> None:
    write_record(folder / MANIFEST, {**manifest, "format_version": VERSION})


def data_fingerprint(settings: Mapping[str, Any], made_by: Mapping[str, str], sources: Mapping[str, str]) -> str:
    """Hash what samples are made from, and not their latents, since encoding again may round differently."""
    return f"{FINGERPRINT_PREFIX}{digest([settings, made_by, list(sources.items())])}"


def prepare_command(manifest: Mapping[str, Any] | None, out: Path | None = None) -> str:
    """Return the words for preparing a manifest's clips again, into `out` or else a new folder."""
    source = shlex.quote(manifest["source"]) if manifest and manifest["source"] else "CLIPS"
    return f"`twinops prepare PRESET --data {source} --out {shlex.quote(str(out or 'NEW_FOLDER'))}`"


@contextmanager
def mendable(folder: Path) -> Iterator[None]:
    """Add the command that mends `folder` to an error about its files, if `prepare` can."""
    try:
        yield
    except UsageError as error:
        if (manifest := read_manifest(folder)) is None:
            raise
        if manifest["format_version"] < VERSION:
            raise UsageError(f"{error}. To mend it, run {prepare_command(manifest)}") from error
        command = prepare_command(manifest, folder)
        raise Damaged(f"{error}. To mend it, run {command} again, with the same preset and settings") from error


def negative_checksum(folder: Path) -> int | None:
    return zlib.crc32((folder / NEGATIVE).read_bytes()) if (folder / NEGATIVE).is_file() else None


def stored_negative(folder: Path, prompt: str) -> dict[str, Tensor] | None:
    """Return the encoded negative prompt, if `prepare` stored this one."""
    if not (folder / NEGATIVE).is_file():
        return None
    with mendable(folder), reading_safetensors(folder / NEGATIVE):
        if (recorded := (read_manifest(folder) or {}).get("negative")) and recorded != negative_checksum(folder):
            raise UsageError(f"{folder / NEGATIVE} does not match its checksum")
        with safe_open(folder / NEGATIVE, "pt") as file:
            same = (file.metadata() or {}).get("prompt") == json.dumps(prompt)
            return {name: file.get_tensor(name) for name in file.keys()} if same else None  # noqa: SIM118
