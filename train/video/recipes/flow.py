"""Flow-matching fine-tuning: predict the velocity from a clip's latent to noise."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from twinops.models.video.experts import HIGH, expert_for
from twinops.train.recipe import Batch, Capabilities, ValidationSet
from twinops.train.video.families.base import sample_mean
from twinops.train.video.latents import Row, held_out_batches
from twinops.train.video.noise import TIMESTEPS, add_noise, draw_sigma, draw_until
from twinops.train.video.recipes.base import SPARSITY, VideoRecipe, on_host
from twinops.train.video.stored import BOTH
from twinops.train.video.table import LATENT

__all__ = ["FlowRecipe"]

_EXPERT = "expert_timestep"  # on the host: one timestep of the expert that the whole batch is for


class FlowRecipe(VideoRecipe):
    """Trains `model` by flow matching. A batch's "level" is each sample's sigma.

    Of two experts, a step trains one, since ranks that share sharded weights must call the same. One more sigma is
    drawn to choose it, so that over the steps the sigmas keep their distribution.
    """

    capabilities = Capabilities(sharding=True, sequence_parallel=True, compile_ahead=True)
    takes_experts = takes_clean_frames = True

    def batch(self, step: int, samples: range) -> Batch:
        rows = [self.order.row(sample) for sample in samples]
        batch = self._batch(step, samples, rows, self.sparsity_at(step), self._expert_at(step))
        return self.drop_captions(batch, step, samples, self.config.flow.caption_dropout)

    def _expert_at(self, step: int) -> str | None:
        if self.boundary is None:
            return None
        if self.config.experts.train != BOTH:
            return self.config.experts.train
        return expert_for(TIMESTEPS * draw_sigma(self.config.flow, self.generator(step, 0, "expert")), self.boundary)

    def _submodule_at(self, objective: str, step: int) -> str:
        return (self._expert_at(step) or "") if self.model.experts else ""

    def _sigma(self, step: int, sample: int, expert: str | None) -> float:
        draw, boundary = partial(draw_sigma, self.config.flow, self.generator(step, sample, "level")), self.boundary
        return draw_until(draw, lambda sigma: boundary is None or expert_for(TIMESTEPS * sigma, boundary) == expert)

    def _batch(
        self, step: int, samples: Sequence[int], rows: Sequence[Row], sparsity: float, expert: str | None
    ) -> Batch:
        shape, stored = self.shape_of(rows[0]), [self.read(row) for row in rows]
        drawn = [
            {
                "noise": torch.randn(shape, generator=self.generator(step, sample, "noise")),
                "level": torch.tensor(self._sigma(step, sample, expert)),
                "share": torch.tensor(1.0),
                **tensors,
                **self.clean_frame(step, sample, tensors),
            }
            for sample, tensors in zip(samples, stored, strict=True)
        ]
        return on_host(self.collate(drawn, shape, sparsity), {_EXPERT: TIMESTEPS * (expert == HIGH)})

    def loss(self, objective: str, tensors: Mapping[str, Tensor]) -> Tensor:
        clean, noise, sigma = tensors[LATENT], tensors["noise"], tensors["level"]
        model = self.model.at(float(tensors.get(_EXPERT, 0)))
        velocity = self.family.velocity(
            model, add_noise(clean, noise, sigma), TIMESTEPS * sigma, tensors, tensors[SPARSITY]
        )
        share = tensors["share"] * sigma.square() if self.config.flow.precondition_outputs else tensors["share"]
        return (sample_mean((velocity - (noise - clean)).square(), tensors) * share).sum()

    def validation_batches(self, samples: int, batch_size: int) -> Iterator[Batch]:
        return iter(()) if self.model.experts else self._held_out(self._expert_at(0), samples, batch_size)

    def validation_sets(self) -> dict[str, ValidationSet]:
        """Return the held-out data once for each of two experts, at its own sigmas."""
        return {expert: ValidationSet(partial(self._held_out, expert), share=1.0) for expert in self.model.experts}

    def _held_out(self, expert: str | None, samples: int, batch_size: int) -> Iterator[Batch]:
        assemble = partial(self._batch, 0, sparsity=self.sparsity, expert=expert)
        return held_out_batches(self.held_out[:samples], self.bucket_of, batch_size, assemble)
