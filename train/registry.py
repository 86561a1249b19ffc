"""The table of recipes. A new recipe is one file, with its config and its `Recipe`, and one row here."""

from collections.abc import Mapping
from typing import Any

from twinops.errors import UsageError, require_known
from twinops.train.language import presets as language_presets
from twinops.train.language import recipe as language
from twinops.train.recipe import RecipeEntry
from twinops.train.video import presets as video_presets
from twinops.train.video.config import VAE
from twinops.train.video.recipes import vae
from twinops.train.video.recipes.dmd import DistillationRecipe
from twinops.train.video.recipes.entry import video_entry
from twinops.train.video.recipes.flow import FlowRecipe
from twinops.train.video.recipes.ode import OdeRecipe
from twinops.train.video.recipes.self_forcing import SelfForcingRecipe

# By a config's `recipe` setting. A config without that setting gets the first row that takes its `family`.
RECIPES: dict[str, RecipeEntry] = {
    "language": RecipeEntry(
        plan=language.plan,
        defaults=language.defaults,
        with_flags=language.with_flags,
        presets=language_presets.PRESETS,
        prepare=language.prepare,
    ),
    "flow": video_entry(FlowRecipe, presets=video_presets.PRESETS),
    "dmd": video_entry(DistillationRecipe),
    "ode": video_entry(OdeRecipe),
    "self-forcing": video_entry(SelfForcingRecipe),
    "vae": RecipeEntry(
        plan=vae.plan, defaults=vae.defaults, families=[VAE], presets=video_presets.VAE_PRESETS, prepare=vae.prepare
    ),
}


def find_recipe(settings: Mapping[str, Any]) -> RecipeEntry:
    """Return the row that the `recipe` and `family` of a table of settings select."""
    if "family" in settings:
        family = str(settings["family"])
        require_known("family", family, dict.fromkeys(one for row in RECIPES.values() for one in row.families))
        rows = {name: row for name, row in RECIPES.items() if family in row.families}
    else:
        rows = {name: row for name, row in RECIPES.items() if not row.families}
    name = str(settings.get("recipe", next(iter(rows))))
    if name in RECIPES and "family" not in settings and RECIPES[name].families:
        raise UsageError(f"the recipe {name} needs a preset, or a family: one of {', '.join(RECIPES[name].families)}")
    require_known("recipe", name, rows)
    return rows[name]
