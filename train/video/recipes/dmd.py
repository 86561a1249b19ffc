"""Distribution matching distillation (DMD2, without its GAN term), as FastWan was made.

The student makes a sample x in a few steps. x is noised again, and a frozen teacher and a critic each say what clean
clip they see in it. The student moves x along teacher - critic, and the critic learns the student's distribution.

A network with two experts takes the one for its timestep. Ranks that share sharded weights must call the same, so each
step draws a student's step and a score's sigma once more, and its samples keep to the experts that those choose.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from twinops.errors import UsageError
from twinops.models.video.base import VideoTransformer
from twinops.models.video.experts import expert_for
from twinops.ops import Ops
from twinops.train.recipe import Batch, Capabilities, Objective, Parts, Weights
from twinops.train.video.encoders import padded
from twinops.train.video.families.base import sample_mean, with_clean_frame
from twinops.train.video.networks import Origin, trained_weights
from twinops.train.video.noise import TIMESTEPS, add_noise, draw_until, per_sample, shift_sigma, sigmas_of
from twinops.train.video.recipes.base import SPARSITY, VideoRecipe, on_host
from twinops.train.video.sampling import Sampling
from twinops.train.video.stored import BASE, BOTH, MODEL, SECOND
from twinops.train.video.table import LATENT, Shape

__all__ = ["DistillationRecipe"]

STUDENT, CRITIC, TEACHER = "student", "critic", "teacher"


class StudentRecipe(VideoRecipe):
    """The base of recipes in which a guided teacher teaches `model` to sample in a few steps."""

    @property
    def needs_negative(self) -> bool:  # type: ignore[override]
        return self.config.distill.guidance != 1

    def _places(self) -> dict[str, str | None]:
        """Return where each other network starts from. None is where the student does."""
        return {TEACHER: self.config.distill.teacher}

    def open_origins(self) -> None:
        config, start = self.config, self.inputs.start
        if config.experts.train != BOTH:
            raise UsageError("a student's steps need both of its experts: set experts.train to both")
        self._boundaries: dict[str, float | None] = {}
        for role, given in self._places().items():
            place, frozen = given or config.start_from, role == TEACHER or config.lora.rank > 0
            origin = self.inputs.origin(role, place, frozen=frozen) if place else start
            if origin.attention.is_causal:
                raise UsageError(f"the {role} {place} is causal: name a model that sees whole clips in distill.{role}")
            if (theirs := self.family.widths(origin.config)) != self.inputs.widths:
                raise UsageError(f"the {role} {place} reads {theirs}, but the student reads {self.inputs.widths}")
            self.origins[role] = self._shared(origin, "")
            self._boundaries[role] = self.boundary if place == config.start_from else origin.boundary
            if self._boundaries[role] is not None:
                self.open_second(role, place, frozen=frozen)
                self.origins[role + SECOND] = self._shared(self.origins[role + SECOND], SECOND)
        if self.origins[TEACHER].place is None:
            self.inputs.say("the teacher has random weights, and so nothing to teach: give a trained one with --model")

    def _shared(self, origin: Origin, suffix: str) -> Origin:
        """Return the origin that loads these weights already. A resumed run may not have opened the student's."""
        earlier = [self.origins[role + suffix] for role in (MODEL, TEACHER) if role + suffix in self.origins]
        same = [one for one in earlier if (one.place, one.expert) == (origin.place, origin.expert)]
        return next((one for one in same if one.stored or not origin.stored), origin)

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
        return replace(few, guidance_2=None, shift=flow.shift, embedded_guidance=flow.embedded_guidance)

    def place_negative(self, device: torch.device) -> None:
        is_zero = self.config.distill.zero_negative
        negative = {name: x[:0] for name, x in self.negative.items()} if is_zero else self.negative
        self._negative = {name: x.to(device) for name, x in padded(negative, self.inputs.space.tokens).items()}

    def guided(self, teacher: VideoTransformer, noisy: Tensor, time: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        """Return the teacher's velocity, guided away from the negative prompt."""
        conditional = self.family.velocity(teacher, noisy, time, tensors)
        if not self.needs_negative:
            return conditional
        negative = {name: x.expand(len(noisy), *x.shape).contiguous() for name, x in self._negative.items()}
        unconditional = self.family.velocity(teacher, noisy, time, {**tensors, **negative})
        return unconditional.lerp(conditional, self.config.distill.guidance)


class DistillationRecipe(StudentRecipe):
    """Distils a teacher into `model`, a student that samples in a few steps."""

    capabilities = Capabilities(sharding=True, sequence_parallel=True, compile_ahead=True)
    takes_experts = takes_clean_frames = True
    critic: VideoTransformer
    teacher: VideoTransformer

    @property
    def needs_latents(self) -> bool:  # type: ignore[override]
        return not self.config.distill.simulate or self.config.flow.first_frame > 0

    @property
    def _model_every(self) -> int:
        return self.config.distill.student_every

    def _places(self) -> dict[str, str | None]:
        return super()._places() | {CRITIC: self.config.distill.critic}

    def build(self, ops: Ops, device: torch.device, *, resuming: bool) -> Parts:
        config, networks = self.config, self.networks(ops, device)
        saved = self.build_model(networks)
        self.teacher = self.network(TEACHER, networks.frozen, TEACHER, self._boundaries[TEACHER])
        self.critic = self.network(CRITIC, networks.trainable, f"{CRITIC}-base", self._boundaries[CRITIC])
        self.place_negative(device)
        critic_lr = config.optimizer.lr if config.distill.critic_lr is None else config.distill.critic_lr
        critics = replace(config.optimizer, lr=critic_lr, betas=config.distill.critic_betas or config.optimizer.betas)
        # The critic comes first, so that each row of the metrics has a loss.
        objectives = [
            Objective(CRITIC, self.critic, critics, may_be_silent=self.critic.idle),
            Objective(
                STUDENT, self.model, config.optimizer, every=config.distill.student_every, may_be_silent=self.model.idle
            ),
        ]
        others: dict[str, Weights] = {CRITIC: trained_weights(self.critic), **networks.frozen_to_save}
        blocks = [*self.model.layers, *self.critic.layers, *self.teacher.layers]
        training_only = others.keys() - {BASE, BASE + SECOND}
        return Parts(objectives, saved | others, blocks, {TEACHER: self.teacher}, training_only)

    def batch(self, step: int, samples: range) -> Batch:
        rows = [self.order.row(sample) for sample in samples]
        shape, roles = self.shape_of(rows[0]), (STUDENT, CRITIC)
        drawn = [
            self._draws(step, sample, STUDENT, shape) | self._draws(step, sample, CRITIC, shape) for sample in samples
        ]
        for sample, row, own in zip(samples, rows, drawn, strict=True):
            own |= self.read(row)
            own |= self.clean_frame(step, sample, own)
        batch = self.collate(drawn, shape, self.sparsity_at(step))
        batch = self.drop_captions(batch, step, samples, self.config.distill.caption_dropout)
        for role in roles:
            student, score = self._expert_timesteps(step, role)
            batch = on_host(batch, {f"{role}.expert_timestep": student, f"{role}.score_expert_timestep": score})
            batch = on_host(batch, {f"{role}.{name}": 0 for name in self._unlike_experts(score)})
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
        return max(self._own_step(step, role, self.generator(step, sample, role)) for sample in whole_step)

    def _noise(self, step: int, sample: int, purpose: str, shape: Shape) -> Tensor:
        return torch.randn(shape, generator=self.generator(step, sample, purpose))

    def _chosen_step(self, generator: torch.Generator) -> int:
        return int(torch.randint(len(self.timesteps), (), generator=generator))

    def _score_sigma(self, generator: torch.Generator) -> float:
        distill, drawn = self.config.distill, int(torch.randint(TIMESTEPS, (), generator=generator)) / TIMESTEPS
        return min(max(shift_sigma(drawn, self.config.flow.shift), distill.min_noise), distill.max_noise)

    def _expert_timesteps(self, step: int, role: str) -> tuple[float, float]:
        """Return the student's and the score's timestep that choose the experts of a whole step."""
        generator = self.generator(step, 0, f"{role} experts")
        return self.timesteps[self._chosen_step(generator)], TIMESTEPS * self._score_sigma(generator)

    def _unlike_experts(self, timestep: float) -> list[str]:
        """Name the experts for `timestep` that attend unlike their other one. A batch with a new name is certified."""
        return [
            f"{role}.{expert_for(timestep, boundary)}"
            for role, boundary in self._boundaries.items()
            if boundary is not None and self.origins[role].attention != self.origins[role + SECOND].attention
        ]

    def _submodule_at(self, objective: str, step: int) -> str:
        student, score = self._expert_timesteps(step, objective)
        timestep, boundary = (student, self.boundary) if objective == STUDENT else (score, self._boundaries[CRITIC])
        return "" if boundary is None else expert_for(timestep, boundary)

    def _own_step(self, step: int, role: str, generator: torch.Generator) -> int:
        like = partial(_same_experts, [self.boundary], self._expert_timesteps(step, role)[0])
        return int(draw_until(partial(self._chosen_step, generator), lambda number: like(self.timesteps[int(number)])))

    def _draws(self, step: int, sample: int, role: str, shape: Shape) -> dict[str, Tensor]:
        generator = self.generator(step, sample, role)
        chosen = self._own_step(step, role, generator)
        like = partial(_same_experts, self._boundaries.values(), self._expert_timesteps(step, role)[1])
        score_sigma = draw_until(partial(self._score_sigma, generator), lambda sigma: like(TIMESTEPS * sigma))
        return {
            f"{role}.step": torch.tensor(chosen),
            f"{role}.timestep": torch.tensor(float(self.timesteps[chosen])),
            f"{role}.level": torch.tensor(self.levels[chosen]),
            f"{role}.score_level": torch.tensor(score_sigma),
            f"{role}.score_noise": self._noise(step, sample, f"{role} score", shape),
        }

    def loss(self, objective: str, tensors: Mapping[str, Tensor]) -> Tensor:
        with torch.set_grad_enabled(objective == STUDENT and torch.is_grad_enabled()):
            x = self._student_sample(objective, tensors)
        sigma, noise = tensors[f"{objective}.score_level"], tensors[f"{objective}.score_noise"]
        noisy, time = add_noise(x.detach(), noise, sigma), TIMESTEPS * sigma
        at, mean = float(tensors[f"{objective}.score_expert_timestep"]), partial(sample_mean, conditions=tensors)
        if objective == CRITIC:
            return mean((self.family.velocity(self.critic.at(at), noisy, time, tensors) - (noise - x)).square()).sum()
        with torch.no_grad():
            real = noisy - per_sample(sigma) * self.guided(self.teacher.at(at), noisy, time, tensors)
            fake = noisy - per_sample(sigma) * self.family.velocity(self.critic.at(at), noisy, time, tensors)
            # The floor is for 0 / 0 alone. A NaN stays one, so that the step is not applied and its cause is sought.
            direction = (fake - real) / per_sample(mean((x - real).abs())).clamp(min=torch.finfo(x.dtype).tiny)
        return 0.5 * mean((x - x.detach() + direction).square()).sum()

    def _student_sample(self, role: str, tensors: Mapping[str, Tensor]) -> Tensor:
        """Return the student's prediction at each sample's chosen step. Only that step has gradients."""
        noises, sigma = tensors[f"{role}.noise"], tensors[f"{role}.level"]

        def predict(x: Tensor, time: Tensor, sigma: Tensor | float, at: float) -> Tensor:
            velocity = self.family.velocity(self.model.at(at), x, time, tensors, tensors[SPARSITY])
            return with_clean_frame(x - sigma * velocity, tensors)

        x = noises[0] if self.config.distill.simulate else add_noise(tensors[LATENT], noises[0], sigma)
        with torch.no_grad():
            for done, noise in enumerate(noises[1:]):
                timestep = self.timesteps[done]
                clean = predict(x, torch.full_like(sigma, timestep), self.levels[done], timestep)
                x = add_noise(clean, noise, self.levels[done + 1]).where(per_sample(tensors[f"{role}.step"] > done), x)
        return predict(x, tensors[f"{role}.timestep"], per_sample(sigma), float(tensors[f"{role}.expert_timestep"]))


def _same_experts(boundaries: Iterable[float | None], first: float, second: float) -> bool:
    return all(one is None or expert_for(first, one) == expert_for(second, one) for one in boundaries)
