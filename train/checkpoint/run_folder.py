"""The folder of one run: its files, its lock, and the record that `--resume` is held to."""

import itertools
import shlex
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from twinops.errors import UsageError
from twinops.files import LOCK, flush_to_disk, holding, write_atomically, writing
from twinops.train.checkpoint.checkpoints import MANIFEST, Checkpoint, list_checkpoints
from twinops.train.checkpoint.storage import FORMAT_VERSION, RUN_RECORD, read_record, write_record
from twinops.train.parallel.ranks import ALONE, Ranks
from twinops.train.settings import to_toml

_FIRST_CLIPS = "step-00000000-*.mp4"  # from before the first step


@dataclass(frozen=True)
class RunRecord:
    run_id: str
    data_fingerprint: str
    config: dict[str, Any]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / RUN_RECORD
        self.config = path / "config.toml"
        self.certificate = path / "certificate.json"
        self.metrics = path / "metrics.jsonl"
        self.checkpoints = path / "checkpoints"
        self.snapshots = path / "snapshots"
        self.clips = path / "clips"
        self.incidents = path / "incidents.jsonl"
        self.captures = path / "captures"
        self.tensorboard = path / "tensorboard"
        self.superseded = path / "superseded"

    def has_steps(self) -> bool:
        """Return whether there is work to lose. A start that failed before its first step leaves the folder free."""
        files = (path for folder in (self.checkpoints, self.snapshots, self.clips) for path in folder.glob("step-*"))
        has_files = not all(path.match(_FIRST_CLIPS) for path in files)
        return has_files or (self.metrics.is_file() and self.metrics.stat().st_size > 0)

    def remove_first_clips(self) -> None:
        """Remove the clips of a start that failed before its first step, whose model or prompts may have differed."""
        with writing(self.clips):
            for path in self.clips.glob(_FIRST_CLIPS):
                path.unlink()

    def require_no_foreign_files(self) -> None:
        if self.record.exists():
            return
        for path in (self.config, self.certificate, self.metrics, self.checkpoints, self.tensorboard, self.incidents):
            if path.exists():
                raise UsageError(f"{self.path} holds {path.name} but no {self.record.name}: {self.way_to_start_anew()}")
        if self.has_steps() or any(self.clips.glob(_FIRST_CLIPS)):
            raise UsageError(
                f"{self.path} holds snapshots or clips but no {self.record.name}: {self.way_to_start_anew()}"
            )

    def way_to_start_anew(self) -> str:
        """Return how to go on where this folder cannot be resumed, from its latest weights if it has any."""
        saved = list_checkpoints(self.checkpoints) or list_checkpoints(self.snapshots)
        return "choose another --out" + (f" for a new run, with --model {shlex.quote(str(saved[-1]))}" if saved else "")

    def read_record(self) -> RunRecord | None:
        if not self.record.is_file():
            return None
        return RunRecord(**read_record(self.record, {"run_id": str, "data_fingerprint": str, "config": dict}))

    def write_record(self, record: RunRecord) -> None:
        header = "# The settings of this run. `twinops train` takes this file as input.\n"
        with writing(self.record):
            write_record(self.record, asdict(record))
        with writing(self.config):
            write_atomically(self.config, header + to_toml({"format_version": FORMAT_VERSION, **record.config}))
            flush_to_disk(self.path)

    def latest_checkpoint(self, *, optimizers: bool = True, ranks: Ranks = ALONE) -> Checkpoint | None:
        folders = list_checkpoints(self.checkpoints)
        if not folders:
            return None
        try:
            latest = Checkpoint.open(folders[-1], optimizers=optimizers, ranks=ranks)
            if latest.step != int(latest.folder.name.removeprefix("step-")):
                raise UsageError(f"{latest.folder} is damaged or was renamed: its {MANIFEST} has step {latest.step}")
            return latest
        except UsageError as error:
            if len(folders) == 1:
                raise
            raise UsageError(f"{error} (or move {folders[-1].name} away to go back to {folders[-2].name})") from error


@contextmanager
def claim(out: Path | None, ranks: Ranks = ALONE) -> Iterator[RunFolder]:
    """Lock `out`, or a new folder under runs/, on rank 0 for all ranks. If no run is recorded, nothing is left."""
    with ExitStack() as held:

        def hold() -> Path:
            path = out or held.enter_context(_fresh_folder(Path("runs")))
            held.enter_context(holding(path, RunFolder(path).record.name))
            return path

        path = ranks.on_main(hold)
        ranks.require_shared(path / LOCK)
        yield RunFolder(path)


@contextmanager
def _fresh_folder(parent: Path) -> Iterator[Path]:
    """Yield a new folder named by the time, and remove it again if it stays empty."""
    stamp, made = time.strftime("%Y%m%d-%H%M%S"), [parent] * (not parent.exists())
    for number in itertools.count(1):
        try:
            (folder := parent / (stamp + f"-{number}" * (number > 1))).mkdir(parents=True)
            break
        except OSError as error:
            if not folder.exists():
                raise UsageError(f"cannot use {parent} as the output folder: {error.strerror}") from error
    try:
        yield folder
    finally:
        with suppress(OSError):
            for empty in (folder, *made):
                empty.rmdir()
