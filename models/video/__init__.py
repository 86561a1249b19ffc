"""Video transformers, under diffusers' parameter names. A new one is a file, and a row in the table below."""

from typing import NamedTuple

from torch import nn

from twinops.models.video.base import GATE, FP32Linear, TransformerConfig, VideoTransformer
from twinops.models.video.hunyuan import HunyuanConfig, HunyuanTransformer
from twinops.models.video.hunyuan15 import Hunyuan15Config, Hunyuan15Transformer
from twinops.models.video.wan import WanConfig, WanTransformer


class VideoModel(NamedTuple):
    config_type: type[TransformerConfig]
    transformer_type: type[VideoTransformer]
    vae_class: str  # the name of its VAE in diffusers
    causal_class: str | None = None  # what FastVideo calls it with causal attention, if it can have that


# By the `family` of the config.
VIDEO_MODELS = {
    "wan": VideoModel(WanConfig, WanTransformer, "AutoencoderKLWan", "CausalWanTransformer3DModel"),
    "hunyuan": VideoModel(HunyuanConfig, HunyuanTransformer, "AutoencoderKLHunyuanVideo"),
    "hunyuan15": VideoModel(Hunyuan15Config, Hunyuan15Transformer, "AutoencoderKLHunyuanVideo15"),
}

# How tensor parallelism shards a block's linear layers, by the ends of their names.
TENSOR_PLAN = {
    **dict.fromkeys(("to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj", GATE), "colwise"),
    **dict.fromkeys(("net.0.proj", "proj_mlp"), "colwise"),
    **dict.fromkeys(("to_out.0", "to_add_out", "net.2"), "rowwise"),
    "proj_out": "rowwise_split_input",  # its input is two gathered tensors, concatenated
    ".linear": "colwise_gather_output",  # a modulation
}


def fp32_layers(model: nn.Module) -> set[nn.Module]:
    """Return the linear layers that compute in fp32 even under autocast."""
    return {layer for layer in model.modules() if isinstance(layer, FP32Linear)}
