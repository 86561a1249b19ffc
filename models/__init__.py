"""Language and video models, each written once against an `Ops` bundle."""

from twinops.models.folders import load, save
from twinops.models.language.config import AttentionConfig
from twinops.models.language.decoding import Completion, Decoder, generate
from twinops.models.language.gated_deltanet import GatedDeltaNet, GatedDeltaNetConfig
from twinops.models.language.kda import KDA, KDAConfig
from twinops.models.video.attention import VideoAttention
from twinops.models.video.cache import FrameCache
from twinops.models.video.hunyuan import HunyuanConfig, HunyuanTransformer
from twinops.models.video.hunyuan15 import Hunyuan15Config, Hunyuan15Transformer
from twinops.models.video.wan import WanConfig, WanTransformer

__all__ = [
    "KDA",
    "AttentionConfig",
    "Completion",
    "Decoder",
    "FrameCache",
    "GatedDeltaNet",
    "GatedDeltaNetConfig",
    "Hunyuan15Config",
    "Hunyuan15Transformer",
    "HunyuanConfig",
    "HunyuanTransformer",
    "KDAConfig",
    "VideoAttention",
    "WanConfig",
    "WanTransformer",
    "generate",
    "load",
    "save",
]
