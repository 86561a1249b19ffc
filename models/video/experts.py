"""Wan 2.2's mixture of experts: two whole transformers, between which the timestep chooses."""

from collections.abc import Mapping
from itertools import chain

import torch
from torch import Tensor, nn

from twinops.models.video.base import VideoTransformer

HIGH, LOW = "high", "low"


def expert_for(timestep: float, boundary: float) -> str:
    """Return the expert for a timestep from 0 to 1000. `boundary` is diffusers' `boundary_ratio`."""
    return HIGH if timestep >= boundary * 1000 else LOW


class Experts(VideoTransformer):
    """Holds the `high` and the `low` noise expert. It has no `forward`: call the transformer that `at` returns."""

    def __init__(self, experts: Mapping[str, VideoTransformer], boundary: float) -> None:
        super().__init__(experts[HIGH].config, experts[HIGH].ops, experts[HIGH].attention)
        self.high, self.low, self.boundary = experts[HIGH], experts[LOW], boundary
        self.sequence, self.tensor = self.high.sequence, self.high.tensor
        self._on_host: dict[nn.Module, list[Tensor]] = {}
        self._device, self._resident = self.high.device, ""

    @property
    def layers(self) -> list[nn.Module]:
        return [*self.high.layers, *self.low.layers]

    @property
    def idle(self) -> tuple[str, ...]:
        return tuple(f"{name}.{prefix}" for name, expert in self.experts.items() for prefix in expert.idle)

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def experts(self) -> dict[str, VideoTransformer]:
        return {HIGH: self.high, LOW: self.low}

    def expert_at(self, timestep: float) -> str:
        return expert_for(timestep, self.boundary)

    def take_turns_on(self, device: torch.device) -> None:
        """Leave the weights where they are, on the host, and have `at` copy one expert at a time to `device`."""
        self._device = device
        self._on_host = {one: [x.data for x in one.parameters()] for one in (self.high, self.low)}

    def at(self, timestep: float) -> VideoTransformer:
        expert = self.experts[name := self.expert_at(timestep)]
        if self._on_host and name != self._resident:
            self._resident = ""
            for x, kept in zip(self.parameters(), chain(*self._on_host.values()), strict=True):
                x.data = kept
            for x in expert.parameters():
                x.data = x.data.to(self._device, copy=True)
            self._resident = name
        return expert
