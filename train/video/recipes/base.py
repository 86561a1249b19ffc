"""What the video recipes share: the data's order, the model, its EMA, previews and checkpoints."""

import gc
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from twinops.devices import pick_device
from twinops.errors import UsageError
from twinops.models import VideoAttention
from twinops.models.video.base import TransformerConfig, VideoTransformer
from twinops.models.video.experts import HIGH, LOW, Experts
from twinops.models.video.folders import EXPERTS, Description, assemble
from twinops.ops import Ops
from twinops.train.checkpoint.storage import read_record, write_record
from twinops.train.randomness import sample_generator
from twinops.train.recipe import (
    Batch,
    Objective,
    Parts,
    Preview,
    Recipe,
    Weights,
)
from twinops.train.settings import to_table
from twinops.train.step.offloading import room_for_weights
from twinops.train.video.adapters import Factors, first_adapters, say_which_lack_one
from twinops.train.video.config import Size, VideoConfig
from twinops.train.video.encoders import padded
from twinops.train.video.families import GUIDANCE
from twinops.train.video.families.base import starting_from
from twinops.train.video.inputs import Inputs
from twinops.train.video.latents import BatchOrder, Row, split_rows, with_repeats
from twinops.train.video.networks import (
    EMA,
    ORIGINS,
    Networks,
    Origin,
    Placement,
    ShardedNetworks,
    block_bytes,
    fp8_matrices,
    trained_weights,
)
from twinops.train.video.rollout import require_streamable
from twinops.train.video.sampling import Sampling, decode, preview_requests, sample_latent
from twinops.train.video.stored import (
    BASE,
    BOTH,
    EMA_WEIGHTS,
    LORA,
    MODEL,
    SECOND,
    open_recorded,
    other_of,
)
from twinops.train.video.table import FIRST_FRAME, IMAGE, LATENT, Shape

SPARSITY = "sparsity"


class ClipRecipe(Recipe):
    """The base of recipes whose data is that of `inputs`."""

    inputs: Inputs

    @property
    def fingerprint(self) -> str:
        return self.inputs.fingerprint

    def _has_fingerprint(self, fingerprint: str) -> bool:
        return self.inputs.has_fingerprint(fingerprint)

    @property
    def _data_as_read(self) -> str:
        # Nodes that each prepare raw clips into a cache of their own may order or round them differently.
        return self.inputs.data.fingerprint


class VideoRecipe(ClipRecipe):
    """The base of recipes that train a video transformer. `resumed` is the checkpoint that the run continues."""

    model: VideoTransformer
    average: EMA | None = None  # of the model's weights
    needs_latents = True
    needs_negative = False
    # Whether the loss calls `model.at(timestep)`, and whether it passes on the batch's clean frames.
    takes_experts = takes_clean_frames = False
    is_causal = False  # whether it trains a model that makes a clip block by block

    def __init__(self, config: VideoConfig, resumed: Path | None = None) -> None:
        self.inputs = inputs = Inputs(config, resumed)
        self._resumed = resumed
        self.config, self.family, self.origins = inputs.config, inputs.family, {"model": inputs.start}
        self.boundary = config.experts.boundary or inputs.start.boundary
        self._other_expert: dict[str, str] | None = None  # where to find it, if only one is trained
        self._open_experts()
        if config.flow.first_frame and not self.takes_clean_frames:
            raise UsageError(f"the recipe {config.recipe} takes no first frame: set flow.first_frame to 0")
        if config.flow.first_frame and not self.family.takes_clean_frame(inputs.start.config):
            raise UsageError("flow.first_frame is for a model with expand_timesteps, as Wan 2.2 TI2V is: set it to 0")
        self._require_attention()
        self.open_origins()
        config.attention.require_heads(inputs.start.config.num_attention_heads)
        if inputs.start.attention.gated and not config.attention.gated and resumed is None:
            inputs.say(f"the starting model's VSA gates are left out, since attention.kind is {config.attention.kind}")
        inputs.require_readable(inputs.data, needs_latents=self.needs_latents)
        self.rows, self.held_out = split_rows(inputs.data.rows, config.data.validation_share)
        self._shapes = Counter(map(self.shape_of, inputs.data.rows))
        self._epoch = with_repeats(self.rows, inputs.data, config.data.repeats)
        self.order = BatchOrder(self._epoch, self.bucket_of, config.batch_size, config.seed)
        self.sparsity = config.attention.sparsity if resumed is None else Description.read(resumed).attention.sparsity
        scale = config.flow.embedded_guidance
        self._guidance = self.family.rounded_guidance(inputs.start.config, scale)
        if resumed and self._guidance and "rounded_guidance" not in Description.read(resumed).notes:
            inputs.say(
                f"an earlier twinops gave this run's model a guidance of {1000 * scale:g}. From here on it gets "
                f"{self._guidance:g}, as in published runs and in diffusers' bf16"
            )

        lacks_expert = config.experts.train != BOTH and self._other_expert is None
        if lacks_expert and config.validation.every and config.sample.clips != 0:
            inputs.say("no validation clips are made: they need both experts, and the run has only one")
        self._requests = [] if lacks_expert else preview_requests(inputs, self.sampling())
        guided = any(request.sampling.guided for request in self._requests)
        self.negative = inputs.negative if guided or self.needs_negative else {}
        if inputs.encoders is not None:
            inputs.encoders.release()

    def _open_experts(self) -> None:
        config, inputs, trained = self.config, self.inputs, self.config.experts.train
        if self.boundary is None:
            if trained != BOTH:
                raise UsageError(f"experts.train is {trained}, but the model is one transformer: set experts.boundary")
            return
        if not self.takes_experts:
            raise UsageError(f"the recipe {config.recipe} trains one transformer, and the model has two experts")
        if inputs.start.boundary not in (None, self.boundary):
            inputs.say(f"experts.boundary is {self.boundary}, where the starting model's is {inputs.start.boundary}")
        if self._resumed is None and inputs.start.stored is not None and inputs.start.stored.is_single_file:
            if trained == BOTH:
                raise UsageError(f"{config.start_from} is one expert: say which, with --set experts.train=high or low")
        elif trained == BOTH:
            self.open_second(MODEL, config.start_from, frozen=config.lora.rank > 0)
        elif self._resumed is not None:
            other = self._other_expert = Description.read(self._resumed).notes[EXPERTS]["other"]
            began_at = read_record(self._resumed / ORIGINS, {MODEL: dict})[MODEL]["place"]
            if other is not None and other["place"] == began_at != inputs.start.place:  # it has moved with the start
                self._other_expert = inputs.start.reference() | {
                    key: other[key] for key in other.keys() & {"fingerprint", "expert"}
                }
        elif config.start_from is not None:
            self._other_expert = inputs.origin(
                EXPERTS, config.start_from, frozen=True, expert=other_of(trained)
            ).reference()

    def open_second(self, role: str, place: str | None, *, frozen: bool) -> None:
        """Add the origin of the role's low-noise expert."""
        first = self.origins[role]
        second = self.inputs.origin(role + SECOND, place, frozen=frozen, expert=LOW) if place else replace(first)
        if second.config != first.config:
            raise UsageError(f"the two experts of {place} differ in their config.json")
        self.origins[role + SECOND] = second

    def network(
        self, role: str, make: Callable[[str, Origin], VideoTransformer], name: str, boundary: float | None
    ) -> VideoTransformer:
        """Make the role's transformer, or its two experts."""
        first = make(name, self.origins[role])
        if boundary is None or role + SECOND not in self.origins:
            return first
        return Experts({HIGH: first, LOW: make(name + SECOND, self.origins[role + SECOND])}, boundary)

    def clean_frame(self, step: int, sample: int, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return a sample's conditions for TI2V. A still image is never given, since nothing would be left to learn."""
        if not (share := self.config.flow.first_frame):
            return {}
        drawn = float(torch.rand((), generator=self.generator(step, sample, "first frame")))
        return starting_from(tensors[LATENT], drawn < share and tensors[LATENT].shape[1] > 1)

    def _require_attention(self) -> None:
        """Refuse to train a causal model as a bidirectional one, or the other way around."""
        kind, start = self.config.attention.kind, self.inputs.start
        if self.is_causal:
            if not self.config.attention.is_causal:
                raise UsageError(f"the recipe {self.config.recipe} needs attention.kind causal, not {kind}")
            require_streamable(start.config)
            own, theirs = self.config.attention.to_dict(), start.attention.to_dict()
            for key in own if start.attention.is_causal and self._resumed is None else ():
                if key.endswith("_frames") and own[key] != theirs[key]:
                    self.inputs.say(f"attention.{key} is {own[key]}, where the starting model's is {theirs[key]}")
        elif self.config.attention.is_causal or start.attention.is_causal:
            what = f"{start.place} is a causal model" if start.attention.is_causal else "attention.kind is causal"
            raise UsageError(f"{what}, which the recipes ode and self-forcing train, and {self.config.recipe} does not")

    def open_origins(self) -> None:
        """Add to `origins` where any other network's weights come from, such as a teacher's."""

    @property
    def _reads_weights_after_update(self) -> bool:
        return self.average is not None or type(self).after_update is not VideoRecipe.after_update

    @property
    def _model_every(self) -> int:
        """Return the number of steps between two updates of `model`."""
        return 1

    def describe(self) -> str:
        sizes = [f"{count:,} of {self.inputs.space.size_of(shape)}" for shape, count in self._shapes.most_common()]
        shown = ", ".join(sizes[:4]) + f", and {len(sizes) - 4} more sizes" * (len(sizes) > 4)
        held_out = f"{len(self.held_out):,} held out"
        repeated = f"; {len(self._epoch):,} an epoch, with repeats" * bool(self.config.data.repeats)
        return f"{self.config.data.path or 'built-in moving shapes'}, {shown} ({held_out}){repeated}"

    def shape_of(self, row: Row) -> Shape:
        """Return the shape of the row's latent. A row of text alone has the size in the settings."""
        patch, columns = self.inputs.start.config.patch, self.inputs.widths
        stored = [shape for column in (LATENT, FIRST_FRAME) if column in columns and (shape := row.shape(column))]
        if not stored:
            return self.inputs.space.shape_of(self.config.data.sizes[0], patch)
        first, *others = [(c, min(t, self.config.data.latent_frames or t), h, w) for c, t, h, w in stored]
        if any(length % size for length, size in zip(first[1:], patch, strict=True)):
            raise UsageError(f"{row}: its latent is {list(first)}, which patches of {list(patch)} do not divide")
        if others not in ([], [first]):
            raise UsageError(f"{row}: {LATENT} is {list(first)}, but {FIRST_FRAME} is {list(others[0])}")
        return first

    def bucket_of(self, row: Row) -> tuple[Shape, Shape | None]:
        return self.shape_of(row), row.shape(IMAGE)

    def read(self, row: Row) -> dict[str, Tensor]:
        """Return the row's tensors, with the text padded and the latent normalised."""
        tensors = padded(self.inputs.read(self.inputs.data, row), self.inputs.space.tokens)
        if (latent := tensors.pop(LATENT, None)) is not None and self.needs_latents:
            tensors[LATENT] = self.inputs.space.normalise(latent)
        return tensors

    def generator(self, step: int, sample: int, purpose: str) -> torch.Generator:
        return sample_generator(self.config.seed, step, sample, purpose)

    def collate(self, samples: Sequence[Mapping[str, Tensor]], shape: Shape, sparsity: float) -> Batch:
        # Straight into pinned memory, which is used again. The first write to new pages takes longer than the copy.
        pinned = pick_device(self.config.device).type == "cuda"
        tensors = {
            name: torch.stack(
                [sample[name] for sample in samples],
                out=torch.empty(len(samples), *x.shape, dtype=x.dtype, pin_memory=pinned),
            )
            for name, x in samples[0].items()
        }
        tensors[GUIDANCE] = torch.full((len(samples),), self.config.flow.embedded_guidance)
        tensors[SPARSITY] = torch.tensor(sparsity, dtype=torch.float64)
        tokens = len(samples) * prod(shape[1:]) // prod(self.inputs.start.config.patch)
        return Batch(tensors, weight=len(samples), tokens=tokens, on_host=(SPARSITY,))

    def drop_captions(self, batch: Batch, step: int, samples: range, chance: float) -> Batch:
        dropped = [
            bool(torch.rand((), generator=self.generator(step, sample, "dropout")) < chance) for sample in samples
        ]
        for column in self.family.text_columns:
            batch.tensors[column][dropped] = 0
            batch.tensors[f"{column}_length"][dropped] = 0
        return replace(batch, reaches_all=not all(dropped))

    def sparsity_at(self, step: int) -> float:
        return self.config.ramp.sparsity(step, self.config.attention.sparsity)

    def networks(self, ops: Ops, device: torch.device) -> Networks:
        if self._mesh.layout.shards_weights:
            if self._is_fp8:
                raise UsageError(
                    "--frozen-weights fp8 needs whole weights: leave out --shard, --offload and --tensor-parallel"
                )
            return ShardedNetworks(ops, device, self.config.lora, self._mesh, self._resumed)
        origins = set(self.origins.values())
        size = sum(block_bytes(one.config, one.attention, device, fp8=self._is_fp8) for one in origins)
        placement = Placement(device, size, room_for_weights(size, self._budget), fp8=self._is_fp8)
        return Networks(ops, device, self.config.lora, self._mesh, placement)

    @property
    def _is_fp8(self) -> bool:
        return self.config.frozen_weights == "fp8"

    def _stored_in_fp8(self, parts: Parts) -> list[Tensor]:
        if not self._is_fp8:
            return []
        if not (matrices := fp8_matrices(parts.blocks)):
            raise UsageError("--frozen-weights fp8 is for a LoRA's base or a teacher, and this run trains all weights")
        return matrices

    def placement_beside(
        self, config: TransformerConfig, attention: VideoAttention, device: torch.device, others: int
    ) -> Placement:
        """Return where a model goes that is loaded only to sample from, beside `others` of its size."""
        size = block_bytes(config, attention, device, fp8=False)
        return Placement(device, size, max(0, room_for_weights((1 + others) * size, self._budget) - others * size))

    def _first_factors(self) -> dict[str, Factors]:
        """Return the factors that the run goes on training, by the name of their network."""
        found = first_adapters(self.config, self.boundary)
        for one in chain(*found.values()):
            self.inputs.say(f"going on from {one.place}: {len(one.factors):,} layers, at rank {self.config.lora.rank}")
        say_which_lack_one(list(found), list(found.values()), self.inputs.say)
        return {name: own[0].factors for name, own in zip((BASE, BASE + SECOND), found.values(), strict=False) if own}

    def build(self, ops: Ops, device: torch.device, *, resuming: bool) -> Parts:
        networks = self.networks(ops, device)
        saved = self.build_model(networks)
        objective = Objective("model", self.model, self.config.optimizer, may_be_silent=self.model.idle)
        return Parts([objective], saved | networks.frozen_to_save, self.model.layers)

    def build_model(self, networks: Networks) -> dict[str, Weights]:
        """Make `model` and its EMA, and return what a checkpoint holds of them."""
        if self._resumed is None:
            networks.first_factors = self._first_factors()
        make = partial(networks.trainable, attention=self.config.attention)
        model = self.model = self.network(MODEL, make, BASE, self.boundary)
        if self.config.ema.decay:
            self.average = EMA(model, self.config.ema)
        saved: dict[str, Weights] = {}
        # Each expert has files of its own, under the tensor names of a single transformer.
        for expert, one in (model.experts or {"": model}).items():
            suffix, prefix = SECOND if expert == LOW else "", f"{expert}." if expert else ""
            trained = trained_weights(one)
            saved |= {LORA + suffix: trained} if self.config.lora.rank else {MODEL + suffix: one}
            if self.average is not None:
                saved[EMA_WEIGHTS + suffix] = {name: self.average.weights[prefix + name] for name in trained}
        return saved

    def after_update(self, step: int) -> None:
        if step % self._model_every:
            return
        self.sparsity = self.sparsity_at(step)
        if self.average is not None:
            self.average.update(step)

    def _usual_size(self) -> Size:
        """Return the commonest size of the videos, or among stills alone, the size that they were prepared under."""
        sizes = [self.inputs.space.size_of(shape) for shape, _ in self._shapes.most_common()]
        made = [Size(*chunk.settings["sizes"][0]) for chunk in self.inputs.data.chunks.values()]
        return next((size for size in (*sizes, *made) if size.frames > 1), sizes[0])

    def sampling(self) -> Sampling:
        """Return the default settings for sampling the trained model."""
        config, size = self.config, self._usual_size()
        embedded = config.sample.embedded_guidance
        return Sampling(
            **size._asdict(),
            fps=self.inputs.fps,
            steps=config.sample.steps,
            guidance=config.sample.guidance,
            guidance_2=None if self.boundary is None else config.sample.guidance_2,
            embedded_guidance=config.flow.embedded_guidance if embedded is None else embedded,
            negative_prompt=config.negative_prompt,
            shift=config.sample.shift or config.flow.shift,
            context_noise=config.distill.context_noise if self.is_causal else None,
        )

    def previews(self, checked: Callable[[], AbstractContextManager[None]]) -> Iterator[Preview]:
        return self._previews(checked, self.sparsity)

    def _previews_at_start(self, checked: Callable[[], AbstractContextManager[None]]) -> Iterable[Preview]:
        return self._previews(checked, self.sparsity_at(0)) if self.config.sample.at_start else ()

    def _previews(self, checked: Callable[[], AbstractContextManager[None]], share: float) -> Iterator[Preview]:
        if (encoders := self.inputs.encoders) is None:
            return
        sparsity, ranks = torch.tensor(share, dtype=torch.float64), self._mesh.ranks
        try:
            with ranks.together(patient=True):
                model = self._with_other_expert() if self._requests else None
            if not all(ranks.all_gather(model is not None)) or model is None:
                return
            for request in self._requests:
                with checked(), self.average.in_use() if self.average and self.config.sample.ema else nullcontext():
                    latent = sample_latent(model, encoders, request, self.negative, self.config.seed, sparsity)
                with ranks.together(patient=True):  # all ranks sample, since they share the model
                    frames = decode(encoders, latent) if ranks.is_main else torch.empty(0)
                yield Preview(request.caption, frames, request.sampling.fps)
        finally:
            model = None
            if self._other_expert is not None:
                gc.collect()  # streamed blocks refer to themselves
            encoders.release()

    def _with_other_expert(self) -> VideoTransformer | None:
        """Return the model to sample from. An expert that is not trained is loaded for this alone."""
        if self._other_expert is None or self.boundary is None:
            return self.model
        try:
            stored = open_recorded(self._other_expert)
        except UsageError as error:  # it may be another run's, which has gone on since
            self.inputs.say(f"no validation clips are made, for want of the other expert: {error}")
            return None
        config, attention, trained = stored.description.config, stored.description.attention, self.config.experts.train
        placement = self.placement_beside(config, attention, self.model.device, 1)
        other = assemble(config, placement.place_all(config, stored.weights()), self.model.ops, attention)
        if placement.streams:
            placement.stream_for_sampling(other.layers)
        other.sequence = self._mesh.sequence
        # It keeps its own sparsity, as in `generate`, whatever this run's is by now.
        other.register_forward_pre_hook(lambda _, args, named: (args, named | {"sparsity": None}), with_kwargs=True)
        return Experts({trained: self.model, other_of(trained): other}, self.boundary)

    def save_extras(self, folder: Path) -> None:
        start, encoders, lora = self.inputs.start, self.inputs.encoders, self.config.lora
        notes: dict[str, object] = {"encoders": encoders and encoders.place, "sampling": to_table(self.sampling())}
        if encoders is not None and encoders.commits:
            notes["commits"] = encoders.commits
        if encoders is not None and encoders.pretrained:
            notes["made_by"] = self.inputs.encoder_fingerprints
        if self._guidance:
            notes["rounded_guidance"] = self._guidance
        for suffix in ("", SECOND) if lora.rank else ():
            if (origin := self.origins.get(MODEL + suffix)) is not None:
                base = origin.reference() if origin.is_persistent else None
                notes[LORA + suffix] = {"scale": (lora.alpha or lora.rank) / lora.rank, "base": base}
        if self.boundary is not None:
            holds = self.config.experts.train
            notes[EXPERTS] = {"boundary": self.boundary, "holds": holds, "other": self._other_expert}
        Description(start.config, replace(self.config.attention, sparsity=self.sparsity), notes).write(folder)
        write_record(folder / ORIGINS, {role: origin.record() for role, origin in self.origins.items()})


def on_host(batch: Batch, numbers: Mapping[str, float]) -> Batch:
    """Add numbers that the loss can read without waiting for the device."""
    scalars = {name: torch.tensor(number, dtype=torch.float64) for name, number in numbers.items()}
    return replace(batch, tensors={**batch.tensors, **scalars}, on_host=(*batch.on_host, *scalars))
