"""Model folders as Hugging Face lays them out: `config.json` beside safetensors."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from twinops.errors import RunError, UsageError
from twinops.files import write_atomically
from twinops.models.hub import PIPELINE_INDEX, locate
from twinops.models.language import LanguageConfig, LanguageModel, build_language_model, language_model_class
from twinops.models.video.attention import VideoAttention
from twinops.models.video.base import VideoTransformer
from twinops.models.video.folders import Description, is_diffusers_folder, load_transformer, write_description
from twinops.models.video.vae import is_vae_folder, load_vae
from twinops.models.weights import (
    CONFIG,
    DIFFUSERS_WEIGHTS,
    WEIGHTS,
    check_weights,
    prefix_errors,
    read_json_object,
    read_weights,
    write_weights,
)
from twinops.ops import Ops

FORMAT_VERSION = 1

_VERSION_KEY = "twinops_format"
# The file that transformers runs under `trust_remote_code=True`. It only imports twinops.
_REMOTE_CODE = "modeling_twinops"


def load(folder: str | Path, ops: Ops | None = None, *, attention: VideoAttention | None = None) -> Any:
    """Open a model folder, a pipeline folder's transformer or a hub name, by its `config.json`.

    The model is on the CPU, in the stored dtype, by default on the reference ops. `attention` replaces a video
    transformer's own.
    """
    folder = locate(folder)
    if is_diffusers_folder(folder) and not is_vae_folder(folder):
        return load_transformer(folder, ops or Ops(), attention)
    if attention is not None:
        raise UsageError(f"attention is for a video transformer, and {folder} holds none")
    return load_vae(folder, ops or Ops()) if is_vae_folder(folder) else load_language_model(folder, ops)


def load_language_model(folder: Path, ops: Ops | None = None) -> LanguageModel:
    config = read_config(folder)
    stored = read_weights(folder)
    with torch.device("meta"):
        model = build_language_model(config, ops)
    with prefix_errors(folder):
        state = model.convert_state_dict(stored)
        check_weights(state, model.state_dict())
    model.load_state_dict(state, assign=True)
    return model.eval()


def read_config(folder: Path) -> LanguageConfig:
    if not folder.is_dir():
        raise UsageError(f"{folder} is a file: give its folder" if folder.exists() else f"{folder} does not exist")
    if is_diffusers_folder(folder):
        raise UsageError(f"{folder} holds a video model, where a language model is needed")
    if not (folder / CONFIG).is_file():
        raise UsageError(f"{folder} is not a model folder: it has no {CONFIG}")
    return read_config_file(folder / CONFIG)


def read_config_file(path: Path) -> LanguageConfig:
    settings = read_json_object(path)
    with prefix_errors(path):
        return parse_config(settings)


def parse_config(settings: Mapping[str, Any]) -> LanguageConfig:
    """Return the config of a language model, from the content of its config.json."""
    if (version := settings.get(_VERSION_KEY, FORMAT_VERSION)) != FORMAT_VERSION:
        raise UsageError(f"format {version!r} is unknown to this release, which reads {FORMAT_VERSION}: upgrade")
    own = {key: value for key, value in settings.items() if key != _VERSION_KEY}
    return language_model_class(settings.get("model_type")).config_type.from_dict(own)


def save(model: LanguageModel | VideoTransformer, folder: str | Path) -> None:
    """Write `config.json` and the weights as fla or diffusers reads them, leaving the folder's other files alone.

    An earlier save of the same config is replaced in one step. A different model is never overwritten.
    """
    folder = Path(folder)
    if isinstance(model, VideoTransformer):
        file_name, write_config = DIFFUSERS_WEIGHTS, partial(write_description, model)
    else:
        file_name, write_config = WEIGHTS, partial(_write_config, model)
    if _holds_another(folder, model.config, file_name):
        raise UsageError(f"{folder} already holds a different model: choose another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {folder}: {error.strerror}") from error
    try:
        write_weights(model.state_dict(), folder, file_name)
        write_config(folder)  # last, since it marks a complete model
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot write {folder / file_name}: {error}") from error


def _holds_another(folder: Path, config: object, file_name: str) -> bool:
    if (folder / f"{file_name}.index.json").exists() or (folder / PIPELINE_INDEX).exists():
        return True
    if not (folder / CONFIG).exists():
        return False
    if is_diffusers_folder(folder):
        return Description.read(folder).config != config or (folder / WEIGHTS).exists()  # which would be read first
    if not isinstance(config, LanguageConfig):
        return True
    return _architecture(read_config(folder)) != _architecture(config)


def _architecture(config: LanguageConfig) -> dict[str, Any]:
    """Return the settings without those that say how the model was used: its special tokens, and its longest row."""
    items = config.to_dict().items()
    return {key: value for key, value in items if not key.endswith("_token_id") and key != "max_position_embeddings"}


def _write_config(model: LanguageModel, folder: Path) -> None:
    dtype = str(next(model.parameters()).dtype).removeprefix("torch.")
    settings = model.config.to_dict() | {"dtype": dtype} | mark_folder(folder, model.config.model_type)
    write_atomically(folder / CONFIG, json.dumps(settings, indent=2) + "\n")


def mark_folder(folder: Path, model_type: str) -> dict[str, Any]:
    """Write a language model's remote code, and return the keys that twinops adds to its config.json."""
    names = class_names(model_type)
    code = f"from twinops.integrations.transformers import {', '.join(names.values())}\n"
    write_atomically(folder / f"{_REMOTE_CODE}.py", f'"""This model runs on the twinops package."""\n\n{code}')
    return {"auto_map": {auto: f"{_REMOTE_CODE}.{name}" for auto, name in names.items()}, _VERSION_KEY: FORMAT_VERSION}


def class_names(model_type: str) -> dict[str, str]:
    """Return the names of a model's transformers classes, by their auto class. For Gated DeltaNet they are fla's."""
    name = language_model_class(model_type).__name__
    return {"AutoConfig": f"{name}Config", "AutoModel": f"{name}Model", "AutoModelForCausalLM": f"{name}ForCausalLM"}
