"""Each layout against one process, through `twinops compare`, and the faults that it must catch."""

import re
import subprocess
import sys
from functools import partial

import pytest

from tests.train.parallel import plants
from tests.train.parallel.ranks import DEVICES, command, succeed
from tests.train.video.helpers import settings

MUON, LORA, RECOMPUTE = "--optimizer muon", "--set lora.rank=3", "--set activation_checkpointing=true"
DENSE, SIMULATED = "--set attention.kind=dense", "--set distill.timesteps=[1000,700,400] --set distill.guidance=2"
WINDOWS = "--set attention.kind=sliding --set attention.window=[[1,1,1],[3,1,1],[1,3,1],[1,1,3],[3,3,1],[3,3,3]]"
SEQUENCE, TENSOR = "--sequence-parallel 2", "--tensor-parallel 2"
CAUSAL = "--set data.frames=13 --set attention.window_frames=4 --set attention.sink_frames=1"  # the last block is short
KDA = "--set model.model_type=kda"

# Ranks, preset, heads, flags.
LAYOUTS = [
    (2, "lm-tiny", 0, "--micro-batch-size 1"),
    (3, "lm-tiny", 0, f"--batch-size 6 --micro-batch-size 1 {MUON}"),
    (3, "lm-tiny", 0, f"--batch-size 3 --shard 3 {MUON}"),
    (4, "lm-tiny", 0, f"--batch-size 8 --micro-batch-size 1 --replicate 2 --shard 2 {MUON} {RECOMPUTE}"),
    (3, "lm-tiny", 0, "--sequence-parallel 3 --set model.num_v_heads=4"),
    (4, "lm-tiny", 0, "--sequence-parallel 2 --shard 4 --offload --sequence-length 15"),
    (3, "lm-tiny", 0, f"{KDA} --sequence-parallel 3 --set model.num_v_heads=4"),
    (4, "lm-tiny", 0, f"{KDA} --batch-size 4 {SEQUENCE} --replicate 2 --shard 2 {MUON} {RECOMPUTE}"),
    (2, "lm-tiny", 0, f"{KDA} {SEQUENCE} --shard 2 --offload --set model.lower_bound=-5"),
    (2, "wan-tiny", 3, f"--sequence-parallel 2 {MUON}"),
    (4, "wan-tiny", 3, f"--sequence-parallel 4 {DENSE}"),
    (3, "wan-tiny", 3, f"--tensor-parallel 3 {LORA} {MUON}"),
    (4, "wan-tiny", 6, f"--sequence-parallel 2 --tensor-parallel 2 {WINDOWS}"),
    (4, "wan-i2v-tiny", 2, f"--shard 2 --tensor-parallel 2 --sequence-parallel 2 {MUON} {RECOMPUTE}"),
    (4, "wan-dmd-tiny", 3, f"--shard 4 --sequence-parallel 2 {SIMULATED} {RECOMPUTE}"),
    (2, "wan-dmd-tiny", 3, f"--shard 2 --offload {LORA} {SIMULATED}"),
    (2, "wan-dmd-tiny", 3, f"--sequence-parallel 2 {MUON} {DENSE} {SIMULATED}"),
    (2, "wan22-ti2v-tiny", 3, f"--shard 2 {SEQUENCE} {RECOMPUTE}"),
    (2, "wan22-experts-tiny", 3, f"--shard 2 {SEQUENCE} {MUON}"),
    (2, "wan22-experts-tiny", 3, f"--shard 2 --set recipe=dmd --set distill.student_every=1 {LORA} {SIMULATED}"),
    (2, "wan-ode-tiny", 3, f"--shard 2 {SEQUENCE} {CAUSAL}"),
    (2, "wan-self-forcing-tiny", 3, f"--shard 2 {SEQUENCE} {CAUSAL} {RECOMPUTE} --set distill.same_step=false"),
    (2, "wan-self-forcing-tiny", 2, f"{TENSOR} {CAUSAL}"),
    (2, "hunyuan-tiny", 3, f"--sequence-parallel 2 --shard 2 {DENSE}"),
    (4, "hunyuan-tiny", 2, f"--sequence-parallel 2 --tensor-parallel 2 {LORA}"),
    (4, "hunyuan15-i2v-tiny", 3, "--sequence-parallel 2"),
    (2, "hunyuan15-tiny", 2, f"--tensor-parallel 2 {DENSE}"),
    (2, "vae-tiny", 0, "--shard 2"),
]


def gradient_errors(out):
    return [float(error) for error in re.findall(r"^step \d+ .* gradients within ([^,\n]+)", out, re.MULTILINE)]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("ranks", "preset", "heads", "flags"), LAYOUTS)
def test_a_layout_equals_one_process(small, ranks, preset, heads, flags, device):
    words = ["compare", small(preset, heads), "--steps", 5, *flags.split()]
    out = succeed(command(ranks, *words, plant=plants.tiny_buckets, device=device))
    errors = gradient_errors(out)
    assert len(errors) == 5 and max(errors) <= 1e-5 and "they agree over 5 steps" in out, out


@pytest.mark.slow
def test_a_layout_equals_one_process_on_fast_ops(small):
    flags = f"--shard 2 {SEQUENCE} --ops reference,add_rms_norm=fast,gated_delta_rule=fast"
    test_a_layout_equals_one_process(small, 2, "lm-tiny", 0, flags, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("key_heads", [1, 2])  # which two ranks cannot share out, and can
def test_grouped_heads_in_a_window_equal_one_process(small, key_heads):
    attention = f"--set model.attn={{layers=[1],num_heads=4,num_kv_heads={key_heads},window_size=5}}"
    flags = f"{SEQUENCE} {attention} --ops reference,causal_attention=fast"
    test_a_layout_equals_one_process(small, 2, "lm-tiny", 0, flags, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("preset", "flags"),
    [
        ("lm-tiny", MUON),
        ("lm-tiny", f"--shard 2 {SEQUENCE}"),
        ("wan-tiny", f"--shard 2 {SEQUENCE}"),
        ("wan-tiny", TENSOR),
    ],
)
def test_a_layout_agrees_on_the_kernels_in_bf16(preset, flags):
    out = succeed(command(2, "compare", preset, "--steps", 3, *flags.split(), device="cuda", exact=False))
    assert "they agree over 3 steps" in out, out


def test_sharding_rounds_as_autocast_does(small):
    """Under FSDP's usual mixed precision, decay rates and norm weights would be rounded to bf16 too."""
    out = succeed(command(2, "compare", small("lm-tiny"), "--shard", 2, plant=plants.in_bf16))
    assert max(gradient_errors(out)) <= 1e-5, out


def test_rounding_that_the_maths_magnifies_is_no_alarm(small):
    """A new LoRA critic is all but its teacher, and the student's gradient is their difference."""
    words = [small("wan-dmd-tiny", 2), "--steps", 2, "--tensor-parallel", 2, *LORA.split()]
    out = succeed(command(2, "compare", *words))
    assert gradient_errors(out)[0] <= 1e-5 < gradient_errors(out)[1] and "where rounding explains" in out


@pytest.mark.parametrize(
    ("plant", "flags", "found"),
    [
        (plants.dirty_gather_buffer, MUON, "they diverge on step 2, at the gradient of blocks.0."),
        (plants.lost_update, MUON, "they diverge after step 1, at blocks.0."),
        (plants.gradient_scaled_by_the_group, "--sequence-parallel 2", "its norm is 2 times the one process's"),
        (plants.noise_by_rank, "--sequence-parallel 2", "they diverge on step 1, at the gradient of"),
        (plants.grid_of_the_shard, "--sequence-parallel 2", "they diverge on step 1, at the gradient of"),
    ],
)
@pytest.mark.parametrize("device", DEVICES)
def test_a_planted_fault_is_caught(small, plant, flags, found, device):
    words = [small("wan-tiny"), *settings("data.frames=7"), *flags.split()]
    ends = command(2, "compare", *words, plant=plant, device=device)
    assert [one.status for one in ends] == [1, 1] and found in ends[0].out, ends


def in_bf16_with(*fault):
    return partial(plants.in_bf16_with, *fault)


def inconclusive(out):
    return re.findall(r"^  (.+), on steps? \d", out, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "flags", "steps", "most_inconclusive"),
    [
        ("lm-tiny", f"{SEQUENCE} --shard 2 {MUON}", 2, 2),
        ("wan-tiny", f"{TENSOR} {LORA}", 1, 9),
        ("wan-dmd-tiny", SEQUENCE, 2, 4),
    ],
)
def test_a_sound_layout_agrees_in_bf16(small, preset, flags, steps, most_inconclusive):
    out = succeed(command(2, "compare", small(preset, 2), "--steps", steps, *flags.split(), plant=plants.in_bf16))
    assert f"they agree over {steps} steps" in out and min(gradient_errors(out)) > 1e-5, out
    assert 0.3 < float(re.search(r"a fault of (\S+)% in any of these", out)[1]) <= 2, out
    assert len(inconclusive(out)) <= most_inconclusive, out


MATRIX, VECTOR = "layers.1.attn.q_proj.weight", "layers.0.attn.dt_bias"
SHARDED = f"{SEQUENCE} --shard 2"
# Preset, flags, plant, and what the command says.
SMALL_FAULTS = {
    "all scaled": ("wan-tiny", TENSOR, in_bf16_with(plants.scaled), "at the gradient of scale_shift_table"),
    "a matrix scaled": ("lm-tiny", SEQUENCE, in_bf16_with(plants.scaled, MATRIX), f"{MATRIX}\n"),
    "two elements scaled": ("lm-tiny", SEQUENCE, in_bf16_with(plants.scaled, VECTOR), f"{VECTOR}\n"),
    "a matrix turned": ("wan-tiny", TENSOR, in_bf16_with(plants.turned, "1.ffn.net.2.weight"), "1.ffn.net.2.weight\n"),
    "a shard scaled": ("lm-tiny", SHARDED, in_bf16_with(plants.scaled, MATRIX, 1), "most on rank 1"),
    "a replica scaled": ("lm-tiny", SEQUENCE, in_bf16_with(plants.scaled, VECTOR, 1), "whose replicas differ"),
    "a share scaled": ("lm-tiny", SEQUENCE, plants.one_share_scaled_in_bf16, "at the gradient of"),
    "a race": ("lm-tiny", SEQUENCE, in_bf16_with(plants.turned_anew, MATRIX), f"{MATRIX}, which changes"),
    "one pass": ("lm-tiny", SEQUENCE, in_bf16_with(plants.turned_once, MATRIX), f"{MATRIX}, which changes"),
    "noise": ("lm-tiny", SEQUENCE, in_bf16_with(plants.turned_like_rounding, "down_proj.weight"), "is too noisy"),
    "the norm": ("lm-tiny", SEQUENCE, plants.norm_scaled_in_bf16, "at the gradient norm"),
}


@pytest.mark.parametrize("fault", SMALL_FAULTS)
def test_a_fault_of_two_percent_is_caught_in_bf16(small, fault):
    preset, flags, plant, found = SMALL_FAULTS[fault]
    ends = command(2, "compare", small(preset, 2), "--steps", 1, *flags.split(), plant=plant)
    out = ends[0].out
    assert [one.status for one in ends] == [1, 1] and "they diverge on step 1" in out and found in out, ends


def test_a_fault_that_could_be_rounding_is_inconclusive(small):
    """New roundings move this gradient by about 1% in one process, so twice that is no proof of a fault."""
    plant = in_bf16_with(plants.turned_like_rounding, MATRIX)
    out = succeed(command(2, "compare", small("lm-tiny"), "--steps", 1, *SEQUENCE.split(), plant=plant))
    assert inconclusive(out) == [f"model.{MATRIX}"], out


def test_what_rounding_swamps_is_named_and_not_counted_as_agreeing(small):
    """A key bias moves no softmax, so its gradient is all rounding, and a fault in it cannot show."""
    plant = in_bf16_with(plants.scaled, "to_k.bias")
    out = succeed(command(2, "compare", small("vae-tiny"), "--steps", 1, "--shard", 2, plant=plant))
    agreeing, total = map(int, re.search(r"they agree over 1 steps on (\d+) of (\d+)", out).groups())
    assert inconclusive(out) == [f"{half}.mid_block.attentions.0.to_k.bias" for half in ("encoder", "decoder")], out
    assert total - agreeing == 2 and "2 are inconclusive" in out


def test_with_every_gradient_inconclusive_they_do_not_agree(small):
    ends = command(2, "compare", small("lm-tiny"), "--steps", 1, plant=plants.no_bound_tight_enough)
    assert [one.status for one in ends] == [2, 2] and "no gradient could be judged" in ends[0].err, ends
    assert "they agree" not in ends[0].out


@pytest.mark.slow
def test_without_torchrun_compare_starts_the_ranks(small):
    out = succeed(command(1, "compare", small("lm-tiny"), "--steps", 1, "--sequence-parallel", 2))
    account, heading, *_ = out.splitlines()
    assert account == "read 1 file as JSON Lines: text.jsonl"
    assert heading.startswith("replicate 2, each sequence over 2 | one process") and "they agree" in out


@pytest.mark.gpu
@pytest.mark.parametrize("flags", ["", f"--offload {MUON}"])
@pytest.mark.parametrize("preset", ["lm-tiny", "wan-tiny", "wan-dmd-tiny", "hunyuan-tiny"])
def test_fsdp_with_compiled_and_recomputed_blocks_on_the_kernels(preset, flags):
    """In a new process, since its process group would outlast the test."""
    words = f"compare {preset} --steps 5 --shard 1 --set compile=true {RECOMPUTE} {flags}".split()
    done = subprocess.run([sys.executable, "-m", "twinops", *words], capture_output=True, text=True)
    assert done.returncode == 0 and "they agree over 5 steps" in done.stdout, done.stdout + done.stderr
