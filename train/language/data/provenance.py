"""Record the files that a corpus was made from, and notice when they have changed since."""

import json
import zlib
from collections.abc import Iterator
from pathlib import Path

from twinops.errors import UsageError
from twinops.train.language.data.corpus import Corpus
from twinops.train.language.data.sources import SourceFile, find_sources
from twinops.train.reporting.account import Account

SOURCES = "sources.jsonl"
COMPARED_BYTES = 2**28  # the most raw text that is read to compare it; past that, sizes and dates must do


def write_sources(folder: Path, sources: list[SourceFile]) -> int:
    """Write a line for each source, and return the file's CRC-32."""
    keys = ("name", "format", "size", "modified", "sha256")
    content = "".join(json.dumps({key: getattr(source, key) for key in keys}) + "\n" for source in sources).encode()
    (folder / SOURCES).write_bytes(content)
    return zlib.crc32(content)


def differences(corpus: Corpus) -> Iterator[str]:
    """Yield lines that say how the raw text differs from what was prepared, if it is still where it was."""
    if not (made_from := corpus.manifest.get("made_from")):
        return
    raw, record, account = Path(made_from["data"]), corpus.folder / SOURCES, Account()
    try:
        if zlib.crc32(content := record.read_bytes()) != corpus.manifest["files"][SOURCES]:
            raise UsageError(f"{record} is damaged")
        if not raw.exists() or raw.samefile(corpus.folder):
            return
        before = {one["name"]: one for one in map(json.loads, content.splitlines())}
        sources, budget = find_sources(raw, made_from["format"], Account()), COMPARED_BYTES
        # Those with a new date first, since they are the likeliest to have changed.
        for source in sorted(sources, key=lambda one: one.modified == before.get(one.name, {}).get("modified")):
            if (old := before.pop(source.name, None)) is None:
                account.noticed("file", "added since", source.name)
            elif source.size != old["size"]:
                account.noticed("file", "changed since", source.name)
            elif source.size <= budget:
                budget -= source.size
                if source.sha256 != old["sha256"]:
                    account.noticed("file", "changed since", source.name)
            elif source.modified != old["modified"]:
                account.noticed("file", "with a new date, and too much to compare", source.name)
        for name in before:
            account.noticed("file", "removed since", name)
    except (UsageError, OSError) as error:
        yield f"note: {corpus.folder} may differ from {raw}, which it was made from: {error}"
        return
    if lines := list(account.lines()):
        yield f"note: {corpus.folder} differs from {raw}, which it was made from, and is used as it is"
        yield from lines
        yield f"note: to train on the present text, {corpus._mend}"
