"""The transformer of Wan 2.1 and 2.2, for text-to-video and image-to-video."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from twinops.models._settings import MAX_SIZE, Depth, Dim, Flag, Scale, require, unsupported
from twinops.models.fp8 import apply_each, can_fuse
from twinops.models.groups import Group
from twinops.models.layers import NormWeight, compute_dtype, is_plain_linear, is_unwrapped, upcast
from twinops.models.video.attention import Grid, Span, VideoAttention, VideoLayout, attend, attend_causally
from twinops.models.video.base import (
    FeedForward,
    FP32LayerNorm,
    FP32Linear,
    KeysValues,
    MLPEmbedder,
    PatchEmbedding,
    TextCache,
    TransformerConfig,
    VideoTransformer,
    ZeroInitLinear,
    timestep_features,
)
from twinops.models.video.cache import FrameCache
from twinops.ops import UNHOOKED, Ops, video_rotary_tables

_HeadDim = Annotated[Dim, Field(ge=6, multiple_of=2, description=f"an even number from 6 to {MAX_SIZE}")]
_Patch = Annotated[tuple[Dim, Dim, Dim], Field(strict=True, description="three whole numbers above 0")]
_EvenDim = Annotated[Dim, Field(multiple_of=2, description=f"an even number from 2 to {MAX_SIZE}")]

_MOST_PARTS, _LEAST_QUERIES = 8, 2048  # of a sample in cross-attention, and in each part


@dataclass(frozen=True, kw_only=True)
class WanConfig(TransformerConfig):
    """The keys and defaults of diffusers, which are those of the 14B text-to-video model."""

    family: ClassVar[str] = "wan"
    class_name: ClassVar[str] = "WanTransformer3DModel"

    num_attention_heads: int = 40
    attention_head_dim: _HeadDim = 128
    in_channels: int = 16
    out_channels: int = 16
    patch_size: _Patch = (1, 2, 2)
    text_dim: Dim = 4096
    freq_dim: _EvenDim = 256
    ffn_dim: Dim = 13824
    num_layers: Depth = 40
    cross_attn_norm: Flag = True
    qk_norm: str | None = "rms_norm_across_heads"  # ignored, as diffusers ignores it
    eps: Scale = 1e-6
    image_dim: Dim | None = None
    added_kv_proj_dim: int | None = None
    rope_max_seq_len: int = 1024  # ignored: the rotary tables are computed for each grid
    pos_embed_seq_len: Annotated[int | None, unsupported("first-and-last-frame models")] = None
    # The one key that diffusers keeps with the pipeline: an image can take the place of the first frame, at timestep 0.
    expand_timesteps: Flag = False

    def __post_init__(self) -> None:
        super().__post_init__()
        added = self.added_kv_proj_dim
        require(added in (None, self.width), f"added_kv_proj_dim must be none or {self.width}, not {added!r}")
        fits = self.patch_size[0] == 1 and self.in_channels == self.out_channels
        require(fits or not self.expand_timesteps, "expand_timesteps needs patches of one frame, and no added channels")

    def to_dict(self) -> dict[str, Any]:
        return {key: x for key, x in super().to_dict().items() if x or key != "expand_timesteps"}

    @property
    def patch(self) -> Grid:
        return self.patch_size

    @property
    def inner_width(self) -> int:
        return self.ffn_dim


class _Attention(nn.Module):
    def __init__(self, config: WanConfig, ops: Ops) -> None:
        super().__init__()
        self.ops, self.head_size, self.eps, width = ops, config.attention_head_dim, config.eps, config.width
        self.to_q, self.to_k, self.to_v = (nn.Linear(width, width) for _ in range(3))
        self.to_out = nn.ModuleList([nn.Linear(width, width)])
        self.norm_q, self.norm_k = NormWeight(width), NormWeight(width)

    def split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_size))

    def qk_norm(self, x: Tensor, norm: NormWeight, tensor: Group) -> Tensor:
        """Apply an RMS norm across all heads, and split into heads."""
        if tensor.size == 1:
            return self.split_heads(self.ops.rms_norm(x, norm.weight, self.eps))
        # Other ranks hold the other heads, and only the mean square needs an all-reduce.
        square = tensor.all_reduce_gradient(tensor.all_reduce(upcast(x).square().mean(-1, keepdim=True))) / tensor.size
        weight = tensor.shard(tensor.all_reduce_gradient(norm.weight), 0)
        return self.split_heads((upcast(x) * (square + self.eps).rsqrt() * weight).to(x.dtype))


class _SelfAttention(_Attention):
    def _rotated(self, x: Tensor, norm: NormWeight, layout: VideoLayout) -> Tensor:
        is_sharded = layout.tensor.size > 1
        if not (is_sharded or "rms_norm_rotary" in self.ops.unfused):
            return self.ops.rms_norm_rotary(self.split_heads(x), norm.weight, layout.cos, layout.sin, self.eps)
        normed = self.qk_norm(upcast(x) if is_sharded else x, norm, layout.tensor)  # shards round once, as fused
        return self.ops.rotary(normed, layout.cos, layout.sin, interleaved=True).to(x.dtype)

    def forward(
        self,
        x: Tensor,
        to_gate: nn.Module | None,
        attention: VideoAttention,
        layout: VideoLayout,
        cached: Sequence[Span] | None,
    ) -> tuple[Tensor, Span | None]:
        *gates, q, k, v = apply_each(x, *([] if to_gate is None else [to_gate]), self.to_q, self.to_k, self.to_v)
        q, k = self._rotated(q, self.norm_q, layout), self._rotated(k, self.norm_k, layout)
        gate, v = self.split_heads(gates[0]) if gates else None, self.split_heads(v)
        if cached is None:
            return self.to_out[0](attend(self.ops, attention, layout, q, k, v, gate).flatten(2)), None
        o, span = attend_causally(self.ops, attention, layout, q, k, v, cached)
        return self.to_out[0](o.flatten(2)), span


class _CrossAttention(_Attention):
    def __init__(self, config: WanConfig, ops: Ops) -> None:
        super().__init__(config, ops)
        if config.added_kv_proj_dim is not None:
            self.add_k_proj, self.add_v_proj = (nn.Linear(config.width, config.width) for _ in range(2))
            self.norm_added_k = NormWeight(config.width)

    def keys_values(self, text: Tensor, image: Tensor | None, tensor: Group) -> KeysValues:
        of_text = self.qk_norm(self.to_k(text), self.norm_k, tensor), self.split_heads(self.to_v(text))
        if image is None:
            return [of_text]
        k = self.qk_norm(self.add_k_proj(image), self.norm_added_k, tensor)
        return [of_text, (k, self.split_heads(self.add_v_proj(image)))]

    def forward(self, x: Tensor, text: Tensor | KeysValues, image: Tensor | None, tensor: Group) -> Tensor:
        q = self.qk_norm(self.to_q(x), self.norm_q, tensor)
        if isinstance(text, Tensor):
            o, *of_image = (self._attend_in_parts(q, k, v) for k, v in self.keys_values(text, image, tensor))
        else:  # cached, for sampling
            o, *of_image = (self.ops.dense_attention(q, k, v) for k, v in text)
        return self.to_out[0](sum(of_image, o).flatten(2))

    def _attend_in_parts(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attend with a long sample's queries split into a batch.

        SDPA's backward has one program for each head and block of keys, which for 512 keys leaves most of a GPU idle.
        """
        tokens, most = q.shape[1], min(_MOST_PARTS, q.shape[1] // _LEAST_QUERIES)
        parts = max([1, *(count for count in range(2, most + 1) if tokens % count == 0)])
        if parts == 1:
            return self.ops.dense_attention(q, k, v)
        k, v = (x[:, None].expand(-1, parts, -1, -1, -1).flatten(0, 1) for x in (k, v))
        return self.ops.dense_attention(q.reshape(-1, tokens // parts, *q.shape[2:]), k, v).reshape(q.shape)


class _Frames:
    """Regroups this rank's tokens [B, tokens, width] into runs that share a modulation: samples, or else frames.

    A rank's shard may begin and end within a frame, or past the last one, so it is padded to whole frames.
    """

    def __init__(self, x: Tensor, modulations: int, layout: VideoLayout) -> None:
        self.batch, self.tokens, self.width = x.shape
        self.length = self.tokens if modulations == 1 else layout.grid[1] * layout.grid[2]
        self.first, self.before = (
            (0, 0) if modulations == 1 else divmod(layout.sequence.rank * self.tokens, self.length)
        )
        self.count = -(-(self.before + self.tokens) // self.length)
        self.after = self.count * self.length - self.before - self.tokens

    def split(self, x: Tensor) -> Tensor:
        """Return [runs, their tokens, width]."""
        whole = pad(x, (0, 0, self.before, self.after)) if self.before or self.after else x
        return whole.reshape(-1, self.length, self.width)

    def join(self, x: Tensor) -> Tensor:
        x = x.reshape(self.batch, -1, self.width)
        return x[:, self.before : self.before + self.tokens] if self.before or self.after else x

    def own(self, values: Tensor) -> Tensor:
        """Return [runs, width], for values [width] or [B, 1 or T, width], which are never expanded to tokens."""
        if values.ndim == 3 and values.shape[1] > 1:
            end = self.first + self.count
            values = pad(values, (0, 0, 0, max(0, end - values.shape[1])))[:, self.first : end]
        return values.expand(self.batch, self.count, self.width).flatten(0, 1)

    def add(self, x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
        """Return x + gate * update."""
        return (x + self.join(self.split(update) * self.own(gate)[:, None])).to(x.dtype)

    def norm(
        self,
        ops: Ops,
        eps: float,
        x: Tensor,
        scale: Tensor,
        shift: Tensor,
        update: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Add any gated update to x. Return its modulated layer norm, and the new x."""
        added = None if update is None else self.split(update), None if gate is None else self.own(gate)
        y, total = ops.modulated_layer_norm(self.split(x), self.own(scale), self.own(shift), *added, eps)
        return self.join(y), x if total is None else self.join(total)


class _Block(nn.Module):
    def __init__(self, config: WanConfig, ops: Ops, attention: VideoAttention) -> None:
        super().__init__()
        self.ops, self.attention, self.eps, width = ops, attention, config.eps, config.width
        self.attn1 = _SelfAttention(config, ops)
        self.to_gate_compress = ZeroInitLinear(width, width) if attention.gated else None
        self.norm2 = FP32LayerNorm(width, config.eps) if config.cross_attn_norm else None
        self.attn2 = _CrossAttention(config, ops)
        self.ffn = FeedForward(width, config.ffn_dim, width, nn.GELU("tanh"))
        for layer in self.ffn.modules():
            setattr(layer, UNHOOKED, True)
        self.scale_shift_table = nn.Parameter(torch.randn(1, 6, width) / width**0.5)

    def forward(
        self,
        x: Tensor,
        text: Tensor | KeysValues,
        image: Tensor | None,
        modulation: Tensor,
        layout: VideoLayout,
        cached: Sequence[Span] | None = None,
    ) -> Tensor | tuple[Tensor, Span]:
        """Return the new x. Given the `cached` spans of earlier frames, also return the span of these frames.

        `modulation` is [B, 1, 6, width], or [B, T, 6, width] where the frames of `layout.grid` differ in noise.
        """
        shift, scale, attn_gate, ffn_shift, ffn_scale, ffn_gate = (self.scale_shift_table + modulation).unbind(2)
        frames = _Frames(x, modulation.shape[1], layout)
        h, _ = frames.norm(self.ops, self.eps, x, 1 + scale, shift)
        h, span = self.attn1(h, self.to_gate_compress, self.attention, layout, cached)
        if self.norm2 is None:
            h = x = frames.add(x, h, attn_gate)
        else:
            h, x = frames.norm(self.ops, self.eps, x, self.norm2.weight, self.norm2.bias, h, attn_gate)
        h, x = frames.norm(self.ops, self.eps, x, 1 + ffn_scale, ffn_shift, self.attn2(h, text, image, layout.tensor))
        x = self._add_feed_forward(x, h, ffn_gate, frames)
        return x if span is None else (x, span)

    def _add_feed_forward(self, x: Tensor, h: Tensor, gate: Tensor, frames: _Frames) -> Tensor:
        """Return x + gate * ffn(h).

        A gate that all tokens share scales the last weight instead. Its gradient then comes from that weight's, and
        not from the layer's output, which would have to be kept or computed again.
        """
        up, down, dtype = self.ffn.net[0].proj, self.ffn.net[2], compute_dtype(h)
        in_fp8 = can_fuse(h, up, down)
        if not (is_unwrapped(self.ffn) and (in_fp8 or (is_plain_linear(up) and is_plain_linear(down)))):
            return frames.add(x, self.ffn(h), gate)
        folds = gate.requires_grad and gate.shape[:2] == (1, 1)
        last = (gate.view(-1, 1) * down.weight, gate.view(-1) * down.bias) if folds else (down.weight, down.bias)
        # Cast here, so that the call has one signature whether or not the pass has gradients.
        if in_fp8:
            (h,) = up.fused(h, (up.weight, up.bias, *(one.to(down.weight.dtype) for one in last)), gelu=True)
        else:
            h = self.ops.gelu_mlp(*(one.to(dtype) for one in (h, up.weight, up.bias, *last)))
        return (x + h).to(x.dtype) if folds else frames.add(x, h, gate)


class _ImageEmbedder(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = FP32LayerNorm(inputs), FP32LayerNorm(width)
        self.ff = FeedForward(inputs, inputs, width, nn.GELU())

    def forward(self, x: Tensor) -> Tensor:
        x = self.ff(self.norm1(x).to(x.dtype))
        return self.norm2(x).to(x.dtype)


class _ConditionEmbedder(nn.Module):
    def __init__(self, config: WanConfig) -> None:
        super().__init__()
        self.time_embedder = MLPEmbedder(config.freq_dim, config.width, nn.SiLU(), FP32Linear)
        self.time_proj = FP32Linear(config.width, 6 * config.width)
        self.text_embedder = MLPEmbedder(config.text_dim, config.width, nn.GELU("tanh"))
        self.image_embedder = None if config.image_dim is None else _ImageEmbedder(config.image_dim, config.width)


class WanTransformer(VideoTransformer):
    config: WanConfig
    unused = ("norm_added_q",)
    caches_text = True

    def __init__(self, config: WanConfig, ops: Ops, attention: VideoAttention | None = None) -> None:
        super().__init__(config, ops, attention)
        width = config.width
        self.patch_embedding = PatchEmbedding(config.in_channels, width, config.patch)
        self.condition_embedder = _ConditionEmbedder(config)
        self.blocks = nn.ModuleList(_Block(config, ops, self.attention) for _ in range(config.num_layers))
        self.proj_out = nn.Linear(width, config.out_channels * prod(config.patch))
        self.scale_shift_table = nn.Parameter(torch.randn(1, 2, width) / width**0.5)

    @property
    def layers(self) -> list[nn.Module]:
        return list(self.blocks)

    def forward(
        self,
        hidden_states: Tensor,
        timestep: Tensor,
        encoder_hidden_states: Tensor,
        encoder_hidden_states_image: Tensor | None = None,
        *,
        sparsity: float | Tensor | None = None,
        text_cache: TextCache | None = None,
        cache: FrameCache | None = None,
    ) -> Tensor:
        """Predict the velocity [B, C, T, H, W], for text [B, tokens, text_dim].

        Timesteps are from 0 to 1000: [B], or [B, frames of patches] where diffusers takes one for each token.
        Calls with the same text and image may share a `text_cache`, which starts as an empty dictionary.
        With a `cache`, a causal model takes the block that follows the cached frames.
        """
        config, grid = self.config, self.grid_of(hidden_states)
        spatial = 2 * (config.attention_head_dim // 6)
        axes = config.attention_head_dim - 2 * spatial, spatial, spatial
        tables = video_rotary_tables(grid, axes, device=hidden_states.device, first_frame=cache.start if cache else 0)
        cos, sin = (self.sequence.shard(x, 0) for x in tables)
        sparsity = self.attention.sparsity if sparsity is None else sparsity
        layout = VideoLayout(grid=grid, cos=cos, sin=sin, sparsity=sparsity, sequence=self.sequence, tensor=self.tensor)

        time, modulation = self._time(timestep, grid[0])
        contexts = self._block_contexts(encoder_hidden_states, encoder_hidden_states_image, text_cache)
        x = self.patch_embedding(hidden_states, self.sequence)
        if cache is None:
            for block, context in zip(self.blocks, contexts, strict=True):
                x = block(x, *context, modulation, layout)
        else:
            spans, layers = [], cache.read(self.attention, grid, len(self.blocks))
            for block, context, cached in zip(self.blocks, contexts, layers, strict=True):
                x, span = block(x, *context, modulation, layout, cached)
                spans.append(span)
            cache.offer(spans)
        return self._head(x, time, layout)

    def _time(self, timestep: Tensor, frames: int) -> tuple[Tensor, Tensor]:
        """Return the embedded timesteps [B, 1 or T, width], and the blocks' modulation [B, 1 or T, 6, width]."""
        conditions, shape = self.condition_embedder, list(timestep.shape)
        require(
            timestep.ndim > 0 and shape[1:] in ([], [1], [frames]),
            f"timestep must be [B], or [B, {frames}] with one for each frame, not {shape}",
        )
        time = conditions.time_embedder(timestep_features(timestep.flatten(), self.config.freq_dim))
        time = time.unflatten(0, (len(timestep), -1))
        return time, conditions.time_proj(silu(time)).unflatten(2, (6, -1))

    def _head(self, x: Tensor, time: Tensor, layout: VideoLayout) -> Tensor:
        """Turn the last block's tokens into the velocity."""
        grid, patch = layout.grid, self.config.patch
        shift, scale = (upcast(self.scale_shift_table) + time[:, :, None]).unbind(2)
        h, _ = _Frames(x, time.shape[1], layout).norm(self.ops, self.config.eps, x, 1 + scale, shift)
        patches = self.sequence.all_gather(self.proj_out(h), 1, prod(grid))
        unpatched = patches.reshape(len(x), *grid, *patch, -1).permute(0, 7, 1, 4, 2, 5, 3, 6)
        return unpatched.reshape(len(x), -1, *(length * size for length, size in zip(grid, patch, strict=True)))

    def _block_contexts(
        self, text: Tensor, image: Tensor | None, cache: TextCache | None
    ) -> Sequence[tuple[Tensor | KeysValues, Tensor | None]]:
        """Return what each block attends to: the embedded text and image, or with a cache their keys and values."""
        if cache is None:
            return [self._context(text, image)] * len(self.blocks)
        if self not in cache:
            text, image = self._context(text, image)
            layers = [block.attn2 for block in self.blocks if isinstance(block, _Block)]
            # Copies, since a compiled block would be tied to the tensors that views of them come from.
            made = (layer.keys_values(text, image, self.tensor) for layer in layers)
            cache[self] = [[(k.clone(), v.clone()) for k, v in pairs] for pairs in made]
        return [(keys_values, None) for keys_values in cache[self]]

    def _context(self, text: Tensor, image: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Embed the text and the image. Without projections of its own, the image joins the text."""
        conditions, dtype = self.condition_embedder, self.patch_embedding.weight.dtype
        text = conditions.text_embedder(text.to(dtype))
        if image is None:
            return text, None
        if conditions.image_embedder is None:
            raise ValueError("encoder_hidden_states_image is given, but the model has no image_dim")
        image = conditions.image_embedder(image.to(dtype))
        return (torch.cat([image, text], 1), None) if self.config.added_kv_proj_dim is None else (text, image)
