"""Distribution matching distillation (DMD2, without its GAN term), as FastWan was made.

The student makes a sample x in a few steps. x is noised again, and a frozen teacher and a critic each say what clean
clip they see in it. The student moves x along teacher - critic, and the critic learns the student's distribution.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from twinops.errors import UsageError
from twinops.models.video.base import VideoTransformer
from twinops.ops import Ops
from twinops.train.recipe import Batch, Capabilities, Objective, Parts, Weights
from twinops.train.video.encoders import padded
from twinops.train.video.networks import trained_weights
from twinops.train.video.noise import TIMESTEPS, add_noise, per_sample, shift_sigma, sigmas_of
from twinops.train.video.recipes.base import SPARSITY, VideoRecipe
from twinops.train.video.sampling import Sampling
from twinops.train.video.stored import BASE
from twinops.train.video.table import LATENT, Shape

__all__ = ["DistillationRecipe"]

STUDENT, CRITIC, TEACHER = "student", "critic", "teacher"


class DistillationRecipe(VideoRecipe):
    """Distils a teacher into `model`, a student that samples in a few steps."""

    capabilities = Capabilities(sharding=True, sequence_parallel=True, compile_ahead=True)
    critic: VideoTransformer
    teacher: VideoTransformer

    @property
    def needs_latents(self) -> bool:  # type: ignore[override]
        return not self.config.distill.simulate

    @property
    def needs_negative(self) -> bool:  # type: ignore[override]
        return self.config.distill.guidance != 1

    @property
    def _model_every(self) -> int:
        return self.config.distill.student_every

    def open_origins(self) -> None:
        config, start = self.config, self.inputs.start
        for role, place, frozen in (
            (TEACHER, config.distill.teacher, True),
            (CRITIC, config.distill.critic, config.lora.rank > 0),
        ):
            place = place or config.start_from
            origin = self.inputs.origin(role, place, frozen=frozen) if place else start
            if self.family.widths(origin.config) != self.family.widths(start.config):
                theirs, ours = (self.family.widths(one.config) for one in (origin, start))
                raise UsageError(f"the {role} {place} reads {theirs}, but the student reads {ours}")
            # One set of weights is loaded once. A resumed run may have had no need to open the student's.
            same = [one for one in self.origins.values() if one.place == origin.place]
            self.origins[role] = next((one for one in same if one.stored or not origin.stored), origin)
        if self.origins[TEACHER].place is None:
            self.inputs.say("the teacher has random weights, and so nothing to teach: give a trained one with --model")

    @cached_property
    def timesteps(self) -> tuple[float, ...]:
        given, shift = self.config.distill.timesteps, self.config.flow.shift
        return (
            tuple(TIMESTEPS * shift_sigma(t / TIMESTEPS, shift) for t in given) if self.config.distill.warp else given
        )

    @cached_property
    def levels(self) -> list[float]:
        """Return the sigma of each of the student's timesteps."""
        return sigmas_of(self.timesteps, self.config.flow.shift)

    def sampling(self) -> Sampling:
        flow, few = self.config.flow, replace(super().sampling(), timesteps=self.timesteps, guidance=1.0)
        return replace(few, shift=flow.shift, embedded_guidance=flow.embedded_guidance)

    def build(self, ops: Ops, device: torch.device, *, resuming: bool) -> Parts:
        config, networks = self.config, self.networks(ops, device)
        saved = self.build_model(networks)
        self.teacher = networks.frozen(TEACHER, self.origins[TEACHER], self.origins[TEACHER].attention)
        self.critic = networks.trainable(f"{CRITIC}-base", self.origins[CRITIC], self.origins[CRITIC].attention)
        negative = {name: x[:0] for name, x in self.negative.items()} if config.distill.zero_negative else self.negative
        self._negative = {name: x.to(device) for name, x in padded(negative, self.inputs.space.tokens).items()}
        critic_lr = config.optimizer.lr if config.distill.critic_lr is None else config.distill.critic_lr
        # The critic comes first, so that each row of the metrics has a loss.
        objectives = [
            Objective(CRITIC, self.critic, replace(config.optimizer, lr=critic_lr), may_be_silent=self.critic.idle),
            Objective(
                STUDENT, self.model, config.optimizer, every=config.distill.student_every, may_be_silent=self.model.idle
            ),
        ]
        others: dict[str, Weights] = {CRITIC: trained_weights(self.critic), **networks.frozen_to_save}
        blocks = [*self.model.layers, *self.critic.layers, *self.teacher.layers]
        return Parts(
            objectives,
            saved | others,
            blocks,
            {TEACHER: self.teacher},
            training_only=others.keys() - {BASE},
        )

    def batch(self, step: int, samples: range) -> Batch:
        rows = [self.order.row(sample) for sample in samples]
        shape, roles = self.shape_of(rows[0]), (STUDENT, CRITIC)
        drawn = [
            self._draws(step, sample, STUDENT, shape) | self._draws(step, sample, CRITIC, shape) for sample in samples
        ]
        batch = self.collate(
            [self.read(row) | own for row, own in zip(rows, drawn, strict=True)], shape, self.sparsity_at(step)
        )
        batch = self.drop_captions(batch, step, samples, self.config.distill.caption_dropout)
        rollouts = {}
        for role in roles:
            # The tensor's length tells the loss how many steps to roll out, without a device sync.
            steps = self._rollout_steps(step, role, batch)
            noises = [[self._noise(step, sample, f"{role} {n}", shape) for sample in samples] for n in range(steps + 1)]
            rollouts[f"{role}.noise"] = torch.stack([torch.stack(one) for one in noises])
        return replace(batch, tensors={**batch.tensors, **rollouts}, ragged=tuple(rollouts))

    def _rollout_steps(self, step: int, role: str, batch: Batch) -> int:
        if not self.config.distill.simulate:
            return 0
        if self._mesh.layout.shard == 1:
            return int(batch.tensors[f"{role}.step"].max())
        # Ranks that share sharded weights must call the student equally often.
        whole_step = range((step - 1) * self.config.batch_size, step * self.config.batch_size)
        return max(self._chosen_step(self.generator(step, sample, role)) for sample in whole_step)

    def _noise(self, step: int, sample: int, purpose: str, shape: Shape) -> Tensor:
        return torch.randn(shape, generator=self.generator(step, sample, purpose))

    def _chosen_step(self, generator: torch.Generator) -> int:
        return int(torch.randint(len(self.timesteps), (), generator=generator))

    def _draws(self, step: int, sample: int, role: str, shape: Shape) -> dict[str, Tensor]:
        distill, generator = self.config.distill, self.generator(step, sample, role)
        chosen = self._chosen_step(generator)
        score_sigma = shift_sigma(
            int(torch.randint(TIMESTEPS, (), generator=generator)) / TIMESTEPS, self.config.flow.shift
        )
        return {
            f"{role}.step": torch.tensor(chosen),
            f"{role}.timestep": torch.tensor(float(self.timesteps[chosen])),
            f"{role}.level": torch.tensor(self.levels[chosen]),
            f"{role}.score_level": torch.tensor(min(max(score_sigma, distill.min_noise), distill.max_noise)),
            f"{role}.score_noise": self._noise(step, sample, f"{role} score", shape),
        }

    def loss(self, objective: str, tensors: Mapping[str, Tensor]) -> Tensor:
        with torch.set_grad_enabled(objective == STUDENT and torch.is_grad_enabled()):
            x = self._student_sample(objective, tensors)
        sigma, noise = tensors[f"{objective}.score_level"], tensors[f"{objective}.score_noise"]
        noisy, time = add_noise(x.detach(), noise, sigma), TIMESTEPS * sigma
        if objective == CRITIC:
            return _sample_mean((self.family.velocity(self.critic, noisy, time, tensors) - (noise - x)).square()).sum()
        with torch.no_grad():
            real = noisy - per_sample(sigma) * self._guided_teacher(noisy, time, tensors)
            fake = noisy - per_sample(sigma) * self.family.velocity(self.critic, noisy, time, tensors)
            # The floor is for 0 / 0 alone. A NaN stays one, so that the step is not applied and its cause is sought.
            direction = (fake - real) / per_sample(_sample_mean((x - real).abs())).clamp(min=torch.finfo(x.dtype).tiny)
        return 0.5 * _sample_mean((x - x.detach() + direction).square()).sum()

    def _guided_teacher(self, noisy: Tensor, time: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        conditional = self.family.velocity(self.teacher, noisy, time, tensors)
        if not self.needs_negative:
            return conditional
        negative = {name: x.expand(len(noisy), *x.shape).contiguous() for name, x in self._negative.items()}
        unconditional = self.family.velocity(self.teacher, noisy, time, {**tensors, **negative})
        return unconditional.lerp(conditional, self.config.distill.guidance)

    def _student_sample(self, role: str, tensors: Mapping[str, Tensor]) -> Tensor:
        """Return the student's prediction at each sample's chosen step. Only that step has gradients."""
        noises, sigma = tensors[f"{role}.noise"], tensors[f"{role}.level"]

        def predict(x: Tensor, time: Tensor, sigma: Tensor | float) -> Tensor:
            return x - sigma * self.family.velocity(self.model, x, time, tensors, tensors[SPARSITY])

        x = noises[0] if self.config.distill.simulate else add_noise(tensors[LATENT], noises[0], sigma)
        with torch.no_grad():
            for done, noise in enumerate(noises[1:]):
                clean = predict(x, torch.full_like(sigma, self.timesteps[done]), self.levels[done])
                x = add_noise(clean, noise, self.levels[done + 1]).where(per_sample(tensors[f"{role}.step"] > done), x)
        return predict(x, tensors[f"{role}.timestep"], per_sample(sigma))


def _sample_mean(x: Tensor) -> Tensor:
    """Return the mean of each sample."""
    return x.flatten(1).mean(1)
