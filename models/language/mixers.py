"""The token mixers of a hybrid language model, and what they read: the token layout and the cache."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from twinops.errors import UsageError
from twinops.models.groups import ALONE, Group
from twinops.models.language.config import AttentionConfig, LanguageConfig
from twinops.models.layers import Linear
from twinops.ops import Ops, rotary_tables, states_written_to

_CONVOLUTIONS = "q_conv1d", "k_conv1d", "v_conv1d"


class LayerCache:
    """A layer's tensors by name, each with the batch first.

    It is no dict, because accelerate's and FSDP's hooks copy a dict that they find among a layer's arguments.
    """

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        self.tensors[name] = tensor

    def get(self, name: str) -> Tensor | None:
        return self.tensors.get(name)


class StaticLayerCache(LayerCache):
    """A layer's state at fixed addresses, for steps of one token that a CUDA graph can replay.

    A recurrent state has two buffers: a step reads the one in `tensors` and writes the one in `spares`. Zeros stand
    for an empty state. Keys and values are rings, in which position p is at p % size.
    """

    def __init__(self) -> None:
        super().__init__()
        self.spares: dict[str, Tensor] = {}
        self.rings: dict[str, Tensor] = {}
        self.constants: dict[str, Tensor] = {}
        self._window: int | None = None

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        self.allocate(name, tensor.shape, tensor.dtype, tensor.device)
        if (spare := self.spares[name]).shape != tensor.shape:
            raise UsageError(f"a mixer's cached {name!r} changes its shape from token to token, so it cannot decode")
        if spare.data_ptr() != tensor.data_ptr():
            spare.copy_(tensor)

    def allocate(self, name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        if name not in self.tensors:
            self.tensors[name], self.spares[name] = (torch.zeros(shape, dtype=dtype, device=device) for _ in range(2))

    def flip(self) -> None:
        """End a step: what it wrote is what the next one reads."""
        self.tensors, self.spares = self.spares, self.tensors

    def append(self, name: str, new: Tensor, positions: Tensor, window: int | None) -> Tensor:
        """Write new [B, 1, H, D] at positions [B, 1], and return the ring."""
        if name not in self.rings:
            self.rings[name], self._window = new.new_zeros(new.shape), window
        ring = self.rings[name]
        return ring.scatter_(1, (positions % ring.shape[1])[..., None, None].expand_as(new), new)

    def reserve(self, tokens: int) -> bool:
        """Grow the key and value rings for rows of this length. Return whether any was reallocated."""
        size = min(tokens, self._window or tokens)
        short = {name: ring for name, ring in self.rings.items() if ring.shape[1] < size}
        self.rings |= {name: pad(ring, (0, 0, 0, 0, 0, size - ring.shape[1])) for name, ring in short.items()}
        return bool(short)

    def load(self, row: int, read: LayerCache, tokens: int) -> None:
        """Give a row the state of a batch of one that has read `tokens`. A name such as "a+b" joins two states."""
        for name, buffer in self.tensors.items():
            buffer[row] = torch.cat([read[part][0] for part in name.split("+")])
        for name, ring in self.rings.items():
            positions = torch.arange(tokens - read[name].shape[1], tokens, device=ring.device)
            ring[row, positions % ring.shape[1]] = read[name][0].to(ring.dtype)


@dataclass
class Cache:
    """The decoding state, which each forward pass extends. A layer holds convolution, scan or key-value state."""

    tokens: int = 0
    layers: list[LayerCache] = field(default_factory=list)
    padding: Tensor | None = None  # [B]: how many of each row's `tokens` were padding, and so are in no state
    positions: Tensor | None = None  # [B, 1]: with static layers, the position of each row's next token

    def advance(self, tokens: int, padding: Tensor | None = None) -> None:
        self.tokens += tokens
        if padding is not None:
            self.padding = padding if self.padding is None else self.padding + padding

    def select(self, rows: Tensor) -> None:
        """Keep these rows, in this order. A row may be named twice."""
        for layer in self.layers:
            layer.tensors = {name: x[rows.to(x.device)] for name, x in layer.tensors.items()}
        if self.padding is not None:
            self.padding = self.padding[rows.to(self.padding.device)]


class TokenLayout(NamedTuple):
    """How a batch's tokens are packed and sharded. Only softmax layers read `positions` and `mask`."""

    cu_seqlens: Tensor | None = None  # [N + 1], over the B * T flattened tokens
    positions: Tensor | None = None  # [T] or [B, T]: integers, which no mixed-precision wrapper rounds
    mask: Tensor | None = None  # [B or 1, 1, T, keys], where keys come from a cache
    sequence: Group = ALONE  # the sequence-parallel group. A mixer has all of T, and a shard of the heads
    tokens: int = 0  # T, under sequence parallelism
    padding: Tensor | None = None  # [B]: how many tokens at the end of each row must stay out of the cache

    def latest(self, history: Tensor, count: int) -> Tensor:
        """Return the `count` entries before each row's padding, of a history [B, S, ...] that ends with this call.

        A row that has fewer repeats its first.
        """
        start, end = history.shape[1] - count, history.shape[1]
        if self.padding is None:
            return history[:, start:]
        index = torch.arange(start, end, device=history.device) - self.padding[:, None]
        return history[torch.arange(len(history), device=history.device)[:, None], index.clamp(min=0)]

    def zero_padding(self, x: Tensor) -> Tensor:
        """Return x [B, T, ...] with zeros at the padding."""
        if self.padding is None:
            return x
        is_padding = torch.arange(x.shape[1], device=x.device) >= x.shape[1] - self.padding[:, None]
        return x.masked_fill(is_padding.view(*is_padding.shape, *[1] * (x.ndim - 2)), 0)

    def to_heads(self, x: Tensor, heads: int) -> Tensor:
        """All-to-all from [B, local tokens, channels of all heads, ...] to [B, T, channels of local heads, ...]."""
        if self.sequence.size == 1:
            return x
        return self.sequence.to_heads(x.unflatten(2, (heads, -1)), [self.tokens]).flatten(2, 3)

    def to_tokens(self, x: Tensor, heads: int) -> Tensor:
        """All-to-all from [B, T, channels of local heads] to [B, local tokens, channels of all heads]."""
        if self.sequence.size == 1:
            return x
        by_head = x.unflatten(-1, (self.sequence.shard_length(heads), -1))
        return self.sequence.to_tokens(by_head, [self.tokens], heads).flatten(2)


def layer_layouts(
    config: LanguageConfig,
    tokens: Tensor,
    cu_seqlens: Tensor | None,
    *,
    cache: Cache | None,
    padding: Tensor | None = None,
    sequence: Group = ALONE,
) -> list[TokenLayout]:
    """Return each layer's layout for `tokens` [B, T, ...]. Softmax layers with the same window share a mask."""
    blank = TokenLayout(sequence=sequence, tokens=tokens.shape[1]) if sequence.size > 1 else TokenLayout()
    past = 0
    if cache is not None:  # without one, padding at the end of a row reaches nothing
        past, blank = cache.tokens, blank._replace(padding=padding)
    packed = blank._replace(cu_seqlens=cu_seqlens)
    softmax = [config.attention_in(layer) for layer in range(config.num_hidden_layers)]
    windows = {settings.window_size for settings in softmax if settings is not None}
    if not windows:
        return [packed] * config.num_hidden_layers
    positions = _positions(tokens, cu_seqlens, past)
    if cache is not None and cache.padding is not None:
        positions = positions - cache.padding[:, None]
    by_window = {
        window: packed._replace(positions=positions, mask=_mask(positions, past, window) if past else None)
        for window in windows
    }
    return [packed if settings is None else by_window[settings.window_size] for settings in softmax]


def _visible_keys(past: int, window: int | None) -> int:
    """Return how many of `past` keys the next token can still see."""
    return past if window is None else min(past, window - 1)


def _positions(tokens: Tensor, cu_seqlens: Tensor | None, past: int) -> Tensor:
    rows, length = tokens.shape[:2]
    if cu_seqlens is None:
        return torch.arange(past, past + length, device=tokens.device)
    token = torch.arange(rows * length, device=tokens.device)
    offsets = cu_seqlens.long().contiguous()
    start = offsets[torch.searchsorted(offsets, token, right=True) - 1]
    return (token - start).view(rows, length)


def _mask(positions: Tensor, past: int, window: int | None) -> Tensor:
    """Return the mask in which a query at position p sees itself and the p keys before it, within the window."""
    tokens = positions.shape[-1]
    key = torch.arange(-_visible_keys(past, window), tokens, device=positions.device)
    query = torch.arange(tokens, device=positions.device)
    reach = positions if window is None else positions.clamp(max=window - 1)
    mask = (key <= query[:, None]) & (key >= (query - reach)[..., None])
    return mask.view(-1, 1, *mask.shape[-2:])


class SoftmaxMixer(nn.Module):
    """Causal attention with rotary positions, grouped key heads and an optional sliding window."""

    def __init__(self, config: LanguageConfig, settings: AttentionConfig, ops: Ops) -> None:
        super().__init__()
        self.settings, self.ops = settings, ops
        width, std = config.hidden_size, config.initializer_range
        self.head_size = width // settings.num_heads
        self.q_proj = Linear(width, width, std, bias=settings.qkv_bias)
        self.k_proj = Linear(width, settings.key_heads * self.head_size, std, bias=settings.qkv_bias)
        self.v_proj = Linear(width, settings.key_heads * self.head_size, std, bias=settings.qkv_bias)
        self.o_proj = Linear(width, width, std, bias=settings.o_bias)

    def forward(self, x: Tensor, layout: TokenLayout, cache: LayerCache | None = None) -> Tensor:
        """Map [B, T, hidden] to [B, T, hidden]."""
        assert layout.positions is not None
        settings, positions = self.settings, layout.sequence.shard(layout.positions, -1)
        q, k, v = (proj(x).unflatten(-1, (-1, self.head_size)) for proj in (self.q_proj, self.k_proj, self.v_proj))
        cos, sin = rotary_tables(positions, settings.rotary_dim or self.head_size, settings.rope_theta)
        q, k = self.ops.rotary(q, cos, sin), self.ops.rotary(k, cos, sin)
        if isinstance(cache, StaticLayerCache):
            k, v = (cache.append(*named, positions, settings.window_size) for named in (("keys", k), ("values", v)))
            return self.o_proj(self.ops.decode_attention(q[:, 0], k, v, positions[:, 0] + 1).flatten(1)[:, None])
        if cache is not None:
            k, v = self._extend_cache("keys", k, layout, cache), self._extend_cache("values", v, layout, cache)
        return self.o_proj(layout.to_tokens(self._attend(q, k, v, layout).flatten(2), settings.num_heads))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, layout: TokenLayout) -> Tensor:
        """Return attention over whole rows, for this rank's heads."""
        window, group = self.settings.window_size, q.shape[2] // k.shape[2]
        is_dense = layout.mask is not None or (window is None and layout.cu_seqlens is None)
        # With a mask, grouped heads can leave SDPA only the path that stores every score. Nor can ranks split a group.
        if group > 1 and (is_dense or k.shape[2] % layout.sequence.size):
            k, v = (y.repeat_interleave(group, dim=2) for y in (k, v))
        q, k, v = (layout.sequence.to_heads(y, [layout.tokens]) for y in (q, k, v))
        if is_dense:
            return self.ops.dense_attention(q, k, v, layout.mask, causal=layout.mask is None)
        return self.ops.causal_attention(q, k, v, window=window, cu_seqlens=layout.cu_seqlens)

    def _extend_cache(self, name: str, new: Tensor, layout: TokenLayout, cache: LayerCache) -> Tensor:
        seen = torch.cat([cache[name], new], dim=1) if name in cache else new
        cache[name] = layout.latest(seen, _visible_keys(seen.shape[1], self.settings.window_size))
        return seen


class ConvWeight(nn.Module):
    """The taps of a depthwise convolution, stored as `nn.Conv1d` stores them: [channels, 1, taps]."""

    def __init__(self, channels: int, taps: int, std: float) -> None:
        super().__init__()
        self.std = std
        self.weight = nn.Parameter(torch.empty(channels, 1, taps))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.std)


def reset_dt_bias(dt_bias: Tensor) -> None:
    """Draw softplus(dt_bias) log-uniform on (0.001, 0.1)."""
    dt_bias.uniform_(math.log(0.001), math.log(0.1)).exp_().expm1_().log_()


class DeltaRuleMixer(nn.Module):
    """The short convolutions and the scan of a delta-rule layer, with packing, caching and sequence parallelism.

    A subclass adds the projections, the gates and `forward(x, layout, cache)`. It has `q_conv1d`, `k_conv1d` and
    `v_conv1d`, each a `ConvWeight`, or none of them.
    """

    def __init__(self, ops: Ops, *, key_heads: int, key_size: int, value_size: int) -> None:
        super().__init__()
        self.ops, self.key_heads, self.key_size, self.value_size = ops, key_heads, key_size, value_size

    def convolve(self, q: Tensor, k: Tensor, v: Tensor, layout: TokenLayout, cache: LayerCache | None) -> list[Tensor]:
        """Apply the short convolutions and SiLU to the projections [B, T, channels]. Return them as `scan` needs."""
        named = zip(_CONVOLUTIONS, (q, k, v), strict=True)
        return [self._convolve(name, self._to_scan_layout(x, layout), layout, cache) for name, x in named]

    def scan(
        self,
        op: Callable[..., tuple[Tensor, Tensor | None]],
        qkv: list[Tensor],
        layout: TokenLayout,
        cache: LayerCache | None,
        *,
        log_decay: Tensor,
        beta: Tensor,
        **options: Any,
    ) -> Tensor:
        """Run `op`, called like `gated_delta_rule`, and return [B, T, HV, V], or [1, B * T, HV, V] if packed.

        `qkv` comes from `convolve`. `beta` is [B, T, HV], and `log_decay` is [B, T, HV] or [B, T, HV, K].
        `options` go to the op.
        """
        q, k, v = qkv
        log_decay, beta = layout.zero_padding(log_decay), layout.zero_padding(beta)  # which leaves the state as it is
        o, state = op(
            q.unflatten(-1, (-1, self.key_size)),
            k.unflatten(-1, (-1, self.key_size)),
            v.unflatten(-1, (-1, self.value_size)),
            self._to_scan_layout(log_decay, layout),
            self._to_scan_layout(beta, layout),
            initial_state=None if cache is None else cache.get("scan"),
            output_final_state=cache is not None,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=layout.cu_seqlens,
            **options,
        )
        if cache is not None and state is not None:
            cache["scan"] = state
        o = layout.to_tokens(o.reshape(len(beta), -1, o.shape[2] * o.shape[3]), self.key_heads)
        return o.reshape(len(v), -1, beta.shape[2], self.value_size)

    def step(
        self,
        qkv: Sequence[Tensor],
        a: Tensor,
        b: Tensor,
        A_log: Tensor,
        dt_bias: Tensor,
        cache: StaticLayerCache,
        max_beta: float = 1.0,
    ) -> Tensor:
        """Decode one token in one `decode_delta_rule`, from the projections [B, 1, channels]. Return [B, 1, HV, V].

        A subclass whose gates are that op's may call this in place of `convolve`, its gates and `scan`.
        """
        q, k, v = qkv
        (batch, _, heads), conv = b.shape, "+".join(_CONVOLUTIONS)
        decays = (heads,) if len(dt_bias) == heads else (heads, self.key_size)
        wide = torch.promote_types(v.dtype, torch.float32)
        cache.allocate("scan", (batch, heads, self.key_size, self.value_size), wide, v.device)
        if hasattr(self, "q_conv1d") and conv not in cache:
            cache.constants[conv] = torch.cat([getattr(self, name).weight.squeeze(1) for name in _CONVOLUTIONS])
            cache.allocate(conv, (batch, *cache.constants[conv].shape), v.dtype, v.device)
        with states_written_to(cache.spares["scan"], cache.spares.get(conv)):
            o, cache["scan"], conv_state = self.ops.decode_delta_rule(
                q.reshape(batch, -1, self.key_size), k.reshape(batch, -1, self.key_size), v.reshape(batch, heads, -1),
                a.reshape(batch, *decays), b[:, 0], A_log, dt_bias.reshape(decays), cache["scan"], cache.get(conv),
                cache.constants.get(conv), max_beta=max_beta,
            )  # fmt: skip
        if conv_state is not None:
            cache[conv] = conv_state
        return o[:, None]

    def local_heads(self, parameter: Tensor, layout: TokenLayout) -> Tensor:
        """Return this rank's part of a parameter whose first axis runs over the heads, or their channels."""
        return layout.sequence.shard(parameter.unflatten(0, (self.key_heads, -1)), 0).flatten(0, 1)

    def _to_scan_layout(self, x: Tensor, layout: TokenLayout) -> Tensor:
        """Return whole rows of this rank's key heads, each with its value heads. Packed rows become one."""
        x = layout.to_heads(x, self.key_heads)
        return x if layout.cu_seqlens is None else x.reshape(1, -1, *x.shape[2:])

    def _convolve(self, name: str, x: Tensor, layout: TokenLayout, cache: LayerCache | None) -> Tensor:
        if not hasattr(self, name):
            return silu(x)
        weight = self.local_heads(getattr(self, name).weight.squeeze(1), layout)
        if cache is None:
            return self.ops.causal_conv1d(x, weight, activation="silu", cu_seqlens=layout.cu_seqlens)
        state = cache[name] if name in cache else x.new_zeros(x.shape[0], *weight.shape)
        y, cache[name] = self.ops.causal_conv1d_step(x, state, weight, activation="silu")
        if layout.padding is not None:
            cache[name] = layout.latest(torch.cat([state.mT, x], dim=1), state.shape[2]).mT.contiguous()
        return y
