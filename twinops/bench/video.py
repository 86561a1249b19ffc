"""Workloads of whole video models, on random weights and latents: a training step, and a distilled model's clip."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import torch

from twinops.bench.measure import OURS, Built, release_memory
from twinops.bench.wan_peer import DiffusersWan
from twinops.cli.settings import settings_from
from twinops.devices import pick_device
from twinops.errors import RunError
from twinops.models.video.folders import assemble, build
from twinops.ops import Ops
from twinops.parity import Gate
from twinops.train import Trainer
from twinops.train.launch import plan
from twinops.train.step.budget import budget_in_bytes
from twinops.train.step.execution import autocast_on
from twinops.train.video import table
from twinops.train.video.families import FAMILIES
from twinops.train.video.networks import for_inference, trained_weights
from twinops.train.video.sampling import Request, Sampler, Sampling, sample_latent

PEER = "diffusers+FastVideo"
_TEXT_TOKENS = 120


def write_random_latents(config: Any, folder: Path) -> None:
    """Write four samples of each size in the settings."""
    family, rows = FAMILIES[config.family], []
    torch.manual_seed(0)
    for number, size in enumerate(config.data.sizes * 4):
        space = family.space_for(config.model)
        shape, tensors = space.shape_of(size, config.model.patch), {}
        for column, width in family.widths(config.model).items():
            tokens = min(_TEXT_TOKENS + number, space.tokens[column]) if column in space.tokens else 257
            tensors[column] = torch.randn(shape if table.LAYOUTS[column] == "CTHW" else (tokens, width))
        tensors[table.LATENT] = space.denormalise(tensors[table.LATENT])
        rows.append({"id": str(number), **table.encode(tensors)})
    table.write_rows(folder / "data_chunk_0.parquet", rows, {})


def random_recipe(preset: str, assignments: Sequence[str]) -> Any:
    """Return a preset's recipe on random weights and latents. The latents are deleted with it."""
    fixed, folder = ["start_from=none", 'negative_prompt=""', "validation.every=0", *assignments], TemporaryDirectory()
    write_random_latents(settings_from(preset, {}, fixed, None), Path(folder.name))
    _, open_recipe = plan(settings_from(preset, {"data.path": Path(folder.name)}, fixed, None))
    vars(recipe := open_recipe())["_latents"] = folder
    return recipe


def _random_weights(config: Any, device: torch.device) -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    with device:
        return build(config.model, Ops(), config.attention).state_dict()


def _peer(config: Any, weights: dict[str, torch.Tensor]) -> Any:
    _, *sides = FAMILIES[config.family].space_for(config.model).shape_of(config.data.sizes[0], config.model.patch)
    t, h, w = (side // size for side, size in zip(sides, config.model.patch, strict=True))
    return DiffusersWan(config.model, weights, (t, h, w), config.attention.sparsity)


@dataclass(frozen=True)
class VideoStep:
    """A training step: fp32 weights, bf16 autocast, clipping and fused AdamW.

    The peer checkpoints every block, or under a `memory_budget` only as many as that forces.
    """

    preset: str
    assignments: tuple[str, ...] = ()
    peers = (PEER,)
    calls = 3
    in_a_row = 2
    metric = "wall_ms"

    def build(self, contender: str) -> Built:
        in_use, recipe = release_memory(), random_recipe(self.preset, self.assignments)
        if contender != OURS:
            peer = _PeerStep(recipe)
            if (budget := recipe.config.memory_budget) is not None:
                peer.fit(budget)
            return Built(peer, in_use, {"blocks_kept": peer.model.kept})
        trainer = Trainer(recipe.config, recipe, log=print)
        trainer.admit()

        def step() -> float:
            if not (result := trainer.step()).applied:
                raise RunError(f"step {result.step} was not applied, since {result.problem}")
            return result.scalars["loss"]

        return Built(step, in_use, {"certificate_seconds": trainer.gate.seconds})


class _PeerStep:
    def __init__(self, recipe: Any) -> None:
        config, self._recipe = recipe.config, recipe
        self._device = device = pick_device(config.device)
        weights, lora = _random_weights(config, device), config.lora
        recipe.model = self.model = _peer(
            config, for_inference(config.model, weights, device) if lora.rank else weights
        )
        if lora.rank:
            self.model.add_lora(lora.rank, lora.alpha or lora.rank)
        self._trained = list(trained_weights(self.model).values())
        self._optimizer = torch.optim.AdamW(self._trained, lr=config.optimizer.lr, fused=True)
        self._tensors = {name: x.to(device) for name, x in recipe.batch(1, range(config.batch_size)).tensors.items()}

    def fit(self, budget: float | str) -> None:
        """Leave blocks uncheckpointed for as long as the measured peak, with one more, stays within the budget."""
        self()  # the optimizer now has its state, which is the peer's to hold
        limit = budget_in_bytes(budget, self._device) + isinstance(budget, str) * torch.cuda.memory_allocated()
        model, held = self.model, []
        for model.kept in (0, 1):
            loss = self._loss()
            held.append(torch.cuda.memory_allocated())
            del loss
        model.kept = 0
        while model.kept < len(model.model.blocks):
            torch.cuda.reset_peak_memory_stats()
            self()
            if (more := (limit - torch.cuda.max_memory_allocated()) // (held[1] - held[0])) < 1:
                return
            model.kept = min(model.kept + more, len(model.model.blocks))

    def _loss(self) -> torch.Tensor:
        with autocast_on(self._device):
            return self._recipe.loss("model", self._tensors) / self._recipe.config.batch_size

    def __call__(self) -> float:
        (loss := self._loss()).backward()
        norm = torch.nn.utils.clip_grad_norm_(self._trained, 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        if not norm.isfinite():  # one wait a step, as ours has
            raise RunError(f"{PEER} has a gradient that is not finite, so it cannot be compared")
        return loss.item()


@dataclass(frozen=True)
class StudentClip:
    """A DMD student's denoising steps, from noise on the host to a latent there. No encoder or VAE runs.

    With `guidance`, the peer runs the two halves in turn, as diffusers' pipeline does.
    """

    preset: str
    assignments: tuple[str, ...] = ()
    guidance: float = 1.0
    peers = (PEER,)
    calls = 5
    in_a_row = 1
    metric = "wall_ms"

    def build(self, contender: str) -> Built:
        in_use, config = release_memory(), settings_from(self.preset, {}, ["start_from=none", *self.assignments], None)
        device, size, timesteps = pick_device(config.device), config.data.sizes[0], config.distill.timesteps
        weights = for_inference(config.model, _random_weights(config, device), device)
        encoders: Any = SimpleNamespace(space=FAMILIES[config.family].space_for(config.model))
        sampling = Sampling(**size._asdict(), timesteps=timesteps, shift=config.flow.shift, guidance=self.guidance)
        text, negative = ({table.TEXT: x} for x in torch.randn(2, _TEXT_TOKENS, config.model.text_dim))
        if contender != OURS:
            sample: Any = partial(torch.no_grad()(autocast_on(device)(sample_latent)), _peer(config, weights))
        else:
            sample = sampler = Sampler(Gate(config.ops, device), device, config.compile, print)
            sampler.attach(
                assemble(config.model, weights, sampler.ops, config.attention), fp8=config.precision == "fp8"
            )
        return Built(partial(sample, encoders, Request("", text, sampling), negative, 0), in_use, {})
