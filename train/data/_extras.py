from importlib import import_module
from typing import Any

from twinops.errors import UsageError


def import_extra(module: str, purpose: str) -> Any:
    """Import a library of the `text` extra, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        library = module.partition(".")[0]
        raise UsageError(f'{purpose} needs {library}: run pip install ".[text]" in the twinops checkout') from error
