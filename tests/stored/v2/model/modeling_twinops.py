"""This model runs on the twinops package."""

from twinops.integrations.transformers import GatedDeltaNetConfig, GatedDeltaNetModel, GatedDeltaNetForCausalLM
