"""From a config to a running loop: its recipe, and what a starting model or an earlier checkpoint decides."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from twinops.errors import UsageError
from twinops.models.folders import read_config
from twinops.models.hub import absolute
from twinops.train.checkpoint.checkpoints import list_checkpoints
from twinops.train.checkpoint.run_folder import RunFolder
from twinops.train.config import TrainConfig
from twinops.train.language.data.byte_tokenizer import TOKENIZER
from twinops.train.language.loading import model_folder
from twinops.train.language.recipe import LanguageModelRecipe
from twinops.train.loop import Outcome, run_recipe
from twinops.train.parallel.ranks import Ranks
from twinops.train.presets import Config, blank_config
from twinops.train.recipe import Recipe
from twinops.train.settings import override
from twinops.train.video.config import VideoConfig
from twinops.train.video.inputs import with_absolute_places
from twinops.train.video.recipes.dmd import DistillationRecipe
from twinops.train.video.recipes.flow import FlowRecipe
from twinops.train.video.recipes.vae import VaeRecipe
from twinops.train.video.stored import StoredModel
from twinops.train.video.vae_config import VaeConfig

__all__ = ["train"]

_VIDEO_RECIPES = {"flow": FlowRecipe, "dmd": DistillationRecipe}


def train(
    config: Config, out: str | Path | None = None, *, resume: bool = False, started: float | None = None
) -> Outcome:
    """Train into `out`, or into a fresh folder under runs/, as `twinops train` does."""
    out = None if out is None else Path(out)
    with Ranks.join(config.parallel.timeout).watched():
        config, open_recipe = plan(config, out if resume else None)
        return run_recipe(config, open_recipe, out, resume=resume, started=started)


def plan(config: Config, resumed: Path | None = None) -> tuple[Config, Callable[[], Recipe]]:
    """(the settings as the run records them, what opens its recipe)"""
    checkpoints = list_checkpoints(RunFolder(resumed).checkpoints) if resumed else []
    stored, latest = (stored_config(resumed), checkpoints[-1].absolute()) if resumed and checkpoints else (None, None)
    if stored is not None and getattr(stored, "family", None) != getattr(config, "family", None):
        raise UsageError(f"{resumed} holds a run of another kind of model: give only --out and --resume")
    if isinstance(config, VaeConfig):
        config = replace(config, start_from=config.start_from and absolute(config.start_from))
        return config, partial(VaeRecipe, config, latest)
    if isinstance(config, VideoConfig):
        return _plan_video(with_absolute_places(config), stored, latest)
    return _plan_text(config, stored, latest)


def _plan_video(config: VideoConfig, stored: Config | None, latest: Path | None) -> tuple[Config, Callable[[], Recipe]]:
    if config.start_from is not None:
        model = (
            stored.model if isinstance(stored, VideoConfig) else StoredModel.open(config.start_from).description.config
        )
        if type(model) is type(config.model):  # the recipe names any other family
            config = replace(config, model=model)
    return config, partial(_VIDEO_RECIPES[config.recipe], config, latest)


def _plan_text(config: TrainConfig, stored: Config | None, latest: Path | None) -> tuple[Config, Callable[[], Recipe]]:
    tokenizer = config.data.tokenizer
    if isinstance(stored, TrainConfig):
        # The checkpoint stands in for a starting model and a tokenizer that may be gone by now.
        if config.start_from is not None and config.start_from == stored.start_from:
            config = replace(config, model=stored.model)
        if tokenizer == stored.data.tokenizer and (tokenizer or stored.start_from):
            tokenizer = str(latest)
    elif config.start_from is not None:
        folder = model_folder(config.start_from)
        config = replace(config, model=read_config(folder))
        if tokenizer is None and (folder / TOKENIZER).is_file():
            tokenizer = str(folder.absolute())
    return config, partial(LanguageModelRecipe, replace(config, data=replace(config.data, tokenizer=tokenizer)))


def stored_config(out: Path) -> Config | None:
    """The settings of the run in `out`, or None if it holds none."""
    run = RunFolder(out)
    if (record := run.read_record()) is None:
        return None
    try:
        return override(blank_config(record.config), record.config)
    except UsageError as error:
        raise UsageError(f"{run.record}: {error}") from error
