"""One description for each family of video models."""

from twinops.models.video.base import TransformerConfig
from twinops.train.video.families.base import GUIDANCE, Conditions, Family
from twinops.train.video.families.hunyuan import Hunyuan, Hunyuan15
from twinops.train.video.families.wan import Wan

__all__ = ["FAMILIES", "GUIDANCE", "Conditions", "Family", "family_of"]

FAMILIES: dict[str, Family] = {family.config_type.family: family for family in (Wan(), Hunyuan(), Hunyuan15())}


def family_of(config: TransformerConfig) -> Family:
    return FAMILIES[config.family]
