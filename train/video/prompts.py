"""Prompt and caption files: text with one to a line, or FastVideo's files in JSON, JSON Lines, CSV or parquet."""

import csv
import io
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from twinops.errors import UsageError
from twinops.files import find_path, read_text
from twinops.train.video.table import open_parquet, reading_parquet

_CAPTION_KEYS = ("caption", "prompt", "cap")
_HEADER = re.compile(rf"""(^|[,;\t])[ "]*({"|".join(_CAPTION_KEYS)})[ "]*($|[,;\t])""", re.IGNORECASE)
_SETTINGS = {"height": "height", "width": "width", "num_frames": "frames", "num_inference_steps": "steps"}

MAX_BYTES = 2**30
_NEXT_VALUE = re.compile(r"[^\s\ufeff]")  # files that were joined keep their byte-order marks


@dataclass(frozen=True)
class Prompt:
    caption: str
    image: Path | None = None
    settings: Mapping[str, int] = field(default_factory=dict)  # fields of `Sampling`


def read_prompts(path: Path) -> list[Prompt]:
    prompts = [_prompt(path, number, record) for number, record in enumerate(_records(path), start=1)]
    if not prompts:
        raise UsageError(f"{path} holds no prompts")
    return prompts


def _records(path: Path) -> list[Any]:
    suffix = path.suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson"):
        return read_records(path)
    if suffix == ".parquet":
        with reading_parquet(path), open_parquet(path) as file:
            return file.read().to_pylist()
    if suffix in (".csv", ".tsv"):
        return _table_rows(path)
    if suffix == ".txt":
        return [line for line in read_text(path, MAX_BYTES).split("\n") if line.strip()]
    raise UsageError(f"{path} is not a prompt file: give .txt, .json, .jsonl, .csv or .parquet")


def _table_rows(path: Path) -> list[dict[str, str]]:
    lines = read_text(path, MAX_BYTES).split("\n")
    # A title, or Excel's sep= line, may stand above the header.
    start = next((number for number, line in enumerate(lines) if _HEADER.search(line)), None)
    if start is None:
        raise UsageError(f"{path} has no header with a column named caption")
    delimiter = max("\t,;" if path.suffix.lower() == ".tsv" else ",;\t", key=lines[start].count)
    try:
        cells = csv.reader(io.StringIO("\n".join(lines[start:])), delimiter=delimiter, skipinitialspace=True)
        rows = [row for row in cells if any(map(str.strip, row))]
    except csv.Error as error:
        raise UsageError(f"{path} is not valid CSV: {error}") from error
    for number, row in enumerate(rows[1:], start=1):
        if any(map(str.strip, row[len(rows[0]) :])):
            raise UsageError(
                f"{path}, prompt {number} has more cells than the header: quote text that holds {delimiter!r}"
            )
    return [dict(zip(rows[0], row, strict=False)) for row in rows[1:]]


def _prompt(path: Path, number: int, record: Any) -> Prompt:
    record = {"caption": record} if isinstance(record, str) else with_plain_keys(record)
    if not (isinstance(record, dict) and (caption := first_text(record, *_CAPTION_KEYS))):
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
    image = first_text(record, "image_path", "video_path")
    return Prompt(caption, find_path(image, [path.parent]) if image else None, settings)


def read_records(path: Path) -> list[Any]:
    """Read a JSON list, an object with one under `data`, or JSON Lines, whatever the file's name says."""
    text, decoder, values, at = read_text(path, MAX_BYTES), json.JSONDecoder(strict=False), [], 0
    try:
        while found := _NEXT_VALUE.search(text, at):
            value, at = decoder.raw_decode(text, found.start())
            values.append(with_plain_keys(value))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from error
    if len(values) == 1 and isinstance(
        inner := values[0].get("data") if isinstance(values[0], dict) else values[0], list
    ):
        return list(map(with_plain_keys, inner))
    return values


def with_plain_keys(record: Any) -> Any:
    """Normalise a record's keys, so that `Image Path` becomes `image_path`."""
    return {"_".join(key.lower().split()): x for key, x in record.items()} if isinstance(record, dict) else record


def first_text(record: Mapping[str, Any], *keys: str) -> str:
    """Return the first text that is not blank under any of `keys`. A value may also be a list of texts."""
    for key in keys:
        for value in record[key] if isinstance(record.get(key), list) else [record.get(key)]:
            if isinstance(value, str) and value.strip():
                return printable(value.strip())
    return ""


def printable(text: str) -> str:
    """Escape the lone surrogates that stand for half an emoji, or for bytes of a file name that are not text."""
    return text.encode(errors="backslashreplace").decode()
