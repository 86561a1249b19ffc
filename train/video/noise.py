"""Flow matching's noise schedule: x = (1 - sigma) clean + sigma noise, and the velocity is noise - clean."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from twinops.errors import UsageError
from twinops.train.video.config import FlowConfig

TIMESTEPS = 1000
_MOST_DRAWS = 100_000


def shift_sigma(sigma: float, shift: float) -> float:
    return shift * sigma / (1 + (shift - 1) * sigma)


def draw_sigma(config: FlowConfig, generator: torch.Generator) -> float:
    """Draw a training sigma from the configured distribution."""
    if config.timesteps == "logit_normal":
        u = (config.logit_mean + config.logit_std * torch.randn((), generator=generator)).sigmoid().item()
    else:
        u = torch.rand((), generator=generator).item()
    if config.timesteps == "mode":
        u = 1 - u - config.mode_scale * (math.cos(math.pi * u / 2) ** 2 - 1 + u)
    return shift_sigma(1 - min(max(math.floor(TIMESTEPS * u), 0), TIMESTEPS - 1) / TIMESTEPS, config.shift)


def draw_until(draw: Callable[[], float], accepts: Callable[[float], bool]) -> float:
    """Draw from the part of a distribution that `accepts` lets through, such as one expert's sigmas."""
    for _ in range(_MOST_DRAWS):
        if accepts(drawn := draw()):
            return drawn
    raise UsageError("the distribution of sigmas all but misses an expert: change experts.boundary or flow.shift")


def sigmas_of(timesteps: Sequence[float], shift: float | None) -> list[float]:
    """Return each timestep's sigma: the nearest in the shifted table, as in FastVideo. At shift 8, 757 is 0.756757."""
    if shift is None:
        return [timestep / TIMESTEPS for timestep in timesteps]
    entries = [shift_sigma(number / TIMESTEPS, shift) for number in range(1, TIMESTEPS + 1)]
    return [min(entries, key=lambda entry: abs(TIMESTEPS * entry - timestep)) for timestep in timesteps]


def per_sample(sigma: Tensor) -> Tensor:
    return sigma.view(-1, 1, 1, 1, 1)


def add_noise(clean: Tensor, noise: Tensor, sigma: Tensor | float) -> Tensor:
    sigma = per_sample(sigma) if isinstance(sigma, Tensor) else sigma
    return (1 - sigma) * clean + sigma * noise
