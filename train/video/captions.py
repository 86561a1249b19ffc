"""Text files about clips, as editors save them: UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from twinops.errors import UsageError


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8 or UTF-16 text: save it as UTF-8") from error


def read_records(path: Path) -> list[Any]:
    """A JSON list, an object with one under `data`, or JSON Lines."""
    text = read_text(path)
    try:
        if path.suffix.lower() in (".jsonl", ".ndjson"):
            return [json.loads(line) for line in text.split("\n") if line.strip()]
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from error
    records = content.get("data") if isinstance(content, dict) else content
    if not isinstance(records, list):
        raise UsageError(f'{path} must hold a list, or an object with a list under "data"')
    return records


def first_text(record: Mapping[str, Any], *keys: str) -> str:
    """The first text that is not blank under any of `keys`, where a list of texts may stand too."""
    for key in keys:
        for value in record[key] if isinstance(record.get(key), list) else [record.get(key)]:
            if isinstance(value, str) and value.strip():
                return printable(value.strip())
    return ""


def printable(text: str) -> str:
    """Without the lone surrogates that stand for half an emoji, or for bytes of a file name that are not text."""
    return text.encode(errors="backslashreplace").decode()
