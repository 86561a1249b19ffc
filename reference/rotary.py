from collections.abc import Sequence

import torch
from torch import Tensor

from twinops.reference._arguments import check_rotary
from twinops.reference._common import upcast
from twinops.reference._types import type_checked


@type_checked
def rotary(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Rotate each pair (a, b) of the first R channels to (a cos - b sin, b cos + a sin).

    x is [B, T, H, D]; cos and sin are [T, R/2] or [B, T, R/2], with R <= D. Pair i is channels (i, i + R/2), or
    (2i, 2i + 1) when `interleaved`. The other channels pass through.
    """
    check_rotary(x, cos, sin)
    width = 2 * cos.shape[-1]
    cos, sin = upcast(cos).unsqueeze(-2), upcast(sin).unsqueeze(-2)
    head = upcast(x[..., :width])
    a, b = (head[..., 0::2], head[..., 1::2]) if interleaved else head.chunk(2, dim=-1)
    pair = (a * cos - b * sin, b * cos + a * sin)
    rotated = torch.stack(pair, dim=-1).flatten(-2) if interleaved else torch.cat(pair, dim=-1)
    return torch.cat([rotated, x[..., width:].to(rotated.dtype)], dim=-1).to(x.dtype)


@type_checked
def rotary_tables(positions: Tensor, width: int, theta: float = 10000.0) -> tuple[Tensor, Tensor]:
    """Return fp32 (cos, sin) of positions * theta^(-2i / width), each [*positions.shape, width / 2]."""
    if positions.dtype in (torch.float16, torch.bfloat16):
        raise ValueError(f"positions in {positions.dtype} cannot tell neighbouring tokens apart: pass integers")
    if width < 2 or width % 2:
        raise ValueError(f"width must be positive and even, got {width}")
    if not theta > 0:
        raise ValueError(f"theta must be positive, got {theta}")
    exponents = torch.arange(0, width, 2, dtype=torch.float64, device=positions.device) / width
    angles = positions.double().unsqueeze(-1) * theta**-exponents
    return angles.cos().float(), angles.sin().float()


@type_checked
def video_rotary_tables(
    grid: Sequence[int],
    widths: Sequence[int],
    theta: float = 10000.0,
    *,
    device: torch.device | str | None = None,
    first_frame: int | Tensor = 0,
) -> tuple[Tensor, Tensor]:
    """Return (cos, sin), each [T * H * W, sum(widths) / 2], for a grid in raster order: a band of `widths` an axis.

    The first axis counts from `first_frame`.
    """
    for name, sizes in (("grid", grid), ("widths", widths)):
        if any(isinstance(size, (float, str)) or (size is None) for size in sizes):
            raise ValueError(f"{name} must hold whole numbers, got {tuple(sizes)}")
    if len(grid) != len(widths):
        raise ValueError(f"widths needs one entry for each axis of grid {tuple(grid)}, got {tuple(widths)}")
    frames, *others = (torch.arange(size, device=device) for size in grid)
    axes = torch.meshgrid(first_frame + frames, *others, indexing="ij")
    bands = [rotary_tables(axis.flatten(), width, theta) for axis, width in zip(axes, widths, strict=True)]
    return torch.cat([cos for cos, _ in bands], dim=-1), torch.cat([sin for _, sin in bands], dim=-1)
