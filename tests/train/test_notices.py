"""A choice that can have no effect is named or refused, and advice can be followed."""

import os
import re
from dataclasses import replace
from decimal import ROUND_FLOOR

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.fast.test_platforms import card, fresh_caches  # noqa: F401
from tests.train.test_memory_budget import language_trainer
from twinops.cli.generate import _budget
from twinops.cli.settings import settings_from
from twinops.errors import UsageError
from twinops.ops import describe_idle
from twinops.train import Recipe, resolve
from twinops.train.checkpoint.resume import allowed_changes
from twinops.train.parallel.ranks import ALONE
from twinops.train.parallel.shards import save_shards
from twinops.train.settings import to_table, to_toml
from twinops.train.step.budget import GIB, _gib, budget_in_bytes
from twinops.train.step.execution import Execution

WAN = "train", "wan-tiny", "--steps", 1, "--validate-every", 0, "--set", "sample.clips=0"


def idle_in(text):
    return set(re.findall(r"so (\S+) had no effect", " ".join(text.split())))


@pytest.mark.parametrize(
    ("choice", "idle"),
    [
        ("fast,gelu_mlp=reference", []),
        ("fast, rotary = triton", ["rotary, so rotary=triton had no effect: it calls rms_norm_rotary"]),
        ("fast,swiglu_mlp=reference,gelu_mlp=reference", ["swiglu_mlp, so swiglu_mlp=reference had no effect"]),
        ("fast,swiglu_mlp=mine:mlp", ["swiglu_mlp, so mine:mlp has neither run nor been checked"]),
    ],
)
def test_a_pin_is_idle_unless_its_op_was_called(choice, idle):
    lines = describe_idle(choice, torch.device("cpu"), {"rms_norm_rotary", "gelu_mlp"})
    assert lines == [f"the model has not called {rest}" for rest in idle]


@pytest.mark.usefixtures("uncompiled")
def test_each_command_names_its_idle_pins(twinops, config_file, tmp_path):
    choice = "--ops", "reference,add_rms_norm=reference,gelu_mlp=reference,frame_causal_attention=compiled"
    (text := tmp_path / "text.txt").write_text("Some words to score.")
    for words in (
        ("train", config_file, "--steps", 1, "--out", tmp_path / "run"),
        ("generate", "--model", tmp_path / "run", "--prompt", "a", "--tokens", 2),
        ("eval", "--model", tmp_path / "run", "--data", text),
        ("compare", config_file, "--steps", 1, "--ops", "reference,rms_norm=reference,causal_conv1d=fast"),
    ):
        result = twinops(*words, *choice)
        also = {"rms_norm=reference"} if words[0] == "compare" else set()
        assert result.status == 0
        assert idle_in(result.out + result.err) == {"gelu_mlp=reference", "frame_causal_attention=compiled", *also}


@pytest.mark.slow
@pytest.mark.usefixtures("uncompiled")
def test_a_pin_of_a_fused_ops_part_reaches_wan_in_each_command(twinops, tmp_path):
    choice = "--ops", "reference,rotary=fast,swiglu_mlp=fast"
    for words in (
        (*WAN, "--out", tmp_path / "run"),
        ("generate", "--model", tmp_path / "run", "--prompt", "a circle", "--steps", 1),
        ("compare", "wan-tiny", "--steps", 1, "--ops", "reference"),
    ):
        result = twinops(*words, *choice)
        assert result.status == 0 and idle_in(result.out) == {"swiglu_mlp=fast"}


@pytest.mark.parametrize(
    ("pin", "need"),
    [("add_rms_norm=triton", "Triton's kernels need a GPU"), ("gated_delta_rule=gluon", "need a Hopper")],
)
def test_kernels_are_refused_on_a_cpu(twinops, config_file, tmp_path, pin, need):
    choice = "--ops", f"reference,{pin}", "--device", "cpu"
    result = twinops("train", config_file, *choice, "--out", tmp_path / "run")
    assert result.status == 2 and need in result.err
    assert need in twinops("doctor", *choice).out


@pytest.mark.parametrize(
    ("preset", "assignment", "is_advised"),
    [
        ("wan-tiny", "device=auto", True),
        ("wan-tiny", "device=cpu", False),
        ("wan-tiny", "optimizer.name=adamw8bit", False),
        ("wan-tiny", "frozen_weights=fp8", False),
    ],
)
def test_offloading_is_advised_only_where_it_can_help(card, preset, assignment, is_advised):  # noqa: F811
    card((9, 0))
    execution = Execution.plan(settings_from(preset, {}, [assignment], None))
    assert ("--offload" in execution.ways_to_shrink()) == is_advised
    assert "--offload" not in execution.fitted_to(Unsharded()).ways_to_shrink()


class Unsharded(Recipe):
    fingerprint = build = batch = loss = None


@given(st.integers(1, 2**44))
def test_a_quoted_size_is_a_budget_that_holds_it(size):
    above, below = (float(text.removesuffix(" GiB")) for text in (_gib(size), _gib(size, ROUND_FLOOR)))
    assert budget_in_bytes(above, torch.device("cpu")) >= size >= below * GIB and above <= below * 1.011


def test_the_quoted_need_is_accepted(config):
    with pytest.raises(UsageError, match="a step takes about") as refusal:
        language_trainer(config, memory_budget=1e-6).step()
    need = float(re.search(r"takes about (\S+) GiB", str(refusal.value))[1])
    assert language_trainer(config, memory_budget=need).step().applied


def test_generate_reads_a_budget_as_train_does():
    assert [_budget(text) for text in ("free", "none", "2", "1.5GiB")] == ["free", None, 2, 1.5]
    with pytest.raises(UsageError, match="--memory-budget must be a number of GiB above 0, free or none"):
        _budget("0")


@pytest.mark.slow
def test_generate_says_what_a_cpu_needs(twinops, tmp_path):
    assert twinops(*WAN, "--ops", "reference", "--out", tmp_path / "run").status == 0
    generate = "generate", "--model", tmp_path / "run", "--prompt", "a circle", "--steps", 1, "--device", "cpu"
    for budget, is_noted in ("free", True), (1, True), ("none", False):
        result = twinops(*generate, "--out", tmp_path / "clip.mp4", "--memory-budget", budget)
        assert result.status == 0 and ("no effect on a CPU" in result.out) == is_noted
    result = twinops(*generate, "--compile")
    assert result.status == 2 and "add --ops fast" in result.err


@pytest.mark.parametrize("key", ["activation_checkpointing = true", "Keep_Attention = 0.5", "keep_scans = 1"])
def test_a_file_cannot_give_both_a_budget_and_what_to_keep(tmp_path, key):
    (file := tmp_path / "run.toml").write_text(f"memory_budget = 1\n{key}")
    with pytest.raises(UsageError, match=rf"run\.toml: memory_budget and {key.split()[0].lower()} both"):
        resolve(str(file))
    file.write_text(f'memory_budget = "none"\n{key}')
    assert resolve(str(file)).memory_budget is None


@pytest.mark.parametrize("preset", ["gdn-370m", "wan-1.3b"])
def test_a_stored_config_has_both(tmp_path, preset):
    config = replace(resolve(preset), memory_budget=30, activation_checkpointing=True)
    (file := tmp_path / "config.toml").write_text(to_toml({"format_version": 1} | to_table(config)))
    assert resolve(str(file)) == config


def test_a_change_is_shown_in_the_users_words(config):
    stored = to_table(replace(config, memory_budget="free"))
    assert allowed_changes(stored, config) == ['memory_budget from "free" to none']


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_all_files_of_a_checkpoint_follow_the_umask(twinops, config_file, tmp_path, umask):
    before = os.umask(umask)
    try:
        assert twinops("train", config_file, "--steps", 1, "--out", tmp_path / "run").status == 0
        save_shards({"x": torch.ones(2)}, tmp_path / "run/checkpoints/shards", ALONE)
    finally:
        os.umask(before)
    files = [path for path in (tmp_path / "run/checkpoints").rglob("*") if path.is_file()]
    assert sum(path.suffix == ".safetensors" for path in files) >= 3
    assert {path.stat().st_mode & 0o777 for path in files} == {0o666 & ~umask}
