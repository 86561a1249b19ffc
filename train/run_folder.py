"""The folder of one run: its files, its lock, and the record that `--resume` is held to."""

import itertools
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from twinops.errors import UsageError
from twinops.files import write_atomically
from twinops.train.checkpoints import Checkpoint, list_checkpoints
from twinops.train.parallel.ranks import ALONE, Ranks
from twinops.train.settings import to_toml
from twinops.train.storage import FORMAT_VERSION, flush_to_disk, read_record, write_record


@dataclass(frozen=True)
class RunRecord:
    run_id: str
    data_fingerprint: str
    config: dict[str, Any]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "run.json"
        self.config = path / "config.toml"
        self.certificate = path / "certificate.json"
        self.metrics = path / "metrics.jsonl"
        self.checkpoints = path / "checkpoints"
        self.snapshots = path / "snapshots"
        self.clips = path / "clips"
        self.incidents = path / "incidents.jsonl"
        self.captures = path / "captures"
        self.tensorboard = path / "tensorboard"

    def has_steps(self) -> bool:
        """Whether there is work to lose. A start that failed before its first step leaves the folder free."""
        return bool(list_checkpoints(self.checkpoints)) or (self.metrics.is_file() and self.metrics.stat().st_size > 0)

    def require_no_foreign_files(self) -> None:
        if self.record.exists():
            return
        for path in (self.config, self.certificate, self.metrics, self.checkpoints, self.tensorboard, self.incidents):
            if path.exists():
                raise UsageError(f"{self.path} holds {path.name} but no {self.record.name}: choose another --out")

    def read_record(self) -> RunRecord | None:
        if not self.record.is_file():
            return None
        return RunRecord(**read_record(self.record, {"run_id": str, "data_fingerprint": str, "config": dict}))

    def write_record(self, record: RunRecord) -> None:
        write_record(self.record, asdict(record))
        header = "# The settings of this run. `twinops train` takes this file as input.\n"
        write_atomically(self.config, header + to_toml({"format_version": FORMAT_VERSION, **record.config}))
        flush_to_disk(self.path)

    def latest_checkpoint(self, *, optimizers: bool = True, ranks: Ranks = ALONE) -> Checkpoint | None:
        folders = list_checkpoints(self.checkpoints)
        if not folders:
            return None
        try:
            return Checkpoint.open(folders[-1], optimizers=optimizers, ranks=ranks)
        except UsageError as error:
            earlier = folders[-2].name if len(folders) > 1 else "the start"
            raise UsageError(f"{error} (or move {folders[-1].name} away to go back to {earlier})") from error


@contextmanager
def claim(out: Path | None, ranks: Ranks = ALONE) -> Iterator[RunFolder]:
    """Rank 0 holds the folder for all ranks."""
    with ExitStack() as held:
        path = ranks.on_lead(lambda: held.enter_context(_claim(out)).path)
        ranks.require_shared(path / ".lock")
        yield RunFolder(path)


@contextmanager
def _claim(out: Path | None) -> Iterator[RunFolder]:
    """Hold `out`, or a fresh folder under runs/, against other processes. If no run is recorded, nothing is left."""
    wanted = out or Path("runs")
    try:
        created = list(itertools.takewhile(lambda path: not path.exists(), [wanted, *wanted.parents]))
        wanted.mkdir(parents=True, exist_ok=True)
        if out is None:
            out = _fresh_folder(wanted)
            created.insert(0, out)
        lock = FileLock(out / ".lock")  # the system releases it when the process dies, however it dies
        lock.acquire(timeout=0)
    except Timeout as error:
        raise UsageError(f"{out} is in use by another twinops process") from error
    except OSError as error:
        raise UsageError(f"cannot use {wanted} as the output folder: {error.strerror}") from error
    run = RunFolder(out)
    try:
        yield run
    finally:
        if not run.record.exists():
            Path(lock.lock_file).unlink(missing_ok=True)
            for folder in created:
                with suppress(OSError):  # somebody else has put something in it
                    folder.rmdir()
        lock.release()


def _fresh_folder(parent: Path) -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    folder, number = parent / stamp, 1
    while True:
        try:
            folder.mkdir()
        except FileExistsError:
            number += 1
            folder = parent / f"{stamp}-{number}"
        else:
            return folder
