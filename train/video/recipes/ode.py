"""ODE initialisation, which comes before Self-Forcing: a causal student learns where a teacher's trajectories end.

Each block of the student's input is the trajectory's state at a timestep of its own.
"""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from twinops.errors import UsageError
from twinops.ops import Ops
from twinops.train.recipe import Batch, Capabilities, Objective, Parts
from twinops.train.video.latents import Row, held_out_batches
from twinops.train.video.recipes.dmd import TEACHER, StudentRecipe
from twinops.train.video.trajectories import Trajectories

__all__ = ["OdeRecipe"]


class OdeRecipe(StudentRecipe):
    """Trains a block-causal `model` on a teacher's trajectories, which are made before the first step and stored."""

    capabilities = Capabilities(sharding=True, sequence_parallel=True, compile_ahead=True)
    is_causal = True
    needs_latents = False

    def open_origins(self) -> None:
        super().open_origins()
        if self._boundaries[TEACHER] is not None:
            raise UsageError(f"the teacher {self.origins[TEACHER].place} has two experts, and the recipe ode takes one")

    def build(self, ops: Ops, device: torch.device, *, resuming: bool) -> Parts:
        config = self.config
        self.place_negative(device)
        self.trajectories = Trajectories(self)
        steps = min(config.steps, self.order.steps_per_epoch * config.distill.noises_per_prompt)
        held_out = self.held_out[: config.validation.samples] if config.validation.every else []
        wanted = [*map(self._drawn, range(steps * config.batch_size)), *((row, 0) for row in held_out)]
        self.trajectories.make(wanted, ops, device, self._mesh.ranks)
        networks = self.networks(ops, device)
        saved = self.build_model(networks)
        objective = Objective("model", self.model, config.optimizer, may_be_silent=self.model.idle)
        return Parts([objective], saved | networks.frozen_to_save, self.model.layers)

    def _drawn(self, sample: int) -> tuple[Row, int]:
        """Return the sample's row, and which of that row's trajectories it takes."""
        epoch = sample // (self.config.batch_size * self.order.steps_per_epoch)
        return self.order.row(sample), epoch % self.config.distill.noises_per_prompt

    def batch(self, step: int, samples: range) -> Batch:
        drawn = [self._mixed(step, sample, *self._drawn(sample)) for sample in samples]
        batch = self.collate(drawn, self.shape_of(self.order.row(samples[0])), 0.0)
        return self.drop_captions(batch, step, samples, self.config.distill.caption_dropout)

    def _held_out_batch(self, samples: Sequence[int], rows: Sequence[Row]) -> Batch:
        drawn = [self._mixed(0, sample, row, 0) for sample, row in zip(samples, rows, strict=True)]
        return self.collate(drawn, self.shape_of(rows[0]), 0.0)

    def _mixed(self, step: int, sample: int, row: Row, number: int) -> dict[str, Tensor]:
        states, generator = self.trajectories.read(row, number), self.generator(step, sample, "states")
        frames, patch = torch.arange(states.shape[2]), self.inputs.start.config.patch[0]
        block_of = frames // (patch * self.config.attention.block_frames)
        # A clean block is context for later ones, as the cache will be. The last block has none after it.
        earlier = torch.randint(len(states), (int(block_of[-1]),), generator=generator)
        state_of = torch.cat([earlier, torch.randint(len(states) - 1, (1,), generator=generator)])[block_of]
        return self.read(row) | {
            "noisy": states[state_of, :, frames].transpose(0, 1),
            "end": states[-1],
            "timestep": torch.tensor([*self.timesteps, 0.0])[state_of[::patch]],
            "level": torch.tensor([*self.levels, 0.0])[state_of],
            "share": torch.tensor(1.0),
        }

    def loss(self, objective: str, tensors: Mapping[str, Tensor]) -> Tensor:
        noisy, sigma = tensors["noisy"], tensors["level"]
        velocity = self.family.velocity(self.model, noisy, tensors["timestep"], tensors)
        # A clean frame is its own prediction, so it adds nothing to the sum, and is left out of the count.
        error = (noisy - sigma[:, None, :, None, None] * velocity - tensors["end"]).square().mean((1, 3, 4))
        return (error.sum(1) / sigma.count_nonzero(1) * tensors["share"]).sum()

    def validation_batches(self, samples: int, batch_size: int) -> Iterator[Batch]:
        return held_out_batches(self.held_out[:samples], self.bucket_of, batch_size, self._held_out_batch)
