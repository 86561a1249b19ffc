"""A video recipe's row in the registry: how its run is planned, and how its data is prepared."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from twinops.files import find_path
from twinops.train.recipe import (
    Plan,
    Preparation,
    RecipeEntry,
    Resumed,
)
from twinops.train.reporting.display import Display
from twinops.train.video.adapters import first_adapters
from twinops.train.video.config import VideoConfig
from twinops.train.video.families import FAMILIES
from twinops.train.video.inputs import Inputs, with_absolute_places
from twinops.train.video.networks import (
    lora_to_hold,
)
from twinops.train.video.recipes.base import VideoRecipe
from twinops.train.video.stored import (
    StoredModel,
)


def video_entry(recipe: type[VideoRecipe], presets: Mapping[str, VideoConfig] | None = None) -> RecipeEntry:
    """Return the registry's row for a recipe that trains any family of video transformers."""
    return RecipeEntry(
        plan=partial(_plan, recipe), defaults=_defaults, families=FAMILIES, presets=presets or {}, prepare=_prepare
    )


def prepare_clips(inputs: Inputs, asked: Preparation) -> None:
    """Encode clips or prompts into a folder, on all ranks, and say what it holds."""
    done = inputs.prepare(asked.out.expanduser(), asked.ranks)
    earlier = f", {done.found:,} of them earlier" * bool(done.found)
    skipped = f"; skipped {len(done.skipped):,}" * bool(done.skipped)
    Display().say(f"prepared {done.added + done.found:,} samples{earlier}, in {asked.out}{skipped}")


def _prepare(config: VideoConfig, asked: Preparation) -> None:
    prepare_clips(Inputs(config, offload=asked.offload_text_encoder), asked)


def _defaults(settings: Mapping[str, Any]) -> VideoConfig:
    return VideoConfig(family=settings["family"], model=FAMILIES[settings["family"]].config_type())


def _plan(recipe: type[VideoRecipe], config: VideoConfig, resumed: Resumed | None) -> Plan:
    """Take the model's sizes from the starting model and a LoRA's from its file, or both from the resumed run."""
    config, boundary = with_absolute_places(config), config.experts.boundary
    if config.start_from is not None:
        if resumed:
            model = resumed.config.model
        else:
            stored = StoredModel.open(config.start_from)
            model, boundary = stored.description.config, boundary or stored.boundary
        if model.family == config.family:  # the recipe refuses any other family, and names it
            config = replace(config, model=model)
    first, second = (x and str(find_path(x).absolute()) for x in (config.lora.start_from, config.lora.start_from_2))
    if first or second:
        config = replace(config, lora=replace(config.lora, start_from=first, start_from_2=second))
        if resumed:
            lora = replace(config.lora, rank=resumed.config.lora.rank, targets=resumed.config.lora.targets)
        else:
            adapters = list(chain(*first_adapters(config, boundary).values()))
            lora = lora_to_hold(config.lora, config.model, adapters, gated=config.attention.gated)
        config = replace(config, lora=lora)
    return Plan(config, partial(recipe, config, resumed.checkpoint if resumed else None))
