"""Read from the arguments of a transformers model which tokens are padding, and where packed documents start."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from torch.nn.functional import pad

from twinops.errors import UsageError

OFFSETS = "cu_seq_lens_q", "cu_seqlens", "cu_seq_lens_k"


class Marks:
    """The marks of one call on `tokens`, [B, T, ...].

    `real` flags the tokens that are not padding. `starts` holds, by the name of each mark, [B, T - 1] flags of the
    real tokens that it parts from the real token before them.
    """

    def __init__(self, stack: Any, call: Mapping[str, Any], tokens: Tensor) -> None:
        self._stack, self._call = stack, call
        self.cache = call["cache"] if call.get("cache") is not None else call.get("past_key_values")
        rows, length = tokens.shape[:2]
        self._rows = torch.arange(rows, device=tokens.device)[:, None]
        self._index = torch.arange(length, device=tokens.device).expand(rows, -1)
        given = call.get("attention_mask")
        masks = list(given.values()) if isinstance(given, dict) else [given]  # one for each kind of layer
        self._flat = next((one for one in masks if isinstance(one, Tensor) and one.ndim == 2), None)
        self._sees = self._whole_mask(given)
        if self._flat is not None:
            self._flat = self._flat[:, -length:].to(tokens.device).expand(rows, -1)
            self.real = self._flat != 0
        elif self._sees is not None:
            self.real = self._sees(self._rows, self._index, self._index)
        else:
            self.real = torch.ones_like(self._index, dtype=torch.bool)
        self._before = (self.real * self._index).cummax(1).values[:, :-1]
        self.follows = self.real[:, 1:] & (self.real.cumsum(1)[:, :-1] > 0)  # real, and not the row's first such
        self.starts: dict[str, Tensor] = {}
        for name, starts in self._read():
            self.starts[name] = (starts | self.starts.get(name, False)) & self.follows

    def _read(self) -> Iterator[tuple[str, Tensor]]:
        call, (rows, length) = self._call, self.real.shape
        for key in OFFSETS if self.cache is None else OFFSETS[:2]:  # the keys' offsets count a cache's tokens too
            if (offsets := call.get(key)) is not None:
                _require_offsets(key, offsets, rows * length)
                flags = self.real.new_zeros(rows * length + 1).index_fill(0, offsets.to(self._index), True)
                yield key, self._steps(flags[:-1].view(rows, length).cumsum(1)) != 0
        if (documents := call.get("seq_idx")) is not None:
            if not isinstance(documents, Tensor) or documents.shape not in ((rows, length), (1, length)):
                raise UsageError(f"seq_idx must be a tensor of the tokens' shape, [{rows}, {length}]")
            yield "seq_idx", self._steps(documents) != 0
        if self._flat is not None and self._flat.dtype != torch.bool:  # 1, 1, 2, 2, 2, 0 numbers them
            yield "attention_mask", self._steps(self._flat) != 0
        if self._sees is not None:
            yield "attention_mask", self._blocks(self._sees)
        if (positions := call.get("position_ids")) is not None and positions.shape[-1] == length:
            yield "position_ids", self._restarts(positions)

    def _steps(self, values: Tensor) -> Tensor:
        """Return each token's value less that of the real token before it."""
        values = values.to(self.real.device).expand(self.real.shape)
        return values[:, 1:] - values.gather(1, self._before)

    def _whole_mask(self, mask: Any) -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
        """Return whether queries see keys, by their row and their places in this call, if the caller made that mask."""
        mask = mask.get("full_attention", mask.get("indexed_attention")) if isinstance(mask, dict) else mask
        length = self._index.shape[1]
        if (
            not isinstance(mask, Tensor | BlockMask)
            or len(mask.shape) != 4
            or not mask.shape[2] == length <= mask.shape[3]
        ):
            return None
        past = self.cache.get_seq_length() if self.cache is not None and mask.shape[3] > length else 0

        def sees(row: Tensor, query: Tensor, key: Tensor) -> Tensor:
            row, query, key = torch.broadcast_tensors(row, query, key + past)
            if isinstance(mask, BlockMask):
                return mask.mask_mod(row, torch.zeros_like(row), query, key).expand(row.shape)
            seen = mask[row % len(mask), 0, query, key]
            return seen > -1e3 if seen.is_floating_point() else seen.bool()

        return sees

    def _blocks(self, sees: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
        starts = ~sees(self._rows, self._index[:, 1:], self._before) & self.follows
        if not torch.compiler.is_compiling():
            row, query = pad(starts, (1, 0)).nonzero()[:, :, None].unbind(1)
            if (sees(row, query, self._index[:1]) & (self._index[:1] < query)).any():
                raise UsageError(
                    "attention_mask has branches that share earlier tokens, and a delta rule would run from one into "
                    "the next: give each branch its own row"
                )
        return starts

    def _restarts(self, positions: Tensor) -> Tensor:
        # Positions for images have three axes, of which time never falls. A fourth, in front, counts the tokens.
        of_images = positions.ndim == 3 and len(positions) == 3
        axes = positions if of_images else positions.reshape(-1, *positions.shape[-2:])[:1]
        steps = torch.stack([self._steps(axis) for axis in axes])
        if not of_images and self._call.get("attention_mask") is None and not self._has_or_makes_a_cache():
            return steps[0] != 1  # as attention then reads them
        falls, repeats = (steps[0] < 0) & self.follows, (steps == 0).all(0) & self.follows
        # A document of one token repeats the lowest position. Other repeats are tokens that share a place.
        time = axes[0].to(self.real.device).expand(self.real.shape)
        lowest = time[:, 1:] == torch.where(self.real, time, time.max()).amin(1, keepdim=True)
        only_shares = (repeats & ~lowest).any(1, keepdim=True) & ~falls.any(1, keepdim=True)
        return falls | (repeats & lowest & ~only_shares)

    def _has_or_makes_a_cache(self) -> bool:
        if self.cache is not None:
            return True
        if self._stack.training and getattr(self._stack, "gradient_checkpointing", False):
            return False
        asked = self._call.get("use_cache")
        return getattr(self._stack.config, "use_cache", False) if asked is None else asked


def agreed_starts(marks: Mapping[str, Tensor]) -> Tensor:
    """Return the starts that all of these marks give."""
    (first, starts), *others = marks.items()
    for name, other in others:
        if not torch.compiler.is_compiling() and not other.equal(starts):
            raise UsageError(f"{first} and {name} disagree on where the packed documents start")
    return starts


def _require_offsets(key: str, offsets: Any, tokens: int) -> None:
    if not isinstance(offsets, Tensor) or offsets.ndim != 1 or offsets.is_floating_point() or not len(offsets):
        raise UsageError(f"{key} must be a tensor of integers with one dimension")
    in_order = (offsets.diff() >= 0).all() & (offsets[0] == 0) & (offsets[-1] <= tokens)
    if not (torch.compiler.is_compiling() or in_order):
        raise UsageError(f"{key} must rise from 0 to at most {tokens}, the tokens of all rows")
