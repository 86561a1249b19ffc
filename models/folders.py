"""Model folders as Hugging Face lays them out: `config.json` beside safetensors."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError

from twinops.errors import RunError, UsageError
from twinops.files import write_atomically
from twinops.models.gated_deltanet.config import GatedDeltaNetConfig
from twinops.models.gated_deltanet.model import GatedDeltaNet
from twinops.models.gated_deltanet.stored import to_state_dict
from twinops.models.weights import INDEX, WEIGHTS, check_weights, read_json_object, read_weights, write_weights
from twinops.ops import Ops

CONFIG = "config.json"
FORMAT_VERSION = 1

_VERSION_KEY = "twinops_format"
_FAMILIES = {GatedDeltaNetConfig.model_type: (GatedDeltaNetConfig, GatedDeltaNet, to_state_dict)}


def load(folder: str | Path, ops: Ops | None = None) -> GatedDeltaNet:
    """Open a model folder by its `config.json`: on the CPU, in the stored dtype, by default on the reference ops."""
    folder = Path(folder)
    config = read_config(folder)
    _, build, convert = _FAMILIES[config.model_type]
    stored = read_weights(folder)
    with torch.device("meta"):
        model = build(config, ops or Ops())
    with _naming(folder):
        state = convert(stored, config)
        check_weights(state, model.state_dict())
    model.load_state_dict(state, assign=True)
    return model.eval()


def read_config(folder: Path) -> GatedDeltaNetConfig:
    if not folder.is_dir():
        raise UsageError(f"{folder} is a file: give its folder" if folder.exists() else f"{folder} does not exist")
    if not (folder / CONFIG).is_file():
        raise UsageError(f"{folder} is not a model folder: it has no {CONFIG}")
    settings = read_json_object(folder / CONFIG)
    with _naming(folder / CONFIG):
        if (version := settings.pop(_VERSION_KEY, FORMAT_VERSION)) != FORMAT_VERSION:
            raise UsageError(f"format {version!r} is unknown to this release, which reads {FORMAT_VERSION}: upgrade")
        model_type = settings.get("model_type")
        if not isinstance(model_type, str) or model_type not in _FAMILIES:
            raise UsageError(f"model_type {model_type!r} is not supported; twinops has {', '.join(_FAMILIES)}")
        return _FAMILIES[model_type][0].from_dict(settings)


def save(model: GatedDeltaNet, folder: str | Path) -> None:
    """Write `config.json` and `model.safetensors` as fla reads them, leaving the folder's other files alone.

    An earlier save of the same config is replaced in one step. A different model is never overwritten.
    """
    folder = Path(folder)
    if (folder / INDEX).exists() or ((folder / CONFIG).exists() and read_config(folder) != model.config):
        raise UsageError(f"{folder} already holds a different model: choose another folder")
    dtype = str(next(model.parameters()).dtype).removeprefix("torch.")
    settings = model.config.to_dict() | {"dtype": dtype, _VERSION_KEY: FORMAT_VERSION}
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {folder}: {error.strerror}") from error
    try:
        write_weights(model.state_dict(), folder)
        write_atomically(folder / CONFIG, json.dumps(settings, indent=2) + "\n")  # last: it marks a whole model
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot write {folder / WEIGHTS}: {error}") from error


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error
