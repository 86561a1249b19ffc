"""Flow matching's noise levels. At level s, x = (1 - s) clean + s noise, and the velocity is noise - clean."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from twinops.train.video.config import FlowConfig

TIMESTEPS = 1000


def shifted(level: float, shift: float) -> float:
    return shift * level / (1 + (shift - 1) * level)


def draw_level(config: FlowConfig, generator: torch.Generator) -> float:
    if config.timesteps == "logit_normal":
        u = (config.logit_mean + config.logit_std * torch.randn((), generator=generator)).sigmoid().item()
    else:
        u = torch.rand((), generator=generator).item()
    if config.timesteps == "mode":
        u = 1 - u - config.mode_scale * (math.cos(math.pi * u / 2) ** 2 - 1 + u)
    return shifted(1 - min(max(math.floor(TIMESTEPS * u), 0), TIMESTEPS - 1) / TIMESTEPS, config.shift)


def levels_of(timesteps: Sequence[float], shift: float | None) -> list[float]:
    """The nearest entry of the shifted table to each timestep, as FastWan has it: 757 is 0.756757 at a shift of 8."""
    if shift is None:
        return [timestep / TIMESTEPS for timestep in timesteps]
    entries = [shifted(number / TIMESTEPS, shift) for number in range(1, TIMESTEPS + 1)]
    return [min(entries, key=lambda entry: abs(TIMESTEPS * entry - timestep)) for timestep in timesteps]


def by_sample(level: Tensor) -> Tensor:
    return level.view(-1, 1, 1, 1, 1)


def noised(clean: Tensor, noise: Tensor, level: Tensor | float) -> Tensor:
    level = by_sample(level) if isinstance(level, Tensor) else level
    return (1 - level) * clean + level * noise
