"""What a video run starts from: its model, its encoders and its data, checked against one another."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

from twinops import launcher
from twinops.devices import pick_device
from twinops.errors import UsageError
from twinops.files import cache_folder
from twinops.models import VideoAttention
from twinops.models.hub import absolute
from twinops.models.video.base import TransformerConfig
from twinops.models.video.experts import HIGH, LOW
from twinops.models.video.folders import Description
from twinops.train.checkpoint.run_folder import RunFolder
from twinops.train.parallel.ranks import ALONE, Ranks
from twinops.train.reporting.account import Account
from twinops.train.reporting.display import Display
from twinops.train.video import version1
from twinops.train.video.clips import (
    CATALOGUES,
    MEDIA_SUFFIXES,
    Clip,
    files_under,
    find_clips,
    moving_shapes,
    with_trigger,
)
from twinops.train.video.config import VideoConfig
from twinops.train.video.cutting import clip_of
from twinops.train.video.encoders import TINY, EncoderOptions, Encoders, LatentSpace
from twinops.train.video.families import FAMILIES, Family, family_of
from twinops.train.video.fingerprints import checksums, encoder_fingerprints, parts_for
from twinops.train.video.latents import LatentSet, Row, holds_embeddings
from twinops.train.video.manifest import (
    FINGERPRINT_PREFIX,
    MANIFEST,
    VERSION,
    Damaged,
    data_fingerprint,
    new_folder,
    optional_settings,
    prepare_command,
    read_manifest,
    source_of,
    stored_negative,
)
from twinops.train.video.networks import Origin
from twinops.train.video.preparing import Prepared, Preparer, with_content
from twinops.train.video.table import LATENT, TEXT, TEXT_2, split_pooled

COMPARED_BYTES = 2**28  # the most of the clips' files that is read to compare them; past that, dates must do


def with_absolute_places(config: VideoConfig) -> VideoConfig:
    def fixed(place: str | None) -> str | None:
        return place and absolute(place)

    distill = replace(config.distill, teacher=fixed(config.distill.teacher), critic=fixed(config.distill.critic))
    encoders = TINY if config.encoders == TINY else fixed(config.encoders)
    return replace(config, start_from=fixed(config.start_from), encoders=encoders, distill=distill)


def is_prepared(data: Path) -> bool:
    if not data.is_dir():
        return data.is_file() and holds_embeddings(data)
    if (data / MANIFEST).is_file():
        return True
    if not any(path.name.lower() not in CATALOGUES for path in files_under(data, [".parquet"])):
        return False
    # Latents may have a stray picture beside them, but none with a caption.
    media, has_catalogue = files_under(data, MEDIA_SUFFIXES), bool(files_under(data, CATALOGUES[2:]))
    return not any(
        has_catalogue or x.suffix.lower() in version1.SUFFIXES or x.with_suffix(".txt").exists() for x in media
    )


def require_fit(config: TransformerConfig, encoders: Encoders) -> None:
    """Raise unless the encoders make every column that the model reads, at its width."""
    for column, needed in family_of(config).widths(config).items():
        if (made := encoders.widths.get(column)) != needed:
            raise UsageError(
                f"the model takes a {column} of width {needed}, but the encoders ({encoders.place}) make "
                f"{made or 'none'}: name the model's pipeline with --encoders"
            )


class Inputs:
    """A run's model, encoders and data, opened lazily. `resumed` stands in for a starting model, which may be gone.

    `checkpoint` is the one that the run continues, where that is not a transformer's and so cannot be `resumed`.
    """

    def __init__(
        self,
        config: VideoConfig,
        resumed: Path | None = None,
        *,
        offload: bool = False,
        captions: bool = True,
        checkpoint: Path | None = None,
    ) -> None:
        self.config, self._resumed = with_absolute_places(config), resumed
        self.family: Family = FAMILIES[config.family]
        self._options = EncoderOptions(
            pick_device(config.device),
            config.ops,
            offload=offload,
            tiled=config.tile_vae,
            tiled_decoding=config.sample.tile_vae,
        )
        self._captions, self._checkpoint, self.say = captions, checkpoint or resumed, Display().say
        self._say_once, self._account = cache(self.say), Account()
        self.encoder_fingerprints: dict[str, str] = {}  # of those that `require_readable` has compared
        self._open = cache(Origin.open)  # opening a checkpoint reads all of it, and one model may have three roles
        self._prepared = config.data.path is not None and is_prepared(config.data.path)
        first = LOW if config.experts.train == LOW else HIGH
        self._start: Origin | None = None
        if config.start_from or resumed:
            self._start = self.origin("model", self.config.start_from, frozen=config.lora.rank > 0, expert=first)

    def origin(self, role: str, place: str | None, *, frozen: bool, expert: str = HIGH) -> Origin:
        if self._resumed is not None:
            return Origin.resume(self._resumed, role, place, frozen=frozen)
        assert place is not None
        origin = self._open(place, None, expert)
        if origin.config.family != self.config.family:
            raise UsageError(f"{place} is a {origin.config.family} model, and the preset is for {self.config.family}")
        return origin

    @cached_property
    def encoders(self) -> Encoders | None:
        """The encoders that are named, or the model's, or the data's. Latents from elsewhere may come with none."""
        place = self.config.encoders
        if place is None and self._start is not None and self._start.stored is not None:
            place = self._start.stored.encoders
        if place is None and self._resumed is not None:
            place = Description.read(self._resumed).notes.get("encoders")
        if place is None and self._prepared:
            place = (read_manifest(self.config.data.path or Path()) or {}).get("encoders")
        if place is None and self._prepared:
            return None
        stored = self._start and self._start.stored
        commits = Description.read(self._resumed).commits if self._resumed else stored.commits if stored else {}
        return self.family.encoders(place or TINY, replace(self._options, commits=commits))

    @cached_property
    def space(self) -> LatentSpace:
        if self.encoders is not None:
            return self.encoders.space
        space = self.family.space_for(self._start.config if self._start else self.config.model)
        channels = self.data.widths.get(
            LATENT, self.family.widths(self._start.config)[LATENT] if self._start else space.channels
        )
        if channels == space.channels:
            return space
        self.say(f"latents of {channels} channels are used as they are: --encoders names a VAE to normalise them by")
        return replace(space, channels=channels, mean=(0.0,), std=(1.0,))

    @cached_property
    def start(self) -> Origin:
        """The starting model. A new one takes its input and output widths from the encoders or the data."""
        if self._start is not None:
            origin = self._start
        else:
            widths = self.data.widths if self.encoders is None else self.encoders.widths
            origin = Origin(self.family.fitted(self.config.model, widths, self.space), VideoAttention())
        if self.encoders is not None:
            require_fit(origin.config, self.encoders)
        return origin

    @cached_property
    def widths(self) -> dict[str, int]:
        """The columns that the model reads, and the width of each."""
        return self.family.widths(self.start.config)

    def prepare(self, out: Path, ranks: Ranks = ALONE) -> Prepared:
        if self._prepared:
            raise UsageError(f"{self.config.data.path} is already prepared: give it to train as --data")
        done = self._preparer.prepare(self._clips, out, self._account, ranks)
        self._say_account(self._account)
        return done

    def _say_account(self, account: Account) -> None:
        if self.config.data.path is not None:
            for line in account.lines():
                self.say(line)

    @cached_property
    def _preparer(self) -> Preparer:
        assert self.encoders is not None
        return Preparer(self.start.config, self.encoders, self.config, captions=self._captions)

    @cached_property
    def _clips(self) -> list[Clip]:
        data, trigger = self.config.data, self.config.data.trigger.strip()
        if data.path is None:
            return with_trigger(moving_shapes(), trigger, self._account)
        return find_clips(data.path, captions=self._captions, kind=data.format, account=self._account, trigger=trigger)

    @cached_property
    def _run_fingerprint(self) -> str | None:
        """The fingerprint of the data that a resumed run began on."""
        record = RunFolder(self._checkpoint.parent.parent).read_record() if self._checkpoint else None
        return record.data_fingerprint if record else None

    @cached_property
    def _version_1_run(self) -> tuple[str, list[Clip]] | None:
        """The fingerprint and the raw clips of a resumed run that prepared them in version 1, if they are the same."""
        began_on = self._run_fingerprint
        return (began_on, clips) if began_on and (clips := self._version_1_clips(began_on)) else None

    def _version_1_clips(self, fingerprint: str) -> list[Clip]:
        """Return the raw clips that version 1 finds, if it gave a run on them this fingerprint."""
        if not (self._prepared or fingerprint.startswith(FINGERPRINT_PREFIX)):
            with suppress(UsageError):  # then they are other clips
                clips = version1.find_clips(self.config.data.path, captions=self._captions)
                found = version1.run_fingerprint(self._preparer.settings, self._preparer.encoders.place, clips)
                return clips if found == fingerprint else []
        return []

    def has_fingerprint(self, fingerprint: str) -> bool:
        """Return whether a run had this data. One of version 1 that has no checkpoint starts on it afresh."""
        return fingerprint == self.fingerprint or bool(self._version_1_clips(fingerprint))

    @cached_property
    def data(self) -> LatentSet:
        """The latents. Raw clips are first prepared into the cache."""
        if self._prepared:
            assert self.config.data.path is not None
            stored = LatentSet(self.config.data.path)
            self._require_prepared_as_asked(stored)
            for folder, manifest in stored.manifests.items() if launcher.rank() == 0 else ():
                for line in differences(folder, manifest, [x for x in stored.rows if x.group.path.parent == folder]):
                    self.say(line)
        elif self._version_1_run is None:
            stored = self._cached(self._clips)
        elif (read_manifest(folder := cache_folder() / "clips" / self._version_1_run[0][:32]) or {}).get("complete"):
            stored = LatentSet(folder)
        else:
            self.say(
                "this run began on clips that an earlier twinops prepared, and they have left the cache. They are "
                "encoded again, and may differ where it decoded or tokenised them wrongly, or an encoder has changed"
            )
            stored = self._cached(self._version_1_run[1])
        if self.config.data.path or self._preparer.encoders.pretrained:  # nothing else can be spoiled
            self._say_what_is_unchecked(stored)
        self._leave_out_new_stills(stored)
        return stored

    def _require_prepared_as_asked(self, stored: LatentSet) -> None:
        for key, value in optional_settings(self.config.data).items():
            made = (stored.chunks[path].settings if path in stored.chunks else {} for path in stored.files)
            if any(settings.get(key) != value for settings in made):
                raise UsageError(
                    f"{stored.path} is already encoded, and not with {key} {value!r}: leave out --{key}, or give it "
                    "to `twinops prepare` with the clips themselves"
                )

    def _leave_out_new_stills(self, stored: LatentSet) -> None:
        """Give a resumed run the samples that it began on, if that was when a still needed a size of one frame."""
        manifest = stored.manifests.get(stored.path)
        if not (self._run_fingerprint and manifest and manifest["format_version"] == VERSION):
            return
        videos = [row for row in stored.rows if not row.is_still]
        if len(videos) < len(stored.rows) and all(size[0] > 1 for size in manifest["settings"]["sizes"]):
            samples = {row.id: manifest["samples"][row.id] for row in videos}
            without = data_fingerprint(manifest["settings"], manifest["made_by"], samples)
            if self._version_1_run or without == self._run_fingerprint:
                self.say("this run began without the still pictures, and goes on without them")
                stored.rows, manifest["samples"] = videos, samples

    def _cached(self, clips: list[Clip]) -> LatentSet:
        """Prepare clips into a folder of the cache that is named for them, their encoders and the settings."""
        record, clips = self._preparer.record(clips), with_content(clips)
        name = data_fingerprint(record["settings"], record["made_by"], {clip.name: source_of(clip) for clip in clips})
        folder = cache_folder() / "clips" / name[:32]
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):  # runs that start together wait for one of them to do the work
            self._preparer.prepare(clips, folder, self._account, verify=False)
            self._say_account(self._account)
            try:
                return LatentSet(folder)
            except Damaged:
                self.say(f"{folder} is damaged, and is being mended")
                self._preparer.prepare(clips, folder, Account())
                return LatentSet(folder)

    def _say_what_is_unchecked(self, stored: LatentSet) -> None:
        for folder in sorted(stored.version_1):
            manifest = stored.manifests.get(folder) or read_manifest(folder)
            self._say_once(version1.notice(folder, manifest, self.encoders.place if self.encoders else None))
        if stored.path.is_dir():
            for folder in sorted({path.parent for path in stored.chunks} - stored.manifests.keys()):
                self._say_once(
                    f"{folder} has no {MANIFEST}, so a chunk that is missing from it would not be noticed: "
                    "the same `twinops prepare` writes it again"
                )

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the data. What `prepare` wrote is known by its source, so that a run resumes on a mended folder."""
        if self._version_1_run is not None:
            return self._version_1_run[0]
        if (manifest := self.data.manifests.get(self.data.path)) and manifest["format_version"] == VERSION:
            return data_fingerprint(manifest["settings"], manifest["made_by"], manifest["samples"])
        return self.data.fingerprint

    @cached_property
    def fps(self) -> float:
        return float((read_manifest(self.data.path) or {}).get("settings", {}).get("fps", self.config.data.fps))

    @cached_property
    def negative(self) -> dict[str, Tensor]:
        """The encoded negative prompt: as `prepare` stored it, or else encoded now."""
        prompt = self.config.negative_prompt
        if (stored := stored_negative(self.data.path, prompt)) is not None:
            return stored
        if self.encoders is not None:
            return self.encoders.encode_text(prompt)
        if prompt:
            raise UsageError(
                'negative_prompt needs a text encoder: name one with --encoders, or set it to "" for zeros'
            )
        return self._no_text()

    def read(self, stored: LatentSet, row: Row) -> dict[str, Tensor]:
        """Return what the model reads of a row, with latents trimmed to `data.latent_frames`. Missing text is empty."""
        widths, length = self.widths, self.config.data.latent_frames
        tensors = {name: x[:, :length] if x.ndim == 4 else x for name, x in stored.read(row).items() if name in widths}
        if self._takes_pooled and TEXT in tensors and TEXT_2 not in tensors:
            if not (parts := split_pooled(tensors[TEXT], widths[TEXT_2])):
                self._say_once(f"{stored.path} has samples with no pooled text at all, so the model gets none for them")
            tensors |= parts
        return self._no_text() | tensors

    @property
    def _takes_pooled(self) -> bool:
        return self.space.tokens.get(TEXT_2) == 1

    def _no_text(self) -> dict[str, Tensor]:
        return {column: torch.zeros(0, self.widths[column]) for column in self.family.text_columns}

    def require_readable(self, stored: LatentSet, *, needs_latents: bool) -> None:
        seconds = self.family.text_columns[1:]
        stored.require_widths(self.widths, seconds + (LATENT,) * (not needs_latents))
        self._say_what_is_unchecked(stored)
        self._require_same_encoders(stored)
        for column in seconds:
            if lacking := [row for row in stored.rows if column not in row.tensors]:
                share = f"{len(lacking):,} of {len(stored.rows):,} samples in {stored.path} have no {column}"
                if self._takes_pooled and split_pooled(stored.read(lacking[0])[TEXT], self.widths[column]):
                    self.say(f"{share}, so it is split off from row 0 of {TEXT}, where FastVideo keeps the pooled text")
                else:
                    self.say(
                        f"{share}, from the second text encoder, so the model gets none for them: "
                        "`twinops prepare` stores it"
                    )

    def _require_same_encoders(self, stored: LatentSet) -> None:
        """Raise unless the run's encoders made the chunks, or with no encoders, unless the same ones made them all."""
        parts = parts_for(self.widths)
        made = {(path.parent, tuple(chunk.made_by.items())): chunk.made_by for path, chunk in stored.chunks.items()}
        used = [part for part in parts if any(part in one for one in made.values())]
        ours = encoder_fingerprints(self.encoders, used) if self.encoders and used else {}
        place = self.encoders.place if self.encoders else f"the other chunks of {stored.path}"
        self.encoder_fingerprints |= {part: one for part, one in ours.items() if one}
        if unknown := [part for part, one in ours.items() if not one]:
            self.say(f"cannot tell whether {stored.path} was prepared with {place}: its {unknown[0]} is not at hand")
        for (folder, _), made_by in made.items():
            if other := [x for x in used if x in made_by and ours.setdefault(x, made_by[x]) not in ("", made_by[x])]:
                manifest = stored.manifests.get(folder) or read_manifest(folder)
                origin = f", which came from {manifest['encoders']}," if manifest else ""
                problem = (
                    f"{folder} was prepared with other encoders: its {', '.join(other)}{origin} is not that of {place}"
                )
                if self.config.data.check_encoders:
                    command = "`twinops prepare` again"
                    if manifest and self.encoders:
                        command = prepare_command(manifest | {"encoders": place}, new_folder(folder))
                    raise UsageError(
                        f"{problem} now. Run {command}, or if they encode alike, add --set data.check_encoders=false"
                    )
                self.say(problem)


def differences(folder: Path, manifest: Mapping[str, Any], rows: Sequence[Row]) -> Iterator[str]:
    """Yield lines that say how the clips differ from what was prepared, if they are still where they were."""
    if not (manifest["source"] and (raw := Path(manifest["source"])).exists()):
        return
    account, sources = Account(), {clip_of(name): source for name, source in manifest["samples"].items()}
    captions, trigger = {clip_of(row.id): row.caption for row in rows}, manifest["settings"].get("trigger", "")
    try:
        found = find_clips(raw, captions=manifest["captions"], kind=manifest["source_format"] or None, trigger=trigger)
        usable = {clip.name: clip for clip in found if clip.problem is None}
        files = {clip.path: clip.path.stat() for name, clip in usable.items() if clip.path and name in sources}
        prepared_at, budget, compared = (folder / MANIFEST).stat().st_mtime, COMPARED_BYTES, []
        for path in sorted(files, key=lambda path: -files[path].st_ctime):  # the likeliest to have changed first
            if files[path].st_size <= budget:
                budget -= files[path].st_size
                compared.append(path)
        contents = dict(zip(compared, checksums(compared, reader=-1), strict=True))
    except (UsageError, OSError) as error:
        yield f"note: {folder} may differ from {raw}, which it was made from: {error}"
        return
    for name, source in sources.items():
        if (clip := usable.get(name)) is None:
            account.noticed("sample", "whose clip or caption is gone", name)
        elif clip.caption != captions.get(name, clip.caption):
            account.noticed("caption", "changed since", name)
        elif clip.path in contents:
            now = source_of(replace(clip, content=contents[clip.path]))
            account.noticed("clip", "changed since", name, now != source)
        elif clip.path and files[clip.path].st_ctime > prepared_at:
            account.noticed("clip", "with a new date, and too much to compare", name)
    is_stale, left_out = any(account.lines()), set(manifest["left_out"])
    for name in usable:
        account.noticed("sample", "added since", name, name not in sources and name not in left_out)
    if lines := list(account.lines()):
        yield f"note: {folder} differs from {raw}, which it was made from, and is used as it is"
        yield from lines
        command = prepare_command(manifest, new_folder(folder) if is_stale else folder)
        yield f"note: to train on the present clips, run {command}, and start a new run on that"
