"""Fast kernels, their readable references, and a trainer that runs only what has been checked."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from twinops import nn
    from twinops.integrations.guard import Guard
    from twinops.patching import Patch, patch

__all__ = ["Guard", "Patch", "nn", "patch"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `twinops --help` need not import torch."""
    if name not in __all__:
        raise AttributeError(f"module 'twinops' has no attribute {name!r}")
    if name == "nn":
        return import_module("twinops.nn")
    return getattr(import_module("twinops.integrations.guard" if name == "Guard" else "twinops.patching"), name)
