"""What a mixer knows besides its input: where documents begin, and what it has already read."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from twinops.models.groups import ALONE, Group
from twinops.models.language.gated_deltanet.config import GatedDeltaNetConfig

LayerCache = dict[str, Tensor]


@dataclass
class Cache:
    """The state of decoding, which each forward pass extends. Its layers hold convolution, scan or key-value state."""

    tokens: int = 0
    layers: list[LayerCache] = field(default_factory=list)


class TokenLayout(NamedTuple):
    """Delta-rule layers read `cu_seqlens`, and softmax layers `positions` and `mask`."""

    cu_seqlens: Tensor | None = None  # [N + 1], over the B * T flattened tokens
    positions: Tensor | None = None  # [T] or [B, T]: integers, which no mixed-precision wrapper rounds
    mask: Tensor | None = None  # [B or 1, 1, T, keys]; None means plain causal
    sequence: Group = ALONE  # the ranks that share each row. A mixer has all of T, and a share of the heads
    tokens: int = 0  # T, where ranks share it

    def to_heads(self, x: Tensor, heads: int) -> Tensor:
        """[B, own tokens, the channels of all heads] -> [B, T, those of this rank's]."""
        if self.sequence.size == 1:
            return x
        return self.sequence.to_heads(x.unflatten(-1, (heads, -1)), [self.tokens]).flatten(2)

    def to_tokens(self, x: Tensor, heads: int) -> Tensor:
        if self.sequence.size == 1:
            return x
        return self.sequence.to_tokens(x.unflatten(-1, (self.sequence.share(heads), -1)), [self.tokens], heads).flatten(
            2
        )


def layer_layouts(
    config: GatedDeltaNetConfig, input_ids: Tensor, cu_seqlens: Tensor | None, past: int, sequence: Group = ALONE
) -> list[TokenLayout]:
    """One layout for each layer, after `past` cached tokens. Softmax layers with the same window share a mask."""
    blank = TokenLayout(sequence=sequence, tokens=input_ids.shape[1]) if sequence.size > 1 else TokenLayout()
    packed = blank._replace(cu_seqlens=cu_seqlens)
    if config.attn is None:
        return [packed] * config.num_hidden_layers
    positions = _positions(input_ids, cu_seqlens, past)
    by_window = {}
    for window in {group.window_size for group in config.attn}:
        plain = cu_seqlens is None and window is None and past == 0
        by_window[window] = blank._replace(positions=positions, mask=None if plain else _mask(positions, past, window))
    groups = [config.attention_in(layer) for layer in range(config.num_hidden_layers)]
    return [packed if group is None else by_window[group.window_size] for group in groups]


def keys_kept(past: int, window: int | None) -> int:
    """How many of `past` keys the next token can still see."""
    return past if window is None else min(past, window - 1)


def _positions(input_ids: Tensor, cu_seqlens: Tensor | None, past: int) -> Tensor:
    if cu_seqlens is None:
        return torch.arange(past, past + input_ids.shape[1], device=input_ids.device)
    token = torch.arange(input_ids.numel(), device=input_ids.device)
    offsets = cu_seqlens.long().contiguous()
    start = offsets[torch.searchsorted(offsets, token, right=True) - 1]
    return (token - start).view(input_ids.shape)


def _mask(positions: Tensor, past: int, window: int | None) -> Tensor:
    """A query at position p of its document sees itself and the p keys before it, as far as the window goes."""
    tokens = positions.shape[-1]
    key = torch.arange(-keys_kept(past, window), tokens, device=positions.device)
    query = torch.arange(tokens, device=positions.device)
    reach = positions if window is None else positions.clamp(max=window - 1)
    mask = (key <= query[:, None]) & (key >= (query - reach)[..., None])
    return mask.view(-1, 1, *mask.shape[-2:])
