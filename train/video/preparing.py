"""Encode clips into numbered parquet files, a few at a time, so that finished work survives any stop."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from twinops.errors import RunError, UsageError
from twinops.files import LOCK, holding, replacing
from twinops.models.video.base import TransformerConfig
from twinops.signals import exiting_cleanly
from twinops.train.checkpoint.storage import write_record
from twinops.train.parallel.ranks import ALONE, Ranks
from twinops.train.reporting.account import Account
from twinops.train.reporting.display import Display
from twinops.train.video import table, version1
from twinops.train.video.chunk_files import ChunkWriter, next_number, record_if_whole, set_aside, sound_chunks
from twinops.train.video.clips import Clip
from twinops.train.video.config import Size, VideoConfig
from twinops.train.video.cutting import Cutter, clip_of
from twinops.train.video.encoders import Encoders
from twinops.train.video.families import family_of
from twinops.train.video.fingerprints import checksums, digest, encoder_fingerprints, parts_for
from twinops.train.video.manifest import (
    MANIFEST,
    NEGATIVE,
    OPTIONAL_SETTINGS,
    VERSION,
    Chunk,
    Sample,
    lost_manifest,
    negative_checksum,
    optional_settings,
    read_manifest,
    source_of,
    stored_negative,
    write_manifest,
)
from twinops.train.video.media import DECODING_VERSION, BadClip, to_pixels

_MOST_NAMED = 8


@dataclass(frozen=True)
class Prepared:
    added: int
    found: int  # from an earlier call
    skipped: list[str]


def with_content(clips: Sequence[Clip], ranks: Ranks = ALONE) -> list[Clip]:
    """Return `clips` with the checksums of their files, of which each rank reads a share."""
    paths = list(dict.fromkeys(clip.path for clip in clips if clip.path and not (clip.content or clip.problem)))
    with ranks.together(patient=True):
        own = paths[ranks.rank :: ranks.size]
        share = dict(zip(own, checksums(own, ranks.rank), strict=True))
    found = {path: one for share in ranks.all_gather(share) for path, one in share.items()}
    return [replace(clip, content=found[clip.path]) if clip.path in found else clip for clip in clips]


class Preparer:
    def __init__(self, model: TransformerConfig, encoders: Encoders, config: VideoConfig, *, captions: bool) -> None:
        self.model, self.encoders, self.negative_prompt = model, encoders, config.negative_prompt
        self.data = data = config.data
        self.family, self._captions = family_of(model), captions
        self._made_by: dict[bool, dict[str, str]] = {}
        for size in data.sizes:
            encoders.space.shape_of(size, model.patch)
        self.settings = {
            "family": model.family,
            "sizes": [list(size) for size in data.sizes],
            "fps": data.fps,
            "columns": self.family.widths(model),
            "tile_vae": config.tile_vae or None,  # a manifest without the key is untiled too
        } | optional_settings(data)
        self._cutter = Cutter(data, encoders.space.space * math.lcm(*model.patch[1:]))
        # An image-to-video model is given a still as its condition, and so has nothing to learn from it.
        self._takes_stills = model.patch[0] == 1 and not self.family.takes_image(model)

    def record(self, clips: Sequence[Clip]) -> dict[str, Any]:
        """Return the manifest's entries on how `clips` are encoded."""
        if (text_only := _is_text_only(clips)) not in self._made_by:
            columns = self.family.text_columns if text_only else self.family.widths(self.model)
            self._made_by[text_only] = encoder_fingerprints(self.encoders, parts_for(columns), fetch=True)
        settings = self.settings | {"text_only": text_only, "decoding": DECODING_VERSION}
        return {"settings": settings, "encoders": self.encoders.place, "made_by": self._made_by[text_only]}

    def prepare(
        self, clips: Sequence[Clip], out: Path, account: Account, ranks: Ranks = ALONE, *, verify: bool = True
    ) -> Prepared:
        """Encode `clips` into a new or empty folder, or go on with one that these settings began, and mend it.

        Without `verify`, the chunks that are there are known by their footers, and their rows are not read.
        """
        with ranks.together(patient=True):
            record = self.record(clips)
        ranks.require_same("clips or settings", digest([record, [clip.name for clip in clips]]))
        record["source"] = str(self.data.path.absolute()) if self.data.path else ""
        record |= {"source_format": self.data.format or "", "captions": self._captions}

        def claim() -> tuple[dict[str, Any] | None, list[Path]]:
            with _writing(out):
                held.enter_context(holding(out, MANIFEST))
                manifest, files = read_manifest(out), sorted(out.glob("[!.]*.[pP][aA][rR][qQ][uU][eE][tT]"))
                manifest = manifest or lost_manifest([record_if_whole(path, verify=False) for path in files])
                if manifest is None and any(not entry.name.startswith(".") for entry in out.iterdir()):
                    raise UsageError(
                        f"{out} is not empty, and is never overwritten: choose another --out, or remove it"
                    )
                return manifest, files

        with ExitStack() as held:
            held.callback(self.encoders.release)
            manifest, files = ranks.on_main(claim)
            ranks.require_shared(out / LOCK)
            if manifest and files:
                _require_same_record(out, manifest, record)
                if manifest["format_version"] < VERSION:
                    return self._continue_version_1(
                        out, manifest | {"source": record["source"]}, files, clips, account, ranks
                    )
            clips = with_content(clips, ranks)
            chunks = sound_chunks(files, manifest, ranks, verify) if manifest else {}
            _require_same_clips(out, chunks, clips)
            done = _by_clip(chunks)
            waiting = [clip for clip in clips if clip.name not in done]
            record["negative"] = manifest["negative"] if manifest and chunks else 0

            def begin() -> None:
                with _writing(out):
                    if waiting:
                        write_manifest(out, record | {"complete": False, "chunks": _checksums_of(chunks)})
                    set_aside(out, files, manifest, chunks, account)

            ranks.on_main(begin)
            written, skipped = self._add(out, waiting, next_number(chunks), record, account, ranks)
            record |= {
                "skipped": list(skipped.values()),
                "left_out": [clip.name for clip in waiting if clip.name in skipped and not clip.problem],
            }
            ranks.on_main(lambda: self._finish(out, record, chunks | written, clips, account))
        added, found = (sum(len(chunk.samples) for chunk in some.values()) for some in (written, chunks))
        return Prepared(added, found, list(skipped.values()))

    def _continue_version_1(
        self,
        out: Path,
        manifest: dict[str, Any],
        files: Sequence[Path],
        clips: Sequence[Clip],
        account: Account,
        ranks: Ranks,
    ) -> Prepared:
        """Go on with a folder of version 1, in that format.

        It gets only clips that version 1 would find, so that the same command leaves a run on it able to resume.
        """
        with ranks.together(patient=True):
            chunks = {path.name: version1.read_chunk(path) for path in files}
            _require_same_clips(out, chunks, clips := list(map(version1.with_content, clips)))
            done, known = {name for chunk in chunks.values() for name in chunk.samples}, set[str]()
            with suppress(UsageError):
                known = {clip.name for clip in version1.find_clips(self.data.path, captions=self._captions)}
        for clip in clips:
            if clip.name in done:
                account.read("clip", "prepared earlier", clip.name)
            elif clip.name not in known:
                account.skipped("clip", "of a kind that only a new folder takes", clip.name)
        waiting = [clip for clip in clips if clip.name in known and clip.name not in done]
        record = {"settings": manifest["settings"], "encoders": manifest["encoders"]}
        numbered, self._takes_stills = next_number(chunks), False
        written, skipped = self._add(
            out, waiting, numbered, record | {"made_by": {}}, account, ranks, version1.to_footer
        )
        for name, sample in (pair for chunk in written.values() for pair in chunk.samples.items()):
            account.read("clip", sample.size or "text alone", name)

        def finish() -> None:
            with _writing(out):
                self._store_negative(out, is_sound=True)
                write_record(out / MANIFEST, record | {"complete": True, "skipped": list(skipped.values())})

        ranks.on_main(finish)
        Display().say(version1.notice(out, manifest, None))
        return Prepared(len(waiting) - len(skipped), len(done), list(skipped.values()))

    def _add(
        self,
        out: Path,
        clips: Sequence[Clip],
        number: int,
        record: Mapping[str, Any],
        account: Account,
        ranks: Ranks,
        footer: Callable[[Chunk], dict[str, str]] = Chunk.to_footer,
    ) -> tuple[dict[str, Chunk], dict[str, str]]:
        """Encode each rank's share into chunks from `number` on. Return them, and each skipped clip's problem."""
        first, end = (len(clips) * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
        # A rank writes no more files than it has clips, so each has numbers of its own, in the clips' order.
        writer = ChunkWriter(out, number + first, record, ranks, footer)
        with ranks.together(patient=True), _writing(out), exiting_cleanly(), writer:
            own = self._encode(clips[first:end], writer, "preparing" + " rank 0's share" * (ranks.size > 1))
        skipped = [one for share in ranks.all_gather(own) for one in share]
        for place, (name, reason, problem) in enumerate(skipped):
            account.skipped("clip", reason, name)
            if place >= len(own):
                Display().say(f"skipped: {problem}")
        written = {name: chunk for share in ranks.all_gather(writer.written) for name, chunk in share.items()}
        return written, {name: problem for name, _, problem in skipped}

    def _encode(self, clips: Sequence[Clip], chunks: ChunkWriter, title: str) -> list[tuple[str, str, str]]:
        """Encode `clips` into `chunks`. Return the name, the reason and the message of each that was skipped."""
        display, skipped, limits = Display(), [], self.encoders.space.tokens
        with display.counting(title, len(clips)) as advance:
            for clip in clips:
                try:
                    rows = self._rows(clip)
                except BadClip as error:
                    skipped.append((clip.name, error.reason, str(error)))
                    display.say(f"skipped: {error}")
                else:
                    is_cut = any(
                        1 < most <= row[f"{column}_shape"][0]
                        for row, _ in rows[:1]
                        for column, most in limits.items()
                        if f"{column}_shape" in row
                    )
                    chunks.add([(x, Sample(source_of(clip), table.row_checksum(x), size, is_cut)) for x, size in rows])
                advance()
        return skipped

    def _finish(
        self, out: Path, record: dict[str, Any], chunks: Mapping[str, Chunk], clips: Sequence[Clip], account: Account
    ) -> None:
        if not (samples := _by_clip(chunks)):
            Display().say("\n".join(account.lines()))
            raise UsageError(f"none of the {len(clips)} clips could be used. The first: {record['skipped'][0]}")
        kept, seen = [clip for clip in clips if clip.name in samples], set()
        for clip in kept:
            own, content = list(samples[clip.name].values()), clip.content if clip.path else source_of(clip)
            unit, example = ("clip", clip.name) if own[0].size else ("prompt", clip.caption[:40])
            for sample in own:
                kind = "picture" if sample.size.startswith("1x") else "window" if self.data.windows > 1 else unit
                account.read(kind, sample.size or "text alone", example)
            account.noticed("caption", "at the text encoder's limit, where the rest is cut", example, own[0].is_cut)
            account.noticed(unit, "the same as an earlier one", example, content in seen)
            seen.add(content)
        with _writing(out):
            self._store_negative(out, is_sound=record["negative"] == negative_checksum(out))
            sources = {name: sample.source for clip in kept for name, sample in samples[clip.name].items()}
            listed = {"chunks": _checksums_of(chunks), "samples": sources}
            write_manifest(out, record | listed | {"negative": negative_checksum(out), "complete": True})

    def _store_negative(self, out: Path, *, is_sound: bool) -> None:
        if not is_sound or stored_negative(out, self.negative_prompt) is None:
            tensors = {name: x.contiguous() for name, x in self.encoders.encode_text(self.negative_prompt).items()}
            with replacing(out / NEGATIVE) as path:
                save_file(tensors, path, {"prompt": json.dumps(self.negative_prompt)})

    def _rows(self, clip: Clip) -> list[tuple[dict[str, Any], str]]:
        """Return the cells and the size of each of a clip's samples."""
        if clip.problem is not None:
            raise clip.problem
        if clip.read is None:
            tensors = _finite(clip, self.encoders.encode_text(clip.caption))
            return [({"id": clip.name, **table.encode(tensors), "caption": clip.caption}, "")]
        text = cache(partial(self.encoders.encode_text, clip.caption))
        return [self._row(clip, name, frames, text) for name, frames in self._cutter.samples(clip)]

    def _row(
        self, clip: Clip, name: str, frames: Tensor, text: Callable[[], dict[str, Tensor]]
    ) -> tuple[dict[str, Any], str]:
        if len(frames) == 1 and not self._takes_stills and all(size.frames > 1 for size in self.data.sizes):
            problem = f"{clip.path} is a still picture: add {list(frames.shape[:3])} to data.buckets"
            raise BadClip(problem, "a picture, and no size has one frame")
        latent = self.encoders.encode_video(to_pixels(frames))
        tensors = {table.LATENT: latent} | text()
        tensors |= self.family.encode_image(self.model, self.encoders, frames[0], len(frames))
        facts = {"file_name": clip.name, "caption": clip.caption, "media_type": "video" if len(frames) > 1 else "image"}
        sizes = {"width": frames.shape[2], "height": frames.shape[1], "num_frames": latent.shape[1]}
        timing = {"duration_sec": len(frames) / self.data.fps, "fps": self.data.fps}
        cells = {"id": name, **table.encode(_finite(clip, tensors)), **facts, **sizes, **timing}
        return cells, str(Size(*frames.shape[:3]))


def _finite(clip: Clip, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    for column, x in tensors.items():
        if not x.isfinite().all():
            raise BadClip(f"{clip.name} gives a {column} that is not finite", "not finite")
    return tensors


def _by_clip(chunks: Mapping[str, Chunk]) -> dict[str, dict[str, Sample]]:
    found: defaultdict[str, dict[str, Sample]] = defaultdict(dict)
    for chunk in chunks.values():
        for name, sample in chunk.samples.items():
            found[clip_of(name)][name] = sample
    return dict(found)


def _require_same_record(out: Path, manifest: Mapping[str, Any], record: Mapping[str, Any]) -> None:
    before, wanted = OPTIONAL_SETTINGS | manifest["settings"], OPTIONAL_SETTINGS | record["settings"]
    if manifest["format_version"] < VERSION:  # which knew encoders by their place alone
        before = before | {"encoders": manifest["encoders"], "decoding": wanted["decoding"]}
        wanted = wanted | {"encoders": record["encoders"]}
    for key, value in wanted.items():
        if before.get(key) != value:
            old, new = (repr(one) if key == "trigger" else one for one in (before.get(key), value))
            raise UsageError(f"{out} was prepared with {key} {old}, not {new}: choose another --out")
    if other := [part for part, one in manifest["made_by"].items() if record["made_by"].get(part) != one]:
        raise UsageError(
            f"{out} was prepared with other encoders: its {', '.join(other)} came from {manifest['encoders']}, and "
            f"is not what {record['encoders']} holds now. Choose another --out"
        )


def _require_same_clips(out: Path, chunks: Mapping[str, Chunk], clips: Sequence[Clip]) -> None:
    sources = {clip.name: source_of(clip) for clip in clips}
    stale = {
        clip_of(name): file
        for file, chunk in chunks.items()
        for name, sample in chunk.samples.items()
        if sources.get(clip_of(name)) != sample.source
    }
    if stale:
        name, files = next(iter(stale)), list(dict.fromkeys(stale.values()))
        what = f"{name} or its caption has changed" if name in sources else f"{name} has been removed from the data"
        others = f", and {len(stale) - 1:,} more have changed or gone ({_some(list(stale)[1:])})" * (len(stale) > 1)
        in_place = f", or delete {', '.join(files)} from it and run this again" * (len(files) <= _MOST_NAMED)
        raise UsageError(f"{what} since {out} was prepared{others}: choose another --out{in_place}")


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + ", ..." * (len(names) > _MOST_NAMED)


def _checksums_of(chunks: Mapping[str, Chunk]) -> dict[str, str]:
    return {name: chunk.checksum for name, chunk in chunks.items()}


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
