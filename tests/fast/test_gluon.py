"""The Gluon kernels without a GPU: in the emulator, and compiled for sm_90."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fast.interpreter import INTERPRETER, kernel_names, require_triton
from twinops import fast
from twinops.fast.common import configs
from twinops.ops import Ops, describe_choice

CPU = torch.device("cpu")
OLDEST_TRITON = Path(sys.prefix, "oldest-triton")
MATMULS = {"hopper_swiglu", "hopper_swiglu_gradients", "hopper_summed_matmuls"}


def emulated(pattern, op="gated_delta_rule"):
    """Return the verdicts on the matching cases, and the kernels that they launched."""
    require_triton(INTERPRETER)
    command = [sys.executable, "-m", "tests.fast.bf16_interpreter", op, pattern, "--gpu-cases"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    *verdicts, launched = result.stdout.splitlines()
    return verdicts, set(launched.split())


@pytest.mark.slow
def test_split_sequences_launch_every_kernel_and_pass():
    verdicts, launched = emulated("^bf16, (packed heads of 128: long segments|heads of 128: cut along time)")
    assert len(verdicts) == 2 and all(line.startswith("pass") for line in verdicts), verdicts
    assert kernel_names("gluon") - launched == {"hopper_decayed_gradients", *MATMULS}


@pytest.mark.slow
def test_a_decay_by_channel_passes():
    pattern = "a gate and packed heads of 128: (any decay|rare decays)"
    verdicts, launched = emulated(pattern, "kimi_delta_attention")
    assert len(verdicts) == 2 and all(line.startswith("pass") for line in verdicts), verdicts
    assert "hopper_decayed_gradients" in launched


@pytest.mark.slow
def test_hostile_values_and_lengths_pass():
    plain = "with no norm: (bursts|g near|g = -inf|long keys|beta up|(2|64|65) tokens)"
    verdicts, launched = emulated(f"{plain}|grouped heads of 128: (tokens in no|empty|scale 0.001|g = -5)")
    assert len(verdicts) == 13 and all(line.startswith("pass") for line in verdicts), verdicts
    assert "hopper_reverse" in launched and "chunk_gradients" not in launched


@pytest.mark.slow
def test_the_mlp_passes_on_ragged_blocks():
    verdicts, launched = emulated("usual widths: (129 rows|saturated)|other widths: 208", "swiglu_mlp")
    assert len(verdicts) == 3 and all(line.startswith("pass") for line in verdicts), verdicts
    assert launched == MATMULS


@pytest.mark.slow
def test_the_projections_sum_passes_with_and_without_terms_left_over():
    verdicts, launched = emulated("TMA reads: 129 rows|six weights: scale 32", "shared_projections")
    assert len(verdicts) == 2 and all(line.startswith("pass") for line in verdicts), verdicts
    assert launched == {"hopper_summed_matmuls"}


@settings(max_examples=20)
@given(st.integers(1, 5000), st.integers(1, 4), st.sampled_from([1, 16]), st.integers(1, 7))
def test_a_matmuls_programs_take_each_block_once(rows, across, band, programs):
    require_triton()
    from tests.fast import gluon_emulator
    from twinops.fast.common import pipeline

    locate, own_blocks = (gluon_emulator.emulated(one.fn) for one in (pipeline.locate, pipeline.own_blocks))
    taken = []
    for program in range(programs):
        gluon_emulator.me.begin(gluon_emulator.Program(program, programs), 0)
        turns = range(own_blocks(rows, across) + 1)
        *own, after = (tuple(map(int, locate(turn, rows, across, band))) for turn in turns)
        assert after[0] >= rows or after[1] >= across  # the backward's loads run ahead
        taken += own
    assert sorted(taken) == [(row, n) for row in range(0, rows, 128) for n in range(across)]


@pytest.mark.slow
@pytest.mark.parametrize("oldest", [False, True], ids=["the installed Triton", "Triton 3.6"])
def test_the_kernels_compile_within_a_multiprocessor(oldest):
    """Short of registers, the assembler waits for each matmul, which only a profile would show."""
    require_triton()
    assert not oldest or OLDEST_TRITON.exists(), "`make sweep` installs Triton 3.6 beside the other"
    paths = [str(OLDEST_TRITON)] * oldest + os.environ.get("PYTHONPATH", "").split(os.pathsep)
    command, environment = [sys.executable, "-m", "tests.fast.gluon_offline"], {"PYTHONPATH": os.pathsep.join(paths)}
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    builds = [json.loads(line) for line in result.stdout.splitlines()]
    assert {build["name"] for build in builds} >= kernel_names("gluon")
    assert not oldest or all(build["triton"].startswith("3.6") for build in builds)
    assert [one for one in builds if one["serialised"] or one["broken"] or one["spilled"] > 512] == []
    assert max(build["shared"] for build in builds) <= 227 * 1024


def test_hopper_gets_gluon_for_the_ops_that_have_it(monkeypatch):
    monkeypatch.setattr(fast.default, "_choose", lambda device: "triton")
    assert describe_choice("fast", CPU)["gated_delta_rule"] == "triton"
    monkeypatch.setitem(configs.TUNED, (0, 0), configs.HOPPER)
    backends = describe_choice("fast", CPU)
    assert (backends["gated_delta_rule"], backends["rms_norm"]) == ("gluon", "triton")
    assert (backends["shared_projections"], backends["dense_attention"]) == ("gluon", "torch")
    assert describe_choice("fast,shared_projections=compiled", CPU)["shared_projections"] == "torch"
    assert describe_choice("fast,gated_delta_rule=triton", CPU)["gated_delta_rule"] == "triton"


def test_gluon_is_refused_on_another_device():
    q, g = torch.ones(1, 2, 1, 128), torch.ones(1, 2, 1)
    with pytest.raises(ValueError, match="the Gluon gated_delta_rule needs a Hopper GPU"):
        Ops.parse("fast,gated_delta_rule=gluon").gated_delta_rule(q, q, q, -g, g)


def hand_over(emulator, left_out):
    """Pass a tile from one warpgroup to another and back, without the step that is named."""
    hopper, ones = SimpleNamespace(**emulator.HOPPER), torch.ones(64, 64, dtype=torch.bfloat16)
    emulator.me.begin(emulator.Program(0, 1), 0)
    tile, full, free = emulator.allocate(torch.bfloat16, [64, 64], None), emulator.Barrier(1), emulator.Barrier(1)

    def step(name, function, *arguments):
        return name == left_out or function(*arguments)

    def write():
        tile.store(ones)
        step("fence", hopper.fence_async_shared)
        step("arrival", hopper.mbarrier.arrive, full)
        step("wait until free", hopper.mbarrier.wait, free, 0)
        tile.store(ones)

    def read():
        step("wait until full", hopper.mbarrier.wait, full, 0)
        step("wait for the matmul", hopper.warpgroup_mma_wait, 0, [hopper.warpgroup_mma(ones, tile, 0, is_async=True)])
        hopper.mbarrier.arrive(free)

    emulator.warp_specialize([(write, ()), (read, ())], [4], [24])
    return tile.data


@pytest.mark.parametrize("left_out", ["fence", "arrival", "wait until free", "wait until full", "wait for the matmul"])
def test_the_emulator_finds_a_missing_step(left_out):
    require_triton()
    from tests.fast import gluon_emulator

    assert hand_over(gluon_emulator, None).eq(1).all()
    with pytest.raises(gluon_emulator.Hazard):
        hand_over(gluon_emulator, left_out)
