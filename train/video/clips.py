"""Find the clips that `--data` names, with their captions, or draw the built-in moving shapes."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from twinops.errors import UsageError
from twinops.files import find_path, fingerprint_files, read_text
from twinops.train.video.config import Size
from twinops.train.video.media import VIDEO_SUFFIXES, BadClip, read_clip
from twinops.train.video.prompts import MAX_BYTES, first_text, printable, read_prompts, read_records

CATALOGUE = "videos2caption.json"

_PATH_KEYS = ("path", "name")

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
    content: str = ""  # changes when the frames do
    problem: str | None = None
    uncaptioned: str | None = None  # a problem only where captions are needed


def files_under(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    """Return the files with these suffixes, in name order. Links are followed, and hidden files left out."""
    found, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_refuse):
        seen.add(os.path.realpath(parent))
        visible = sorted(name for name in folders if not name.startswith(".") and name != "__MACOSX")
        folders[:] = [name for name in visible if os.path.realpath(Path(parent, name)) not in seen]
        found += [
            Path(parent, name) for name in names if not name.startswith(".") and name.lower().endswith(tuple(suffixes))
        ]
    return sorted(found)


def _refuse(error: OSError) -> None:
    raise UsageError(f"cannot read {error.filename}: {error.strerror}")


def find_clips(data: Path, *, captions: bool = True) -> list[Clip]:
    if not data.exists():
        raise UsageError(f"{data} does not exist")
    clips = _in_folder(data) if data.is_dir() else _in_file(data)
    if not clips:
        raise UsageError(f"{data} holds no clips: give videos with a .txt beside each, or a {CATALOGUE}")
    if captions:
        clips = [replace(clip, problem=clip.problem or clip.uncaptioned) for clip in clips]
    return _with_unique_names(clips)


def _in_folder(folder: Path) -> list[Clip]:
    catalogues = {path.name.lower(): path for path in folder.glob("*.[jJ][sS][oO][nN]")}
    if catalogue := catalogues.get(CATALOGUE) or catalogues.get("video2caption.json"):
        return _catalogued(catalogue, folder)
    return [_captioned(path, path.relative_to(folder).as_posix()) for path in files_under(folder, VIDEO_SUFFIXES)]


def _in_file(path: Path) -> list[Clip]:
    suffix = path.suffix.lower()
    if suffix in VIDEO_SUFFIXES:
        return [_captioned(path, path.name)]
    if suffix in (".json", ".jsonl") and any(
        isinstance(x, dict) and first_text(x, *_PATH_KEYS) for x in read_records(path)
    ):
        return _catalogued(path, path.parent)
    if suffix == ".txt" and (pairs := _folders_and_catalogues(path)):
        return [clip for folder, catalogue in pairs for clip in _catalogued(catalogue, folder)]
    return [Clip(f"prompt-{number}", prompt.caption, None) for number, prompt in enumerate(read_prompts(path))]


def _folders_and_catalogues(path: Path) -> list[tuple[Path, Path]]:
    """Read FastVideo's merge file, whose lines are `folder,catalogue.json`. Return [] for any other file."""
    lines = [line.strip().rpartition(",") for line in read_text(path, MAX_BYTES).split("\n") if line.strip()]
    if not all(comma and catalogue.lower().endswith(".json") for _, comma, catalogue in lines):
        return []
    roots = path.parent, Path()
    return [(find_path(folder.strip(), roots), find_path(catalogue.strip(), roots)) for folder, _, catalogue in lines]


def _catalogued(catalogue: Path, folder: Path) -> list[Clip]:
    clips = []
    for number, record in enumerate(read_records(catalogue), start=1):
        if not (isinstance(record, dict) and (name := first_text(record, *_PATH_KEYS))):
            clips.append(Clip(f"entry-{number}", "", None, problem=f"{catalogue}, entry {number} has no path or name"))
            continue
        path, caption = (
            find_path(name, (folder / "videos", folder, catalogue.parent)),
            first_text(record, "cap", "caption"),
        )
        clips.append(_clip(path, name, caption, f"it has no cap or caption in {catalogue}"))
    return clips


def _captioned(path: Path, name: str) -> Clip:
    beside = (
        find_path(f"./{stem}.{end}", [path.parent]) for stem in (path.stem, path.name) for end in ("txt", "TXT", "Txt")
    )
    note = next((one for one in beside if os.path.isfile(one)), None)
    try:
        caption = "" if note is None else read_text(note).strip()
    except UsageError as error:
        return _clip(path, name, "", str(error))
    return _clip(path, name, caption, f"{path.stem}.txt is missing" if note is None else f"{note.name} is blank")


def _clip(path: Path, name: str, caption: str, why_none: str) -> Clip:
    uncaptioned = None if caption else f"{path} has no caption: {why_none}"
    try:
        if not os.path.isfile(path):
            raise BadClip(f"{path} does not exist")
        return Clip(
            printable(name), caption, partial(read_clip, path), fingerprint_files([path]), uncaptioned=uncaptioned
        )
    except UsageError as error:
        return Clip(printable(name), caption, None, problem=str(error))


def _with_unique_names(clips: list[Clip]) -> list[Clip]:
    """Make the names unique: one file may be listed with several captions, and two catalogues may use one name."""
    counts: Counter[str] = Counter()
    named = []
    for clip in clips:
        counts[clip.name] += 1
        named.append(clip if counts[clip.name] == 1 else replace(clip, name=f"{clip.name}#{counts[clip.name]}"))
    return named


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
