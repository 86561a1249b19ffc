"""The HunyuanVideo transformer, for text-to-video."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from torch import Tensor, nn

from twinops.models._settings import Dim, Flag, unsupported
from twinops.models.video.attention import VideoAttention, VideoLayout
from twinops.models.video.joint import (
    JointConfig,
    JointTransformer,
    OptionalDepth,
    SingleBlock,
    TimeEmbedder,
    time_text_embedders,
)
from twinops.ops import Ops


@dataclass(frozen=True, kw_only=True)
class HunyuanConfig(JointConfig):
    """The keys and defaults of diffusers, which are those of the published model."""

    family: ClassVar[str] = "hunyuan"
    class_name: ClassVar[str] = "HunyuanVideoTransformer3DModel"

    num_attention_heads: int = 24
    in_channels: int = 16
    out_channels: int = 16
    num_layers: int = 20
    num_single_layers: OptionalDepth = 40
    patch_size: int = 2
    text_embed_dim: int = 4096
    pooled_projection_dim: Dim = 768
    guidance_embeds: Flag = True
    image_condition_type: Annotated[str | None, unsupported("HunyuanVideo-I2V models")] = None


class HunyuanTransformer(JointTransformer):
    config: HunyuanConfig

    def __init__(self, config: HunyuanConfig, ops: Ops, attention: VideoAttention | None = None) -> None:
        super().__init__(config, ops, attention)
        self.time_text_embed = time_text_embedders(config.pooled_projection_dim, config.width)
        if config.guidance_embeds:
            self.time_text_embed["guidance_embedder"] = TimeEmbedder(config.width)
        singles = (SingleBlock(config, ops, self.attention) for _ in range(config.num_single_layers))
        self.single_transformer_blocks = nn.ModuleList(singles)

    @property
    def layers(self) -> list[nn.Module]:
        return [*self.transformer_blocks, *self.single_transformer_blocks]

    @property
    def idle(self) -> tuple[str, ...]:
        """The base class's prefixes and the pooled text's projection, since data may have no pooled text."""
        return *super().idle, "time_text_embed.text_embedder.linear_1.weight"

    def forward(
        self,
        hidden_states: Tensor,
        timestep: Tensor,
        encoder_hidden_states: Tensor,
        encoder_attention_mask: Tensor,
        pooled_projections: Tensor,
        guidance: Tensor | None = None,
        *,
        sparsity: float | Tensor | None = None,
    ) -> Tensor:
        """Predict the velocity [B, C, T, H, W]. `guidance` [B] is 1000 times the embedded guidance scale."""
        embedders, mask = self.time_text_embed, encoder_attention_mask.bool()
        time = embedders.timestep_embedder(timestep) + embedders.text_embedder(pooled_projections.to(self.input_dtype))
        if self.config.guidance_embeds:
            if guidance is None:
                raise ValueError("the model embeds its guidance: give guidance, such as 6016 for each sample")
            time = time + embedders.guidance_embedder(guidance)
        text = self.context_embedder(encoder_hidden_states.to(self.input_dtype), timestep, mask)
        return self.denoise(hidden_states, text, mask, time, sparsity)

    def last_blocks(self, x: Tensor, text: Tensor, time: Tensor, layout: VideoLayout) -> Tensor:
        tokens = torch.cat([x, text], 1)
        for block in self.single_transformer_blocks:
            tokens = block(tokens, time, layout)
        return tokens[:, : x.shape[1]]
