"""Prepared clips of format version 1: what may be wrong with them, and how they and their runs knew their clips."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from twinops.errors import UsageError
from twinops.files import cache_folder, fingerprint_files
from twinops.train.reporting.account import Account
from twinops.train.video import table
from twinops.train.video.clips import (
    CATALOGUES,
    Clip,
    captioned,
    catalogued,
    files_under,
    finished,
    merged_catalogues,
    moving_shapes,
    text_alone,
)
from twinops.train.video.encoders import TINY
from twinops.train.video.manifest import VERSION_1_KEY, Chunk, Sample, new_folder, prepare_command, source_of
from twinops.train.video.prompts import first_text, prompts_in, read_rows

SUFFIXES = tuple(f".{end}" for end in "mp4 m4v mov mkv webm avi gif mpg mpeg mts wmv flv ogv".split())  # noqa: SIM905

_PATH_KEYS, _CAPTION_KEYS = ("path", "name"), ("cap", "caption")


def notice(folder: Path, manifest: Mapping[str, Any] | None, place: str | None) -> str:
    """Return what a user should know of a folder of version 1."""
    settings, made_with = (manifest["settings"], manifest["encoders"]) if manifest else ({}, None)
    faults = ["It has no checksums, and nothing by which to tell that an encoder has changed."]
    if made_with and place and made_with != place:
        faults.append(f"It was prepared with {made_with}, and this run has {place}.")
    if settings.get("family") == "hunyuan" and made_with != TINY:
        faults.append("Under transformers 5, its text embeddings are spoiled: the tokenizer lost every space.")
    if not settings.get("text_only"):
        faults.append(
            "Clips were decoded wrongly if they are .avi with B-frames, mirrored, HDR, untagged HD, interlaced or "
            "transparent."
        )
    if cache_folder() in folder.parents:
        remedy = "start a new run with `twinops train`, which prepares raw clips afresh"
    else:
        command = prepare_command(manifest, new_folder(folder)) if manifest else "`twinops prepare` into a new folder"
        remedy = f"run {command}, and start a new run on that"
    return f"{folder} was prepared by an earlier twinops. {' '.join(faults)} To mend it, {remedy}"


def with_content(clip: Clip) -> Clip:
    """Return the clip with the fingerprint by which version 1 knew its file."""
    with suppress(UsageError):
        return replace(clip, content=fingerprint_files([clip.path])) if clip.path else clip
    return replace(clip, content="")


def read_chunk(path: Path) -> Chunk:
    try:
        sources = dict(json.loads(table.read_footer(path).get(VERSION_1_KEY, b"{}")))
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{path} has a damaged footer") from error
    return Chunk({}, {}, {name: Sample(source, 0, "", False) for name, source in sources.items()})


def to_footer(chunk: Chunk) -> dict[str, str]:
    return {VERSION_1_KEY.decode(): json.dumps({name: sample.source for name, sample in chunk.samples.items()})}


def run_fingerprint(settings: Mapping[str, Any], place: str, clips: Sequence[Clip]) -> str:
    sources = [(clip.name, source_of(with_content(clip))) for clip in clips]
    return hashlib.sha256(json.dumps([settings, place, sources]).encode()).hexdigest()


def find_clips(data: Path | None, *, captions: bool) -> list[Clip]:
    """Return the clips that version 1 found, which left out pictures, some kinds of video and most catalogues."""
    if data is None:
        return moving_shapes()
    unread, suffix = Account(), data.suffix.lower()
    if data.is_dir():
        names = {path.name.lower(): path for path in data.iterdir()}
        pairs = [(data, names[name]) for name in CATALOGUES[:2] if name in names][:1]
        videos = [] if pairs else files_under(data, SUFFIXES)
        clips = [captioned(path, path.relative_to(data).as_posix()) for path in videos]
    elif suffix in SUFFIXES:
        pairs, clips = [], [captioned(data, data.name)]
    else:
        rows = read_rows(data, None, unread, strict=False)
        is_list = suffix in (".json", ".jsonl") and any(
            isinstance(x, dict) and first_text(x, *_PATH_KEYS) for x in rows
        )
        pairs = [(data.parent, data)] if is_list else merged_catalogues(data, rows) if suffix == ".txt" else []
        pairs = pairs if is_list or len(pairs) == len(rows) else []
        clips = [] if pairs else text_alone(prompts_in(data, rows))
    for folder, catalogue in pairs:
        rows = read_rows(catalogue, None, unread)
        clips += catalogued(catalogue, rows, (folder / "videos", folder, catalogue.parent), _PATH_KEYS, _CAPTION_KEYS)
    return finished(clips, captions=captions)
