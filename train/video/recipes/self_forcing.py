"""Self-Forcing: DMD for a block-causal student, which makes its training clips from its cache, as it will sample."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from twinops.errors import UsageError
from twinops.train.recipe import Batch
from twinops.train.video.recipes.dmd import CRITIC, STUDENT, TEACHER, DistillationRecipe
from twinops.train.video.rollout import Rollout

__all__ = ["SelfForcingRecipe"]


class SelfForcingRecipe(DistillationRecipe):
    """Distils a bidirectional teacher into `model`, a student that streams. A batch's "exits" are its blocks' steps."""

    capabilities = DistillationRecipe.capabilities
    is_causal = True
    takes_experts = takes_clean_frames = False

    def _places(self) -> dict[str, str | None]:
        places = super()._places()  # a causal start cannot be the critic's, which then starts as the teacher
        return places | {CRITIC: places[CRITIC] or places[TEACHER]} if self.inputs.start.attention.is_causal else places

    def open_origins(self) -> None:
        if not self.config.distill.simulate:
            raise UsageError("distill.simulate must be on: Self-Forcing trains on the student's own clips")
        super().open_origins()
        if (start := self.inputs.start).place and not start.attention.is_causal and self._resumed is None:
            self.inputs.say(f"{start.place} does not say that it is causal: a student usually starts from a run of ode")

    def batch(self, step: int, samples: range) -> Batch:
        batch, first = super().batch(step, samples), self.config.distill.first_gradient_frame
        frames = batch.tensors[f"{STUDENT}.noise"].shape[3] // self.inputs.start.config.patch[0]
        starts = range(0, frames, self.config.attention.block_frames)
        if starts[-1] < first:
            raise UsageError(f"distill.first_gradient_frame is {first}, but the last block starts at {starts[-1]}")
        exits = {f"{role}.exits": self._exits(step, role, len(starts)) for role in (STUDENT, CRITIC)}
        return replace(batch, tensors={**batch.tensors, **exits}, on_host=(*batch.on_host, *exits), ragged=())

    def _exits(self, step: int, role: str, blocks: int) -> Tensor:
        """Draw the step at which each block stops. All samples share it, so all ranks call the student alike."""
        purposes = [f"{role} exit {0 if self.config.distill.same_step else block}" for block in range(blocks)]
        return torch.tensor([self._chosen_step(self.generator(step, 0, purpose)) for purpose in purposes])

    def _rollout_steps(self, step: int, role: str, batch: Batch) -> int:
        return len(self.timesteps)  # a noise for each step, and one for the cache

    def _student_sample(self, role: str, tensors: Mapping[str, Tensor]) -> Tensor:
        distill, length = self.config.distill, self.model.attention.block_frames * self.model.config.patch[0]
        rollout = Rollout(self.model, tensors, self.timesteps, self.levels, distill.context_noise)
        exits, blocks = tensors[f"{role}.exits"].tolist(), []
        for noises, last in zip(tensors[f"{role}.noise"].split(length, 3), exits, strict=True):
            learns = torch.is_grad_enabled() and rollout.cache.frames >= distill.first_gradient_frame
            with torch.set_grad_enabled(learns):
                blocks.append(rollout.denoise(noises[: last + 1].unbind()))
            if len(blocks) < len(exits):
                rollout.keep(blocks[-1], noises[-1])
        return torch.cat(blocks, 2)
