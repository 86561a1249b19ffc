"""The HunyuanVideo-1.5 transformer, for text-to-video and image-to-video."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu

from twinops.models._settings import Dim, Satisfies, one_of, require
from twinops.models.video.attention import VideoAttention
from twinops.models.video.base import FP32LayerNorm
from twinops.models.video.joint import JointConfig, JointTransformer, TimeEmbedder
from twinops.ops import Ops

_GLYPH_WIDTH = 2048


@dataclass(frozen=True, kw_only=True)
class Hunyuan15Config(JointConfig):
    """The keys and defaults of diffusers, which are those of the published image-to-video model."""

    family: ClassVar[str] = "hunyuan15"
    class_name: ClassVar[str] = "HunyuanVideo15Transformer3DModel"

    num_attention_heads: int = 16
    in_channels: int = 65
    out_channels: int = 32
    num_layers: int = 54
    patch_size: int = 1
    text_embed_dim: int = 3584
    text_embed_2_dim: Dim = 1472
    image_embed_dim: Dim = 1152
    target_size: int = 640
    task_type: Annotated[str, one_of("t2v", "i2v")] = "i2v"
    use_meanflow: Annotated[bool, Satisfies("false (MeanFlow models are not supported)", lambda on: not on)] = False


class _GlyphProjection(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.norm = FP32LayerNorm(inputs)
        self.linear_1, self.linear_2 = nn.Linear(inputs, _GLYPH_WIDTH), nn.Linear(_GLYPH_WIDTH, _GLYPH_WIDTH)
        self.linear_3 = nn.Linear(_GLYPH_WIDTH, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear_3(gelu(self.linear_2(gelu(self.linear_1(self.norm(x).to(x.dtype))))))


class _ImageProjection(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.norm_in, self.norm_out = FP32LayerNorm(inputs), FP32LayerNorm(width)
        self.linear_1, self.linear_2 = nn.Linear(inputs, inputs), nn.Linear(inputs, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm_out(self.linear_2(gelu(self.linear_1(self.norm_in(x).to(x.dtype)))))


class Hunyuan15Transformer(JointTransformer):
    config: Hunyuan15Config

    def __init__(self, config: Hunyuan15Config, ops: Ops, attention: VideoAttention | None = None) -> None:
        super().__init__(config, ops, attention)
        self.image_embedder = _ImageProjection(config.image_embed_dim, config.width)
        self.context_embedder_2 = _GlyphProjection(config.text_embed_2_dim, config.width)
        self.time_embed: Any = nn.ModuleDict({"timestep_embedder": TimeEmbedder(config.width)})
        self.cond_type_embed = nn.Embedding(3, config.width)

    @property
    def idle(self) -> tuple[str, ...]:
        """The base class's prefixes, the glyph projection (most captions quote no text), and t2v's image embedder."""
        return *super().idle, "context_embedder_2", *["image_embedder"] * (self.config.task_type == "t2v")

    def forward(
        self,
        hidden_states: Tensor,
        timestep: Tensor,
        encoder_hidden_states: Tensor,
        encoder_attention_mask: Tensor,
        timestep_r: None = None,
        encoder_hidden_states_2: Tensor | None = None,
        encoder_attention_mask_2: Tensor | None = None,
        image_embeds: Tensor | None = None,
        *,
        sparsity: float | Tensor | None = None,
    ) -> Tensor:
        """Predict the velocity [B, C, T, H, W]. For text-to-video, `image_embeds` is zeros or, faster, None."""
        require(timestep_r is None, "timestep_r is for MeanFlow models, which are not supported")
        types, dtype, mask = self.cond_type_embed.weight, self.input_dtype, encoder_attention_mask.bool()
        parts = [(self.context_embedder(encoder_hidden_states.to(dtype), timestep, mask) + types[0], mask)]
        if (glyphs := encoder_hidden_states_2) is not None:
            if encoder_attention_mask_2 is None:
                raise ValueError("encoder_hidden_states_2 needs its encoder_attention_mask_2")
            parts.insert(0, (self.context_embedder_2(glyphs.to(dtype)) + types[1], encoder_attention_mask_2.bool()))
        if (image := image_embeds) is not None:
            parts.insert(0, (self.image_embedder(image.to(dtype)) + types[2], image.any().expand(image.shape[:2])))
        context, mask = (torch.cat(each, 1) for each in zip(*parts, strict=True))
        return self.denoise(hidden_states, context, mask, self.time_embed.timestep_embedder(timestep), sparsity)
