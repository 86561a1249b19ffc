"""Which self-attention a video transformer uses."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from math import prod
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from twinops.errors import require_known
from twinops.models._settings import Real, Settings, as_tuples, one_of, require
from twinops.models.groups import ALONE, Group
from twinops.ops import Ops

Grid = tuple[int, int, int]

_Extent = Annotated[int, Field(strict=True, ge=1)]
_Box = Annotated[tuple[_Extent, _Extent, _Extent], Field(strict=True, description="three whole numbers above 0")]
_Window = Annotated[
    _Box | Annotated[tuple[_Box, ...], Field(strict=True, min_length=1)],
    Field(description="three whole numbers above 0, or three for each head"),
]


@dataclass(frozen=True, kw_only=True)
class VideoAttention(Settings, section="attention"):
    """`dense`, `vsa` at a sparsity, or `sliding` with a window of tiles: one (T, H, W), or one for each head."""

    kind: Annotated[str, one_of("dense", "vsa", "sliding")] = "dense"
    sparsity: Annotated[Real, Field(ge=0, le=1, description="from 0 to 1")] = 0.0
    tile: _Box = (4, 4, 4)
    window: _Window = (3, 3, 3)

    def __post_init__(self) -> None:
        for name in ("tile", "window"):
            object.__setattr__(self, name, as_tuples(getattr(self, name)))
        super().__post_init__()

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> "VideoAttention":
        for key in settings:
            require_known("attention setting", key, [field.name for field in fields(cls)])
        return cls(**settings)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def gated(self) -> bool:
        return self.kind == "vsa"

    def require_heads(self, heads: int) -> None:
        if self.kind == "sliding" and isinstance(self.window[0], tuple):
            count = len(self.window)
            require(count in (1, heads), f"attention.window has {count} windows, but the model has {heads} heads")


@dataclass(frozen=True)
class VideoLayout:
    """What one forward pass tells its self-attention layers."""

    grid: Grid  # all of it, whichever tokens this rank holds
    cos: Tensor  # for this rank's tokens
    sin: Tensor
    sparsity: float | Tensor
    text_lengths: Tensor | None = None  # [B]: how many of the tokens after the grid are real
    text_tokens: int = 0  # with the padding
    sequence: Group = ALONE  # the ranks that share the tokens
    tensor: Group = ALONE  # the ranks that share each layer's heads

    @property
    def streams(self) -> tuple[int, ...]:
        return (prod(self.grid), self.text_tokens) if self.text_tokens else (prod(self.grid),)


def attend(
    ops: Ops, attention: VideoAttention, layout: VideoLayout, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None
) -> Tensor:
    """Self-attention for [B, tokens, H, D]: this rank's share of the grid in raster order, and then of any text."""
    group, heads = layout.sequence, q.shape[2]
    window = _own_windows(attention.window, layout, heads)
    if group.size == 1:
        return _attend_whole(ops, attention, layout, window, q, k, v, gate)
    given = [q, k, v] if gate is None else [q, k, v, gate]
    q, k, v, *gates = group.to_heads(torch.cat(given), layout.streams).chunk(len(given))
    o = _attend_whole(ops, attention, layout, window, q, k, v, gates[0] if gates else None)
    return group.to_tokens(o, layout.streams, heads)


def _own_windows(window: Any, layout: VideoLayout, heads: int) -> Any:
    """Where each head has a window: those of the heads that this rank attends with."""
    if not isinstance(window[0], tuple) or len(window) != heads * layout.tensor.size:
        return window
    share = layout.sequence.share(heads)
    own = range(layout.sequence.rank * share, (layout.sequence.rank + 1) * share)
    return tuple(window[layout.tensor.rank * heads + min(head, heads - 1)] for head in own)


def _attend_whole(
    ops: Ops,
    attention: VideoAttention,
    layout: VideoLayout,
    window: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor | None,
) -> Tensor:
    grid, tile, lengths = layout.grid, attention.tile, layout.text_lengths
    if attention.kind == "vsa":
        return ops.video_sparse_attention(
            q, k, v, gate, grid=grid, sparsity=layout.sparsity, tile=tile, text_lengths=lengths
        )
    if attention.kind == "sliding":
        return ops.sliding_tile_attention(q, k, v, grid=grid, window=window, tile=tile, text_lengths=lengths)
    if lengths is None:
        return ops.dense_attention(q, k, v)
    real = torch.arange(q.shape[1], device=q.device) < prod(grid) + lengths[:, None]
    return ops.dense_attention(q, k, v, real[:, None, None])
