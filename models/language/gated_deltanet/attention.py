"""The softmax mixer of a hybrid model."""

import torch
from torch import Tensor, nn

from twinops.models.language.gated_deltanet.config import AttentionConfig, GatedDeltaNetConfig
from twinops.models.language.gated_deltanet.context import LayerCache, TokenLayout, keys_kept
from twinops.models.layers import Linear
from twinops.ops import Ops, rotary_tables


class SoftmaxMixer(nn.Module):
    """Causal attention with rotary positions, grouped key heads and an optional sliding window."""

    def __init__(self, config: GatedDeltaNetConfig, settings: AttentionConfig, ops: Ops) -> None:
        super().__init__()
        self.settings, self.ops = settings, ops
        width, std = config.hidden_size, config.initializer_range
        self.head_size = width // settings.num_heads
        self.q_proj = Linear(width, width, std, bias=settings.qkv_bias)
        self.k_proj = Linear(width, settings.key_heads * self.head_size, std, bias=settings.qkv_bias)
        self.v_proj = Linear(width, settings.key_heads * self.head_size, std, bias=settings.qkv_bias)
        self.o_proj = Linear(width, width, std, bias=settings.o_bias)

    def forward(self, x: Tensor, layout: TokenLayout, cache: LayerCache | None = None) -> Tensor:
        """[B, T, hidden] -> [B, T, hidden]."""
        assert layout.positions is not None
        settings, positions = self.settings, layout.sequence.shard(layout.positions, -1)
        q, k, v = (proj(x).unflatten(-1, (-1, self.head_size)) for proj in (self.q_proj, self.k_proj, self.v_proj))
        cos, sin = rotary_tables(positions, settings.rotary_dim or self.head_size, settings.rope_theta)
        q, k = self.ops.rotary(q, cos, sin), self.ops.rotary(k, cos, sin)
        if cache is not None:
            k, v = self._remember("keys", k, cache), self._remember("values", v, cache)
        if settings.key_heads != settings.num_heads:
            # With a mask, grouped heads can leave SDPA only the path that stores every score.
            k, v = (y.repeat_interleave(settings.num_heads // settings.key_heads, dim=2) for y in (k, v))
        q, k, v = (layout.sequence.to_heads(y, [layout.tokens]) for y in (q, k, v))
        o = self.ops.dense_attention(q, k, v, layout.mask, causal=layout.mask is None)
        return self.o_proj(layout.to_tokens(o.flatten(2), settings.num_heads))

    def _remember(self, name: str, new: Tensor, cache: LayerCache) -> Tensor:
        seen = torch.cat([cache[name], new], dim=1) if name in cache else new
        cache[name] = seen[:, seen.shape[1] - keys_kept(seen.shape[1], self.settings.window_size) :]
        return seen
