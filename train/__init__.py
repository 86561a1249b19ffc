"""One training loop, and the recipes that plug into it."""

import sys
from importlib import import_module
from types import ModuleType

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
from twinops.train.video.config import VaeConfig, VideoConfig
from twinops.train.video.recipes.dmd import DistillationRecipe
from twinops.train.video.recipes.flow import FlowRecipe
from twinops.train.video.recipes.vae import VaeRecipe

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

# Public modules that a release had under another path stay importable there.
_MOVED = {
    "data": "language.data",
    "runs": "language.loading",
    "recipes": None,
    "recipes.dmd": "video.recipes.dmd",
    "recipes.flow": "video.recipes.flow",
    "recipes.language_model": "language.recipe",
    "recipes.vae": "video.recipes.vae",
    "video.vae_config": "video.config",
}


def _alias_moved_modules() -> None:
    for old, new in _MOVED.items():
        path = f"twinops.train.{old}"
        sys.modules[path] = ModuleType(path) if new is None else import_module(f"twinops.train.{new}")
        parent, _, name = path.rpartition(".")
        setattr(sys.modules[parent], name, sys.modules[path])


_alias_moved_modules()
