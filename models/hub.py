"""Find a model by its folder, or by its name on the Hugging Face hub: `owner/name`, or `owner/name@revision`."""

import re
from collections.abc import Sequence
from pathlib import Path

from twinops.errors import UsageError
from twinops.extras import import_extra
from twinops.files import find_path

PIPELINE_INDEX = "model_index.json"

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "spiece.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "generation_config.json",
)
_MODEL_FILES = (
    PIPELINE_INDEX,
    "config.json",
    "transformer/*.json",
    "transformer/*.safetensors",
    "model*.safetensors*",
    "diffusion_pytorch_model*.safetensors*",
    *TOKENIZER_FILES,
)


def is_hub_name(place: str | Path) -> bool:
    """Return whether `place` is a string `owner/name[@revision]` whose `owner` is not a local folder."""
    match = isinstance(place, str) and re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*(@\S+)?", place, re.ASCII)
    return bool(match and not Path(match[1]).exists())


def absolute(place: str) -> str:
    """Return `place` in a form that holds from any working directory."""
    return place if is_hub_name(place) else str(find_path(place).absolute())


def locate(place: str | Path, files: Sequence[str] = _MODEL_FILES, commit: str | None = None) -> Path:
    """Return the folder itself, or the hub's cache of it after downloading the patterns in `files`."""
    return download(str(place), files, commit) if is_hub_name(place) else find_path(place)


def download(name: str, files: Sequence[str], commit: str | None = None) -> Path:
    """Download the patterns in `files` from `repository[@revision]`, or from its `commit`, and return their folder."""
    hub = import_extra("huggingface_hub", f"{name} does not exist here, and looking for it on the hub", "video")
    repository, _, revision = name.partition("@")
    try:
        return Path(hub.snapshot_download(repository, revision=commit or revision or None, allow_patterns=list(files)))
    except Exception as error:  # the client raises its own errors, the system's and its HTTP library's
        # Its first line is a status code. The reason comes later, or in the error that it wraps.
        reason = f"{type(error).__name__}: {error}"
        if error.__cause__ is not None and str(error.__cause__) not in reason:
            reason += f" ({error.__cause__})"
        wanted = name if commit is None else f"{repository}@{commit}"
        raise UsageError(
            f"{wanted} does not exist here, and could not be fetched from the hub: {' '.join(reason.split())}"
        ) from error


def commits_of(place: str, folder: Path) -> dict[str, str]:
    """Return `{place: commit}` for a hub name that `locate` found at `folder`, and nothing for a local folder."""
    return {place: folder.name} if is_hub_name(place) and re.fullmatch("[0-9a-f]{40}", folder.name) else {}
