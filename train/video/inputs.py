"""What a video run starts from: its model, its encoders and its data, checked against one another."""

import hashlib
import json
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

from twinops.devices import pick_device
from twinops.errors import UsageError
from twinops.files import cache_folder
from twinops.models import VideoAttention
from twinops.models.hub import absolute
from twinops.models.video.base import TransformerConfig
from twinops.models.video.folders import Description
from twinops.train.parallel.ranks import ALONE, Ranks
from twinops.train.reporting.display import Display
from twinops.train.video.clips import Clip, files_under, find_clips, moving_shapes
from twinops.train.video.config import VideoConfig
from twinops.train.video.encoders import TINY, EncoderOptions, Encoders, LatentSpace
from twinops.train.video.families import FAMILIES, Family, family_of
from twinops.train.video.latents import LatentSet, Row, holds_embeddings
from twinops.train.video.media import VIDEO_SUFFIXES
from twinops.train.video.networks import Origin
from twinops.train.video.preparing import MANIFEST, Prepared, Preparer, read_manifest, source_of, stored_negative
from twinops.train.video.table import LATENT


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
    return bool(files_under(data, [".parquet"])) and not files_under(data, VIDEO_SUFFIXES)


def require_fit(config: TransformerConfig, encoders: Encoders) -> None:
    """Raise unless the encoders make every column that the model reads, at its width."""
    for column, needed in family_of(config).widths(config).items():
        if (made := encoders.widths.get(column)) != needed:
            raise UsageError(
                f"the model takes a {column} of width {needed}, but the encoders ({encoders.place}) make "
                f"{made or 'none'}: name the model's pipeline with --encoders"
            )


class Inputs:
    """A run's model, encoders and data, opened lazily. `resumed` stands in for a starting model, which may be gone."""

    def __init__(
        self, config: VideoConfig, resumed: Path | None = None, *, offload: bool = False, captions: bool = True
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
        self._captions, self.say = captions, Display().say
        self._open = cache(Origin.open)  # opening a checkpoint reads all of it, and one model may have three roles
        self._prepared = config.data.path is not None and is_prepared(config.data.path)
        self._start = (
            self.origin("model", self.config.start_from, frozen=config.lora.rank > 0)
            if config.start_from or resumed
            else None
        )

    def origin(self, role: str, place: str | None, *, frozen: bool) -> Origin:
        if self._resumed is not None:
            return Origin.resume(self._resumed, role, place, frozen=frozen)
        assert place is not None
        origin = self._open(place)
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
            place = (read_manifest(self.data.path) or {}).get("encoders")
        if place is None and self._prepared:
            return None
        return self.family.encoders(place or TINY, self._options)

    @cached_property
    def space(self) -> LatentSpace:
        if self.encoders is not None:
            return self.encoders.space
        space = self.family.published_space()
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

    def prepare(self, out: Path, ranks: Ranks = ALONE) -> Prepared:
        if self._prepared:
            raise UsageError(f"{self.config.data.path} is already prepared: give it to train as --data")
        return self._preparer.prepare(self._clips, out, ranks)

    @cached_property
    def _preparer(self) -> Preparer:
        assert self.encoders is not None
        return Preparer(
            self.start.config,
            self.encoders,
            self.config.data,
            negative_prompt=self.config.negative_prompt,
            tiled=self.config.tile_vae,
        )

    @cached_property
    def _clips(self) -> list[Clip]:
        return (
            moving_shapes()
            if self.config.data.path is None
            else find_clips(self.config.data.path, captions=self._captions)
        )

    @cached_property
    def data(self) -> LatentSet:
        """The latents. Raw clips are first prepared into the cache."""
        if self._prepared:
            folder = self.config.data.path
            assert folder is not None
            if not (read_manifest(folder) or {}).get("complete", True):
                raise UsageError(f"{folder} is not finished: run the same `twinops prepare` again")
            return LatentSet(folder)
        folder = cache_folder() / "clips" / self.fingerprint[:32]
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):  # runs that start together wait for one of them to do the work
            self.prepare(folder)
        return LatentSet(folder)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the data. Raw clips are hashed by their source, since encoding again may round differently."""
        if self._prepared:
            return self.data.fingerprint
        sources = [(clip.name, source_of(clip)) for clip in self._clips]
        key = json.dumps([self._preparer.settings, self._preparer.encoders.place, sources])
        return hashlib.sha256(key.encode()).hexdigest()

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
        widths, length = self.family.widths(self.start.config), self.config.data.latent_frames
        tensors = {name: x[:, :length] if x.ndim == 4 else x for name, x in stored.read(row).items() if name in widths}
        return self._no_text() | tensors

    def _no_text(self) -> dict[str, Tensor]:
        widths = self.family.widths(self.start.config)
        return {column: torch.zeros(0, widths[column]) for column in self.family.text_columns}

    def require_readable(self, stored: LatentSet, *, needs_latents: bool) -> None:
        seconds = self.family.text_columns[1:]
        stored.require_widths(self.family.widths(self.start.config), seconds + (LATENT,) * (not needs_latents))
        for column in seconds:
            if lacking := sum(column not in row.tensors for row in stored.rows):
                self.say(
                    f"{lacking:,} of {len(stored.rows):,} samples in {stored.path} have no {column}, from the second "
                    "text encoder, so the model gets none for them: `twinops prepare` stores it"
                )
