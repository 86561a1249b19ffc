"""Fast kernels, their readable references, and a trainer that runs only what has been checked."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from twinops import nn
    from twinops.patching import Patch, patch

__all__ = ["Patch", "nn", "patch"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """On first use, so that `twinops --help` need not import torch."""
    if name not in __all__:
        raise AttributeError(f"module 'twinops' has no attribute {name!r}")
    return import_module("twinops.nn") if name == "nn" else getattr(import_module("twinops.patching"), name)
