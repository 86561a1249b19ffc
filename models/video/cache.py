"""What a block-causal transformer keeps of the frames that it has made."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from twinops.models._settings import require
from twinops.models.video.attention import Grid, Span, VideoAttention


class FrameCache:
    """Each layer's keys and values, after rotary, of the frames that the next block sees: the sink, and the latest.

    A call of the model reads them, and offers its own. `advance` takes those of the latest call. Until `_hold_still`,
    no tensor is written to, so a block that the backward pass recomputes sees what its forward pass saw.
    """

    def __init__(self) -> None:
        self.frames = 0  # that have been kept or dropped, and so the position of the next one
        self._layers: list[tuple[Span, ...]] = []
        self._offered: Sequence[Span] = ()
        self._frames_on_device: Tensor | None = None
        self._made_for: tuple[VideoAttention, Grid] | None = None

    @property
    def start(self) -> int | Tensor:
        """The position of the next frame."""
        return self.frames if self._frames_on_device is None else self._frames_on_device

    def _hold_still(self, device: torch.device) -> None:
        """From now on keep `start` and the spans at fixed addresses, for a CUDA graph. The window must be full."""
        self._frames_on_device = torch.tensor(self.frames, device=device)

    def read(self, attention: VideoAttention, grid: Grid, layers: int) -> list[tuple[Span, ...]]:
        """Return each layer's spans, for a call on a block of this `grid`."""
        block, sides = attention.block_frames, grid[1:]
        require(attention.is_causal, f"a cache of frames is for causal attention, not {attention.kind}")
        require(grid[0] <= block, f"a call with a cache takes one block, of at most {block} frames, not {grid[0]}")
        if self._made_for is not None and self.frames:
            fits = (attention, sides) == (self._made_for[0], self._made_for[1][1:])
            require(fits, "this cache holds frames of another size, or of other attention settings")
        self._made_for, self._offered = (attention, grid), ()
        return self._layers or [()] * layers

    def offer(self, layers: Sequence[Span]) -> None:
        self._offered = layers

    def advance(self) -> None:
        """Keep the block of the latest call, and drop the frames that have left the window."""
        require(bool(self._offered), "the cache advances after a call of the model")
        assert self._made_for is not None
        attention, (frames, rows, columns) = self._made_for
        require(frames == attention.block_frames, f"a block of {frames} frames is short, and so must be the last")
        sink, room = (rows * columns * n for n in (attention.sink_frames, attention.window_frames - frames))
        self._layers = self._layers or [()] * len(self._offered)
        for number, span in enumerate(self._offered):  # one by one, so that what is dropped is freed layer by layer
            spans = (*self._layers[number], _copy(span, slice(None)))
            excess = sum(k.shape[1] for k, _ in spans) - room
            kept = _without(spans, sink, sink + excess) if excess > 0 else spans
            self._layers[number] = kept if self._frames_on_device is None else _overwritten(self._layers[number], kept)
        self.frames, self._offered = self.frames + frames, ()
        if self._frames_on_device is not None:
            self._frames_on_device.fill_(self.frames)


def _overwritten(old: tuple[Span, ...], new: tuple[Span, ...]) -> tuple[Span, ...]:
    """Copy `new` into `old`, oldest first: a span of `new` may be a later one of `old`."""
    for target, source in zip(chain(*old), chain(*new), strict=True):
        if target is not source:
            target.copy_(source)
    return old


def _copy(span: Span, tokens: slice) -> Span:
    """Copy some tokens, since a view would keep the others alive."""
    k, v = (x[:, tokens].clone(memory_format=torch.contiguous_format) for x in span)
    return k, v


def _without(spans: Sequence[Span], start: int, stop: int) -> tuple[Span, ...]:
    """Drop the tokens from `start` to `stop`, counted over all spans."""
    kept = []
    for span in spans:
        length = span[0].shape[1]
        if stop <= 0 or start >= length:
            kept.append(span)
        else:
            kept += [_copy(span, slice(start))] if start > 0 else []
            kept += [_copy(span, slice(stop, None))] if stop < length else []
        start, stop = start - length, stop - length
    return tuple(kept)
