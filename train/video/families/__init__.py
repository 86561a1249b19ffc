"""Families of video models: each joins a transformer to its encoders. A new one is a file, and a row below."""

from twinops.models.video.base import TransformerConfig
from twinops.train.video.families.base import GUIDANCE, Conditions, Family
from twinops.train.video.families.hunyuan import Hunyuan, Hunyuan15
from twinops.train.video.families.wan import Wan

__all__ = ["FAMILIES", "GUIDANCE", "Conditions", "Family", "family_of"]

# By the `family` of the transformer's config, as `VIDEO_MODELS` is.
FAMILIES: dict[str, Family] = {
    "wan": Wan(),
    "hunyuan": Hunyuan(),
    "hunyuan15": Hunyuan15(),
}


def family_of(config: TransformerConfig) -> Family:
    return FAMILIES[config.family]
