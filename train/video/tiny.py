"""Encoders with no weights, for small models that train on a CPU. Prepared data depends on every number here."""

import re
from hashlib import shake_128
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, pixel_shuffle, pixel_unshuffle

from twinops.extras import import_extra
from twinops.train.video.encoders import TINY, Encoders, LatentSpace
from twinops.train.video.media import to_pixels
from twinops.train.video.table import FIRST_FRAME, IMAGE, LATENT, TEXT

_TIME, _SPACE = 2, 2
_CHANNELS = 3 * _TIME * _SPACE**2
_TEXT_WIDTH, _TEXT_TOKENS = 64, 16


class TinyEncoders(Encoders):
    """A lossless codec that folds 2x2x2 pixels into channels, and a text encoder that hashes each word."""

    place = TINY
    space = LatentSpace(channels=_CHANNELS, time=_TIME, space=_SPACE, std=(0.25,), tokens={TEXT: _TEXT_TOKENS})

    @property
    def widths(self) -> dict[str, int]:
        return {LATENT: _CHANNELS, FIRST_FRAME: _CHANNELS, IMAGE: 48} | dict.fromkeys(self.space.tokens, _TEXT_WIDTH)

    def encode_video(self, pixels: Tensor) -> Tensor:
        frames = torch.cat([pixels[:, :1].expand(-1, _TIME - 1, -1, -1), pixels], 1).transpose(0, 1)
        return pixel_unshuffle(frames.reshape(-1, 3 * _TIME, *pixels.shape[2:]), _SPACE).transpose(0, 1).contiguous()

    def decode_video(self, latent: Tensor) -> Tensor:
        frames = pixel_shuffle(latent.transpose(0, 1), _SPACE).unflatten(1, (_TIME, 3)).flatten(0, 1)
        return frames[_TIME - 1 :].transpose(0, 1)

    def encode_text(self, text: str) -> dict[str, Tensor]:
        words = re.findall(r"\w+|[^\w\s]", text.casefold())[:_TEXT_TOKENS]
        vectors = [_vector(word) + _vector(f"at {place}") / 4 for place, word in enumerate(words)]
        return {TEXT: torch.stack(vectors) if vectors else torch.zeros(0, _TEXT_WIDTH)}

    def encode_image(self, frame: Tensor) -> Tensor:
        return pixel_unshuffle(adaptive_avg_pool2d(to_pixels(frame[None])[:, 0], 16), 4).flatten(1).T.contiguous()

    def scheduler(self, shift: float | None) -> Any:
        return import_extra("diffusers", "sampling", "video").FlowMatchEulerDiscreteScheduler(shift=shift or 1.0)


def _vector(word: str) -> Tensor:
    digest = shake_128(word.encode(errors="backslashreplace")).digest(_TEXT_WIDTH)
    return (torch.tensor(list(digest)) - 127.5) / 74  # a variance of 1
