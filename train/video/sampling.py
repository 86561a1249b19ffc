"""Sample clips: many guided steps under diffusers' scheduler, or a student's few, for a clip or for each block."""

import inspect
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from types import MethodType
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from twinops.errors import RunError, UsageError
from twinops.extras import import_extra
from twinops.models._settings import Settings, one_of
from twinops.models.fp8 import require_fp8, use_fp8
from twinops.models.groups import ALONE, Group
from twinops.models.video.base import TextCache, TransformerConfig, VideoTransformer
from twinops.models.video.experts import HIGH, LOW, Experts, expert_for
from twinops.models.video.folders import assemble, require_causality_kept
from twinops.models.weights import prefix_errors
from twinops.ops import Ops
from twinops.parity import Gate
from twinops.parity.gate.compiled_blocks import CompileCheck
from twinops.parity.gate.fp8_matmuls import FP8Check
from twinops.parity.guard.tracing import Taps
from twinops.train.config import Count, Integer, NonNegative, Positive
from twinops.train.reporting.display import Display
from twinops.train.settings import override
from twinops.train.step.execution import autocast_on, should_compile
from twinops.train.step.recomputing import keeping_all
from twinops.train.video.adapters import adapters_for, merge, say_which_lack_one
from twinops.train.video.config import ContextNoise, Fps, Size, Timesteps
from twinops.train.video.encoders import EncoderOptions, Encoders, PipelineEncoders, padded
from twinops.train.video.families import GUIDANCE, Conditions, family_of
from twinops.train.video.families.base import CLEAN_FRAME, starting_from, with_clean_frame
from twinops.train.video.fingerprints import encoder_fingerprints
from twinops.train.video.inputs import Inputs, require_fit
from twinops.train.video.latents import LatentSet, Row, holds_embeddings
from twinops.train.video.media import read_image, to_frames, to_pixels
from twinops.train.video.networks import for_inference, inference_dtypes
from twinops.train.video.noise import TIMESTEPS, add_noise, shift_sigma, sigmas_of
from twinops.train.video.prompts import Prompt, read_prompts
from twinops.train.video.rollout import Rollout, require_streamable
from twinops.train.video.schedulers import SCHEDULERS, started_scheduler
from twinops.train.video.stored import StoredModel
from twinops.train.video.table import FIRST_FRAME, LATENT

# How published causal models are sampled. FastVideo's class holds these, and no file.
_SELF_FORCING = {
    "timesteps": [TIMESTEPS * shift_sigma(n / 4, 5.0) for n in (4, 3, 2, 1)],
    "shift": 5.0,
    "guidance": 1.0,
}


@dataclass(frozen=True, kw_only=True)
class Sampling(Settings):
    frames: Count = 81
    height: Count = 480
    width: Count = 832
    fps: Fps = 16.0
    steps: Annotated[Integer, Field(ge=1, le=10_000, description="at least 1 and at most 10,000")] = 50
    guidance: NonNegative = 5.0
    guidance_2: NonNegative | None = None  # a low-noise expert's; None is `guidance`
    embedded_guidance: NonNegative = 6.0  # for a model that takes one
    negative_prompt: str = ""
    shift: Positive | None = None  # None is the scheduler's own
    scheduler: Annotated[str, one_of(*SCHEDULERS)] | None = None  # None is the pipeline's
    timesteps: Timesteps | None = None  # a distilled model's, in place of `steps`
    context_noise: ContextNoise | None = None  # a causal model's; None is 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.size.require_within_limit()

    @property
    def size(self) -> Size:
        return Size(self.frames, self.height, self.width)

    @property
    def guided(self) -> bool:
        return self.guidance != 1 or self.guidance_2 not in (None, 1)

    def guidance_at(self, model: VideoTransformer, timestep: float) -> float:
        is_low = isinstance(model, Experts) and expert_for(timestep, model.boundary) == LOW
        return self.guidance_2 if is_low and self.guidance_2 is not None else self.guidance


@dataclass(frozen=True)
class Request:
    """One clip to sample. `tensors` are its conditions, as they are stored."""

    caption: str
    tensors: Mapping[str, Tensor]
    sampling: Sampling
    seed: int | None = None  # these two replace the ones that all prompts share
    negative: Mapping[str, Tensor] | None = None

    def generator(self, seed: int) -> torch.Generator:
        return torch.Generator().manual_seed(seed if self.seed is None else self.seed)


def encode_prompt(prompt: Prompt, sampling: Sampling, config: TransformerConfig, encoders: Encoders) -> Request:
    family, sampling = family_of(config), replace(sampling, **prompt.settings)  # type: ignore[arg-type]
    encoders.space.shape_of(sampling.size, config.patch)
    tensors = {}
    if family.takes_image(config):
        if prompt.image is None:
            raise UsageError(f"the model is image-to-video, but the prompt {prompt.caption[:40]!r} has no image")
        frame = read_image(prompt.image, sampling.height, sampling.width)
        tensors = family.encode_image(config, encoders, frame, sampling.frames)
    elif family.takes_clean_frame(config) and prompt.image is not None:
        pixels = to_pixels(read_image(prompt.image, sampling.height, sampling.width)[None])
        tensors = starting_from(family.first_frame_latent(encoders, pixels, 1))
    negative = encoders.encode_text(prompt.negative) if prompt.negative and sampling.guided else None
    return Request(prompt.caption, tensors | encoders.encode_text(prompt.caption), sampling, prompt.seed, negative)


def sample_latent(
    model: VideoTransformer,
    encoders: Encoders,
    request: Request,
    negative: Mapping[str, Tensor],
    seed: int,
    sparsity: Tensor | None = None,
    *,
    fast: bool = False,
) -> Tensor:
    """Return a normalised latent. Noise is drawn on the CPU as in diffusers, so a seed gives one clip on any device.

    `fast` runs both halves of guidance in one batch, and computes the text's keys and values once. It takes more
    memory, and weights that are not sharded.
    """
    if model.attention.is_causal:
        return torch.cat([block.cpu() for block in sample_blocks(model, encoders, request, seed)], 1)
    family, settings, device = family_of(model.config), request.sampling, model.device
    shape, generator = encoders.space.shape_of(settings.size, model.config.patch), request.generator(seed)
    negative = request.negative or negative

    def noise() -> Tensor:
        return torch.randn(1, *shape, generator=generator).to(device)

    def batched(tensors: Mapping[str, Tensor]) -> Conditions:
        tensors = {**tensors, GUIDANCE: torch.tensor(settings.embedded_guidance)}
        return {name: x[None].to(device) for name, x in padded(tensors, encoders.space.tokens).items()}

    halves = [batched(request.tensors), *([batched({**request.tensors, **negative})] if settings.guided else [])]
    both = {name: torch.cat([half[name] for half in halves]) for name in halves[0]} if fast else {}
    text_cache = TextCache()

    def velocity(x: Tensor, timestep: float) -> Tensor:
        time, expert = torch.full((len(halves),), timestep, device=device), model.at(timestep)
        if fast:
            v = family.velocity(expert, torch.cat([x] * len(halves)), time, both, sparsity, text_cache)
        else:
            v = torch.cat([family.velocity(expert, x, time[:1], half, sparsity) for half in halves])
        return v[1:].lerp(v[:1], settings.guidance_at(model, timestep)) if settings.guided else v

    x = noise()
    if settings.timesteps is None:
        scheduler = started_scheduler(encoders, settings.scheduler, settings.shift, settings.steps, device)
        seeded = {"generator": generator} if "generator" in inspect.signature(scheduler.step).parameters else {}
        for timestep in scheduler.timesteps:
            v = velocity(x, float(timestep))
            with torch.autocast(device.type, enabled=False):
                x = scheduler.step(v, timestep, x, return_dict=False, **seeded)[0]
        return with_clean_frame(x, halves[0])[0].cpu()
    sigmas = sigmas_of(settings.timesteps, settings.shift)
    for number, (timestep, sigma) in enumerate(zip(settings.timesteps, sigmas, strict=True)):
        x = add_noise(x, noise(), sigma) if number else x
        x = x - sigma * velocity(x, float(timestep))
    return with_clean_frame(x, halves[0])[0].cpu()


def _require_few_steps(request: Request) -> None:
    if request.sampling.timesteps is None or request.sampling.guided:
        raise UsageError("a causal model makes each block in a few --timesteps: leave out --steps and --guidance")
    if CLEAN_FRAME in request.tensors:
        raise UsageError("a causal model starts from text alone: leave out the image")


def sample_blocks(
    model: VideoTransformer,
    encoders: Encoders,
    request: Request,
    seed: int,
    around: Callable[[bool], AbstractContextManager[None]] = lambda _: nullcontext(),
    text_cache: TextCache | None = None,
) -> Iterator[Tensor]:
    """Yield a causal model's normalised latent block by block, on its device. A longer clip starts as a shorter one.

    Each block is made within `around(is_steady)`: whether it has the shapes of the one before, as all later ones will.
    """
    _require_few_steps(request)
    settings, attention, patch, device = request.sampling, model.attention, model.config.patch, model.device
    channels, frames, *sides = encoders.space.shape_of(settings.size, patch)
    conditions = {name: x[None].to(device) for name, x in padded(request.tensors, encoders.space.tokens).items()}
    timesteps, length = settings.timesteps or (), attention.block_frames * patch[0]
    sigmas, generator = sigmas_of(timesteps, settings.shift), request.generator(seed)
    rollout = Rollout(model, conditions, timesteps, sigmas, settings.context_noise or 0.0, text_cache)
    for left in range(frames, 0, -length):
        shape = len(timesteps) + 1, 1, channels, min(left, length), *sides
        *noises, context = torch.randn(shape, generator=generator).to(device)
        with around(left >= length and rollout.cache.frames >= attention.window_frames):
            block = rollout.denoise(noises)
            if left > length:
                rollout.keep(block, context)
        yield block[0]


class Sampler:
    """Samples as fast as memory allows, with a model that is built on `ops`. `compile` is the trainer's setting."""

    def __init__(self, gate: Gate, device: torch.device, compile: bool | None, say: Callable[[str], None]) -> None:
        self._gate, self._device, self._say, self._taps = gate, device, say, Taps(gate.ops)
        self.ops, self._compiles = self._taps.ops, should_compile(compile, gate.choice, device)
        self.compile_check: CompileCheck | None = None
        self._admitted: set[Hashable] = set()
        self._is_short_of_memory = False

    def attach(self, model: VideoTransformer, *, fp8: bool = False) -> None:
        """Take the model, and compile its blocks. With `fp8`, their large matmuls run in FP8."""
        self._model = model
        if fp8:
            use_fp8(model.layers, FP8Check([], gradients=False, log=self._say))
        if self._compiles:
            ungated, exchanges = partial(Ops.parse, self._gate.choice), model.sequence.size > 1
            self.compile_check = CompileCheck(self._taps.served_by, ungated, exchanges=exchanges, log=self._say)
            forward = self.compile_check.compile(keeping_all)
            for block in model.layers:
                block.forward = MethodType(forward, block)

    def __call__(self, encoders: Encoders, request: Request, negative: Mapping[str, Tensor], seed: int) -> Tensor:
        with autocast_on(self._device):
            if not self._is_short_of_memory:
                try:
                    return self._sample_fast(encoders, request, negative, seed)
                except torch.OutOfMemoryError:
                    if self._model.sequence.size > 1:  # the other ranks wait in a collective
                        raise
                self._is_short_of_memory = True
                self._say("out of memory: going on uncompiled, with one half of guidance at a time")
            with self._gate.admitting():
                return sample_latent(self._model, encoders, request, negative, seed)

    def _sample_fast(self, encoders: Encoders, request: Request, negative: Mapping[str, Tensor], seed: int) -> Tensor:
        sample = partial(sample_latent, self._model, encoders, negative=negative, seed=seed, fast=True)
        if self.compile_check is None:
            with self._gate.admitting():
                return sample(request)
        columns = padded(request.tensors, encoders.space.tokens).values()
        shapes = request.sampling.size, request.sampling.guided, *(x.shape for x in columns)
        if shapes not in self._admitted:
            # A compiled block cannot stop to certify a call. This step is thrown away, so that all clips round alike.
            timesteps = (1000.0, 0.01) if isinstance(self._model, Experts) else (1000.0,)  # their attention may differ
            with self._gate.admitting():
                sample(replace(request, sampling=replace(request.sampling, timesteps=timesteps)))
            self._admitted.add(shapes)
        with torch.no_grad():
            latent = sample(request)
        return self._checked(latent)

    def stream(self, encoders: Encoders, request: Request, seed: int) -> Iterator[Tensor]:
        """Yield a causal model's blocks. Only those past the window are compiled: each before has shapes of its own."""

        @contextmanager
        def around(is_steady: bool) -> Iterator[None]:
            with autocast_on(self._device), torch.no_grad() if is_steady and self._compiles else self._gate.admitting():
                yield

        for block in sample_blocks(self._model, encoders, request, seed, around, TextCache()):
            yield _finite(self._checked(block), request)

    def _checked(self, latent: Tensor) -> Tensor:
        if self.compile_check is not None and self.compile_check.is_unsure and latent.isfinite().all():
            raise RunError("a compiled block could not be checked on its inputs: pass --no-compile")
        return latent


def _finite(latent: Tensor, request: Request) -> Tensor:
    if not latent.isfinite().all():
        raise RunError(f"the sample for {request.caption[:40]!r} is not finite: the weights may be damaged")
    return latent


def decode_blocks(encoders: Encoders, blocks: Iterator[Tensor]) -> Iterator[Tensor]:
    """Yield the frames of each block of a normalised latent, as it comes."""
    decoder = encoders.streaming_decoder()
    for block in blocks:
        yield to_frames(decoder(encoders.space.denormalise(block)))


def decode(encoders: Encoders, latent: Tensor) -> Tensor:
    """Return the frames of a normalised latent."""
    return to_frames(encoders.decode_video(encoders.space.denormalise(latent)))


def encoders_for(stored: StoredModel, place: str | None, options: EncoderOptions) -> Encoders:
    """Open the encoders at `place`, or else the model's own."""
    if (place := place or stored.encoders) is None:
        raise UsageError(f"{stored.place} is a transformer alone: name its pipeline with --encoders")
    encoders = family_of(stored.description.config).encoders(place, replace(options, commits=stored.commits))
    require_fit(stored.description.config, encoders)
    trained_with = stored.description.notes.get("made_by", {})
    if trained_with and place == stored.encoders and not encoders.commits:  # a commit cannot change
        now = encoder_fingerprints(encoders, list(trained_with))
        if changed := [part for part, one in now.items() if one not in ("", trained_with[part])]:
            Display().say(
                f"{place} has changed since {stored.place} was trained with it, in its {', '.join(changed)}: "
                "--encoders names a copy of it as it was"
            )
    return encoders


def as_expert_of(stored: StoredModel, encoders: Encoders, other_expert: str | None) -> StoredModel:
    """Return a single file as the high-noise expert, if the pipeline has two. The file itself does not say."""
    boundary = encoders.index.get("boundary_ratio") if isinstance(encoders, PipelineEncoders) else None
    if not stored.is_single_file or (boundary is None and other_expert is None):
        return stored
    if boundary is None:
        raise UsageError(f"two single files need a boundary, and {encoders.place} has none: name an A14B as --encoders")
    if other_expert is None:
        Display().say(
            f"{encoders.place} has two experts, and one file runs all steps here: --other-expert is the low-noise one"
        )
        return stored
    return replace(stored, expert=HIGH, boundary=boundary)


def sampling_for(stored: StoredModel, encoders: Encoders, changes: Mapping[str, Any]) -> Sampling:
    """Return the sampling settings that the model was stored with, under `changes`."""
    if not (recorded := stored.description.notes.get("sampling")):
        recorded = encoders.sampling_defaults()
        if "timesteps" in recorded and encoders.place != stored.encoders:  # they are another model's, a student's
            recorded = {}
        if stored.description.attention.is_causal:
            recorded = recorded | _SELF_FORCING
    with prefix_errors(stored.folder):
        own = override(Sampling(), recorded)
    if "steps" in changes and "timesteps" in changes:
        raise UsageError("give --steps for a scheduler's steps, or --timesteps for a distilled model's, and not both")
    if "steps" in changes:
        own = replace(own, timesteps=None)
    if "timesteps" in changes:
        own = replace(own, guidance=1.0)
    if "guidance_2" in changes and stored.expert is None:
        raise UsageError(f"--guidance-2 is for a model with two experts, and {stored.place} has one transformer")
    if "timesteps" in changes or "guidance" in changes or stored.expert is None:
        own = replace(own, guidance_2=None)
    if (own := override(own, changes)).scheduler and own.timesteps:
        raise UsageError("--scheduler is for --steps: a distilled model's timesteps need none")
    return own


def generate_clips(
    stored: StoredModel,
    encoders: Encoders,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    gate: Gate,
    device: torch.device,
    *,
    seed: int = 0,
    attention: Mapping[str, Any] | None = None,
    ema: bool = False,
    base: str | None = None,
    say: Callable[[str], None] = print,
    sequence: Group = ALONE,
    compile: bool | None = None,
    other_expert: str | None = None,
    loras: Sequence[tuple[str, float]] = (),
    loras_2: Sequence[tuple[str, float]] = (),
    offload_expert: bool = False,
    fp8: bool = False,
) -> Iterator[Tensor | Iterator[Tensor] | None]:
    """Yield each prompt's frames on the first rank of `sequence`, and None on the others.

    A causal model's frames come in parts, which are made as they are asked for. The text encoder is freed before the
    transformer is loaded.
    """
    sources = stored.sources(ema=ema, base=base, other=other_expert)
    chosen = [override(source.stored.description.attention, attention or {}) for source in sources]
    require_causality_kept(sources[0].stored.description.attention, chosen[0])
    if is_causal := any(one.is_causal for one in chosen):
        require_streamable(stored.description.config)
        if stored.expert is not None:
            raise UsageError(f"{stored.place} has two experts, and twinops samples causal models of one transformer")
    elif any(key.endswith("_frames") for key in attention or {}):
        raise UsageError(f"--window-frames and --sink-frames are for a causal model, and {stored.place} is not one")
    if offload_expert and stored.expert is None:
        raise UsageError(f"--offload-expert is for a model with two experts, and {stored.place} has one transformer")
    if stored.lacks_sparsity and not attention:
        say("the model has VSA gates, and does not say its sparsity, so 0 is used: FastWan 1.3B takes --sparsity 0.8")

    if fp8:
        require_fp8(device)
    sampler = Sampler(gate, device, compile, say)
    config, weights = stored.description.config, sources[0].weights()
    experts = [None] if stored.expert is None else [HIGH, LOW]
    adapters = adapters_for(experts, config, max(chosen, key=lambda one: one.gated), loras, loras_2)
    say_which_lack_one(experts, adapters, say)
    requests = [encode_prompt(prompt, sampling, config, encoders) for prompt in prompts]
    for request in requests if is_causal else ():  # before the transformer is loaded
        _require_few_steps(request)
    negative = encoders.encode_text(sampling.negative_prompt) if sampling.guided else {}
    encoders.release()
    transformers = []
    for source, own, added in zip(sources, chosen, adapters, strict=True):
        weights = weights or source.weights()  # placing empties them, so a second expert is read only now
        if added:
            with prefix_errors(source.stored.folder):  # this checks the shapes, and adds any gates that are missing
                weights = assemble(config, weights, sampler.ops, own).state_dict()
            merge(weights, added, inference_dtypes(config, device))
        placed = for_inference(config, weights, device, offload=offload_expert)
        with prefix_errors(source.stored.folder):
            transformers.append(model := assemble(config, placed, sampler.ops, own))
        model.sequence = sequence
    if stored.boundary is not None:
        model = Experts(dict(zip((HIGH, LOW), transformers, strict=True)), stored.boundary)
        if offload_expert:
            model.take_turns_on(device)
    sampler.attach(model, fp8=fp8)
    for request in requests:
        if not is_causal:
            latent = _finite(sampler(encoders, request, negative, seed), request)
            yield None if sequence.rank else decode(encoders, latent)
        elif sequence.rank:
            deque(sampler.stream(encoders, request, seed), maxlen=0)
            yield None
        else:
            yield decode_blocks(encoders, sampler.stream(encoders, request, seed))


def preview_requests(inputs: Inputs, sampling: Sampling) -> list[Request]:
    config, model = inputs.config.sample, inputs.start.config
    if config.clips == 0 or inputs.config.validation.every == 0:
        return []
    if inputs.encoders is None:
        problem = "validation clips need a VAE, and the model and the data name none: give --encoders"
        if config.prompts is not None or config.clips:
            raise UsageError(problem)
        inputs.say(problem)
        return []
    import_extra("av", "writing validation clips", "video")
    inputs.encoders.scheduler(sampling.shift)  # what is missing should stop the run now, and not hours in
    if config.prompts is None:
        return [_of_row(inputs, inputs.data, row, sampling) for row in inputs.data.rows[: config.clips or 1]]
    if not holds_embeddings(config.prompts):
        prompts = read_prompts(config.prompts)[: config.clips]
        return [encode_prompt(prompt, sampling, model, inputs.encoders) for prompt in prompts]
    stored = LatentSet(config.prompts)
    inputs.require_readable(stored, needs_latents=False)
    return [_of_row(inputs, stored, row, sampling) for row in stored.rows[: config.clips]]


def _of_row(inputs: Inputs, stored: LatentSet, row: Row, sampling: Sampling) -> Request:
    tensors = inputs.read(stored, row)
    if (like := tensors.get(FIRST_FRAME, tensors.get(LATENT))) is not None:
        sampling = replace(sampling, **inputs.space.size_of(like.shape)._asdict())
    inputs.space.shape_of(sampling.size, inputs.start.config.patch)
    if inputs.config.flow.first_frame == 1 and LATENT in tensors:  # the model never learns to do without
        tensors |= starting_from(inputs.space.normalise(tensors[LATENT]))
    return Request(row.caption, {name: x for name, x in tensors.items() if name != LATENT}, sampling)
