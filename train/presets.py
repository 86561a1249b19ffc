"""The named configs, and TOML files that start from one."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from twinops.errors import UsageError, require_known
from twinops.files import find_path
from twinops.models import GatedDeltaNetConfig
from twinops.train.checkpoint.storage import FORMAT_VERSION, require_known_format
from twinops.train.config import (
    CheckpointConfig,
    OptimizerConfig,
    SampleConfig,
    TextConfig,
    TrainConfig,
    ValidationConfig,
)
from twinops.train.settings import override, read_toml
from twinops.train.video import presets as video
from twinops.train.video.config import VideoConfig
from twinops.train.video.families import FAMILIES
from twinops.train.video.vae_config import VAE, VaeConfig

__all__ = ["PRESETS", "resolve"]

DEFAULT_PRESET = "lm-tiny"
_OWN_KEYS = "preset", "family", "format_version"

Config = TrainConfig | VideoConfig | VaeConfig

PRESETS: dict[str, Config] = {
    "lm-tiny": TrainConfig(
        steps=300,
        batch_size=8,
        compile=False,
        optimizer=OptimizerConfig(lr=6e-3),
        checkpoint=CheckpointConfig(every=100),
        validation=ValidationConfig(every=100, samples=32),
        model=GatedDeltaNetConfig.from_dict(
            {
                "vocab_size": 257,
                "hidden_size": 96,
                "num_hidden_layers": 3,
                "num_heads": 2,
                "head_dim": 32,
                "expand_v": 1,
                "intermediate_size": 256,
                "max_position_embeddings": 128,
                "tie_word_embeddings": True,
                "attn": {"layers": [1], "num_heads": 2},
            }
        ),
        data=TextConfig(sequence_length=128, validation_share=0.02),
        sample=SampleConfig(tokens=300),
    ),
    "gdn-370m": TrainConfig(
        steps=20_000,
        batch_size=16,
        micro_batch_size=16,
        cuda_graphs=True,
        recompute_ops=True,
        keep_scans=0.5,
        optimizer=OptimizerConfig(lr=6e-4),
        checkpoint=CheckpointConfig(every=1000),
        model=GatedDeltaNetConfig.from_dict(
            {
                "vocab_size": 32_000,
                "hidden_size": 1024,
                "num_hidden_layers": 24,
                "num_heads": 8,
                "head_dim": 128,
                "expand_v": 1,
                "hidden_ratio": 4,
                "max_position_embeddings": 2048,
                "tie_word_embeddings": True,
            }
        ),
        data=TextConfig(sequence_length=2048),
    ),
    **video.PRESETS,
}


def blank_config(table: Mapping[str, Any]) -> Config:
    """The defaults of the kind of run whose whole settings `table` holds."""
    if "family" not in table:
        return TrainConfig()
    require_known("family", family := str(table["family"]), [*FAMILIES, VAE])
    return VaeConfig() if family == VAE else VideoConfig(family=family, model=FAMILIES[family].config_type())


def resolve(name_or_toml: str) -> Any:
    """A preset by name, or a TOML file laid over the preset that its `preset` key names."""
    if name_or_toml in PRESETS:
        return PRESETS[name_or_toml]
    path = find_path(name_or_toml)
    if path.suffix.lower() != ".toml" and not path.is_file():
        raise _unknown_preset(name_or_toml)
    table = {key.lower() if key.lower() in _OWN_KEYS else key: value for key, value in read_toml(path).items()}
    if not table:
        raise UsageError(f"{path} holds no settings")
    require_known_format(path, table.pop("format_version", FORMAT_VERSION))
    try:
        if "preset" not in table and "family" in table:
            return override(blank_config(table), table)
        preset = table.pop("preset", DEFAULT_PRESET)
        if not isinstance(preset, str) or preset not in PRESETS:
            raise _unknown_preset(str(preset))
        return override(PRESETS[preset], table)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error


def _unknown_preset(name: str) -> UsageError:
    nearest = "".join(f" (did you mean {match}?)" for match in get_close_matches(name, PRESETS, n=1))
    return UsageError(f"unknown preset {name!r}{nearest}; choose from {', '.join(PRESETS)}, or give a .toml file")
