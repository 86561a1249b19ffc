import json
import os
import signal
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from twinops.errors import RunError, UsageError
from twinops.train import LanguageModelRecipe, host_memory, train
from twinops.train.checkpoint import checkpoints

# Runs the command, and sends itself a signal just before the n-th call of a function.
INTERRUPTED = """
import os, pkgutil, sys
from twinops.cli import main
target, call, number = sys.argv[1:4]
owner, name = pkgutil.resolve_name(target.rpartition(".")[0]), target.rpartition(".")[2]
original, calls = getattr(owner, name), []
def interrupted(*args, **options):
    calls.append(None)
    if len(calls) == int(call):
        os.kill(os.getpid(), int(number))
    return original(*args, **options)
setattr(owner, name, interrupted)
sys.argv[1:4] = ["train"]
main()
"""


def rows(run):
    lines = (run / "metrics.jsonl").read_text().splitlines()
    return [{key: value for key, value in json.loads(line).items() if "second" not in key} for line in lines]


def saved_steps(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def assert_same_run(run, unbroken):
    assert rows(run) == rows(unbroken)
    assert saved_steps(run)[-1] == "step-00000006"
    for name in ("model", "optimizer-model"):
        ours, theirs = (load_file(path / f"checkpoints/step-00000006/{name}.safetensors") for path in (run, unbroken))
        assert_close(ours, theirs, atol=0, rtol=0)


def interrupt(config_file, out, target, call, number):
    command = [sys.executable, "-c", INTERRUPTED, target, str(call), str(int(number)), config_file, "--out", out]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("target", "call"),
    [
        ("twinops.train.checkpoint.run_folder.write_atomically", 1),  # between run.json and config.toml
        ("twinops.train.optim.optimizer.Optimizer.update", 2),  # before any checkpoint
        ("twinops.train.checkpoint.checkpoints.save_file", 4),  # inside the second checkpoint
        ("twinops.train.optim.optimizer.Optimizer.update", 6),  # with a row past the last checkpoint
        ("twinops.train.checkpoint.checkpoints.remove_partial_checkpoints", 3),  # while an old checkpoint is deleted
    ],
)
def test_a_killed_run_resumes_to_the_same_bits(config, config_file, tmp_path, target, call):
    assert interrupt(config_file, tmp_path / "run", target, call, signal.SIGKILL).returncode == -signal.SIGKILL
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    train(config, tmp_path / "run", resume=True)
    assert_same_run(tmp_path / "run", train(config, tmp_path / "unbroken").folder)
    assert saved_steps(tmp_path / "run") == ["step-00000004", "step-00000006"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("step", [1, 3])
def test_a_signal_saves_first(config, config_file, tmp_path, number, step):
    result = interrupt(config_file, tmp_path / "run", "twinops.train.reporting.metrics.Metrics.write", step, number)
    assert result.returncode == 128 + number and f"saved step {step}" in result.stdout
    train(config, tmp_path / "run", resume=True)
    assert_same_run(tmp_path / "run", train(config, tmp_path / "unbroken").folder)


def test_a_run_is_neither_overwritten_nor_resumed_as_another(config, tmp_path):
    run = train(config, tmp_path / "run").folder
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    with pytest.raises(UsageError, match="already holds a run"):
        train(config, run)
    with pytest.raises(UsageError, match="cannot change seed from 0 to 1"):
        train(replace(config, seed=1), run, resume=True)
    config.data.path.write_text('{"text": "other words"}')
    with pytest.raises(UsageError, match="cannot change the data"):
        train(config, run, resume=True)
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before


def test_a_checkpoint_holds_no_pickle_and_is_checked(config, tmp_path):
    run = train(config, tmp_path / "run").folder
    latest = run / "checkpoints/step-00000006"
    assert {path.suffix for path in latest.iterdir()} == {".json", ".safetensors"}
    with (latest / "optimizer-model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"oops")
    with pytest.raises(UsageError, match=r"does not match its checksum.*go back to step-00000004"):
        train(config, run, resume=True)


def test_a_checkpoint_with_a_damaged_step_is_refused(config, tmp_path):
    manifest = train(config, tmp_path / "run").folder / "checkpoints/step-00000006/checkpoint.json"
    manifest.write_text(manifest.read_text().replace('"step": 6', '"step": 4'))
    with pytest.raises(UsageError, match=r"has step 4.*go back to step-00000004"):
        train(config, tmp_path / "run", resume=True)


def test_a_run_inside_its_data_folder_resumes(config, tmp_path):
    (tmp_path / "data").mkdir()
    config.data.path.rename(tmp_path / "data/text.jsonl")
    config = replace(config, data=replace(config.data, path=tmp_path / "data"))
    run = train(replace(config, steps=1), tmp_path / "data/runs/first").folder
    assert train(replace(config, steps=2), run, resume=True).steps_done == 2


def test_a_run_that_has_lost_files_names_the_weights_that_are_left(twinops, config_file):
    twinops("train", config_file, "--out", "run", "--steps", 1, "--snapshot-every", 1)
    os.rename("run/run.json", "run.json")
    assert "--model run/checkpoints/step-00000001" in twinops("train", config_file, "--out", "run", "--resume").err
    os.rename("run.json", "run/run.json")
    os.rename("run/checkpoints", "checkpoints")
    assert "its snapshot, run/snapshots/step-00000001" in twinops("export", "--model", "run", "--out", "x").err


@pytest.mark.parametrize(("memory", "swap", "limit", "fits"), [(1, 0, "max", 0), (1, 999, "max", 1), (999, 0, 1024, 0)])
def test_a_model_too_large_for_the_host_is_refused(config, tmp_path, monkeypatch, memory, swap, limit, fits):
    for name, text in (("_MEMINFO", f"MemTotal: {memory} kB\nSwapTotal: {swap} kB\n"), ("_CONTAINER_LIMIT", limit)):
        (tmp_path / name).write_text(str(text))
        monkeypatch.setattr(host_memory, name, tmp_path / name)
    with nullcontext() if fits else pytest.raises(RunError, match=r"out of memory: training [\d,]+ parameters"):
        train(replace(config, steps=1), tmp_path / "run")
    assert (tmp_path / "run").exists() == fits


def test_a_full_disk_keeps_the_earlier_checkpoints(config, tmp_path, monkeypatch):
    def full(*args, **options):
        raise OSError(28, "No space left on device")

    run = train(config, tmp_path / "run").folder
    monkeypatch.setattr(checkpoints, "save_file", full)
    with pytest.raises(RunError, match="No space left"):
        train(replace(config, steps=8), run, resume=True)
    assert saved_steps(run) == ["step-00000004", "step-00000006"]


def test_steps_that_are_never_finite_stop_the_run(config, tmp_path, monkeypatch):
    loss = LanguageModelRecipe.loss
    monkeypatch.setattr(LanguageModelRecipe, "loss", lambda *args: loss(*args) * float("nan"))
    with pytest.raises(RunError, match="not finite on 2 steps in a row"):
        train(replace(config, max_skipped_in_a_row=1), tmp_path / "run")
    assert [(row["loss"], row["skipped"]) for row in rows(tmp_path / "run")] == [(None, True)] * 2
    weights = load_file(tmp_path / "run/checkpoints/step-00000002/model.safetensors")
    assert all(tensor.isfinite().all() for tensor in weights.values())
