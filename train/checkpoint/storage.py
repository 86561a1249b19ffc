"""What a run's stored files share: the format version, and versioned JSON."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from twinops import __version__
from twinops.errors import UsageError, require_version
from twinops.files import read_text, write_atomically

FORMAT_VERSION = 1
RUN_RECORD = "run.json"
_MAX_BYTES = 2**28  # prepared.json lists every clip that was skipped


def require_known_format(path: Path, version: object, newest: int = FORMAT_VERSION) -> None:
    if type(version) is not int or version < 1:
        raise UsageError(f"{path} is damaged: its format_version is {version!r}")
    require_version(path, version, newest)


def write_record(path: Path, record: Mapping[str, Any]) -> None:
    stamped = {"format_version": FORMAT_VERSION, "twinops_version": __version__, **record}
    write_atomically(path, json.dumps(stamped, indent=2, allow_nan=False) + "\n")


def read_record(
    path: Path, required: Mapping[str, type], defaults: Mapping[str, Any] | None = None, newest: int = FORMAT_VERSION
) -> dict[str, Any]:
    """Return the `required` entries of a file from `write_record`. Older files may lack those in `defaults`."""
    text = read_text(path, _MAX_BYTES)
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: {error}") from error
    require_known_format(path, record.get("format_version") if isinstance(record, dict) else None, newest)
    record = {**(defaults or {}), **record}
    for key, kind in required.items():
        if not isinstance(record.get(key), kind):
            raise UsageError(f"{path} is damaged: it has no valid {key!r}")
    return {key: record[key] for key in required}
