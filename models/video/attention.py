"""The self-attention of a video transformer: its settings, and the call of the op that they choose."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from math import prod
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from twinops.models._settings import Real, Settings, as_tuples, one_of, require, require_fields
from twinops.models.groups import ALONE, Group
from twinops.ops import Ops

Grid = tuple[int, int, int]
Span = tuple[Tensor, Tensor]  # one layer's keys and values of some frames, each [B, tokens, local heads, D]

_Extent = Annotated[int, Field(strict=True, ge=1)]
_Frames = Annotated[_Extent, Field(description="a whole number above 0")]
_Box = Annotated[tuple[_Extent, _Extent, _Extent], Field(strict=True, description="three whole numbers above 0")]
_Window = Annotated[
    _Box | Annotated[tuple[_Box, ...], Field(strict=True, min_length=1)],
    Field(description="three whole numbers above 0, or three for each head"),
]


@dataclass(frozen=True, kw_only=True)
class VideoAttention(Settings, section="attention"):
    """The kind of self-attention: `dense`, `vsa` at a sparsity, `sliding` with a window, or `causal` by blocks.

    A window counts tiles. It is one (T, H, W), or one for each head. Under `causal`, a block of latent frames sees at
    most `window_frames`: itself, the clip's first `sink_frames`, and the latest before it.
    """

    kind: Annotated[str, one_of("dense", "vsa", "sliding", "causal")] = "dense"
    sparsity: Annotated[Real, Field(ge=0, le=1, description="from 0 to 1")] = 0.0
    tile: _Box = (4, 4, 4)
    window: _Window = (3, 3, 3)
    block_frames: _Frames = 3
    window_frames: _Frames = 21
    sink_frames: Annotated[int, Field(strict=True, ge=0, description="a whole number, at least 0")] = 0

    def __post_init__(self) -> None:
        for name in ("tile", "window"):
            object.__setattr__(self, name, as_tuples(getattr(self, name)))
        super().__post_init__()
        least, window = self.sink_frames + self.block_frames, self.window_frames
        require(window >= least, f"attention.window_frames must hold the sink and a block, {least}, not {window}")

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> "VideoAttention":
        require_fields("attention setting", settings, cls)
        return cls(**settings)

    def to_dict(self) -> dict[str, Any]:
        return {key: x for key, x in asdict(self).items() if self.is_causal or not key.endswith("_frames")}

    @property
    def is_causal(self) -> bool:
        return self.kind == "causal"

    @property
    def gated(self) -> bool:
        """Whether blocks have VSA's gate on the compressed branch."""
        return self.kind == "vsa"

    def require_heads(self, heads: int) -> None:
        """Raise unless there is one window, or one for each of `heads`."""
        if self.kind == "sliding" and isinstance(self.window[0], tuple):
            count = len(self.window)
            require(count in (1, heads), f"attention.window has {count} windows, but the model has {heads} heads")


@dataclass(frozen=True, kw_only=True)
class VideoLayout:
    """How the tokens of one forward pass are arranged and sharded, for its self-attention layers."""

    grid: Grid  # the full grid, whichever shard of it this rank holds
    cos: Tensor  # the rotary tables of this rank's tokens
    sin: Tensor
    sparsity: float | Tensor
    text_lengths: Tensor | None = None  # [B]: how many of the text tokens, which follow the grid, are not padding
    text_tokens: int = 0  # padding included
    sequence: Group = ALONE  # the sequence-parallel group
    tensor: Group = ALONE  # the tensor-parallel group

    @property
    def streams(self) -> tuple[int, ...]:
        """The lengths of the video and of any text, which are sharded separately."""
        return (prod(self.grid), self.text_tokens) if self.text_tokens else (prod(self.grid),)


def attend(
    ops: Ops, attention: VideoAttention, layout: VideoLayout, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None
) -> Tensor:
    """Compute self-attention for [B, tokens, H, D]: this rank's shard of the grid in raster order, then of any text."""
    if attention.is_causal:
        return attend_causally(ops, attention, layout, q, k, v, ())[0]
    heads = q.shape[2]
    q, k, v, *gates = _to_heads(layout, [q, k, v] if gate is None else [q, k, v, gate])
    gate = gates[0] if gates else None
    grid, tile, lengths = layout.grid, attention.tile, layout.text_lengths
    if attention.kind == "vsa":
        o = ops.video_sparse_attention(
            q, k, v, gate, grid=grid, sparsity=layout.sparsity, tile=tile, text_lengths=lengths
        )
    elif attention.kind == "sliding":
        window = _local_windows(attention.window, layout, heads)
        o = ops.sliding_tile_attention(q, k, v, grid=grid, window=window, tile=tile, text_lengths=lengths)
    elif lengths is None:
        o = ops.dense_attention(q, k, v)
    else:
        key_mask = torch.arange(q.shape[1], device=q.device) < prod(grid) + lengths[:, None]
        o = ops.dense_attention(q, k, v, key_mask[:, None, None])
    return layout.sequence.to_tokens(o, layout.streams, heads)


def attend_causally(
    ops: Ops, attention: VideoAttention, layout: VideoLayout, q: Tensor, k: Tensor, v: Tensor, cached: Sequence[Span]
) -> tuple[Tensor, Span]:
    """Attend block by block, and to the `cached` spans of earlier frames. Also return the span of these frames."""
    heads, frame = q.shape[2], layout.grid[1] * layout.grid[2]
    q, k, v = _to_heads(layout, [q, k, v])
    # Joined here, in the block, so that under checkpointing all calls of a rollout share one copy of each span.
    keys, values = (torch.cat(parts, 1) for parts in zip(*cached, (k, v), strict=True)) if cached else (k, v)
    block, window, sink = (frame * n for n in (attention.block_frames, attention.window_frames, attention.sink_frames))
    o = ops.block_causal_attention(q, keys, values, block_size=block, window=window, sink=sink)
    return layout.sequence.to_tokens(o, layout.streams, heads), (k.detach(), v.detach())


def _to_heads(layout: VideoLayout, inputs: list[Tensor]) -> Sequence[Tensor]:
    """Give each rank all tokens of some heads, in one all-to-all, as Ulysses does."""
    if layout.sequence.size == 1:
        return inputs
    return layout.sequence.to_heads(torch.cat(inputs), layout.streams).chunk(len(inputs))


def _local_windows(window: Any, layout: VideoLayout, heads: int) -> Any:
    """Return the windows of this rank's heads, or `window` if all heads share it."""
    if not isinstance(window[0], tuple) or len(window) != heads * layout.tensor.size:
        return window
    share = layout.sequence.shard_length(heads)
    local = range(layout.sequence.rank * share, (layout.sequence.rank + 1) * share)
    return tuple(window[layout.tensor.rank * heads + min(head, heads - 1)] for head in local)
