"""Recognise clips and encoders by their whole content, wherever they are kept."""

import hashlib
import json
import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock

from twinops.errors import UsageError
from twinops.extras import import_extra
from twinops.files import cache_folder, write_atomically
from twinops.models.hub import commits_of, is_hub_name, locate
from twinops.models.weights import read_json_object
from twinops.train.video.encoders import Encoders, PipelineEncoders
from twinops.train.video.table import FIRST_FRAME, IMAGE, LATENT, TEXT, TEXT_2

# The parts of a pipeline that make each column. The last of each has the weights.
_PARTS = {
    LATENT: ("vae",),
    FIRST_FRAME: ("vae",),
    TEXT: ("tokenizer", "text_encoder"),
    TEXT_2: ("tokenizer_2", "text_encoder_2"),
    IMAGE: ("image_processor", "feature_extractor", "image_encoder"),
}
_SMALL_FILES = ("*.json", "*.model", "*.txt", "*.jinja")
_WEIGHTS = re.compile(r"[^.]+\.safetensors")  # a variant, such as model.fp16.safetensors, is never loaded
_SAVED_BY = ("_name_or_path", "name_or_path", "_diffusers_version", "transformers_version")

_REMEMBERED_BYTES = 2**18  # a smaller file is read each time
_CLOCK_NS = 2 * 10**9  # a file system's timestamps may be this coarse


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def checksums(paths: Sequence[Path], reader: int = 0) -> list[str]:
    """Return each file's SHA-256, or "" if it cannot be read. Each `reader` of a share has a memo of its own.

    A large file is read again only if its inode, size or times have changed. No program can set its ctime back.
    """
    stamps = [_stamp(path) for path in paths]
    known: dict[str, str] = {}
    with ExitStack() as held:
        if any(stamps):
            memo = cache_folder() / "checksums" / f"{digest([os.path.realpath(paths[0].parent), reader])[:32]}.json"
            with suppress(OSError, ValueError, TypeError, RecursionError):  # the memo only saves time
                memo.parent.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(memo.with_suffix(".lock")))  # of ranks that start together, one reads
                known = dict(json.loads(memo.read_bytes()))
        pool = ThreadPoolExecutor(8)
        held.callback(pool.shutdown, cancel_futures=True)
        found = list(pool.map(lambda path, stamp: known.get(stamp) or _sha256(path), paths, stamps))
        if (now := {stamp: one for stamp, one in zip(stamps, found, strict=True) if stamp and one}) != known:
            with suppress(OSError):
                write_atomically(memo, json.dumps(now))
    return found


def _stamp(path: Path) -> str:
    """Return a stamp that changes with a file's content, or "" for a file too small or too new to remember."""
    with suppress(OSError):
        stat = path.stat()
        if stat.st_size >= _REMEMBERED_BYTES and time.time_ns() - stat.st_ctime_ns > _CLOCK_NS:
            return f"{path.name} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    return ""


def _sha256(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""


def parts_for(columns: Iterable[str]) -> list[str]:
    """Return the parts of a pipeline that may have a hand in `columns`."""
    return sorted({part for column in columns for part in _PARTS[column]})


def encoder_fingerprints(encoders: Encoders, parts: Sequence[str], *, fetch: bool = False) -> dict[str, str]:
    """Return a fingerprint of each part, or "" where its files are not at hand. With `fetch`, they must be.

    The hub lists the SHA-256 of weights, so they are not downloaded, and a local copy has the same fingerprint.
    """
    if not isinstance(encoders, PipelineEncoders):
        return dict.fromkeys(parts, encoders.place)
    parts = [part for part in parts if encoders.has(part)]
    listed = _hub_weights(encoders, parts) if is_hub_name(encoders.place) else {}
    found = {part: _part_fingerprint(encoders.folder / part, listed.get(part, {})) for part in parts}
    if fetch:
        found = {part: one or _part_fingerprint(encoders.fetch(part), {}) for part, one in found.items()}
        if missing := [part for part in parts if not found[part]]:
            raise UsageError(f"cannot load {encoders.folder / missing[0]}: its files are missing or unreadable")
    return found


def _hub_weights(encoders: PipelineEncoders, parts: Sequence[str]) -> dict[str, dict[str, str]]:
    """Download the parts' small files, and return the SHA-256 of their weights. Return {} if the hub is away."""
    hub, commit = import_extra("huggingface_hub", "the hub", "video"), commits_of(encoders.place, encoders.folder)
    weights: dict[str, dict[str, str]] = {part: {} for part in parts}
    wanted = [f"{part}/{pattern}" for part in parts for pattern in _SMALL_FILES]
    with suppress(Exception):  # the client's errors and its HTTP library's: what is in its cache may do
        for entry in hub.list_repo_tree(
            encoders.place.partition("@")[0], recursive=True, revision=encoders.folder.name
        ):
            part, _, name = entry.path.partition("/")
            if part in weights and _WEIGHTS.fullmatch(name) and "/" not in name:
                if entry.lfs:
                    weights[part][name] = entry.lfs.sha256
                else:  # small enough for git to hold
                    wanted.append(entry.path)
        locate(encoders.place, wanted, commit.get(encoders.place))
        return weights
    return {}


def _part_fingerprint(folder: Path, listed: Mapping[str, str]) -> str:
    present = [path for path in sorted(folder.glob("[!.]*")) if path.is_file() and path.name not in listed]
    small = [path for path in present if any(map(path.match, _SMALL_FILES)) and ".index." not in path.name]
    configs = [path for path in small if path.name.endswith("config.json")]
    hashed = [path for path in present if _WEIGHTS.fullmatch(path.name) or (path in small and path not in configs)]
    files = {**listed, **dict(zip((path.name for path in hashed), checksums(hashed), strict=True))}
    for path in configs:
        files[path.name] = digest({key: x for key, x in read_json_object(path).items() if key not in _SAVED_BY})
    weights = [name for name in files if _WEIGHTS.fullmatch(name)]
    shards = max((int(match[1]) for name in weights if (match := re.search(r"-of-(\d+)\.", name))), default=1)
    has_weights = any(folder.name == parts[-1] for parts in _PARTS.values())
    is_whole = files and all(files.values()) and len(weights) >= shards * has_weights
    return digest(files)[:32] if is_whole else ""
