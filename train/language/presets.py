"""The named configs of language models."""

from dataclasses import fields, replace

from twinops.models import GatedDeltaNetConfig, KDAConfig
from twinops.models.language import LanguageConfig
from twinops.train.config import (
    CheckpointConfig,
    OptimizerConfig,
    SampleConfig,
    TextConfig,
    TrainConfig,
    ValidationConfig,
)


def _as_kda(model: LanguageConfig) -> KDAConfig:
    return KDAConfig.from_dict({x.name: getattr(model, x.name, x.default) for x in fields(KDAConfig)})


PRESETS: dict[str, TrainConfig] = {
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
}
# The same runs and sizes, with Kimi delta attention.
PRESETS |= {
    name: replace(PRESETS[like], model=_as_kda(PRESETS[like].model))
    for name, like in (("kda-tiny", "lm-tiny"), ("kda-370m", "gdn-370m"))
}
