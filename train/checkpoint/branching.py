"""Find the checkpoint that a branch starts from."""

from pathlib import Path

from twinops.errors import UsageError
from twinops.train.checkpoint.checkpoints import MANIFEST, Checkpoint, list_checkpoints
from twinops.train.checkpoint.run_folder import RunFolder
from twinops.train.parallel.ranks import ALONE, Ranks


def open_branch_point(path: Path, ranks: Ranks | None = ALONE) -> Checkpoint:
    """Open a checkpoint, or a run's latest. With no `ranks`, its files are not checked."""
    folder = _folder_of(path.absolute())
    checkpoint = Checkpoint.read(folder) if ranks is None else Checkpoint.open(folder, ranks=ranks)
    if not any(name.startswith("optimizer-") for name in checkpoint.files):
        raise UsageError(
            f"{path} is a snapshot, with no optimizer state: branch from a checkpoint, "
            "or start a new run from these weights with --model"
        )
    return checkpoint


def _folder_of(path: Path) -> Path:
    if (path / MANIFEST).is_file():
        return path
    if RunFolder(path).record.is_file():
        if folders := list_checkpoints(RunFolder(path).checkpoints):
            return folders[-1]
        raise UsageError(f"the run in {path} has no checkpoint to branch from")
    if path.exists():
        raise UsageError(
            f"--branch-from takes a checkpoint or a run, and {path} is neither. For weights alone, use --model"
        )
    kept = ", ".join(one.name for one in list_checkpoints(path.parent))
    hint = f": its run has {kept}. checkpoint.keep_every keeps others" if kept else ""
    raise UsageError(f"{path}, the checkpoint to branch from, does not exist{hint}")
