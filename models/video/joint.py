"""The layers of both Hunyuan transformers: a token refiner, and blocks with joint attention over video and text."""

from dataclasses import dataclass
from math import prod
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import gelu, pad, silu

from twinops.models._settings import MAX_LAYERS, Depth, Dim, Scale, one_of, require, whole
from twinops.models.layers import NormWeight, upcast
from twinops.models.video.attention import Grid, VideoAttention, VideoLayout, attend
from twinops.models.video.base import (
    FeedForward,
    FP32LayerNorm,
    FP32Linear,
    MLPEmbedder,
    PatchEmbedding,
    TransformerConfig,
    VideoTransformer,
    ZeroInitLinear,
    timestep_features,
)
from twinops.ops import Ops, video_rotary_tables

_EPS, _FREQUENCIES = 1e-6, 256

OptionalDepth = Annotated[int, whole(0, MAX_LAYERS)]
_Even = Annotated[int, Field(strict=True, gt=0, multiple_of=2)]
_RopeAxes = Annotated[tuple[_Even, _Even, _Even], Field(strict=True, description="three even numbers above 0")]


@dataclass(frozen=True, kw_only=True)
class JointConfig(TransformerConfig):
    num_layers: Depth
    text_embed_dim: Dim
    patch_size: Dim
    patch_size_t: Dim = 1
    attention_head_dim: int = 128
    num_refiner_layers: OptionalDepth = 2
    mlp_ratio: Scale = 4.0
    qk_norm: Annotated[str, one_of("rms_norm")] = "rms_norm"
    rope_theta: Scale = 256.0
    rope_axes_dim: _RopeAxes = (16, 56, 56)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            sum(self.rope_axes_dim) == self.attention_head_dim,
            f"rope_axes_dim must add up to attention_head_dim ({self.attention_head_dim}), not {self.rope_axes_dim}",
        )

    @property
    def patch(self) -> Grid:
        return self.patch_size_t, self.patch_size, self.patch_size

    @property
    def inner_width(self) -> int:
        return int(self.width * self.mlp_ratio)


class TimeEmbedder(MLPEmbedder):
    def __init__(self, width: int) -> None:
        super().__init__(_FREQUENCIES, width, nn.SiLU(), FP32Linear)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(timestep_features(x, _FREQUENCIES))


def time_text_embedders(text_dim: int, width: int) -> Any:
    """Return the embedders of the timestep and of pooled text, whose sum conditions the blocks."""
    pooled = MLPEmbedder(text_dim, width, nn.SiLU())
    return nn.ModuleDict({"timestep_embedder": TimeEmbedder(width), "text_embedder": pooled})


class Modulation(nn.Module):
    """AdaLN's projection, from [B, width] to `count` shifts, scales and gates [B, 1, width] in fp32."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.count, self.linear = count, nn.Linear(width, count * width)

    def forward(self, time: Tensor) -> tuple[Tensor, ...]:
        return upcast(self.linear(silu(time).to(self.linear.weight.dtype)))[:, None].chunk(self.count, -1)


def _modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return (nn.functional.layer_norm(upcast(x), x.shape[-1:], eps=_EPS) * (1 + scale) + shift).to(x.dtype)


def _gated_add(x: Tensor, gate: Tensor, branch: Tensor) -> Tensor:
    return (x + gate * branch).to(x.dtype)


class _RefinerBlock(nn.Module):
    def __init__(self, config: JointConfig, ops: Ops) -> None:
        super().__init__()
        self.ops, self.heads, width = ops, config.num_attention_heads, config.width
        self.norm1, self.norm2 = FP32LayerNorm(width, _EPS), FP32LayerNorm(width, _EPS)
        self.attn: Any = nn.ModuleDict({name: nn.Linear(width, width) for name in ("to_q", "to_k", "to_v")})
        self.attn["to_out"] = nn.ModuleList([nn.Linear(width, width)])
        self.ff = FeedForward(width, 4 * width, width, nn.SiLU())
        self.norm_out = Modulation(width, 2)

    def forward(self, x: Tensor, time: Tensor, key_mask: Tensor) -> Tensor:
        (attn_gate, ff_gate), h = self.norm_out(time), self.norm1(x).to(x.dtype)
        q, k, v = (self.attn[name](h).unflatten(-1, (self.heads, -1)) for name in ("to_q", "to_k", "to_v"))
        o = self.ops.dense_attention(q, k, v, key_mask[:, None, None])
        x = _gated_add(x, attn_gate, self.attn.to_out[0](o.flatten(2)))
        return _gated_add(x, ff_gate, self.ff(self.norm2(x).to(x.dtype)))


class TokenRefiner(nn.Module):
    """A few self-attention blocks over the text, conditioned on the timestep. Its output at padding is arbitrary."""

    def __init__(self, config: JointConfig, ops: Ops) -> None:
        super().__init__()
        self.time_text_embed = time_text_embedders(config.text_embed_dim, config.width)
        self.proj_in = nn.Linear(config.text_embed_dim, config.width)
        blocks = nn.ModuleList(_RefinerBlock(config, ops) for _ in range(config.num_refiner_layers))
        self.token_refiner: Any = nn.ModuleDict({"refiner_blocks": blocks})

    def forward(self, text: Tensor, timestep: Tensor, mask: Tensor) -> Tensor:
        text, count = text.where(mask[..., None], 0), mask.sum(1, keepdim=True)
        mean = (upcast(text).sum(1) / count.clamp(min=1)).to(text.dtype)
        time = self.time_text_embed.timestep_embedder(timestep) + self.time_text_embed.text_embedder(mean)
        x = self.proj_in(text)
        for block in self.token_refiner.refiner_blocks:
            x = block(x, time, mask | (count == 0))  # a softmax over no keys would give NaN
        return x


class _JointAttention(nn.Module):
    """Attention over video and text, before the output projection.

    With `dual_stream`, text has projections of its own. Otherwise it is part of `x`.
    """

    def __init__(self, config: JointConfig, ops: Ops, attention: VideoAttention, *, dual_stream: bool) -> None:
        super().__init__()
        self.ops, self.attention, self.head_size, width = ops, attention, config.attention_head_dim, config.width
        self.to_q, self.to_k, self.to_v = (nn.Linear(width, width) for _ in range(3))
        self.norm_q, self.norm_k = (NormWeight(config.attention_head_dim) for _ in range(2))
        if dual_stream:
            self.add_q_proj, self.add_k_proj, self.add_v_proj = (nn.Linear(width, width) for _ in range(3))
            self.norm_added_q, self.norm_added_k = (NormWeight(config.attention_head_dim) for _ in range(2))
            self.to_out, self.to_add_out = nn.ModuleList([nn.Linear(width, width)]), nn.Linear(width, width)

    def forward(self, x: Tensor, text: Tensor | None, gate: Tensor | None, layout: VideoLayout) -> Tensor:
        def split(x: Tensor, norm: NormWeight | None = None) -> Tensor:
            x = x.unflatten(-1, (-1, self.head_size))
            return x if norm is None else self.ops.rms_norm(x, layout.tensor.all_reduce_gradient(norm.weight), _EPS)

        q, k, v = split(self.to_q(x), self.norm_q), split(self.to_k(x), self.norm_k), split(self.to_v(x))
        if text is not None:
            q = torch.cat([q, split(self.add_q_proj(text), self.norm_added_q)], 1)
            k = torch.cat([k, split(self.add_k_proj(text), self.norm_added_k)], 1)
            v = torch.cat([v, split(self.add_v_proj(text))], 1)
        q, k = (self.ops.rotary(one, layout.cos, layout.sin, interleaved=True) for one in (q, k))
        if gate is not None:
            gate = split(pad(gate, (0, 0, 0, q.shape[1] - gate.shape[1])))
        return attend(self.ops, self.attention, layout, q, k, v, gate).flatten(2)


class DualBlock(nn.Module):
    """A dual-stream (MMDiT) block: video and text have separate weights, and attend jointly."""

    def __init__(self, config: JointConfig, ops: Ops, attention: VideoAttention) -> None:
        super().__init__()
        width, inner = config.width, config.inner_width
        self.norm1, self.norm1_context = Modulation(width, 6), Modulation(width, 6)
        self.attn = _JointAttention(config, ops, attention, dual_stream=True)
        self.to_gate_compress = ZeroInitLinear(width, width) if attention.gated else None
        self.ff, self.ff_context = (FeedForward(width, inner, width, nn.GELU("tanh")) for _ in range(2))

    def forward(self, x: Tensor, text: Tensor, time: Tensor, layout: VideoLayout) -> tuple[Tensor, Tensor]:
        x_mod, text_mod = self.norm1(time), self.norm1_context(time)  # shift, scale and gate, for attn and then ff
        h = _modulate(x, *x_mod[:2])
        vsa_gate = None if self.to_gate_compress is None else self.to_gate_compress(h)
        joint = self.attn(h, _modulate(text, *text_mod[:2]), vsa_gate, layout)
        o, text_o = joint.split([x.shape[1], text.shape[1]], 1)
        x = _gated_add(x, x_mod[2], self.attn.to_out[0](o))
        text = _gated_add(text, text_mod[2], self.attn.to_add_out(text_o))
        x = _gated_add(x, x_mod[5], self.ff(_modulate(x, *x_mod[3:5])))
        return x, _gated_add(text, text_mod[5], self.ff_context(_modulate(text, *text_mod[3:5])))


class SingleBlock(nn.Module):
    """A single-stream block over video and then text, with attention and the feed-forward layer in parallel."""

    def __init__(self, config: JointConfig, ops: Ops, attention: VideoAttention) -> None:
        super().__init__()
        width, inner = config.width, config.inner_width
        self.norm = Modulation(width, 3)
        self.attn = _JointAttention(config, ops, attention, dual_stream=False)
        self.to_gate_compress = ZeroInitLinear(width, width) if attention.gated else None
        self.proj_mlp, self.proj_out = nn.Linear(width, inner), nn.Linear(width + inner, width)

    def forward(self, x: Tensor, time: Tensor, layout: VideoLayout) -> Tensor:
        shift, scale, gate = self.norm(time)
        h = _modulate(x, shift, scale)
        vsa_gate = None if self.to_gate_compress is None else self.to_gate_compress(h)
        branches = self.attn(h, None, vsa_gate, layout), gelu(self.proj_mlp(h), approximate="tanh")
        gathered = torch.cat([layout.tensor.all_gather(branch, -1) for branch in branches], -1)
        return _gated_add(x, gate, self.proj_out(gathered))


class JointTransformer(VideoTransformer):
    config: JointConfig

    def __init__(self, config: JointConfig, ops: Ops, attention: VideoAttention | None = None) -> None:
        super().__init__(config, ops, attention)
        require(not self.attention.is_causal, f"{config.family} has no causal attention: its text sees the whole clip")
        patch = config.patch_size_t * config.patch_size**2
        self.x_embedder: Any = nn.ModuleDict({"proj": PatchEmbedding(config.in_channels, config.width, config.patch)})
        self.context_embedder = TokenRefiner(config, ops)
        self.transformer_blocks = nn.ModuleList(
            DualBlock(config, ops, self.attention) for _ in range(config.num_layers)
        )
        self.norm_out, self.proj_out = Modulation(config.width, 2), nn.Linear(config.width, config.out_channels * patch)

    @property
    def layers(self) -> list[nn.Module]:
        return list(self.transformer_blocks)

    @property
    def input_dtype(self) -> torch.dtype:
        return self.x_embedder.proj.weight.dtype

    def denoise(
        self, latents: Tensor, text: Tensor, real: Tensor, time: Tensor, sparsity: float | Tensor | None
    ) -> Tensor:
        """Predict the velocity from embedded text [B, tokens, width]. The mask `real` is False at its padding."""
        config, grid = self.config, self.grid_of(latents)
        # Sparse attention takes lengths, so padding moves to the end. Text has no rotary positions to disturb.
        order = real.logical_not().byte().argsort(dim=1, stable=True)
        text = text.where(real[..., None], 0).take_along_dim(order[..., None], 1)
        sequence, text_tokens = self.sequence, text.shape[1]
        text = sequence.shard(text, 1)
        tables = video_rotary_tables(grid, config.rope_axes_dim, config.rope_theta, device=latents.device)
        cos, sin = (sequence.shard(table, 0) for table in tables)
        cos, sin = pad(cos, (0, 0, 0, text.shape[1]), value=1.0), pad(sin, (0, 0, 0, text.shape[1]))
        sparsity = self.attention.sparsity if sparsity is None else sparsity
        layout = VideoLayout(
            grid=grid,
            cos=cos,
            sin=sin,
            sparsity=sparsity,
            text_lengths=real.sum(1),
            text_tokens=text_tokens,
            sequence=sequence,
            tensor=self.tensor,
        )

        x = self.x_embedder.proj(latents, sequence)
        text = text.to(x.dtype)
        if text.requires_grad and not torch.compiler.is_compiling():
            x.requires_grad_()  # so the first block can share the others' compiled graph
        for block in self.transformer_blocks:
            x, text = block(x, text, time, layout)
        scale, shift = self.norm_out(time)
        patches = self.proj_out(_modulate(self.last_blocks(x, text, time, layout), shift, scale))
        patches = sequence.all_gather(patches, 1, prod(grid))
        unpatched = patches.reshape(len(x), *grid, -1, *config.patch).permute(0, 4, 1, 5, 2, 6, 3, 7)
        return unpatched.reshape(len(x), -1, *latents.shape[2:])

    def last_blocks(self, x: Tensor, text: Tensor, time: Tensor, layout: VideoLayout) -> Tensor:
        """Run any blocks after the dual-stream ones, and return the video tokens."""
        return x

    @property
    def idle(self) -> tuple[str, ...]:
        """The last block's text output, which nothing reads, and the refiner's key biases, which softmax cancels."""
        last = f"transformer_blocks.{self.config.num_layers - 1}"
        text = [f"{last}.{name}" for name in ("attn.add_q_proj", "attn.norm_added_q", "attn.to_add_out", "ff_context")]
        refiners = range(self.config.num_refiner_layers)
        return *text, *(f"context_embedder.token_refiner.refiner_blocks.{n}.attn.to_k.bias" for n in refiners)
