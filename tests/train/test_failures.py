"""Whatever ends a run, its steps are saved, and a resumed run overwrites nothing."""

import errno
import io
import json
import os
import shutil
import signal
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.testing import assert_close

from tests.train.test_bad_steps import Regression, lines
from twinops.errors import RunError, UsageError
from twinops.parity import Gate, ParityFailure
from twinops.train import (
    CheckpointConfig,
    GuardConfig,
    LoggingConfig,
    LoopConfig,
    Trainer,
    ValidationConfig,
    run_recipe,
)
from twinops.train.checkpoint.resume import set_aside_after
from twinops.train.checkpoint.run_folder import RunFolder
from twinops.train.optim.optimizer import Optimizer
from twinops.train.reporting.display import Display
from twinops.train.reporting.metrics import _mute_tensorboards_thread

LOOP = LoopConfig(
    steps=6,
    batch_size=2,
    device="cpu",
    ops="reference",
    checkpoint=CheckpointConfig(every=0),
    validation=ValidationConfig(every=1),
    logging=LoggingConfig(tensorboard=False, every=1),
)
FULL = OSError(errno.ENOSPC, "No space left on device")


class Eventful(Regression):
    """Does `deed` whenever `method` is called for step 4."""

    def __init__(self, method=None, deed=None):
        super().__init__()
        self.method, self.deed, self.applied = method, deed, 0

    def happen(self, method, step):
        if (method, step) == (self.method, 4):
            self.deed()

    def batch(self, step, samples):
        self.happen("batch", step)
        return super().batch(step, samples)

    def loss(self, objective, tensors):
        self.happen("loss", self.applied + 1)
        return super().loss(objective, tensors)

    def after_update(self, step):
        self.happen("after_update", step)
        self.applied = step

    def validation_batches(self, samples, batch_size):
        self.happen("validation_batches", self.applied)
        return ()

    def previews(self, checked):
        self.happen("previews", self.applied)
        return ()


def run(folder, method=None, deed=None, *, resume=False, **changes):
    return run_recipe(replace(LOOP, **changes), lambda: Eventful(method, deed), folder, resume=resume)


def saved(folder):
    return [int(path.name[5:]) for path in sorted(folder.glob("checkpoints/step-*"))]


def steps(folder):
    return [row["step"] for row in lines(folder / "metrics.jsonl")]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("method", "error", "step"),
    [
        ("batch", OSError(errno.ESTALE, "Stale file handle"), 3),
        ("loss", MemoryError(), 3),
        ("loss", RuntimeError("DefaultCPUAllocator: can't allocate memory"), 3),
        ("validation_batches", ZeroDivisionError(), 4),
        ("previews", KeyError(), 4),
    ],
)
def test_an_error_saves_and_the_run_resumes_to_the_same_bits(tmp_path, capsys, method, error, step):
    with pytest.raises(type(error)):
        run(tmp_path / "run", method, Mock(side_effect=error))
    assert saved(tmp_path / "run") == [step] and f"saved step {step}. To go on" in capsys.readouterr().err
    run(tmp_path / "run", resume=True)
    run(tmp_path / "unbroken")
    assert steps(tmp_path / "run") == [1, 2, 3, 4, 5, 6]
    ours, theirs = map(load_file, tmp_path.glob("*/checkpoints/step-00000006/model.safetensors"))
    assert_close(ours, theirs, atol=0, rtol=0)


def test_half_an_update_is_not_saved(tmp_path, monkeypatch, capsys):
    fail = Mock(side_effect=MemoryError)
    with pytest.raises(MemoryError):
        run(tmp_path / "after", "after_update", fail)
    with pytest.raises(MemoryError):
        run(tmp_path / "within", "loss", lambda: monkeypatch.setattr(Optimizer, "update", fail))
    assert not saved(tmp_path / "after") and not saved(tmp_path / "within")
    assert capsys.readouterr().err.count("could not be saved") == 2


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("log", ["metrics.jsonl", "tensorboard", "Weights & Biases", "certificate.json"])
def test_a_log_that_cannot_be_written_is_named_after_saving(tmp_path, monkeypatch, log):
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock())
    _mute_tensorboards_thread.cache_clear()  # pytest 8.0 gives each test a new threading.excepthook
    fail, logger = Mock(side_effect=FULL), wandb.init.return_value

    def fill():
        if log == "metrics.jsonl":
            monkeypatch.setattr(os, "fsync", lambda file: os.fstat(file).st_ino == inode() and fail())
        elif log == "tensorboard":
            monkeypatch.setattr(RecordWriter, "write", fail)
        elif log == "certificate.json":
            monkeypatch.setattr(Gate, "write", fail)
            monkeypatch.setattr(Trainer, "validation_losses", lambda _: {"validation_loss": 1.0})
        else:
            logger.log = logger.finish = Mock(side_effect=BrokenPipeError)

    def inode():
        return (tmp_path / log).stat().st_ino

    logging = LoggingConfig(tensorboard=log == "tensorboard", wandb_project="demo")
    with pytest.raises(RunError, match=f"cannot write .*{log}: "):
        run(tmp_path, "loss", fill, logging=logging)
    assert saved(tmp_path) == steps(tmp_path)[-1:] and saved(tmp_path)[0] >= 4


def test_an_incident_that_cannot_be_logged_stops_the_run_before_its_step(tmp_path):
    def spoil(loss, x):
        (tmp_path / "incidents.jsonl").mkdir(exist_ok=True)
        return loss

    with pytest.raises(RunError, match=r"cannot write .*incidents\.jsonl"):
        run_recipe(replace(LOOP, steps=9), lambda: Regression(torch.inf, spoil), tmp_path)
    assert saved(tmp_path) == [7]


class Output(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal

    def fail(self, number):
        self.write = Mock(side_effect=OSError(number, os.strerror(number)))


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EIO])
def test_output_that_cannot_be_written_stops_the_run_after_saving(tmp_path, monkeypatch, number):
    monkeypatch.setattr(sys, "stdout", output := Output(is_terminal=False))
    with pytest.raises(RunError, match=f"cannot write to standard output: {os.strerror(number)}"):
        run(tmp_path, "loss", lambda: output.fail(number))
    assert saved(tmp_path) == [4]


@pytest.mark.parametrize(("number", "is_terminal"), [(errno.EPIPE, False), (errno.EIO, True)])
def test_a_run_goes_on_when_nobody_reads_it(tmp_path, monkeypatch, number, is_terminal):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", output := Output(is_terminal))
    assert run(tmp_path, "loss", lambda: output.fail(number)).steps_done == 6 and output.write.called


def test_what_is_printed_cannot_control_the_terminal(capsys):
    Display().say("a\x1b[2J\u202e\udcff")
    assert capsys.readouterr().out == "a\\x1b[2J\\u202e\\udcff\n"


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"])
@pytest.mark.parametrize(("before", "step"), [(signal.SIG_DFL, 4), (signal.SIG_IGN, 6)])
def test_a_signal_saves_and_stops_unless_it_was_ignored(tmp_path, name, before, step):
    usual = signal.signal(number := signal.Signals[name], before)
    try:
        outcome = run(tmp_path, "loss", lambda: signal.raise_signal(number))
    finally:
        assert signal.signal(number, usual) is before
    assert saved(tmp_path) == [step] and outcome.stopped_by == (number if step == 4 else None)


def test_a_system_without_these_signals(tmp_path, monkeypatch):
    for name in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"):
        monkeypatch.delattr(signal, name)
    assert run(tmp_path).steps_done == 6


@pytest.mark.parametrize("gone", ["checkpoints", "checkpoints/*", "checkpoints metrics.jsonl", "run.json", "[cmr]*"])
@pytest.mark.parametrize("resume", [False, True])
def test_a_run_that_has_lost_its_files_is_refused_and_left_as_it_is(tmp_path, gone, resume):
    run(tmp_path, checkpoint=CheckpointConfig(every=0, snapshot_every=3))
    for path in [path for pattern in gone.split() for path in tmp_path.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    before = contents(tmp_path)
    with pytest.raises(UsageError, match=r"no checkpoint .* --model .*step-00000006|no run\.json|already holds a run"):
        run(tmp_path, resume=resume, steps=8)
    assert contents(tmp_path) | {Path(".lock"): b""} == before | {Path(".lock"): b""}


def test_going_back_to_an_older_checkpoint_keeps_what_came_after_it(tmp_path, capsys):
    saving = CheckpointConfig(every=3, snapshot_every=2)
    run(tmp_path, checkpoint=saving)
    shutil.rmtree(tmp_path / "checkpoints/step-00000006")
    (tmp_path / "clips").mkdir()
    for step in (3, 6):
        (tmp_path / f"clips/step-{step:08d}-0.mp4").write_text("a clip")
    before, rows = contents(tmp_path), lines(tmp_path / "metrics.jsonl")
    run(tmp_path, resume=True, steps=8, checkpoint=saving)
    aside = tmp_path / "superseded/1"
    assert f"metrics and clips and snapshots from after step 3 to {aside}" in capsys.readouterr().out
    assert lines(aside / "metrics.jsonl") == rows[3:] and steps(tmp_path) == list(range(1, 9))
    later = {path: data for path, data in before.items() if "step-00000004" in str(path) or "06" in str(path)}
    assert len(later) == 5 and later.items() < contents(aside).items()
    assert (tmp_path / "clips/step-00000003-0.mp4").exists() and (tmp_path / "snapshots/step-00000002").exists()


@given(st.integers(0, 9), st.integers(0, 9), st.sampled_from([b"", b'{"step": 10, "lo', b"\0\0\0\n"]))
def test_each_whole_row_is_either_kept_or_set_aside(count, step, tail):
    rows = [json.dumps({"step": number + 1}).encode() + b"\n" for number in range(count)]
    with tempfile.TemporaryDirectory() as name:
        (folder := RunFolder(Path(name))).metrics.write_bytes(b"".join(rows) + tail)
        assert bool(set_aside_after(folder, step)) == (count > step)
        assert folder.metrics.read_bytes() == b"".join(rows[:step])
        assert b"".join(contents(folder.superseded).values()) == b"".join(rows[step:])


@pytest.mark.parametrize("refusing", ["admit", "step"])
def test_a_resume_that_is_refused_changes_nothing(tmp_path, monkeypatch, refusing):
    run(tmp_path, checkpoint=CheckpointConfig(every=3))
    shutil.rmtree(tmp_path / "checkpoints/step-00000006")
    before, changes = contents(tmp_path), {"steps": 9, "guard": GuardConfig(policy="stop")}
    with monkeypatch.context() as patch, pytest.raises(ParityFailure):
        patch.setattr(Trainer, refusing, Mock(side_effect=ParityFailure("it failed")))
        run(tmp_path, resume=True, **changes)
    assert contents(tmp_path) == before
    run(tmp_path, resume=True, **changes)
    assert RunFolder(tmp_path).read_record().config["guard"]["policy"] == "stop"


def test_a_bad_step_whose_investigation_fails_is_taken_again(tmp_path, monkeypatch):
    monkeypatch.setattr("twinops.train.step.bad_steps.investigate", Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        run_recipe(replace(LOOP, steps=9), lambda: Regression(odd=torch.inf), tmp_path)
    assert saved(tmp_path) == [7]
