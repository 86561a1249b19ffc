"""Flow-matching fine-tuning: predict the velocity from a clip's latent to noise."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from twinops.ops import Ops
from twinops.train.recipe import Batch, Capabilities, Objective, Parts
from twinops.train.video.latents import Row, held_out_batches
from twinops.train.video.noise import TIMESTEPS, add_noise, draw_sigma
from twinops.train.video.recipes.base import SPARSITY, VideoRecipe
from twinops.train.video.table import LATENT

__all__ = ["FlowRecipe"]


class FlowRecipe(VideoRecipe):
    """Trains `model` by flow matching. A batch's "level" is each sample's sigma."""

    capabilities = Capabilities(sharding=True, sequence_parallel=True, compile_ahead=True)

    def build(self, ops: Ops, device: torch.device, *, resuming: bool) -> Parts:
        networks = self.networks(ops, device)
        saved = self.build_model(networks)
        objective = Objective("model", self.model, self.config.optimizer, may_be_silent=self.model.idle)
        return Parts([objective], saved | networks.frozen_to_save, self.model.layers)

    def batch(self, step: int, samples: range) -> Batch:
        batch = self._batch(step, samples, [self.order.row(sample) for sample in samples], self.sparsity_at(step))
        return self.drop_captions(batch, step, samples, self.config.flow.caption_dropout)

    def _batch(self, step: int, samples: Sequence[int], rows: Sequence[Row], sparsity: float) -> Batch:
        shape = self.shape_of(rows[0])
        drawn = [
            {
                "noise": torch.randn(shape, generator=self.generator(step, sample, "noise")),
                "level": torch.tensor(draw_sigma(self.config.flow, self.generator(step, sample, "level"))),
                "share": torch.tensor(1.0),
            }
            for sample in samples
        ]
        return self.collate([self.read(row) | own for row, own in zip(rows, drawn, strict=True)], shape, sparsity)

    def loss(self, objective: str, tensors: Mapping[str, Tensor]) -> Tensor:
        clean, noise, sigma = tensors[LATENT], tensors["noise"], tensors["level"]
        velocity = self.family.velocity(
            self.model, add_noise(clean, noise, sigma), TIMESTEPS * sigma, tensors, tensors[SPARSITY]
        )
        share = tensors["share"] * sigma.square() if self.config.flow.precondition_outputs else tensors["share"]
        return ((velocity - (noise - clean)).square().flatten(1).mean(1) * share).sum()

    def validation_batches(self, samples: int, batch_size: int) -> Iterator[Batch]:
        assemble = partial(self._batch, 0, sparsity=self.sparsity)
        return held_out_batches(self.held_out[:samples], self.bucket_of, batch_size, assemble)
