"""One training loop, and the recipes that plug into it."""

from twinops.train._released_paths import alias_moved_modules
from twinops.train.config import (
    CheckpointConfig,
    GuardConfig,
    LoggingConfig,
    LoopConfig,
    OptimizerConfig,
    ParallelConfig,
    SampleConfig,
    SourceConfig,
    TextConfig,
    TrainConfig,
    ValidationConfig,
)
from twinops.train.language.loading import load_trained
from twinops.train.language.recipe import LanguageModelRecipe
from twinops.train.launch import train
from twinops.train.loop import Outcome, run_recipe
from twinops.train.presets import branch_config, resolve
from twinops.train.randomness import sample_generator
from twinops.train.recipe import Batch, Objective, Parts, Preview, Recipe, ValidationSet
from twinops.train.trainer import StepResult, Trainer
from twinops.train.video.config import VideoConfig
from twinops.train.video.recipes.dmd import DistillationRecipe
from twinops.train.video.recipes.flow import FlowRecipe
from twinops.train.video.recipes.vae import VaeRecipe
from twinops.train.video.vae_config import VaeConfig

__all__ = [
    "Batch",
    "CheckpointConfig",
    "DistillationRecipe",
    "FlowRecipe",
    "GuardConfig",
    "LanguageModelRecipe",
    "LoggingConfig",
    "LoopConfig",
    "Objective",
    "OptimizerConfig",
    "Outcome",
    "ParallelConfig",
    "Parts",
    "Preview",
    "Recipe",
    "SampleConfig",
    "SourceConfig",
    "StepResult",
    "TextConfig",
    "TrainConfig",
    "Trainer",
    "VaeConfig",
    "VaeRecipe",
    "ValidationConfig",
    "ValidationSet",
    "VideoConfig",
    "branch_config",
    "load_trained",
    "resolve",
    "run_recipe",
    "sample_generator",
    "train",
]

alias_moved_modules()
