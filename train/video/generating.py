"""Sampling clips from a stored model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from twinops.errors import RunError, UsageError
from twinops.models.groups import ALONE, Group
from twinops.models.video.folders import assemble
from twinops.models.weights import naming
from twinops.parity import Gate
from twinops.train.settings import override
from twinops.train.step.execution import autocast_on
from twinops.train.video.encoders import EncoderOptions, Encoders
from twinops.train.video.families import family_of
from twinops.train.video.inputs import require_fit
from twinops.train.video.networks import for_inference
from twinops.train.video.prompts import Prompt
from twinops.train.video.sampling import Sampling, decode, encode_prompt, sample_latent
from twinops.train.video.stored import StoredModel


def encoders_for(stored: StoredModel, place: str | None, options: EncoderOptions) -> Encoders:
    """Those at `place`, or else the model's own."""
    if (place := place or stored.encoders) is None:
        raise UsageError(f"{stored.place} is a transformer alone: name its pipeline with --encoders")
    encoders = family_of(stored.description.config).encoders(place, options)
    require_fit(stored.description.config, encoders)
    return encoders


def sampling_for(stored: StoredModel, encoders: Encoders, changes: Mapping[str, Any]) -> Sampling:
    """As the model was trained to be sampled, under `changes`."""
    with naming(stored.folder):
        own = override(Sampling(), stored.description.notes.get("sampling") or encoders.sampling_defaults())
    if "steps" in changes and "timesteps" in changes:
        raise UsageError("give --steps for a scheduler's steps, or --timesteps for a distilled model's, and not both")
    if "steps" in changes:
        own = replace(own, timesteps=None)
    if "timesteps" in changes:
        own = replace(own, guidance=1.0)
    return override(own, changes)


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
) -> Iterator[Tensor | None]:
    """Frames for each prompt, on the first rank of `sequence`. The text encoder leaves before the transformer comes."""
    description = stored.description
    chosen = override(description.attention, attention or {})
    if description.attention.gated and not (description.notes or attention):
        say("the model has VSA gates, and does not say its sparsity, so 0 is used: FastWan 1.3B takes --sparsity 0.8")

    weights = stored.weights(ema=ema, base=base)
    requests = [encode_prompt(prompt, sampling, description.config, encoders) for prompt in prompts]
    negative = encoders.encode_text(sampling.negative_prompt) if sampling.guided else {}
    encoders.release()
    with naming(stored.folder):
        model = assemble(description.config, for_inference(description.config, weights, device), gate.ops, chosen)
    model.sequence = sequence
    for request in requests:
        with gate.admitting(), autocast_on(device):
            latent = sample_latent(model, encoders, request, negative, seed)
        if not latent.isfinite().all():
            raise RunError(f"the sample for {request.caption[:40]!r} is not finite: the weights may be damaged")
        yield None if sequence.rank else decode(encoders, latent)
