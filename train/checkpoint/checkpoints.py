"""Checkpoints: folders of safetensors and JSON that appear whole or not at all.

A set of tensors is NAME.safetensors where rank 0 holds all of it, and otherwise a folder NAME of each rank's shards.
"""

import re
import shutil
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from twinops.errors import RunError, UsageError
from twinops.files import flush_to_disk, usual_mode, writing
from twinops.models.weights import StoredTensor, open_tensors, prefix_errors
from twinops.train.checkpoint.storage import FORMAT_VERSION, RUN_RECORD, read_record, write_record
from twinops.train.config import CheckpointConfig
from twinops.train.parallel.ranks import ALONE, Ranks
from twinops.train.parallel.shards import box_of, count_shards, local, on_host, save_shards
from twinops.train.recipe import Progress, Weights
from twinops.train.settings import to_table
from twinops.train.trainer import Trainer

PROGRESS = "progress.json"  # the settings that it was trained under, and its place in the data
MANIFEST = "checkpoint.json"
SHARDED_VERSION = 2  # of a checkpoint with any folder of shards

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    skipped_in_a_row: int
    files: dict[str, int]  # the CRC-32 of each
    recent_norms: dict[str, list[float]]

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint":
        """Read the manifest alone."""
        kinds = {"step": int, "skipped_in_a_row": int, "files": dict, "recent_norms": dict}
        checkpoint = cls(folder, **read_record(folder / MANIFEST, kinds, {"recent_norms": {}}, SHARDED_VERSION))
        norms = checkpoint.recent_norms.values()
        if not all(isinstance(one, list) and all(isinstance(norm, int | float) for norm in one) for one in norms):
            raise UsageError(f"{folder / MANIFEST} is damaged: it has no valid 'recent_norms'")
        return checkpoint

    @classmethod
    def open(cls, folder: Path, *, optimizers: bool = True, ranks: Ranks = ALONE) -> "Checkpoint":
        """Read the manifest and check the files against it. Without `optimizers`, their files may be absent.

        Each of the `ranks` checks its share of the files.
        """
        checkpoint = cls.read(folder)
        for name in list(checkpoint.files)[ranks.rank :: ranks.size]:
            if optimizers or not name.startswith("optimizer-"):
                checkpoint._check(name)
        return checkpoint

    def _check(self, name: str) -> None:
        if not (self.folder / name).is_file():
            raise UsageError(f"{self.folder} is damaged: {name} is missing")
        if _checksum(self.folder / name) != self.files[name]:
            raise UsageError(f"{self.folder} is damaged: {name} does not match its checksum")

    @property
    def progress(self) -> Progress:
        if PROGRESS not in self.files:
            return _progress_from_run(self.folder, self.step, self.folder.absolute().parent.parent / RUN_RECORD)
        self._check(PROGRESS)
        kinds = {"samples": int, "data_fingerprint": str, "place": dict, "config": dict}
        return Progress(self.folder, self.step, **read_record(self.folder / PROGRESS, kinds))

    def load_weights(self, name: str, module: Weights) -> None:
        stored, wanted = self._tensors(name), _weights(module)
        for key in sorted(stored.keys() | wanted.keys()):
            found, needed = _describe(stored.get(key)), _describe(wanted.get(key))
            # Frozen tensors are bf16 on a GPU and fp32 on a CPU, and a run may move between them.
            if found != needed and (isinstance(module, nn.Module) or found.split()[1:] != needed.split()[1:]):
                raise UsageError(f"{self.folder} does not fit the model: {key} is {found} there, and {needed} here")
        for key, tensor in wanted.items():
            local(tensor).copy_(stored[key].read(box_of(tensor)))

    def restore(self, trainer: Trainer) -> None:
        for name, module in trainer.parts.saved.items():
            self.load_weights(name, module)
        for optimizer in trainer.optimizers:
            state = self._tensors(f"optimizer-{optimizer.objective.name}")
            with prefix_errors(self.folder):
                optimizer.load_state(state)
        trainer.steps_done, trainer.skipped_in_a_row = self.step, self.skipped_in_a_row
        trainer.spikes.recent = dict(self.recent_norms)
        trainer._batches.go_on_after(self.step, self.progress.samples)

    def _tensors(self, name: str) -> dict[str, StoredTensor]:
        if not any(file == f"{name}.safetensors" or file.startswith(f"{name}/") for file in self.files):
            raise UsageError(f"{self.folder} holds no {name}.safetensors")
        return open_tensors(self.folder, name)


def list_checkpoints(parent: Path) -> list[Path]:
    """Return the checkpoint folders under `parent`, oldest first."""
    folders = [path for path in parent.glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name)]
    return sorted(folders, key=_step_of)


def _step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def folder_of_step(parent: Path, step: int) -> Path:
    return parent / f"step-{step:08d}"


def save_snapshot(trainer: Trainer, parent: Path) -> Path:
    """Write a checkpoint without what only training needs. Snapshots are never dropped."""
    return _save(trainer, parent, trainer.ranks, weights_only=True)


def _save(trainer: Trainer, parent: Path, ranks: Ranks, *, weights_only: bool) -> Path:
    """Write a checkpoint, on all ranks. Rank 0 renames the hidden folder once every rank's files are on disk."""
    folder = folder_of_step(parent, trainer.steps_done)
    partial = _hidden(folder)
    trainer.settle()
    with _writing(folder, ranks):
        if ranks.is_main:
            partial.mkdir(parents=True)
    try:
        expected = _write_tensors(trainer, ranks, partial, folder, weights_only)
        with _writing(folder, ranks):
            if ranks.is_main:
                trainer.recipe.save_extras(partial)
                if not weights_only:
                    _write_progress(trainer, partial)
        # Each rank reads back and flushes a share, since a large model's files take minutes.
        paths = ranks.broadcast(0, sorted(partial.rglob("*")) if ranks.is_main else [])
        with _writing(folder, ranks):
            checksums = _flush_and_checksum(paths[ranks.rank :: ranks.size], partial)
        files = dict(sorted(item for own in ranks.gather(checksums) for item in own.items()))
        with _writing(folder, ranks):
            if ranks.is_main:
                _write_manifest(trainer, partial, files, expected)
                partial.rename(folder)
                flush_to_disk(parent)
                flush_to_disk(parent.parent)
    finally:
        if ranks.is_main:
            shutil.rmtree(partial, ignore_errors=True)
    return folder


@contextmanager
def _writing(folder: Path, ranks: Ranks) -> Iterator[None]:
    with ranks.together(patient=True):
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise RunError(f"could not write {folder}: {error}; earlier checkpoints are whole") from error


def save_checkpoint(trainer: Trainer, parent: Path, ranks: Ranks | None = None) -> Path:
    """Write the trainer's state under `parent`, and only then drop the checkpoints that are no longer kept.

    `ranks` are those that take part, by default the trainer's. Between them they must hold all of the state.
    """
    ranks = ranks or trainer.ranks
    folder = _save(trainer, parent, ranks, weights_only=False)
    ranks.on_main(lambda: _drop_old(parent, trainer.config.checkpoint))
    return folder


def _drop_old(parent: Path, config: CheckpointConfig) -> None:
    with writing(parent):
        for old in list_checkpoints(parent)[: -config.keep]:
            if config.keep_every and _step_of(old) % config.keep_every == 0:
                continue
            old.rename(_hidden(old))  # a kill during the deletion must not leave half a checkpoint under its name
        remove_partial_checkpoints(parent)


def remove_partial_checkpoints(parent: Path) -> None:
    for partial in parent.glob(".step-*.partial"):
        if partial.is_symlink():
            partial.unlink()
        else:
            shutil.rmtree(partial)


def _hidden(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


def _write_tensors(
    trainer: Trainer, ranks: Ranks, partial: Path, folder: Path, weights_only: bool
) -> dict[str, Shapes]:
    """Write weights and optimizer state. Return the full shapes that each folder of shards should add up to."""
    left_out = trainer.parts.training_only if weights_only else ()
    groups = {name: _weights(module) for name, module in trainer.parts.saved.items() if name not in left_out}
    if not weights_only:
        groups |= {f"optimizer-{optimizer.objective.name}": optimizer.state() for optimizer in trainer.optimizers}
    expected = {}
    for name, tensors in groups.items():
        shapes = {key: shape for own in ranks.all_gather(_shapes(tensors)) for key, shape in own.items()}
        is_whole = ranks.broadcast(
            0, shapes.keys() == tensors.keys() and all(count_shards(x) == 1 for x in tensors.values())
        )
        with _writing(folder, ranks):
            if not is_whole:
                save_shards(tensors, partial / name, ranks)
                expected[name] = shapes
            elif ranks.is_main:
                path = partial / f"{name}.safetensors"
                with usual_mode(path):
                    save_file({key: on_host(x) for key, x in tensors.items()}, path, metadata={"format": "pt"})
    return expected


def _shapes(tensors: Mapping[str, Tensor] | Mapping[str, StoredTensor]) -> Shapes:
    return {key: tuple(x.shape) for key, x in tensors.items()}


def _flush_and_checksum(paths: list[Path], folder: Path) -> dict[str, int]:
    """Flush `paths` to disk, and return each file's checksum."""
    for path in paths:
        flush_to_disk(path)
    return {path.relative_to(folder).as_posix(): _checksum(path) for path in paths if path.is_file()}


def _write_manifest(trainer: Trainer, folder: Path, files: dict[str, int], sharded: Mapping[str, Shapes]) -> None:
    for name, shapes in sharded.items():
        if _shapes(open_tensors(folder, name)) != shapes:
            raise OSError(f"rank 0 does not see all the shards of {name}")
    state = {"format_version": SHARDED_VERSION if sharded else FORMAT_VERSION, "step": trainer.steps_done}
    rest = {"skipped_in_a_row": trainer.skipped_in_a_row, "files": files, "recent_norms": trainer.spikes.recent}
    write_record(folder / MANIFEST, state | rest)
    flush_to_disk(folder)


def _write_progress(trainer: Trainer, folder: Path) -> None:
    record = {
        "samples": trainer._batches.first_sample(trainer.steps_done + 1),
        "data_fingerprint": trainer.recipe.fingerprint,
        "place": trainer.recipe._place,
        "config": to_table(trainer.config),
    }
    write_record(folder / PROGRESS, record)


def _progress_from_run(folder: Path, step: int, record: Path) -> Progress:
    """Return the progress of a checkpoint that has no such file, from its run's `record`."""
    if not record.is_file():
        raise UsageError(
            f"{folder} is from an earlier release, which kept the settings in the run's {record.name} alone: "
            "put the checkpoint back into the checkpoints/ of its run"
        )
    stored = read_record(record, {"data_fingerprint": str, "config": dict})
    if type(batch_size := stored["config"].get("batch_size")) is not int:
        raise UsageError(f"{record} is damaged: it has no valid 'batch_size'")
    return Progress(folder, step, samples=step * batch_size, place={}, **stored)


def _weights(module: Weights) -> dict[str, Tensor]:
    """Return the state dict, with a tied weight under its first name only."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in (module.state_dict(keep_vars=True) if isinstance(module, nn.Module) else module).items():
        first.setdefault(id(tensor), (name, tensor))
    return {name: tensor.detach() for name, tensor in first.values()}


def _describe(tensor: Tensor | StoredTensor | None) -> str:
    return "absent" if tensor is None else f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum
