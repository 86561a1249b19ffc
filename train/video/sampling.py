"""Sample clips: many guided steps under diffusers' scheduler, or a student's few, for a clip or for each block."""

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from types import MethodType
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from twinops.errors import RunError, UsageError
from twinops.extras import import_extra
from twinops.models._settings import Settings, one_of
from twinops.models.fp8 import use_fp8
from twinops.models.video.base import TextCache, TransformerConfig, VideoTransformer
from twinops.models.video.experts import LOW
from twinops.ops import Ops
from twinops.parity import Gate
from twinops.parity.gate.compiled_blocks import CompileCheck
from twinops.parity.gate.fp8_matmuls import FP8Check, runs_fp8_kernels
from twinops.parity.guard.tracing import Taps
from twinops.train.config import Count, Integer, NonNegative, Positive
from twinops.train.step.execution import autocast_on, should_compile
from twinops.train.step.recomputing import keeping_all
from twinops.train.video.config import ContextNoise, Fps, Size, Timesteps
from twinops.train.video.encoders import Encoders, padded
from twinops.train.video.families import GUIDANCE, Conditions, family_of
from twinops.train.video.families.base import CLEAN_FRAME, starting_from, with_clean_frame
from twinops.train.video.inputs import Inputs
from twinops.train.video.latents import LatentSet, Row, holds_embeddings
from twinops.train.video.media import read_image, to_frames, to_pixels
from twinops.train.video.noise import add_noise, sigmas_of
from twinops.train.video.prompts import Prompt, read_prompts
from twinops.train.video.rollout import GraphedRollout, Rollout
from twinops.train.video.table import FIRST_FRAME, LATENT

_MULTISTEP = {"unipc": "UniPCMultistepScheduler", "dpm++": "DPMSolverMultistepScheduler"}
SCHEDULERS = ("euler", *_MULTISTEP)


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
        is_low = model.expert_at(timestep) == LOW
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
    caches_text: bool = True,
) -> Tensor:
    """Return a normalised latent. Noise is drawn on the CPU as in diffusers, so a seed gives one clip on any device.

    `fast` runs both halves of guidance in one batch, and with `caches_text` computes the text's keys and values once.
    It takes more memory, and weights that are not sharded.
    """
    if model.attention.is_causal:
        return torch.cat([block.cpu() for block in sample_blocks(model, encoders, request, seed)], 1)
    family, settings, device = family_of(model.config), request.sampling, model.device
    shape, generator = encoders.space.shape_of(settings.size, model.config.patch), request.generator(seed)
    negative = request.negative or negative

    def noise() -> Tensor:
        pinned = device.type == "cuda"  # or the copy would wait for the step before, and the GPU then for the host
        return torch.randn(1, *shape, generator=generator, pin_memory=pinned).to(device, non_blocking=pinned)

    def batched(tensors: Mapping[str, Tensor]) -> Conditions:
        tensors = {**tensors, GUIDANCE: torch.tensor(settings.embedded_guidance)}
        return {name: x[None].to(device) for name, x in padded(tensors, encoders.space.tokens).items()}

    halves = [batched(request.tensors), *([batched({**request.tensors, **negative})] if settings.guided else [])]
    both = {name: torch.cat([half[name] for half in halves]) for name in halves[0]} if fast else {}
    text_cache = TextCache() if caches_text else None

    def velocity(x: Tensor, timestep: float) -> Tensor:
        time, expert = torch.full((len(halves),), timestep, device=device), model.at(timestep)
        if fast:
            v = family.velocity(expert, torch.cat([x] * len(halves)), time, both, sparsity, text_cache)
        else:
            v = torch.cat([family.velocity(expert, x, time[:1], half, sparsity) for half in halves])
        return v[1:].lerp(v[:1], settings.guidance_at(model, timestep)) if settings.guided else v

    x = noise()
    if settings.timesteps is None:
        scheduler = _started_scheduler(encoders, settings.scheduler, settings.shift, settings.steps, device)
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


def _started_scheduler(
    encoders: Encoders, name: str | None, shift: float | None, steps: int, device: torch.device
) -> Any:
    """Return a scheduler that is ready for its first step. Without a `name` or a `shift`, the pipeline's holds."""
    scheduler, diffusers = encoders.scheduler(shift), import_extra("diffusers", "sampling", "video")
    shift = scheduler.config.get("flow_shift") or scheduler.config.get("shift", 1.0)
    if name in _MULTISTEP:
        kind = getattr(diffusers, _MULTISTEP[name])
        scheduler = kind(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift)
        scheduler.set_timesteps(steps, device=device)
    else:
        scheduler = scheduler if name is None else diffusers.FlowMatchEulerDiscreteScheduler(shift=shift)
        encoders.start(scheduler, steps, device)
    scheduler.set_begin_index(0)
    return scheduler


def require_few_steps(request: Request) -> None:
    if request.sampling.timesteps is None or request.sampling.guided:
        raise UsageError(
            "a causal model makes each block in a few --timesteps: give them if it has none of its own, and leave out "
            "--steps and --guidance"
        )
    if CLEAN_FRAME in request.tensors:
        raise UsageError("a causal model starts from text alone: leave out the image")


def sample_blocks(
    model: VideoTransformer,
    encoders: Encoders,
    request: Request,
    seed: int,
    around: Callable[[bool], AbstractContextManager[None]] = lambda _: nullcontext(),
    text_cache: TextCache | None = None,
    kind: type[Rollout] = Rollout,
) -> Iterator[Tensor]:
    """Yield a causal model's normalised latent block by block, on its device. A longer clip starts as a shorter one.

    Each block is made within `around(is_steady)`: whether it has the shapes of the one before, as all later ones will.
    """
    require_few_steps(request)
    settings, attention, patch, device = request.sampling, model.attention, model.config.patch, model.device
    channels, frames, *sides = encoders.space.shape_of(settings.size, patch)
    conditions = {name: x[None].to(device) for name, x in padded(request.tensors, encoders.space.tokens).items()}
    timesteps, length = settings.timesteps or (), attention.block_frames * patch[0]
    sigmas, generator = sigmas_of(timesteps, settings.shift), request.generator(seed)
    rollout = kind(model, conditions, timesteps, sigmas, settings.context_noise or 0.0, text_cache)
    for left in range(frames, 0, -length):
        shape = len(timesteps) + 1, 1, channels, min(left, length), *sides
        *noises, context = torch.randn(shape, generator=generator).to(device)
        with around(rollout.is_steady(min(left, length))):
            block = rollout.denoise(noises)
            if left > length:
                rollout.keep(block, context)
            else:
                del rollout  # its cache would stay while the last block is decoded
        yield block[0]


class Sampler:
    """Samples as fast as memory allows, with a model that is built on `ops`. `compile` is the trainer's setting."""

    def __init__(self, gate: Gate, device: torch.device, compile: bool | None, say: Callable[[str], None]) -> None:
        self._gate, self._device, self._say, self._taps = gate, device, say, Taps(gate.ops)
        self.ops, self._compiles = self._taps.ops, should_compile(compile, gate.choice, device)
        self.compile_check: CompileCheck | None = None
        self._admitted: set[Hashable] = set()
        self._is_short_of_memory, self.caches_text = False, True

    def attach(self, model: VideoTransformer, *, fp8: bool = False) -> None:
        """Take the model, and compile its blocks. With `fp8`, their large matmuls run in FP8."""
        self._model = model
        if fp8:
            on_kernels = runs_fp8_kernels(self._gate.choice, self._device)
            use_fp8(model.layers, FP8Check([], gradients=False, on_kernels=on_kernels, log=self._say))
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
        sample = partial(
            sample_latent, self._model, encoders, negative=negative, seed=seed, fast=True, caches_text=self.caches_text
        )
        if self.compile_check is None:
            with self._gate.admitting():
                return sample(request)
        columns = padded(request.tensors, encoders.space.tokens).values()
        shapes = request.sampling.size, request.sampling.guided, *(x.shape for x in columns)
        if shapes not in self._admitted:
            # A compiled block cannot stop to certify a call. This step is thrown away, so that all clips round alike.
            timesteps = (1000.0, 0.01) if self._model.experts else (1000.0,)  # their attention may differ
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

        text_cache, kind = TextCache() if self.caches_text else None, GraphedRollout if self._graphs else Rollout
        for block in sample_blocks(self._model, encoders, request, seed, around, text_cache, kind):
            yield require_finite(self._checked(block), request)

    @property
    def _graphs(self) -> bool:
        """Whether a CUDA graph can hold a call: it has no streamed weights, no other rank and no outside kernel."""
        is_whole = self.caches_text and self._model.sequence.size == 1
        return self._device.type == "cuda" and self._compiles and is_whole and not self._gate.ops.outside

    def _checked(self, latent: Tensor) -> Tensor:
        if self.compile_check is not None and self.compile_check.is_unsure and latent.isfinite().all():
            raise RunError("a compiled block could not be checked on its inputs: pass --no-compile")
        return latent


def require_finite(latent: Tensor, request: Request) -> Tensor:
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
        rows = _one_for_each_clip(sorted(inputs.data.rows, key=lambda row: row.is_still))
        return [_of_row(inputs, inputs.data, row, sampling) for row in rows[: config.clips or 1]]
    if not holds_embeddings(config.prompts):
        prompts = read_prompts(config.prompts)[: config.clips]
        return [encode_prompt(prompt, sampling, model, inputs.encoders) for prompt in prompts]
    stored = LatentSet(config.prompts)
    inputs.require_readable(stored, needs_latents=False)
    return [_of_row(inputs, stored, row, sampling) for row in _one_for_each_clip(stored.rows)[: config.clips]]


def _one_for_each_clip(rows: list[Row]) -> list[Row]:
    return [rows[0], *(row for before, row in pairwise(rows) if not row.shares_clip_with(before))]


def _of_row(inputs: Inputs, stored: LatentSet, row: Row, sampling: Sampling) -> Request:
    tensors = inputs.read(stored, row)
    is_given = inputs.config.flow.first_frame == 1 and LATENT in tensors  # the model never learns to do without
    if (like := tensors.get(FIRST_FRAME, tensors.get(LATENT))) is not None:
        size = inputs.space.size_of(like.shape)
        if row.is_still and FIRST_FRAME not in tensors:  # its caption is for a video
            size = size._replace(frames=sampling.frames) if is_given else sampling.size
        sampling = replace(sampling, **size._asdict())
    inputs.space.shape_of(sampling.size, inputs.start.config.patch)
    if is_given:
        tensors |= starting_from(inputs.space.normalise(tensors[LATENT]))
    return Request(row.caption, {name: x for name, x in tensors.items() if name != LATENT}, sampling)
