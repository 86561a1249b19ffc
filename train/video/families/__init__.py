"""One description for each family of video models."""

from twinops.models.video.base import TransformerConfig
from twinops.train.video.families.base import Conditions, Family
from twinops.train.video.families.wan import Wan

__all__ = ["FAMILIES", "Conditions", "Family", "family_of"]

FAMILIES: dict[str, Family] = {family.config_type.family: family for family in (Wan(),)}


def family_of(config: TransformerConfig) -> Family:
    return FAMILIES[config.family]
