"""What prepared clips record of themselves: `prepared.json`, and a record in each chunk's footer."""

import json
import shlex
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from torch import Tensor

from twinops.errors import UsageError
from twinops.models.weights import reading_safetensors
from twinops.train.checkpoint.storage import read_record, write_record
from twinops.train.video.clips import Clip
from twinops.train.video.config import ClipConfig
from twinops.train.video.encoders import TINY
from twinops.train.video.fingerprints import digest
from twinops.train.video.table import FIRST_FRAME

MANIFEST, NEGATIVE = "prepared.json", "negative_prompt.safetensors"
VERSION = 2
FINGERPRINT_PREFIX = f"v{VERSION}-"
VERSION_1_KEY = b"twinops.sources"  # in a chunk's footer

# The keys of `data` that are among the settings only where they are set, with their defaults.
OPTIONAL_SETTINGS: dict[str, Any] = {"resolutions": [], "windows": 1, "trigger": ""}

_KEY = b"twinops.chunk"
_ENTRIES = {"format_version": int, "settings": dict, "encoders": str, "complete": bool, "skipped": list}
_LARGE_PRESETS = {"wan": "wan-1.3b", "wan-i2v": "wan-i2v-14b"}  # the others have their family's name
_ADDED_IN_2: dict[str, Any] = {
    "source": "",  # the --data that it was made from
    "source_format": "",  # its --format
    "captions": True,  # whether a clip needed one, as it does but for a VAE
    "left_out": [],  # the names of the clips that were tried, and could not be used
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
        except (ValueError, TypeError, RecursionError) as error:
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
    try:
        return read_record(folder / MANIFEST, entries, _ADDED_IN_2 | {"skipped": []}, VERSION)
    except UsageError as error:
        if f"{MANIFEST} is damaged" not in str(error):  # such as a newer format
            raise
        raise UsageError(f"{error}. To mend it, delete it and run the same `twinops prepare` again") from error


def lost_manifest(chunks: Sequence[Chunk | None]) -> dict[str, Any] | None:
    """Return the manifest that a stopped `prepare` would have written, if one call can have made all `chunks`."""
    if not (chunks and (first := chunks[0])):
        return None
    if not all(one and (one.settings, one.made_by) == (first.settings, first.made_by) for one in chunks):
        return None
    made = {"settings": first.settings, "made_by": first.made_by, "encoders": "a pipeline"}
    return _ADDED_IN_2 | made | {"format_version": VERSION, "complete": False}


def write_manifest(folder: Path, manifest: Mapping[str, Any]) -> None:
    write_record(folder / MANIFEST, {**manifest, "format_version": VERSION})


def optional_settings(data: ClipConfig) -> dict[str, Any]:
    given = {"resolutions": sorted(set(data.resolutions)), "windows": data.windows, "trigger": data.trigger.strip()}
    return {key: value for key, value in given.items() if value != OPTIONAL_SETTINGS[key]}


def source_of(clip: Clip) -> str:
    return digest([clip.caption, clip.content])[:16]


def data_fingerprint(settings: Mapping[str, Any], made_by: Mapping[str, str], sources: Mapping[str, str]) -> str:
    """Hash what samples are made from, and not their latents, since encoding again may round differently."""
    return f"{FINGERPRINT_PREFIX}{digest([settings, made_by, list(sources.items())])}"


def prepare_command(manifest: Mapping[str, Any], out: Path) -> str:
    """Return the command that prepares a manifest's clips into `out`, with its encoders and settings."""
    settings, place = manifest["settings"], manifest["encoders"]
    name = settings["family"] + "-i2v" * (FIRST_FRAME in settings["columns"])
    if place == TINY:
        words = [f"{name}-tiny" if manifest["captions"] else "vae-tiny"]
    else:  # the encoders decide all that is stored, so no transformer need be fetched
        words = [_LARGE_PRESETS.get(name, name), "--model", "none", "--encoders", place]
    (frames, height, width), *buckets = settings["sizes"]
    words += ["--data", manifest["source"] or "CLIPS", "--out", str(out)]
    words += ["--frames", frames, "--height", height, "--width", width, "--fps", settings["fps"]]
    words += ["--set", f"data.buckets={buckets}"] * bool(buckets) + ["--tile-vae"] * bool(settings.get("tile_vae"))
    words += ["--resolutions", ",".join(map(str, settings["resolutions"]))] if "resolutions" in settings else []
    words += [f"--{key}={settings[key]}" for key in ("windows", "trigger") if key in settings]
    words += ["--format", manifest["source_format"]] * bool(manifest["source_format"])
    return f"`twinops prepare {shlex.join(map(str, words))}`"


def new_folder(beside: Path) -> Path:
    return next(path for n in count(2) if not (path := Path(f"{beside.resolve()}-{n}")).exists())


@contextmanager
def mendable(folder: Path) -> Iterator[None]:
    """Add the command that mends `folder` to an error about its files, if `prepare` can."""
    try:
        yield
    except UsageError as error:
        if (manifest := read_manifest(folder)) is None:
            raise
        if manifest["format_version"] < VERSION and manifest["complete"]:
            raise UsageError(f"{error}. To mend it, run {prepare_command(manifest, new_folder(folder))}") from error
        raise Damaged(f"{error}. To mend it, run {prepare_command(manifest, folder)}") from error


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
