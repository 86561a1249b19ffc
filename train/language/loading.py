"""Open what a run has trained, or starts from. A checkpoint holds its config and tokenizer, and needs nothing else."""

from dataclasses import replace
from pathlib import Path

from twinops import launcher
from twinops.errors import UsageError
from twinops.models.folders import _VERSION_KEY, load_language_model, read_config_file
from twinops.models.language import LanguageModel
from twinops.models.weights import CONFIG, read_json_object
from twinops.ops import Ops
from twinops.terminal import say
from twinops.train.checkpoint.checkpoints import MANIFEST, Checkpoint, list_checkpoints
from twinops.train.checkpoint.run_folder import RunFolder
from twinops.train.config import TrainConfig
from twinops.train.language.data import Tokenizer, load_tokenizer
from twinops.train.language.data.tokenizer import TOKENIZER
from twinops.train.language.exporting import with_token_ids

__all__ = ["is_run_or_checkpoint", "load_trained"]

_NO_WEIGHTS = ".json", ".txt", ".md", ".jinja", ".model", ".py", ".toml", ".yaml", ".yml"


def is_run_or_checkpoint(path: str | Path) -> bool:
    """Return whether `path` is the folder of a run, or of one of its checkpoints."""
    return RunFolder(Path(path)).record.is_file() or (Path(path) / MANIFEST).is_file()


def load_trained(path: str | Path, ops: Ops | None = None) -> tuple[LanguageModel, Tokenizer]:
    """Return the model and tokenizer of a checkpoint or a run: on the CPU, by default on the reference ops."""
    if not is_run_or_checkpoint(path):
        raise UsageError(f"{path} is neither a run nor a checkpoint")
    folder = model_folder(Path(path))
    model, tokenizer = load_language_model(folder, ops), load_tokenizer(folder)
    model.config = with_token_ids(model.config, tokenizer)  # the first release stored fla's defaults
    return model, tokenizer


def model_folder(path: Path) -> Path:
    """Return the verified folder of a checkpoint, or of a run's latest one. Return any other path as it is."""
    if (path / MANIFEST).is_file():
        return Checkpoint.open(path, optimizers=False).folder
    if not is_run_or_checkpoint(path):
        return path
    run = RunFolder(path)
    if (checkpoint := run.latest_checkpoint(optimizers=False)) is None:
        snapshot = "".join(f": give its snapshot, {one}" for one in list_checkpoints(run.snapshots)[-1:])
        raise UsageError(f"the run in {path} has no checkpoint{snapshot or ' yet'}")
    return checkpoint.folder


def with_new_model(config: TrainConfig) -> TrainConfig:
    """Return `config`, or if it starts from a config.json with no weights, one that builds that model anew."""
    if config.start_from is None or (path := _config_alone(Path(config.start_from))) is None:
        return config
    model, tokenizer = read_config_file(path), config.data.tokenizer
    if tokenizer is None and path.name == CONFIG and path.with_name(TOKENIZER).is_file():
        tokenizer = str(path.parent.absolute())
    if not launcher.rank():
        unused = ", and not those beside it" * (path.name == CONFIG and _config_alone(path.parent) is None)
        say(f"a new model of the sizes in {path}, with random weights{unused}")
    return replace(config, start_from=None, model=model, data=replace(config.data, tokenizer=tokenizer))


def _config_alone(path: Path) -> Path | None:
    """Return a JSON file itself, or the config.json of a folder that shows no sign of weights, even lost ones."""
    if path.is_file():
        return path if path.suffix.lower() == ".json" else None
    if not (path / CONFIG).is_file() or (path / MANIFEST).exists():
        return None
    names = [one.name.lower() for one in path.iterdir() if not one.name.startswith((".", "LICENSE"))]
    if any(not name.endswith(_NO_WEIGHTS) or name.endswith(".index.json") for name in names):
        return None
    settings = read_json_object(path / CONFIG)
    return None if _VERSION_KEY in settings or "model_type" not in settings else path / CONFIG
