"""Open what a run has trained. A checkpoint holds its model's config and tokenizer, and needs nothing else."""

from pathlib import Path

from twinops.errors import UsageError
from twinops.models.folders import load_language_model
from twinops.models.language import LanguageModel
from twinops.ops import Ops
from twinops.train.checkpoint.checkpoints import MANIFEST, Checkpoint, list_checkpoints
from twinops.train.checkpoint.run_folder import RunFolder
from twinops.train.language.data import Tokenizer, load_tokenizer
from twinops.train.language.exporting import with_token_ids

__all__ = ["is_run_or_checkpoint", "load_trained"]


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
