"""Keep importable the public modules that a release had under another path."""

import sys
from importlib import import_module
from types import ModuleType

_MOVED = {
    "data": "language.data",
    "runs": "language.loading",
    "recipes": None,
    "recipes.dmd": "video.recipes.dmd",
    "recipes.flow": "video.recipes.flow",
    "recipes.language_model": "language.recipe",
    "recipes.vae": "video.recipes.vae",
}


def alias_moved_modules() -> None:
    for old, new in _MOVED.items():
        path = f"twinops.train.{old}"
        sys.modules[path] = ModuleType(path) if new is None else import_module(f"twinops.train.{new}")
        parent, _, name = path.rpartition(".")
        setattr(sys.modules[parent], name, sys.modules[path])
