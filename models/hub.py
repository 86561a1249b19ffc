"""Find a model by its folder, or by its name on the Hugging Face hub."""

import re
from collections.abc import Sequence
from pathlib import Path

from twinops.errors import UsageError
from twinops.extras import import_extra
from twinops.files import find_path

PIPELINE_INDEX = "model_index.json"

_MODEL_FILES = (
    PIPELINE_INDEX,
    "config.json",
    "transformer/*.json",
    "transformer/*.safetensors",
    "model*.safetensors*",
    "diffusion_pytorch_model*.safetensors*",
)


def is_hub_name(place: str | Path) -> bool:
    """Return whether `place` is a string `owner/name` whose `owner` is not a local folder."""
    return (
        isinstance(place, str)
        and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", place, re.ASCII) is not None
        and not Path(place).parent.exists()
    )


def absolute(place: str) -> str:
    """Return `place` in a form that holds from any working directory."""
    return place if is_hub_name(place) else str(find_path(place).absolute())


def locate(place: str | Path, files: Sequence[str] = _MODEL_FILES) -> Path:
    """Return the folder itself, or the hub's cache of it after downloading the patterns in `files`."""
    if not is_hub_name(place):
        return find_path(place)
    hub = import_extra("huggingface_hub", f"{place} does not exist here, and looking for it on the hub", "video")
    try:
        return Path(hub.snapshot_download(str(place), allow_patterns=list(files)))
    except Exception as error:  # the client raises its own errors, the system's and its HTTP library's
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise UsageError(f"{place} does not exist here, and could not be fetched from the hub: {reason}") from error
