"""What stands between clips and captions on one side, and a transformer's inputs on the other."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from twinops.errors import UsageError
from twinops.train.video.config import Size

TINY = "tiny"


@dataclass(frozen=True, kw_only=True)
class LatentSpace:
    """What training needs to know of the encoders, none of whose weights it loads."""

    channels: int
    time: int  # frames to a latent frame, after the first, which stands alone
    space: int
    mean: tuple[float, ...] = (0.0,)  # one, or one for each channel
    std: tuple[float, ...] = (1.0,)
    tokens: Mapping[str, int]  # the length to which each text column is padded

    def normalise(self, latent: Tensor) -> Tensor:
        mean, std = self._statistics(latent)
        return (latent - mean) / std

    def denormalise(self, latent: Tensor) -> Tensor:
        mean, std = self._statistics(latent)
        return latent * std + mean

    def _statistics(self, like: Tensor) -> tuple[Tensor, Tensor]:
        return like.new_tensor(self.mean).view(-1, 1, 1, 1), like.new_tensor(self.std).view(-1, 1, 1, 1)

    def size_of(self, shape: tuple[int, ...]) -> Size:
        return Size(1 + (shape[1] - 1) * self.time, shape[2] * self.space, shape[3] * self.space)

    def shape_of(self, size: Size, patch: tuple[int, int, int]) -> tuple[int, int, int, int]:
        """The latent of a clip. A size that the encoder and the patches do not divide is refused."""
        for name, length, factor, start in (
            ("frames", size.frames, self.time * patch[0], 1 + self.time * (patch[0] - 1)),
            ("height", size.height, self.space * patch[1], self.space * patch[1]),
            ("width", size.width, self.space * patch[2], self.space * patch[2]),
        ):
            if length < start or (length - start) % factor:
                below = max(start, length - (length - start) % factor)
                raise UsageError(f"this model cannot take {length} as {name}: try {below} or {below + factor}")
        return self.channels, 1 + (size.frames - 1) // self.time, size.height // self.space, size.width // self.space


@dataclass(frozen=True)
class EncoderOptions:
    device: torch.device
    ops: str = "reference"  # for a VAE's attention
    offload: bool = False  # text encoders run on the CPU
    tiled: bool = False  # the VAE works on overlapping tiles
    tiled_decoding: bool = False  # it does so when it decodes, whatever `tiled` says


class Encoders(ABC):
    """Tensors come and go one sample at a time, in fp32 on the CPU. Pixels are [3, T, H, W], from -1 to 1."""

    place: str  # what opens them again
    space: LatentSpace

    @property
    @abstractmethod
    def widths(self) -> dict[str, int]:
        """Of each column that they can make."""

    @abstractmethod
    def encode_video(self, pixels: Tensor) -> Tensor:
        """Not normalised."""

    @abstractmethod
    def decode_video(self, latent: Tensor) -> Tensor: ...

    @abstractmethod
    def encode_text(self, text: str) -> dict[str, Tensor]:
        """Each text column, without padding."""

    @abstractmethod
    def encode_image(self, frame: Tensor) -> Tensor:
        """The image encoder's states for a uint8 [H, W, 3]."""

    @abstractmethod
    def scheduler(self, shift: float | None) -> Any:
        """A fresh one of diffusers'."""

    def start(self, scheduler: Any, steps: int, device: torch.device) -> None:
        """Levels that are evenly spaced before the scheduler shifts them."""
        scheduler.set_timesteps(sigmas=np.linspace(1, 0, steps + 1)[:-1], device=device)

    def sampling_defaults(self) -> dict[str, Any]:
        """Fields of `Sampling`, for a model that twinops did not train."""
        return {}

    def release(self) -> None:  # noqa: B027
        """Give back the memory of whatever has been loaded."""


def padded(tensors: Mapping[str, Tensor], tokens: Mapping[str, int]) -> dict[str, Tensor]:
    """Text columns at their full length, each with `<column>_length`. Others are as they were."""
    result = dict(tensors)
    for column in tokens.keys() & tensors.keys():
        text = tensors[column][: tokens[column]]
        result[column] = torch.cat([text, text.new_zeros(tokens[column] - len(text), text.shape[1])])
        result[f"{column}_length"] = torch.tensor(len(text))
    return dict(sorted(result.items()))
