"""Built-in clips: a coloured shape that crosses a plain background."""

from collections.abc import Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor

from twinops.train.video.clips import Clip
from twinops.train.video.config import Size

_COLOURS = {"red": (230, 60, 50), "green": (60, 200, 90), "blue": (70, 120, 250)}
_DIRECTIONS = {"right": (0, 1), "left": (0, -1), "down": (1, 0), "up": (-1, 0)}
_BACKGROUND = (35, 35, 50)
_RADIUS, _TRAVEL = 0.2, 0.5  # as shares of the shorter side


def moving_shapes() -> list[Clip]:
    return [
        Clip(f"{colour}-{shape}-{way}", f"a {colour} {shape} moves {way}", partial(_draw, n, colour, shape, way), "1")
        for n, (colour, shape, way) in enumerate(product(_COLOURS, ("circle", "square"), _DIRECTIONS))
    ]


def _draw(number: int, colour: str, shape: str, way: str, sizes: Sequence[Size], fps: float) -> Tensor:
    frames, height, width = sizes[number % len(sizes)]
    side, (down, right) = min(height, width), _DIRECTIONS[way]
    travelled = torch.linspace(-0.5, 0.5, frames)[:, None, None] * _TRAVEL * side
    y = (torch.arange(height)[:, None] - (height - 1) / 2 - down * travelled).abs()
    x = (torch.arange(width) - (width - 1) / 2 - right * travelled).abs()
    distance = torch.hypot(y, x) if shape == "circle" else torch.maximum(y, x)
    covered = (_RADIUS * side + 0.5 - distance).clamp(0, 1)[..., None]
    return (covered * torch.tensor(_COLOURS[colour]) + (1 - covered) * torch.tensor(_BACKGROUND)).round().byte()
