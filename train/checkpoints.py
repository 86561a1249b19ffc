"""Checkpoints: folders of safetensors and JSON that appear whole or not at all."""

import re
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from twinops.errors import RunError, UsageError
from twinops.train.recipe import Weights
from twinops.train.storage import flush_to_disk, read_record, write_record
from twinops.train.trainer import Trainer

MANIFEST = "checkpoint.json"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    skipped_in_a_row: int
    files: dict[str, int]  # the CRC-32 of each
    recent_norms: dict[str, list[float]]

    @classmethod
    def open(cls, folder: Path, *, optimizers: bool = True) -> "Checkpoint":
        """Read the manifest and check the files against it. Without `optimizers`, their files may be absent."""
        kinds = {"step": int, "skipped_in_a_row": int, "files": dict, "recent_norms": dict}
        checkpoint = cls(folder, **read_record(folder / MANIFEST, kinds, {"recent_norms": {}}))
        norms = checkpoint.recent_norms.values()
        if not all(isinstance(one, list) and all(isinstance(norm, int | float) for norm in one) for one in norms):
            raise UsageError(f"{folder / MANIFEST} is damaged: it has no valid 'recent_norms'")
        for name, checksum in checkpoint.files.items():
            if name.startswith("optimizer-") and not optimizers:
                continue
            if not (folder / name).is_file():
                raise UsageError(f"{folder} is damaged: {name} is missing")
            if _checksum(folder / name) != checksum:
                raise UsageError(f"{folder} is damaged: {name} does not match its checksum")
        return checkpoint

    def load_weights(self, name: str, module: Weights) -> None:
        stored, wanted = self._tensors(f"{name}.safetensors"), _weights(module)
        for key in sorted(stored.keys() | wanted.keys()):
            found, needed = _describe(stored.get(key)), _describe(wanted.get(key))
            # Frozen tensors are bf16 on a GPU and fp32 on a CPU, and a run may move between them.
            if found != needed and (isinstance(module, nn.Module) or found.split()[1:] != needed.split()[1:]):
                raise UsageError(f"{self.folder} does not fit the model: {key} is {found} there, and {needed} here")
        for key, tensor in wanted.items():
            tensor.copy_(stored[key])

    def restore(self, trainer: Trainer) -> None:
        for name, module in trainer.parts.saved.items():
            self.load_weights(name, module)
        for optimizer in trainer.optimizers:
            optimizer.load_state(self._tensors(f"optimizer-{optimizer.objective.name}.safetensors"))
        trainer.steps_done, trainer.skipped_in_a_row = self.step, self.skipped_in_a_row
        trainer.spikes.recent = dict(self.recent_norms)

    def _tensors(self, name: str) -> dict[str, Tensor]:
        if name not in self.files:
            raise UsageError(f"{self.folder} holds no {name}")
        return load_file(self.folder / name)


def list_checkpoints(parent: Path) -> list[Path]:
    """Oldest first."""
    folders = [path for path in parent.glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name)]
    return sorted(folders, key=lambda path: int(path.name.removeprefix("step-")))


def save_snapshot(trainer: Trainer, parent: Path) -> Path:
    """A checkpoint without what only training needs. None is ever dropped."""
    return _save(trainer, parent, weights_only=True)


def _save(trainer: Trainer, parent: Path, *, weights_only: bool) -> Path:
    folder = parent / f"step-{trainer.steps_done:08d}"
    partial = _hidden(folder)
    try:
        partial.mkdir(parents=True)
        _write(trainer, partial, weights_only)
        if weights_only and folder.exists():  # from before a kill, after which the step was taken again
            shutil.rmtree(folder)
        partial.rename(folder)
        flush_to_disk(parent)
        flush_to_disk(parent.parent)
    except (OSError, SafetensorError) as error:
        raise RunError(f"could not write {folder}: {error}; earlier checkpoints are whole") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return folder


def save_checkpoint(trainer: Trainer, parent: Path) -> Path:
    """Write the trainer's state under `parent`, and only then drop the checkpoints that are no longer kept."""
    folder = _save(trainer, parent, weights_only=False)
    for old in list_checkpoints(parent)[: -trainer.config.checkpoint.keep]:
        old.rename(_hidden(old))  # a kill during the deletion must not leave half a checkpoint in sight
    remove_partial_checkpoints(parent)
    return folder


def remove_partial_checkpoints(parent: Path) -> None:
    for partial in parent.glob(".step-*.partial"):
        if partial.is_symlink():
            partial.unlink()
        else:
            shutil.rmtree(partial)


def _hidden(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


def _write(trainer: Trainer, folder: Path, weights_only: bool) -> None:
    left_out = trainer.parts.training_only if weights_only else ()
    groups = {name: _weights(module) for name, module in trainer.parts.saved.items() if name not in left_out}
    if not weights_only:
        groups |= {f"optimizer-{optimizer.objective.name}": optimizer.state() for optimizer in trainer.optimizers}
    for name, tensors in groups.items():
        on_host = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
        save_file(on_host, folder / f"{name}.safetensors", metadata={"format": "pt"})
    trainer.recipe.save_extras(folder)
    files = {}
    for path in sorted(folder.rglob("*")):
        flush_to_disk(path)
        if path.is_file():
            files[path.relative_to(folder).as_posix()] = _checksum(path)
    state = {"step": trainer.steps_done, "skipped_in_a_row": trainer.skipped_in_a_row, "files": files}
    write_record(folder / MANIFEST, state | {"recent_norms": trainer.spikes.recent})
    flush_to_disk(folder)


def _weights(module: Weights) -> dict[str, Tensor]:
    """The state dict, with a tied weight under its first name only."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in (module.state_dict(keep_vars=True) if isinstance(module, nn.Module) else module).items():
        first.setdefault(id(tensor), (name, tensor))
    return {name: tensor.detach() for name, tensor in first.values()}


def _describe(tensor: Tensor | None) -> str:
    return "absent" if tensor is None else f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while piece := file.read(2**22):
            checksum = zlib.crc32(piece, checksum)
    return checksum
