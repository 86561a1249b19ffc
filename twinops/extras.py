"""Libraries that only an extra installs."""

from importlib import import_module
from typing import Any

from twinops.errors import UsageError


def import_extra(module: str, purpose: str, extra: str = "text") -> Any:
    """Import a library, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        library = module if module.startswith("backports.") else module.partition(".")[0]
        raise UsageError(f'{purpose} needs {library}: run pip install ".[{extra}]" in the twinops checkout') from error
