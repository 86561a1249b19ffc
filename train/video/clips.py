"""Find the clips that `--data` names, with their captions, or draw the built-in moving shapes."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from twinops.errors import UsageError
from twinops.files import find_path, read_text
from twinops.train.reporting.account import Account
from twinops.train.video.config import FILE_FORMATS, Size
from twinops.train.video.media import IMAGE_SUFFIXES, VIDEO_SUFFIXES, BadClip, read_clip
from twinops.train.video.prompts import (
    CAPTION_KEYS,
    NoHeader,
    Prompt,
    encodable,
    first_text,
    format_of,
    note_unused,
    prompts_in,
    read_rows,
)

MEDIA_SUFFIXES = VIDEO_SUFFIXES + IMAGE_SUFFIXES
# FastVideo's two, and then those of Hugging Face's videofolder and of DiffSynth. A folder's first is read.
CATALOGUES = (
    "videos2caption.json",
    "video2caption.json",
    *(f"metadata.{x}" for x in ("csv", "jsonl", "json", "parquet")),
)

_PATH_KEYS = ("path", "file_name", "video_file_name", "video", "file_path", "filename", "file", "media_path", "name")
_UNSURE_KEYS = ("video_path", "image_path", "clip", "image")  # a prompt file may have these too
_CATALOGUE_CAPTION_KEYS = ("cap", "caption", "text", "prompt")
_MERGE_LINE = re.compile(r"([^#].*|),(.*\.(?:jsonl?|csv))\s*(?:#.*)?", re.IGNORECASE)

_CLIPS = [("red", "circle", "right"), ("green", "square", "left"), ("blue", "circle", "down")]
_COLOURS = {"red": (215, 70, 60), "green": (70, 190, 90), "blue": (60, 100, 220)}
_DIRECTIONS = {"right": (0, 1), "left": (0, -1), "down": (1, 0)}
_BACKGROUND = (128, 128, 128)
_RADIUS, _TRAVEL = 0.25, 0.5  # as shares of the shorter side


@dataclass(frozen=True)
class Clip:
    name: str  # the same on each reading, so that preparing can resume
    caption: str
    read: Callable[[Sequence[Size], float], Tensor] | None  # None for a caption alone
    content: str = ""  # changes when the frames do; a file's is filled in by `with_content`
    path: Path | None = None
    problem: BadClip | None = None
    uncaptioned: str | None = None  # a problem only where captions are needed
    has_unreadable_caption: bool = False


def files_under(folder: Path, suffixes: Sequence[str] = ("",), account: Account | None = None) -> list[Path]:
    """Return the files with these suffixes, in name order. Links are followed, and hidden files left out."""
    found, seen, account = [], set(), account or Account()
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_refuse):
        seen.add(os.path.realpath(parent))
        here = Path(parent).relative_to(folder)
        folders.sort()
        for name in list(folders):
            is_hidden = name.startswith(".") or name == "__MACOSX"
            if is_hidden or os.path.realpath(Path(parent, name)) in seen:
                account.skipped("folder", "hidden" if is_hidden else "a link to one that is read", here / name)
                folders.remove(name)
        for name in sorted(names):
            if name.startswith("."):
                account.skipped("file", "hidden", here / name)
            elif name.lower().endswith(tuple(suffixes)):
                found.append(Path(parent, name))
    return sorted(found)


def _refuse(error: OSError) -> None:
    raise UsageError(f"cannot read {error.filename}: {error.strerror}")


def find_clips(
    data: Path, *, captions: bool = True, kind: str | None = None, account: Account | None = None, trigger: str = ""
) -> list[Clip]:
    """Return the clips or prompts in `data`, and record every other file in `account`. `kind` is `--format`."""
    if not data.exists():
        raise UsageError(f"{data} does not exist")
    account = account or Account()
    clips = (
        _in_folder(data, kind, captions and not trigger, account) if data.is_dir() else _in_file(data, kind, account)
    )
    if not clips:
        problem = f"{data} holds no clips: give videos with a .txt beside each, or a {CATALOGUES[0]} or metadata.csv"
        raise UsageError("; ".join([problem, *account.lines()]))
    return finished(with_trigger(clips, trigger, account), captions=captions)


def with_trigger(clips: Sequence[Clip], trigger: str, account: Account) -> list[Clip]:
    """Begin with `trigger` each caption that lacks it. It is the whole caption of a clip that has none."""
    if not trigger:
        return list(clips)
    # Chinese and Japanese have no spaces around a word.
    word = re.compile(rf"(?<!\w){re.escape(unicodedata.normalize('NFC', trigger))}(?!\w)", re.ASCII)
    result = []
    for clip in clips:
        if not (clip.problem or clip.has_unreadable_caption):
            account.noticed("file", "with the trigger word for a caption", clip.name, not clip.caption)
            caption = clip.caption.replace("[trigger]", trigger)
            if not word.search(unicodedata.normalize("NFC", caption)):
                caption = f"{trigger}, {caption}" if caption else trigger
            clip = replace(clip, caption=caption, uncaptioned=None)
        result.append(clip)
    return result


def _in_folder(folder: Path, kind: str | None, captions: bool, account: Account) -> list[Clip]:
    if kind not in (None, "txt"):
        raise UsageError(f"--format {kind} is for a file, and {folder} is a folder: name the file with --data")
    files, clips = files_under(folder, account=account), []
    catalogues = {} if kind else _catalogues_among(files, folder, account)
    for parent, (catalogue, rows) in catalogues.items():
        prefix = "".join(f"{part}/" for part in parent.relative_to(folder).parts)
        clips += [replace(clip, name=prefix + clip.name) for clip in _listed(catalogue, rows, parent, account)]
    used = _real([*(clip.path for clip in clips), *(catalogue for catalogue, _ in catalogues.values())])
    files = [path for path in files if not used or os.path.realpath(path) not in used]
    covered = {path for path in files if not catalogues.keys().isdisjoint(path.parents)}

    free = [path for path in files if path not in covered]
    notes = {path: _caption_file(path) for path in free if not format_of(path)}
    claimed = {note for path, note in notes.items() if _is_media(path)}
    readers: Counter[Path | None] = Counter()
    for path, note in notes.items():
        # FFmpeg reads more kinds than any list has, so a file of another kind is tried if a caption is meant for it.
        is_meant = (note or not captions) if _is_media(path) else (note and note not in claimed)
        if is_meant or path.suffix.lower() in VIDEO_SUFFIXES:
            clips.append(captioned(path, path.relative_to(folder).as_posix()))
            readers[note] += 1

    taken = {clip.path or folder / clip.name for clip in clips}  # a broken link has no path
    for path in (path for path in files if path not in taken):
        name = path.relative_to(folder).as_posix()
        if readers[path]:
            account.read("file", "captions", name)
            account.noticed("caption", "shared by files of one name", name, readers[path] > 1)
        elif path in covered:
            account.skipped("clip" if _is_media(path) else "file", "not in the catalogue", name)
        elif _is_media(path):
            account.skipped("picture", "no caption", name)
        elif format_of(path) == "txt":
            account.skipped("file", "a caption with no clip", name)
        else:
            account.skipped("file", "not a clip, a picture or a caption", name)
    return clips


def _catalogues_among(files: Sequence[Path], top: Path, account: Account) -> dict[Path, tuple[Path, list[Any]]]:
    """Return each folder's catalogue and its rows. A metadata file that captions no clip is none."""
    named = [path for name in CATALOGUES for path in files if path.name.lower() == name]
    found: dict[Path, tuple[Path, list[Any]]] = {}
    for path in named:
        is_fastvideos = path.name.lower() in CATALOGUES[:2]
        if path.parent in found:
            account.noticed("file", f"not read as a catalogue, since {found[path.parent][0].name} is", path)
        else:
            try:
                rows = read_rows(path, None, account)
            except NoHeader:
                rows = []
            except UsageError as error:
                raise UsageError(f"{error}. To take captions from .txt files instead, add --format txt") from error
            if is_fastvideos and path.parent == top:
                return {top: (path, rows)}
            if is_fastvideos or (_column(rows, _PATH_KEYS + _UNSURE_KEYS) and _column(rows, _CATALOGUE_CAPTION_KEYS)):
                found[path.parent] = path, rows
            else:
                account.noticed("file", "not read as a catalogue, for want of a file_name or caption column", path)
    return dict(sorted(found.items()))


def _in_file(path: Path, kind: str | None, account: Account) -> list[Clip]:
    if kind == "video" or (kind is None and _is_media(path)):
        if note := _caption_file(path):
            account.read("file", "captions", note)
        return [captioned(path, path.name)]
    file_format = kind if kind in FILE_FORMATS else format_of(path) or {"prompts": "txt"}.get(kind or "")
    if file_format is None:
        raise UsageError(f"the name of {path} does not say how to read it: add --format {'|'.join(FILE_FORMATS)}|video")
    rows = read_rows(path, file_format, account)
    if kind == "catalogue" or (kind != "prompts" and _is_catalogue(path, file_format, rows)):
        return _with_unlisted_noted(_listed(path, rows, path.parent, account), account)
    if file_format == "txt" and kind != "prompts":
        lines = [line.strip() for line in rows if not line.lstrip().startswith("#")]
        if len(pairs := merged_catalogues(path, lines)) == len(lines) > 0:
            account.read("file", "a merge file", path)
            listed = [_listed(one, read_rows(one, None, account), folder, account) for folder, one in pairs]
            return _with_unlisted_noted([clip for clips in listed for clip in clips], account)
        if pairs:
            odd = next(line for line in lines if not _MERGE_LINE.fullmatch(line))
            raise UsageError(f"{path} names catalogues, but {odd[:80]!r} names none: mend it, or add --format prompts")
        if lines and all(line.lower().endswith(MEDIA_SUFFIXES) for line in lines):
            raise UsageError(f"{path} lists clips, and no captions: give a metadata.csv, or add --format prompts")
        if lines and all(line[0] + line[-1] == "{}" for line in lines):
            raise UsageError(f"each line of {path} is in braces: add --format jsonl, or --format prompts")
    prompts = prompts_in(path, rows)
    account.read("file", "prompts, with no clips", path)
    note_unused(path, rows, account, CAPTION_KEYS)
    account.noticed("file", "with paths that only --format catalogue reads as clips", path, _column(rows, _UNSURE_KEYS))
    for prompt in prompts:
        account.noticed("prompt", "beginning with #", prompt.caption[:40], prompt.caption.startswith("#"))
    return text_alone(prompts)


def _is_catalogue(path: Path, file_format: str, rows: Sequence[Any]) -> bool:
    certain = ("file_name", "video_file_name") + ("path", "name") * (file_format in ("json", "jsonl"))
    if path.name.lower() in CATALOGUES:
        certain += _PATH_KEYS + _UNSURE_KEYS
    values = (first_text(row, key) for row in rows if isinstance(row, dict) for key in _PATH_KEYS)
    return _column(rows, certain) or any(value.lower().endswith(MEDIA_SUFFIXES) for value in values)


def _column(rows: Sequence[Any], keys: Sequence[str]) -> bool:
    """Return whether any row has text under any of `keys`."""
    return any(isinstance(row, dict) and first_text(row, *keys) for row in rows)


def merged_catalogues(path: Path, lines: Sequence[str]) -> list[tuple[Path, Path]]:
    """Return the two paths of each line that is `folder,catalogue.json`, as in FastVideo's merge file."""
    roots, matches = (path.parent, Path()), filter(None, (_MERGE_LINE.fullmatch(line.strip()) for line in lines))
    return [(find_path(match[1].strip(), roots), find_path(match[2].strip(), roots)) for match in matches]


def _listed(catalogue: Path, rows: Sequence[Any], folder: Path, account: Account) -> list[Clip]:
    path_keys = _PATH_KEYS + _UNSURE_KEYS
    account.read("file", "a catalogue", catalogue)
    note_unused(catalogue, rows, account, path_keys, _CATALOGUE_CAPTION_KEYS)
    # FastVideo's paths count from videos/, and all others from the catalogue.
    roots = (folder / "videos", folder)[:: 1 if _column(rows, ("path", "name")) else -1]
    return catalogued(catalogue, rows, (*roots, catalogue.parent), path_keys, _CATALOGUE_CAPTION_KEYS)


def catalogued(
    catalogue: Path, rows: Sequence[Any], roots: Sequence[Path], path_keys: Sequence[str], caption_keys: Sequence[str]
) -> list[Clip]:
    clips = []
    for number, row in enumerate(rows, start=1):
        if isinstance(row, dict) and (name := first_text(row, *path_keys)):
            caption = first_text(row, *caption_keys)
            clips.append(_clip(find_path(name, roots), name, caption, f"it has no cap or caption in {catalogue}"))
        else:
            problem = BadClip(f"{catalogue}, entry {number} has no path or name", "no path")
            clips.append(Clip(f"entry-{number}", "", None, problem=problem))
    return clips


def _with_unlisted_noted(clips: list[Clip], account: Account) -> list[Clip]:
    """Record the clips that lie beside those of a catalogue, and are not in it."""
    listed = _real(clip.path for clip in clips)
    for folder in sorted({clip.path.parent for clip in clips if clip.path}):
        for path in sorted(filter(_is_media, folder.glob("[!.]*"))):
            account.skipped("clip", "not in the catalogue", path, os.path.realpath(path) not in listed)
    return clips


def _real(paths: Iterable[Path | None]) -> set[str]:
    return {os.path.realpath(path) for path in paths if path}


def _is_media(path: Path) -> bool:
    return path.suffix.lower() in MEDIA_SUFFIXES


def text_alone(prompts: Sequence[Prompt]) -> list[Clip]:
    return [Clip(f"prompt-{number}", prompt.caption, None) for number, prompt in enumerate(prompts)]


def _caption_file(path: Path) -> Path | None:
    beside = (
        find_path(f"./{stem}.{end}", [path.parent]) for stem in (path.stem, path.name) for end in ("txt", "TXT", "Txt")
    )
    return next((one for one in beside if os.path.isfile(one)), None)


def captioned(path: Path, name: str) -> Clip:
    """Return a clip with the caption in the .txt beside it."""
    note = _caption_file(path)
    try:
        caption = "" if note is None else read_text(note).strip()
    except UsageError as error:
        return replace(_clip(path, name, "", str(error)), has_unreadable_caption=True)
    return _clip(path, name, caption, f"{path.stem}.txt is missing" if note is None else f"{note.name} is blank")


def _clip(path: Path, name: str, caption: str, why_none: str) -> Clip:
    if not os.path.isfile(path):
        return Clip(encodable(name), caption, None, problem=BadClip(f"{path} does not exist", "no such file"))
    uncaptioned = None if caption else f"{path} has no caption: {why_none}"
    return Clip(encodable(name), caption, partial(_read, path), path=path, uncaptioned=uncaptioned)


def _read(path: Path, sizes: Sequence[Size], fps: float) -> Tensor:
    frames = read_clip(path, sizes, fps)
    stills = [size for size in sizes if size.frames == 1]
    return read_clip(path, stills, fps) if stills and frames.shape[:3] not in sizes else frames


def finished(clips: Sequence[Clip], *, captions: bool) -> list[Clip]:
    """Mark the clips that lack a needed caption, and make names unique, since a file may be listed twice."""
    counts: Counter[str] = Counter()
    result = []
    for clip in clips:
        counts[clip.name] += 1
        name = clip.name if counts[clip.name] == 1 else f"{clip.name}#{counts[clip.name]}"
        lack = BadClip(clip.uncaptioned, "no caption") if captions and clip.uncaptioned else None
        result.append(replace(clip, name=name, problem=clip.problem or lack))
    return result


def moving_shapes() -> list[Clip]:
    """Return the built-in clips, in each of which a coloured shape crosses a plain background."""
    return [
        Clip(f"{colour}-{shape}", f"a {colour} {shape} moves {way}", partial(_draw, number), "1")
        for number, (colour, shape, way) in enumerate(_CLIPS)
    ]


def _draw(number: int, sizes: Sequence[Size], fps: float) -> Tensor:
    (colour, shape, way), (frames, height, width) = _CLIPS[number], sizes[number % len(sizes)]
    side, (down, right) = min(height, width), _DIRECTIONS[way]
    travelled = torch.linspace(-0.5, 0.5, frames)[:, None, None] * _TRAVEL * side
    y = (torch.arange(height)[:, None] - (height - 1) / 2 - down * travelled).abs()
    x = (torch.arange(width) - (width - 1) / 2 - right * travelled).abs()
    distance = torch.hypot(y, x) if shape == "circle" else torch.maximum(y, x)
    covered = (_RADIUS * side + 0.5 - distance).clamp(0, 1)[..., None]
    return (covered * torch.tensor(_COLOURS[colour]) + (1 - covered) * torch.tensor(_BACKGROUND)).round().byte()
