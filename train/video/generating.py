"""Make clips from a stored model: open its encoders, settings and weights, and sample each prompt."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from twinops.errors import UsageError
from twinops.models.fp8 import require_fp8
from twinops.models.groups import ALONE, Group
from twinops.models.video.experts import HIGH, LOW, Experts
from twinops.models.video.folders import assemble, require_causality_kept
from twinops.models.weights import prefix_errors
from twinops.parity import Gate
from twinops.train.reporting.display import Display
from twinops.train.settings import override
from twinops.train.step import offloading
from twinops.train.step.budget import budget_in_bytes
from twinops.train.step.offloading import GIB, room_for_weights
from twinops.train.video.adapters import adapters_for, merge, say_which_lack_one
from twinops.train.video.encoders import EncoderOptions, Encoders, PipelineEncoders
from twinops.train.video.families import family_of
from twinops.train.video.fingerprints import encoder_fingerprints
from twinops.train.video.inputs import require_fit
from twinops.train.video.networks import Placement, block_bytes, for_inference, inference_dtypes
from twinops.train.video.noise import TIMESTEPS, shift_sigma
from twinops.train.video.prompts import Prompt
from twinops.train.video.rollout import require_streamable
from twinops.train.video.sampling import (
    Sampler,
    Sampling,
    decode,
    decode_blocks,
    encode_prompt,
    require_few_steps,
    require_finite,
)
from twinops.train.video.stored import StoredModel

# What sampling and decoding may need beside the weights, for the largest models at 480p.
_ROOM = 15 * GIB
# How published causal models are sampled. FastVideo's class holds these, and no file.
_SELF_FORCING = {
    "timesteps": [TIMESTEPS * shift_sigma(n / 4, 5.0) for n in (4, 3, 2, 1)],
    "shift": 5.0,
    "guidance": 1.0,
}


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
    memory_budget: float | str | None = None,
    fp8_weights: bool = False,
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
    if not (memory_budget is None or isinstance(memory_budget, str) or memory_budget > 0):
        raise UsageError(f"--memory-budget must be a number of GiB above 0, not {memory_budget}")
    if offload_expert and fp8_weights:
        raise UsageError("--offload-expert moves bf16 weights: leave it out, and what does not fit is streamed")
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
        require_few_steps(request)
    negative = encoders.encode_text(sampling.negative_prompt) if sampling.guided else {}
    encoders.release()
    can_stream = memory_budget is not None and offloading.has_host(device) and not offload_expert
    budget = budget_in_bytes(memory_budget, device) if can_stream and memory_budget is not None else math.inf
    size = sum(block_bytes(config, own, device, fp8=fp8_weights) for own in chosen)
    placement, transformers = Placement(device, size, room_for_weights(size, budget, _ROOM), fp8=fp8_weights), []
    for source, own, added in zip(sources, chosen, adapters, strict=True):
        weights = weights or source.weights()  # placing empties them, so a second expert is read only now
        if added:
            with prefix_errors(source.stored.folder):  # this checks the shapes, and adds any gates that are missing
                weights = assemble(config, weights, sampler.ops, own).state_dict()
            merge(weights, added, inference_dtypes(config, device))
        placed = (
            for_inference(config, weights, device, offload=True)
            if offload_expert
            else placement.place_all(config, weights)
        )
        with prefix_errors(source.stored.folder):
            transformers.append(model := assemble(config, placed, sampler.ops, own))
        model.sequence = sequence
    if stored.boundary is not None:
        model = Experts(dict(zip((HIGH, LOW), transformers, strict=True)), stored.boundary)
        if offload_expert:
            model.take_turns_on(device)
    sampler.attach(model, fp8=fp8)
    if placement.streams:
        sampler.caches_text = False  # that reads the weights of all blocks at once
        if on_host := placement.stream_for_sampling(model.layers).host_bytes:
            say(f"memory: {on_host / GIB:.3g} GiB of weights are on the host, and copied behind the compute")
    for request in requests:
        if not is_causal:
            latent = require_finite(sampler(encoders, request, negative, seed), request)
            yield None if sequence.rank else decode(encoders, latent)
        elif sequence.rank:
            deque(sampler.stream(encoders, request, seed), maxlen=0)
            yield None
        else:
            yield decode_blocks(encoders, sampler.stream(encoders, request, seed))
