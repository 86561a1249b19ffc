"""Encode clips into parquet files, a few at a time, so that finished work survives any stop."""

import hashlib
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from twinops.errors import RunError, UsageError
from twinops.files import LOCK, holding, replacing
from twinops.models.video.base import TransformerConfig
from twinops.models.weights import reading_safetensors
from twinops.train.checkpoint.storage import read_record, write_record
from twinops.train.parallel.ranks import ALONE, Ranks
from twinops.train.reporting.display import Display
from twinops.train.video import table
from twinops.train.video.clips import Clip
from twinops.train.video.config import ClipConfig
from twinops.train.video.encoders import Encoders
from twinops.train.video.families import family_of
from twinops.train.video.media import BadClip, to_pixels

MANIFEST, NEGATIVE = "prepared.json", "negative_prompt.safetensors"

_CHUNK_ROWS, _CHUNK_SECONDS = 32, 60.0
_SOURCES = "twinops.sources"
_PARTIAL = ".writing.partial"  # one name, so that the next file replaces what a kill left


@dataclass(frozen=True)
class Prepared:
    added: int
    found: int  # from an earlier call
    skipped: list[str]


def read_manifest(folder: Path) -> dict[str, Any] | None:
    if not (folder / MANIFEST).is_file():
        return None
    return read_record(folder / MANIFEST, {"settings": dict, "encoders": str, "complete": bool})


def stored_negative(folder: Path, prompt: str) -> dict[str, Tensor] | None:
    """Return the encoded negative prompt, if `prepare` stored this one."""
    if not (folder / NEGATIVE).is_file():
        return None
    with reading_safetensors(folder / NEGATIVE), safe_open(folder / NEGATIVE, "pt") as file:
        same = (file.metadata() or {}).get("prompt") == json.dumps(prompt)
        return {name: file.get_tensor(name) for name in file.keys()} if same else None  # noqa: SIM118


def source_of(clip: Clip) -> str:
    return hashlib.sha256(json.dumps([clip.caption, clip.content]).encode()).hexdigest()[:16]


class Preparer:
    def __init__(
        self, model: TransformerConfig, encoders: Encoders, data: ClipConfig, *, negative_prompt: str, tiled: bool
    ) -> None:
        self.model, self.encoders, self.data, self.negative_prompt = model, encoders, data, negative_prompt
        self.family = family_of(model)
        for size in data.sizes:
            encoders.space.shape_of(size, model.patch)
        self.settings = {
            "family": model.family,
            "sizes": [list(size) for size in data.sizes],
            "fps": data.fps,
            "columns": self.family.widths(model),
            "tile_vae": tiled or None,  # a manifest without the key is untiled too
        }

    def prepare(self, clips: Sequence[Clip], out: Path, ranks: Ranks = ALONE) -> Prepared:
        """Encode `clips` into a new or empty folder, or one that an earlier call with these settings began."""
        record = {"settings": self.settings | {"text_only": _is_text_only(clips)}, "encoders": self.encoders.place}
        ranks.require_same(
            "clips or settings", hashlib.sha256(repr([record, [clip.name for clip in clips]]).encode()).digest()
        )

        def begin() -> tuple[set[str], int]:
            with _writing(out):
                held.enter_context(holding(out, MANIFEST))
                return set(self._done(out, clips, record)), _next_number(out)

        def finish() -> None:
            if len(skipped) == len(clips):
                raise UsageError(f"none of the {len(clips)} clips could be used. The first: {skipped[0]}")
            with _writing(out):
                self._store_negative(out)
                write_record(out / MANIFEST, record | {"complete": True, "skipped": skipped})

        with ExitStack() as held:
            held.callback(self.encoders.release)
            done, number = ranks.on_main(begin)
            ranks.require_shared(out / LOCK)
            waiting = [clip for clip in clips if clip.name not in done]
            first, end = (len(waiting) * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
            # A rank writes no more files than it has clips, so each has numbers of its own, in the clips' order.
            chunks = _Chunks(out, number + first, ranks)
            with ranks.together(patient=True), _writing(out), chunks:
                own = self._encode(waiting[first:end], chunks, "preparing" + " rank 0's share" * (ranks.size > 1))
            skipped = [problem for problems in ranks.all_gather(own) for problem in problems]
            for problem in skipped[len(own) :]:
                Display().say(f"skipped: {problem}")
            ranks.on_main(finish)
        return Prepared(len(waiting) - len(skipped), len(clips) - len(waiting), skipped)

    def _encode(self, clips: Sequence[Clip], chunks: "_Chunks", title: str) -> list[str]:
        """Encode `clips` into `chunks`, and return the reason for each one that was skipped."""
        display, skipped = Display(), []
        with display.counting(title, len(clips)) as advance:
            for clip in clips:
                try:
                    chunks.add(self._row(clip), source_of(clip))
                except BadClip as error:
                    skipped.append(str(error))
                    display.say(f"skipped: {error}")
                advance()
        return skipped

    def _done(self, out: Path, clips: Sequence[Clip], record: dict[str, Any]) -> dict[str, str]:
        """Return the clips that `out` holds, after checking that they are still the ones asked for."""
        manifest = read_manifest(out)
        if manifest is None and any(not entry.name.startswith(".") for entry in out.iterdir()):
            raise UsageError(f"{out} is not empty, and is never overwritten: choose another --out, or remove it")
        done: dict[str, str] = {}
        for path in _chunks_in(out):
            with table.reading_parquet(path), table.open_parquet(path) as file:
                done |= json.loads((file.schema_arrow.metadata or {}).get(_SOURCES.encode(), "{}"))
        if manifest and done:
            before = manifest["settings"] | {"encoders": manifest["encoders"]}
            for key, wanted in (record["settings"] | {"encoders": record["encoders"]}).items():
                if before.get(key) != wanted:
                    raise UsageError(
                        f"{out} was prepared with {key} {before.get(key)}, not {wanted}: choose another --out"
                    )
        for clip in clips:
            if clip.problem is None and done.get(clip.name, source_of(clip)) != source_of(clip):
                raise UsageError(
                    f"{clip.name} or its caption has changed since {out} was prepared: choose another --out"
                )
        if not (manifest and manifest["complete"] and done):
            write_record(out / MANIFEST, record | {"complete": False})
        return done

    def _store_negative(self, out: Path) -> None:
        if stored_negative(out, self.negative_prompt) is None:
            tensors = {name: x.contiguous() for name, x in self.encoders.encode_text(self.negative_prompt).items()}
            with replacing(out / NEGATIVE, out / _PARTIAL) as partial:
                save_file(tensors, partial, {"prompt": json.dumps(self.negative_prompt)})

    def _row(self, clip: Clip) -> dict[str, Any]:
        if clip.problem is not None:
            raise BadClip(clip.problem)
        if clip.read is None:
            return {"id": clip.name, **table.encode(self.encoders.encode_text(clip.caption)), "caption": clip.caption}
        frames = clip.read(self.data.sizes, self.data.fps)
        latent = self.encoders.encode_video(to_pixels(frames))
        tensors = {table.LATENT: latent} | self.encoders.encode_text(clip.caption)
        tensors |= self.family.encode_image(self.model, self.encoders, frames[0], len(frames))
        for column, x in tensors.items():
            if not x.isfinite().all():
                raise BadClip(f"{clip.name} gives a {column} that is not finite")
        facts = {"file_name": clip.name, "caption": clip.caption, "media_type": "video"}
        sizes = {"width": frames.shape[2], "height": frames.shape[1], "num_frames": latent.shape[1]}
        timing = {"duration_sec": len(frames) / self.data.fps, "fps": self.data.fps}
        return {"id": clip.name, **table.encode(tensors), **facts, **sizes, **timing}


def _is_text_only(clips: Sequence[Clip]) -> bool:
    return any(clip.read is None and clip.problem is None for clip in clips)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"cannot write {folder}: {error.strerror or error}. The same command goes on from here"
        ) from error


def _chunks_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("data_chunk_*.parquet"))


def _next_number(folder: Path) -> int:
    numbers = (path.stem.rpartition("_")[2] for path in _chunks_in(folder))
    return 1 + max((int(text) for text in numbers if text.isdecimal()), default=-1)


class _Chunks:
    """Buffers rows, and writes them to numbered files. It also flushes on exit, whatever the reason."""

    def __init__(self, folder: Path, number: int, ranks: Ranks) -> None:
        self._folder, self._number, self._written = folder, number, time.monotonic()
        self._digits = 1 if ranks.size == 1 else 9  # files are read in name order
        self._partial = folder / (_PARTIAL if ranks.is_main else f".writing-{ranks.rank}.partial")
        self._waiting: list[tuple[dict[str, Any], str]] = []

    def __enter__(self) -> "_Chunks":
        return self

    def __exit__(self, *_: object) -> None:
        self._flush()

    def add(self, row: dict[str, Any], source: str) -> None:
        self._waiting.append((row, source))
        if len(self._waiting) >= _CHUNK_ROWS or time.monotonic() - self._written > _CHUNK_SECONDS:
            self._flush()

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        if waiting:
            rows, sources = [row for row, _ in waiting], json.dumps({row["id"]: source for row, source in waiting})
            with replacing(
                self._folder / f"data_chunk_{self._number:0{self._digits}}.parquet", self._partial
            ) as partial:
                table.write_rows(partial, rows, {_SOURCES: sources})
            self._number += 1
        self._written = time.monotonic()
