"""Video runs whose weights and inputs wait on the host: the same bits, and within the budget."""

import gc
import json
import re
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from tests.train.imitated_host import with_plan
from tests.train.video.helpers import metrics, settings
from tests.train.video.test_recipes import SMALL, gradients, trainer_for
from twinops import _compat
from twinops.errors import RunError, UsageError
from twinops.parity.guard.audit import Auditor
from twinops.train.step import execution, offloading
from twinops.train.step.budget import GIB, LiveBytes, MemoryPlanner, Offload
from twinops.train.step.offloading import Offloader, frozen_matrices, to_fp8
from twinops.train.video import generating
from twinops.train.video.networks import Placement

CPU = torch.device("cpu")


LORA = (
    "lora.rank=2",
    "model.num_layers=4",
    "optimizer.warmup_share=0",
    "attention.kind=dense",
    "model.attention_head_dim=16",
)


def leanest_gib(preset, *assignments):
    (trainer := trainer_for(preset, *assignments, "memory_budget=100")).accumulate_gradients()
    return trainer._planner._peaks[0] / GIB


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("preset", "assignments"),
    [
        slow("wan-tiny", ()),
        slow("wan-dmd-tiny", ("distill.student_every=1", "model.num_layers=2", "attention.kind=vsa")),
        slow("wan22-experts-tiny", ("model.num_layers=2", "batch_size=2", "micro_batch_size=1")),
        slow("hunyuan-tiny", ("model.num_layers=1", "model.attention_head_dim=64")),
        slow(
            "wan-self-forcing-tiny",
            ("model.num_layers=2", "distill.student_every=1", "attention.kind=causal", "data.frames=5"),
        ),
    ],
)
def test_a_run_has_the_same_bits_whatever_is_on_the_host(host, preset, assignments):
    plain = trainer_for(preset, *LORA, *assignments, "activation_checkpointing=true")
    trainer = trainer_for(preset, *LORA, *assignments, "memory_budget=100")
    assert trainer.step() == plain.step() and not host.log
    weights, blocks = trainer._offloader.weights.blocks, len(trainer.parts.blocks)
    assert weights == blocks // (3 if "distill.student_every=1" in assignments else 1)  # three networks share a base
    for offload in (weights, blocks), (weights // 2, blocks // 2):
        assert with_plan(trainer, offload).step() == plain.step() and host.log
        host.log.clear()
    assert all(map(torch.equal, *(one.optimizers[-1].parameters for one in (trainer, plain))))


@pytest.mark.slow
@pytest.mark.usefixtures("uncompiled")
def test_compiled_blocks_are_checked_and_run_on_streamed_weights(host, monkeypatch):
    # As far as the split into forward and backward, which decides what they save.
    backend = torch._dynamo.lookup_backend("aot_eager_decomp_partition")
    monkeypatch.setattr(_compat, "inductor_compile", lambda graph, inputs, options: backend(graph, inputs))
    monkeypatch.setattr(execution, "should_compile", lambda wanted, ops, device: wanted)
    make = partial(trainer_for, "wan-tiny", *LORA, "ops=fast", "compile=true")
    trainer = make(f"memory_budget={1.06 * leanest_gib('wan-tiny', *LORA)}")
    assert trainer.step().applied and trainer._planner.offload.weights == 4
    assert all(map(torch.equal, gradients(with_plan(trainer, (4, 4))), gradients(with_plan(trainer, (0, 0)))))
    assert trainer._offloader._spare and len(trainer.compile_check.entries) == 2


@pytest.mark.slow
def test_a_budget_offloads_only_what_it_forces_and_the_step_takes_what_it_says(host, monkeypatch):
    sizes = *LORA, "model.num_layers=8", "data.frames=9", "data.width=16"
    (free := trainer_for("wan-tiny", *sizes, "memory_budget=100")).accumulate_gradients()
    peaks = dict(zip(free._planner._choices, free._planner._peaks, strict=True))
    monkeypatch.setattr(offloading.Lane, "start", lambda _, to, of: [*map(torch.Tensor.copy_, to, of)].clear)
    for wanted in Offload(4, 0), Offload(8, 3):
        gib = peaks[(0,) * 8, wanted] / 0.95 / GIB + 1e-9
        trainer = trainer_for("wan-tiny", *sizes, f"memory_budget={gib}")
        trainer.step()
        planner, weights = trainer._planner, trainer._offloader.weights
        assert bool(planner.offload.inputs) == bool(wanted.inputs) and sum(planner.offload) - sum(wanted) in (0, 1, 2)
        assert planner._peaks[planner._choices.index((planner.plan, planner.offload)) + 1] > 0.95 * planner.budget
        with LiveBytes(CPU) as live:
            trainer.accumulate_gradients()
        peak = live.peak + planner._fixed_bytes(1) + weights.peak_bytes(planner.offload.weights)
        assert 0.95 * planner.peak <= peak <= 1.001 * planner.peak <= planner.budget
        assert weights.host_bytes == weights.stored_bytes() * planner.offload.weights // 8
    with pytest.raises(UsageError, match="even if every block is recomputed and offloaded"):
        trainer_for("wan-tiny", *sizes, f"memory_budget={gib / 2}").step()


@pytest.mark.slow
def test_a_measured_pass_that_runs_out_is_repeated_with_all_on_the_host(host, monkeypatch):
    trainer, run = trainer_for("wan-tiny", *LORA, "memory_budget=100"), Offloader._own_inputs

    def short_of_memory(offloader, args):
        if torch.is_grad_enabled() and not offloader.weights.host_bytes:
            raise torch.OutOfMemoryError
        return run(offloader, args)

    monkeypatch.setattr(Offloader, "_own_inputs", short_of_memory)
    assert trainer.step() == trainer_for("wan-tiny", *LORA).step() and host.log


@pytest.mark.slow
@pytest.mark.usefixtures("uncompiled")
def test_an_audit_clears_the_device_and_the_next_step_fills_it_again(host):
    sizes, said = (*LORA, "ops=fast", "model.num_layers=6"), []
    trainer = trainer_for("wan-tiny", *sizes, f"memory_budget={1.6 * leanest_gib('wan-tiny', *sizes)}")
    plain, weights = trainer_for("wan-tiny", *sizes), trainer._offloader.weights
    assert all(offloading.is_on_host(x, CPU) for block in trainer.parts.blocks for x in frozen_matrices(block))
    assert trainer.step() == plain.step() and 0 < (planned := weights.host_bytes) < weights.stored_bytes()
    assert Auditor(said.append).judge(step := trainer.for_guard(2), trainer.gate.certified_ops, 0) is None
    assert step.captures_on_host and "audited, share" in said[0] and weights.host_bytes == weights.stored_bytes()
    assert trainer.step() == plain.step() and weights.host_bytes == planned


def frames_of(run):
    return {path.name: path.read_bytes() for path in (run / "clips").iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize("extra", [(), ("frozen_weights=fp8",)], ids=["bf16", "fp8"])
def test_a_streamed_run_validates_saves_resumes_and_exports_as_any_other(host, twinops, tmp_path, extra):
    sizes = *SMALL, *LORA, *extra, "validation.every=2", "checkpoint.every=2", "sample.steps=2", "steps=4"
    train, gib = partial(twinops, "train", "wan-tiny", *settings(*sizes)), 1.05 * leanest_gib("wan-tiny", *LORA, *extra)
    assert train("--out", "plain", "--memory-budget", "none").status == 0 and not host.log
    first = train("--out", "run", "--memory-budget", gib)
    assert re.search(r"On the host.*frozen weights of 4 of 4 blocks", " ".join(first.out.split())), first.err
    (tmp_path / "run/checkpoints/step-00000004").rename(tmp_path / "aside")
    assert "resuming after step 2" in twinops("train", "--out", "run", "--resume").out
    assert metrics(tmp_path / "run") == metrics(tmp_path / "plain")
    assert frames_of(tmp_path / "run") == frames_of(tmp_path / "plain")
    assert all(twinops("export", "--model", run, "--out", f"{run}-out").status == 0 for run in ("run", "plain"))
    ours, theirs = (load_file(next((tmp_path / f"{run}-out").rglob("*.safetensors"))) for run in ("run", "plain"))
    assert all(ours[name].equal(x) for name, x in theirs.items())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("base", "preset", "assignments"),
    [
        ("wan22-experts-tiny", "wan22-experts-tiny", ("experts.train=high", "validation.every=1", "sample.steps=4")),
        ("wan-tiny", "wan-ode-tiny", ("attention.kind=causal", "distill.teacher_steps=2")),
    ],
    ids=["the other expert", "a teacher of trajectories"],
)
def test_a_stored_model_that_is_only_sampled_from_is_streamed_too(
    host, twinops, tmp_path, monkeypatch, base, preset, assignments
):
    def train(out, *flags):
        monkeypatch.setenv("TWINOPS_CACHE", str(tmp_path / f"{out}-cache"))
        own = [one for one in (*sizes, *assignments) if not one.startswith("model.")]
        result = twinops("train", preset, "--model", "base", *settings(*own), "--out", out, *flags)
        assert result.status == 0, result.err
        return metrics(tmp_path / out), (tmp_path / out / "clips").exists() and frames_of(tmp_path / out)

    def stream(placement, blocks):
        streamed.append((weights := original(placement, blocks)).host_bytes == weights.stored_bytes())
        return weights

    sizes, streamed, original = (*SMALL, *LORA, "model.num_layers=2", "steps=1"), [], Placement.stream_for_sampling
    assert twinops("train", base, *settings(*sizes), "--out", "first").status == 0
    assert twinops("export", "--model", "first", "--out", "base").status == 0
    expected = train("plain", "--memory-budget", "none")
    monkeypatch.setattr(Placement, "stream_for_sampling", stream)
    monkeypatch.setattr("twinops.train.video.recipes.base.room_for_weights", lambda size, budget: 0)
    assert train("run", "--memory-budget", 1) == expected and streamed and all(streamed)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["wan-tiny", "wan22-experts-tiny"])
def test_generate_streams_what_does_not_fit(host, twinops, tmp_path, monkeypatch, preset):
    assert twinops("train", preset, *settings(*SMALL, "steps=1", "sample.steps=4"), "--out", "run").status == 0
    monkeypatch.setattr(generating, "_ROOM", 2**22)
    generate = partial(twinops, "generate", "--model", "run", "--prompt", "a circle", "--memory-budget")
    assert "memory:" not in generate(100, "--out", "plain.mp4").out and not host.log
    assert "weights are on the host" in " ".join(generate(5 / 1024, "--out", "streamed.mp4").out.split()) and host.log
    assert (tmp_path / "streamed.mp4").read_bytes() == (tmp_path / "plain.mp4").read_bytes()
    for gib in (100, 4.2 / 1024):
        assert generate(gib, "--frozen-weights", "fp8", "--out", f"{gib < 1}.mp4").status == 0
    clips = [(tmp_path / f"{name}.mp4").read_bytes() for name in (True, False, "plain")]
    assert clips[0] == clips[1] != clips[2]
    assert "--memory-budget must be" in generate("nan").err
    gc.collect()  # sampling ends with a block on its way, which is waited for when the model is freed


def test_fp8_storage_trains_as_a_base_of_the_rounded_weights_does():
    trainer, rounded = trainer_for("wan-tiny", *LORA, "frozen_weights=fp8"), trainer_for("wan-tiny", *LORA)
    base = {name: x.clone() for name, x in rounded.parts.saved["base"].items()}
    for x in (x for block in rounded.parts.blocks for x in frozen_matrices(block)):
        codes, scale = to_fp8(x)
        x.copy_(codes.float() * scale)
    assert [trainer.step() for _ in range(2)] == [rounded.step() for _ in range(2)]
    assert {x.dtype for block in trainer.parts.blocks for x in frozen_matrices(block)} == {torch.float8_e4m3fn}
    assert all(x.equal(base[name]) for name, x in trainer.parts.saved["base"].items())


def test_weights_that_the_host_cannot_hold_are_refused_before_they_are_loaded():
    with pytest.raises(RunError, match="the host would run out of memory: keeping the frozen weights"):
        Placement(CPU, 2**60, 0)


def test_fp8_storage_needs_frozen_weights():
    with pytest.raises(UsageError, match="this run trains all weights"):
        trainer_for("wan-tiny", "frozen_weights=fp8")


@pytest.mark.gpu
@pytest.mark.parametrize(("compile", "stored"), [(False, "bf16"), (False, "fp8"), (True, "bf16")])
def test_a_step_on_a_gpu_has_the_same_bits_whatever_is_on_the_host(compile, stored):
    chosen = "device=cuda", f"compile={json.dumps(compile)}", f"ops={'fast' if compile else 'reference'}"
    trainer = trainer_for("wan-tiny", *LORA, *chosen, f"frozen_weights={stored}", "memory_budget=100")
    trainer._planner._plans = trainer._planner._plans[:1]  # so that only its graphs are compiled
    assert trainer.step().applied and isinstance(trainer._planner, MemoryPlanner)
    expected = gradients(trainer)
    for offload in (4, 4), (2, 0):
        assert all(map(torch.equal, gradients(with_plan(trainer, offload)), expected))
        assert trainer._offloader.weights.host_bytes


@pytest.mark.parametrize("own", ["", "max_split_size_mb:128"])
def test_a_budget_turns_on_expandable_segments_unless_the_user_has_settings(own, host, monkeypatch):
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", own)
    monkeypatch.setattr(_compat, "set_allocator_settings", (given_settings := []).append)
    trainer_for("wan-tiny", *LORA)
    assert given_settings == []
    trainer_for("wan-tiny", *LORA, "memory_budget=1")
    assert given_settings == ["expandable_segments:True"] * (not own)


@pytest.mark.parametrize(("target", "is_fused"), [("ffn.net.2", False), ("to_q", True)])
def test_a_wide_mlp_counts_for_the_compiler_unless_an_op_of_ours_holds_it(target, is_fused):
    chosen = "ops=reference,gelu_mlp=fast", f'lora.targets=["{target}"]'
    trainer = trainer_for("wan-tiny", *LORA, *chosen, "memory_budget=1", "model.ffn_dim=20000")
    trainer.admit()
    (batch,), (optimizer,) = trainer.batches(1), trainer.optimizers
    footprint = trainer._planner._measure(partial(trainer._passes, optimizer, True, batch.tensors, 1.0))
    assert footprint.largest > 0 and (footprint.largest == 4 * batch.tokens * 20000) != is_fused


@pytest.mark.gpu
def test_a_compiled_step_keeps_to_its_plan_with_a_lora_on_a_wide_mlp():
    chosen = (
        "device=cuda",
        "compile=true",
        "ops=fast",
        "model.ffn_dim=16384",
        'lora.targets=["ffn.net.0.proj", "ffn.net.2"]',
    )
    size = "data.frames=33", "data.height=128", "data.width=128", "model.num_layers=2"
    trainer = trainer_for("wan-tiny", *LORA, *chosen, *size, "memory_budget=100")
    trainer._planner._plans = trainer._planner._plans[:1]
    trainer.step()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert trainer.step().applied
    assert trainer._planner.peak / 4 < torch.cuda.max_memory_allocated() - before <= trainer._planner.peak
