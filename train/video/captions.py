"""Files about clips: catalogues and prompts, as people save them."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from twinops.errors import UsageError
from twinops.files import read_text

MAX_BYTES = 2**30
_NEXT_VALUE = re.compile(r"[^\s\ufeff]")  # files that were joined keep their byte-order marks


def read_records(path: Path) -> list[Any]:
    """A JSON list, an object with one under `data`, or JSON Lines, whatever the file's name says."""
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
    """`Image Path` is `image_path`."""
    return {"_".join(key.lower().split()): x for key, x in record.items()} if isinstance(record, dict) else record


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
