"""ODE initialisation, which comes before Self-Forcing: a causal student learns where a teacher's trajectories end.

Each block of the student's input is the trajectory's state at a timestep of its own. A guided trajectory from noise to
a clip is made once, and kept in a file named for its causes.
"""

import gc
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from twinops.errors import RunError, UsageError
from twinops.files import cache_folder, replacing, writing
from twinops.models.video.base import VideoTransformer
from twinops.models.weights import reading_safetensors
from twinops.ops import Ops
from twinops.train.parallel.layout import Mesh
from twinops.train.parallel.ranks import Ranks
from twinops.train.recipe import Batch, Capabilities, Parts
from twinops.train.step.execution import autocast_on
from twinops.train.video.config import LoraConfig
from twinops.train.video.latents import Row, held_out_batches
from twinops.train.video.networks import Networks, Origin
from twinops.train.video.noise import TIMESTEPS, shift_sigma
from twinops.train.video.recipes.dmd import TEACHER, StudentRecipe

__all__ = ["OdeRecipe"]

_VERSION = 1  # one of the causes, so that another format never meets these files
_SAME_SIGMA = 1e-6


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
        return super().build(ops, device, resuming=resuming)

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


class Trajectories:
    """For a row of a recipe's data and a number, the teacher's states at the student's sigmas and at the end."""

    def __init__(self, recipe: StudentRecipe) -> None:
        config, distill, teacher = recipe.config, recipe.config.distill, recipe.origins[TEACHER]
        self._recipe, self._teacher, self._kept = recipe, teacher, [*recipe.levels, 0.0]
        self.folder = (distill.trajectories or cache_folder() / "trajectories").expanduser()
        even = (shift_sigma(1 - n / distill.teacher_steps, config.flow.shift) for n in range(distill.teacher_steps))
        others = [sigma for sigma in even if all(abs(sigma - kept) > _SAME_SIGMA for kept in self._kept)]
        self._sigmas = sorted({*others, *self._kept}, reverse=True)
        self._places = {(row.group, row.offset): place for place, row in enumerate(recipe.inputs.data.rows)}
        weights = teacher.fingerprint or teacher.config.to_dict()  # random ones follow from the seed
        guidance = float(distill.guidance), "" if distill.zero_negative else [config.negative_prompt]
        model = weights, teacher.attention.to_dict(), guidance
        self._causes = _VERSION, model, recipe.fingerprint, config.seed, self._sigmas, self._kept

    def _path(self, row: Row, number: int) -> Path:
        causes = *self._causes, self._places[row.group, row.offset], self._recipe.shape_of(row), number
        return self.folder / f"{hashlib.sha256(json.dumps(causes).encode()).hexdigest()[:32]}.safetensors"

    def read(self, row: Row, number: int) -> Tensor:
        """Return the states as [steps + 1, C, T, H, W]."""
        if not (path := self._path(row, number)).is_file():
            raise RunError(
                f"{path} is missing: resume to make it again, in a distill.trajectories that all ranks share"
            )
        with reading_safetensors(path):
            return load_file(path)["states"].float()

    def make(self, wanted: Sequence[tuple[Row, int]], ops: Ops, device: torch.device, ranks: Ranks) -> None:
        """Make those that are not stored yet. Each rank takes a share, with a whole teacher of its own."""
        own = list({self._path(*one): one for one in wanted}.items())[ranks.rank :: ranks.size]
        if not (missing := [(path, *one) for path, one in own if not path.is_file()]):
            return
        say = self._recipe.inputs.say
        say(f"making {len(missing):,} of the teacher's trajectories, in {self.folder}")
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        teacher = self._load_teacher(ops, device)
        for done, (path, row, number) in enumerate(missing, 1):
            with torch.no_grad(), autocast_on(device):
                states = self._solve(teacher, row, number).half().cpu()
            if not states.isfinite().all():
                raise RunError(f"the teacher's trajectory for {row} is not finite")
            with writing(path), replacing(path) as partial:
                partial.write_bytes(save({"states": states}))
            if done % 50 == 0:
                say(f"made {done:,} of {len(missing):,} trajectories")
        del teacher
        gc.collect()  # streamed blocks refer to themselves

    def _load_teacher(self, ops: Ops, device: torch.device) -> VideoTransformer:
        origin = self._teacher
        if origin.place is not None and origin.stored is None:  # a resumed run has not opened it
            origin = Origin.open(origin.place, origin.commit)
            if origin.fingerprint != self._teacher.fingerprint:
                raise UsageError(f"{origin.place} no longer holds the teacher that this run began with")
        # A random teacher must leave the student the draws that it gets when all trajectories are stored.
        with torch.random.fork_rng([device] * (device.type == "cuda")):
            placement = self._recipe.placement_beside(origin.config, origin.attention, device, 0)
            teacher = Networks(ops, device, LoraConfig(), Mesh(), placement).frozen(TEACHER, origin)
        if placement.streams:
            placement.stream_for_sampling(teacher.layers)
        return teacher

    def _solve(self, teacher: VideoTransformer, row: Row, number: int) -> Tensor:
        """Take Euler steps, which also stop at each of the student's sigmas."""
        recipe, device, states = self._recipe, teacher.device, []
        conditions = {name: x[None].to(device) for name, x in recipe.read(row).items()}
        generator = recipe.generator(number, self._places[row.group, row.offset], "trajectory")
        x = torch.randn(1, *recipe.shape_of(row), generator=generator).to(device)
        for sigma, following in pairwise(self._sigmas):
            states += [x] * self._kept.count(sigma)
            time = torch.full((1,), TIMESTEPS * sigma, device=device)
            x = x + (following - sigma) * recipe.guided(teacher, x, time, conditions)
        return torch.cat([*states, x])
