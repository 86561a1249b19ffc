"""Built-in clips: a coloured shape that crosses a plain background."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from twinops.train.video.clips import Clip
from twinops.train.video.config import Size

_CLIPS = [("red", "circle", "right"), ("green", "square", "left"), ("blue", "circle", "down")]
_COLOURS = {"red": (215, 70, 60), "green": (70, 190, 90), "blue": (60, 100, 220)}
_DIRECTIONS = {"right": (0, 1), "left": (0, -1), "down": (1, 0)}
_BACKGROUND = (128, 128, 128)
_RADIUS, _TRAVEL = 0.25, 0.5  # as shares of the shorter side


def moving_shapes() -> list[Clip]:
    return [
        Clip(f"{colour}-{shape}", f"a {colour} {shape} moves {way}", partial(_draw, number), "1")
        for number, (colour, shape, way) in enumerate(_CLIPS)
    ]


def _draw(number: int, sizes: Sequence[Size], fps: float) -> Tensor:
    (colour, shape, way), (frames, height, width) = _CLIPS[number], sizes[number % len(sizes)]
    side, (down, right) = min(height, width), _DIRECTIONS[way]
    travelled = torch.linspace(-0.5, 0.5, frames)[:, None, None] * _TRAVEL * side
    y = (torch.arange(height)[:, None] - (height - 1) / 2 - down * travelled).abs()
    x = (torch.arange(width) - (width - 1) / 2 - right * travelled).abs()
    distance = torch.hypot(y, x) if shape == "circle" else torch.maximum(y, x)
    covered = (_RADIUS * side + 0.5 - distance).clamp(0, 1)[..., None]
    return (covered * torch.tensor(_COLOURS[colour]) + (1 - covered) * torch.tensor(_BACKGROUND)).round().byte()
