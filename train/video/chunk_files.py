"""The parquet files of a prepared folder: write numbered ones, and tell the sound from the damaged."""

import secrets
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from twinops.errors import UsageError
from twinops.files import PARTIAL, replacing
from twinops.train.parallel.ranks import Ranks
from twinops.train.reporting.account import Account
from twinops.train.video import table
from twinops.train.video.latents import LatentSet
from twinops.train.video.manifest import Chunk, Sample

_CHUNK_ROWS, _CHUNK_SECONDS = 32, 60.0


class ChunkWriter(AbstractContextManager["ChunkWriter"]):
    """Buffers rows, and writes them to numbered files. It also flushes on exit, whatever the reason."""

    def __init__(
        self,
        folder: Path,
        number: int,
        record: Mapping[str, Any],
        ranks: Ranks,
        footer: Callable[[Chunk], dict[str, str]],
    ) -> None:
        self.written: dict[str, Chunk] = {}
        self._record, self._footer = record, footer
        self._folder, self._number, self._flushed = folder, number, time.monotonic()
        self._digits = 1 if ranks.size == 1 else 9  # files are read in name order
        self._waiting: list[tuple[dict[str, Any], Sample]] = []

    def __exit__(self, *_: object) -> None:
        self._flush()

    def add(self, rows: Sequence[tuple[dict[str, Any], Sample]]) -> None:
        """Take all the rows of one clip. They go to one file, so that no stop leaves a clip half done."""
        self._waiting.extend(rows)
        if len(self._waiting) >= _CHUNK_ROWS or time.monotonic() - self._flushed > _CHUNK_SECONDS:
            self._flush()

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        if waiting:
            chunk = Chunk(self._record["settings"], self._record["made_by"], {row["id"]: x for row, x in waiting})
            name = f"data_chunk_{self._number:0{self._digits}}.parquet"
            with replacing(self._folder / name) as path:
                table.write_rows(path, [row for row, _ in waiting], self._footer(chunk))
            self.written[name] = chunk
            self._number += 1
        self._flushed = time.monotonic()


def sound_chunks(files: Sequence[Path], manifest: Mapping[str, Any], ranks: Ranks, verify: bool) -> dict[str, Chunk]:
    """Return the records of the files that are whole and belong to the manifest. Each rank reads a share."""
    with ranks.together(patient=True):
        own = {path.name: record_if_whole(path, verify) for path in files[ranks.rank :: ranks.size]}
    found = {name: chunk for share in ranks.all_gather(own) for name, chunk in share.items() if chunk}
    sound, taken = {}, set[str]()
    for name in sorted(found, key=lambda name: (name not in manifest["chunks"], name)):
        chunk = found[name]
        # A call that was stopped has written chunks that it did not list.
        expected = manifest["chunks"].get(name, None if manifest["complete"] else chunk.checksum)
        is_alike = (chunk.settings, chunk.made_by) == (manifest["settings"], manifest["made_by"])
        if chunk.checksum == expected and is_alike and taken.isdisjoint(chunk.samples):
            sound[name] = chunk
            taken.update(chunk.samples)
    return sound


def record_if_whole(path: Path, verify: bool) -> Chunk | None:
    table.parquet()  # a missing library is no damage
    try:
        if not verify:
            return Chunk.from_footer(path, table.read_footer(path))
        stored = LatentSet(path)
        stored.verify()
        return stored.chunks.get(path)
    except UsageError:
        return None


def set_aside(
    out: Path, files: Sequence[Path], manifest: Mapping[str, Any] | None, sound: Mapping[str, Chunk], account: Account
) -> None:
    """Rename the files that are not sound, so that nothing reads them. One may be somebody's only copy."""
    for name in sorted((manifest or {}).get("chunks", {}).keys() - {path.name for path in files}):
        account.noticed("chunk", "missing, whose clips are encoded again", out / name)
    for path in out.glob(f".*{PARTIAL}"):  # what a kill left, under a number that may not come again
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    for path in files:
        if path.name not in sound:
            aside = path.rename(path.with_name(f"{path.name}.{secrets.token_hex(2)}.unused"))
            account.noticed("file", "damaged or from elsewhere, and set aside", aside)


def next_number(chunks: Mapping[str, Chunk]) -> int:
    numbers = (Path(name).stem.rpartition("_")[2] for name in chunks)
    return 1 + max((int(text) for text in numbers if text.isdecimal()), default=-1)
