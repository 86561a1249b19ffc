"""Prompt and caption files: text with one to a line, or FastVideo's files in JSON, JSON Lines, CSV or parquet."""

import csv
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from twinops.errors import UsageError
from twinops.files import find_path, read_text
from twinops.train.reporting.account import Account
from twinops.train.reporting.display import Display
from twinops.train.video.config import FILE_FORMATS
from twinops.train.video.table import open_parquet

CAPTION_KEYS, IMAGE_KEYS = ("caption", "prompt", "cap", "text"), ("image_path", "video_path")

_HEADER = re.compile(rf"""(^|[,;\t])[ "]*({"|".join(CAPTION_KEYS)}|file_name)[ "]*($|[,;\t])""", re.IGNORECASE)
_SETTINGS = {"height": "height", "width": "width", "num_frames": "frames", "num_inference_steps": "steps"}

_SEED, _NEGATIVE = "seed", "negative_prompt"

MAX_BYTES = 2**30
_NEXT_VALUE = re.compile(r"[^\s\ufeff]")  # files that were joined keep their byte-order marks


class NoHeader(UsageError):
    """A table has no column that could hold captions."""


@dataclass(frozen=True)
class Prompt:
    caption: str
    image: Path | None = None
    settings: Mapping[str, int] = field(default_factory=dict)  # fields of `Sampling`
    seed: int | None = None  # None is the command's, and so is no negative prompt
    negative: str | None = None


def read_prompts(path: Path) -> list[Prompt]:
    """Read prompts to sample from, and say what of the file goes unused."""
    account = Account()
    prompts = prompts_in(path, rows := read_rows(path, None, account))
    note_unused(path, rows, account, CAPTION_KEYS, IMAGE_KEYS, *([key] for key in (*_SETTINGS, _SEED, _NEGATIVE)))
    for number, row in enumerate(rows):
        if isinstance(row, dict):
            seed = _seed(row.get(_SEED), f"{path}, prompt {number + 1}")
            prompts[number] = replace(prompts[number], seed=seed, negative=first_text(row, _NEGATIVE) or None)
    for line in account.lines():
        Display().say(line)
    return prompts


def _seed(value: Any, where: str) -> int | None:
    if value is None or not (text := str(value).strip()):
        return None
    # pandas writes 7.0 in a column with gaps. A float of more than 15 digits may have lost its last ones.
    if not re.fullmatch(r"\d{1,20}|\d{1,15}\.0", text, re.ASCII) or (seed := int(text.partition(".")[0])) >= 2**64:
        raise UsageError(f"{where}: seed must be a whole number from 0 to 2**64 - 1, not {value!r}")
    return seed


def prompts_in(path: Path, rows: Sequence[Any]) -> list[Prompt]:
    if not rows:
        raise UsageError(f"{path} holds no prompts")
    return [_prompt(path, number, row) for number, row in enumerate(rows, start=1)]


def format_of(path: Path) -> str | None:
    """Return the one of `FILE_FORMATS` that a file's name states."""
    suffix = path.suffix.lower().removeprefix(".")
    return "jsonl" if suffix == "ndjson" else suffix if suffix in FILE_FORMATS else None


def read_rows(path: Path, kind: str | None, account: Account, *, strict: bool = True) -> list[Any]:
    """Return the lines of a text file, or else the records, with plain keys. `kind` overrides the file's name."""
    match kind or format_of(path):
        case "json" | "jsonl":
            return _json_rows(path)
        case "parquet":
            with open_parquet(path) as file:
                return list(map(_with_plain_keys, file.read().to_pylist()))
        case "csv" | "tsv" as kind:
            return _table_rows(path, "\t,;" if kind == "tsv" else ",;\t", account, strict)
        case "txt":
            return [line for line in read_text(path, MAX_BYTES).split("\n") if line.strip()]
    raise UsageError(f"{path} is not a prompt file: give .txt, .json, .jsonl, .csv or .parquet")


def _table_rows(path: Path, delimiters: str, account: Account, strict: bool) -> list[dict[str, str]]:
    lines = [f"{line}\n" for line in read_text(path, MAX_BYTES).removesuffix("\n").split("\n")]
    # A title, or Excel's sep= line, may stand above the header.
    start = next((number for number, line in enumerate(lines) if _HEADER.search(line)), None)
    if start is None:
        raise NoHeader(f"{path} has no header with a column named caption")
    titles = sum(bool(line.strip(f"{delimiters} \n")) and not line.startswith("sep=") for line in lines[:start])
    account.skipped("line", "above the header", path, titles)
    delimiter = max(delimiters, key=lines[start].count)
    reader, rows, at = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True), list[list[str]](), start
    try:
        for row in reader:
            end = start + reader.line_num
            if strict:  # the lenient reader has taken a space after a closing quote, and would take any text there
                tight = [re.sub(rf'" +(?=[{delimiter}\n])', '"', line) for line in lines[at:end]]
                list(csv.reader(tight, delimiter=delimiter, skipinitialspace=True, strict=True))
            if rows and any(map(str.strip, row[len(rows[0]) :])):
                raise UsageError(f"{path}, line {at + 1} has more cells than the header: quote text with {delimiter!r}")
            if any(map(str.strip, row)):
                rows.append(row)
                account.noticed("row", "with a quoted cell of several lines", f"{path}, line {at + 1}", end - at > 1)
            at = end
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {at + 1} has a quote that is not closed at the end of its cell ({error}): "
            'put the whole cell in quotes, and write "" for a quote within it'
        ) from error
    header = [_plain(name) or f"column_{number}" for number, name in enumerate(rows[0], start=1)]
    if strict and (twice := [name for name, count in Counter(header).items() if count > 1]):
        raise UsageError(f"{path}, line {start + 1} has two columns named {twice[0]}: rename one")
    return [dict(zip(header, row, strict=False)) for row in rows[1:]]


def note_unused(path: Path, rows: Sequence[Any], account: Account, *read: Sequence[str]) -> None:
    """Note the columns, and the further texts of a list, that are not read. Of each group of keys, one is."""
    unused: dict[str, None] = {}
    for number, row in enumerate(rows, start=1):
        if isinstance(row, dict):
            filled = [key for key, value in row.items() if value not in (None, []) and str(value).strip()]
            used = [key for keys in read for key in [one for one in keys if one in filled][:1]]
            unused |= dict.fromkeys(key for key in filled if key not in used)
            is_cut = any(len(_texts(row[key])) > 1 for key in used)
            account.noticed("row", "with a list of texts, of which the first is used", f"{path}, row {number}", is_cut)
    if unused:
        account.noticed("column", f"of {path} not used", ", ".join(unused), len(unused))


def _prompt(path: Path, number: int, record: Any) -> Prompt:
    record = {"caption": record} if isinstance(record, str) else record
    if not (isinstance(record, dict) and (caption := first_text(record, *CAPTION_KEYS))):
        raise UsageError(f"{path}, prompt {number} has no caption")
    settings = {}
    for key, name in _SETTINGS.items():
        if text := "" if record.get(key) is None else str(record[key]).strip():
            # 1.280 may be 1,280, and 1.000 may be 1,000.
            if (
                not re.fullmatch(r"\d{1,9}(\.0{1,2}|(\.\d+)?E\+?0?\d)?", text, re.I)
                or float(text) % 1
                or not float(text)
            ):
                raise UsageError(f"{path}, prompt {number}: {key} must be a whole number above 0, not {record[key]!r}")
            settings[name] = int(float(text))
    image = first_text(record, *IMAGE_KEYS)
    return Prompt(caption, find_path(image, [path.parent]) if image else None, settings)


def _json_rows(path: Path) -> list[Any]:
    """Read a JSON list, an object with one under `data`, or JSON Lines, whatever the file's name says."""
    text, decoder, values, at = read_text(path, MAX_BYTES), json.JSONDecoder(strict=False), [], 0
    try:
        while found := _NEXT_VALUE.search(text, at):
            value, at = decoder.raw_decode(text, found.start())
            values.append(_with_plain_keys(value))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from error
    if len(values) == 1 and isinstance(
        inner := values[0].get("data") if isinstance(values[0], dict) else values[0], list
    ):
        return list(map(_with_plain_keys, inner))
    return values


def _with_plain_keys(record: Any) -> Any:
    return {_plain(key): x for key, x in record.items()} if isinstance(record, dict) else record


def _plain(key: str) -> str:
    """Normalise a key, so that `Image Path` becomes `image_path`."""
    return "_".join(key.lower().split())


def first_text(record: Mapping[str, Any], *keys: str) -> str:
    """Return the first text that is not blank under any of `keys`. A value may also be a list of texts."""
    return next((encodable(text) for key in keys for text in _texts(record.get(key))), "")


def _texts(value: Any) -> list[str]:
    return [x.strip() for x in (value if isinstance(value, list) else [value]) if isinstance(x, str) and x.strip()]


def encodable(text: str) -> str:
    """Escape the lone surrogates that stand for half an emoji, or for bytes of a file name that are not text."""
    return text.encode(errors="backslashreplace").decode()
