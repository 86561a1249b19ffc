"""Choose the clips that a run samples at each validation. Their prompts are read and encoded once, at the start."""

from dataclasses import replace

from twinops.errors import UsageError
from twinops.extras import import_extra
from twinops.train.video.inputs import Inputs
from twinops.train.video.latents import LatentSet, Row, holds_embeddings
from twinops.train.video.prompts import read_prompts
from twinops.train.video.sampling import Request, Sampling, encode_prompt
from twinops.train.video.table import FIRST_FRAME, LATENT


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
    return Request(row.caption, {name: x for name, x in tensors.items() if name != LATENT}, sampling)
