"""Faults in the ops, which a real run must stop on with the compiler on."""

import json
from functools import partial
from importlib import import_module

import pytest
import torch
from torch import nn

import twinops
from tests.parity.gate.helpers import Stack, aten, miscompiling, rows, run, with_gradient
from tests.train.video.helpers import settings
from twinops import fast, parity
from twinops.fast.common import steps
from twinops.fast.cross_entropy import torch as cross_entropy
from twinops.fast.norm import torch as norm
from twinops.fast.projections import torch as projections
from twinops.fast.sparse_attention import torch as sparse
from twinops.parity import ParityFailure
from twinops.parity.guard.capture import Capture
from twinops.train import Trainer

pytestmark = pytest.mark.usefixtures("empty_cache")
# 3 x 4 x 4 tiles, and a ramp that starts at a sparsity of 0.
RAMP = settings("attention.tile=[1,2,2]", "ramp.every=2", "ramp.rate=0.25", "model.num_layers=1", "validation.every=0")
RAMP += [*settings("data.frames=5", "logging.tensorboard=false"), "--ops", "reference,video_sparse_attention=fast"]


class Normed(nn.Linear):
    def __init__(self, ops, width=8):
        super().__init__(width, width)
        self.ops = ops

    def forward(self, x):
        return self.ops.rms_norm(super().forward(x))


@pytest.fixture
def fresh_norm(monkeypatch):
    """The norm's steps as in a new process: Dynamo has no graph of them, and later tests get none of these."""

    def renew():
        for name, varying in (("forward", 3), ("backward", 4)):
            function = getattr(norm, name).__wrapped__
            copy = type(function)(function.__code__.replace(), function.__globals__, name)
            monkeypatch.setattr(norm, name, steps.step(varying)(copy))

    renew()
    return renew


def test_a_wrong_inductor_result_stops_the_command_and_is_not_cached(twinops, config_file, tmp_path, fresh_norm):
    with miscompiling(aten.rsqrt.default, 1.01):
        result = twinops("train", config_file, "--ops", "reference,add_rms_norm=fast", "--out", "run")
    assert result.status == 1 and "add_rms_norm (compiled) failed its parity check" in result.err
    assert not rows(tmp_path / "run/metrics.jsonl") and not list(tmp_path.glob("cache/certificates/*"))


def test_a_cached_certificate_does_not_cover_other_code_from_the_compiler(tmp_path, fresh_norm, judged):
    recipe = partial(Stack, lambda ops: [Normed(ops)])
    run(tmp_path / "first", recipe())
    judged.clear()
    fresh_norm()
    run(tmp_path / "again", recipe())
    assert judged == []
    fresh_norm()
    only_in_the_backward = lambda graph: sum(node.target is aten.sub.Tensor for node in graph.nodes)  # noqa: E731
    with (
        miscompiling(aten.rsqrt.default, 1.01, only_in_the_backward),
        pytest.raises(ParityFailure, match="failed its parity check: dx"),
    ):
        run(tmp_path / "miscompiled", recipe())
    assert not rows(tmp_path / "miscompiled/metrics.jsonl")


def test_a_top_k_that_is_wrong_above_16_tiles_stops_a_ramp_from_0_at_once(twinops, monkeypatch, tmp_path):
    best = sparse.top_k_mask
    monkeypatch.setattr(
        sparse, "top_k_mask", lambda scores, kept: best(-scores if scores.shape[-1] > 16 else scores, kept)
    )
    result = twinops("train", "wan-tiny", *RAMP, "--steps", 6, "--out", "run")
    assert result.status == 1 and "video_sparse_attention (compiled) failed" in result.err
    assert "of 48 tiles kept" in result.err and not rows(tmp_path / "run/metrics.jsonl")


@pytest.mark.slow
@pytest.mark.parametrize("compile", ["false", "true"])
def test_a_top_k_that_is_wrong_at_one_sparsity_stops_the_ramp_there(twinops, monkeypatch, tmp_path, compile):
    best = sparse.top_k_mask
    monkeypatch.setattr(sparse, "top_k_mask", lambda scores, kept: best(scores, kept + (kept == 24)))
    words = [*RAMP[:-2], *settings(f"compile={compile}")] if compile == "true" else RAMP
    result = twinops("train", "wan-tiny", *words, "--steps", 6, "--out", "run")
    assert result.status == 1 and "video_sparse_attention (compiled) failed" in result.err
    assert [row["step"] for row in rows(tmp_path / "run/metrics.jsonl")] == [1, 2, 3]
    calls = json.loads((tmp_path / "run/certificate.json").read_text())["calls"]
    assert [call["setting"] for call in calls if "video" in call["op"]] == ["top-k 48", "top-k 36"]
    assert (tmp_path / "run/checkpoints/step-00000003").is_dir()


def test_a_fault_in_the_build_for_validation_stops_the_run(twinops, config_file, monkeypatch):
    sound = cross_entropy.losses

    def losses(logits, labels, dtype):
        return sound(logits * (1.01 if dtype is None else 1), labels, dtype)

    monkeypatch.setattr(cross_entropy, "losses", losses)
    result = twinops("train", config_file, "--ops", "reference,linear_cross_entropy=fast", "--out", "run")
    assert result.status == 1 and "linear_cross_entropy (compiled) failed" in result.err


@pytest.mark.parametrize(
    ("when", "condition"),
    [
        (lambda x, weight: not torch.is_grad_enabled() and not torch.is_inference_mode_enabled(), "without gradients"),
        (lambda x, weight: torch.is_inference_mode_enabled(), "in inference mode"),
        (lambda x, weight: torch.is_autocast_enabled("cpu"), "under autocast"),
        (lambda x, weight: x.requires_grad and not weight.requires_grad, "with weight frozen"),
        (lambda x, weight: weight.requires_grad and not x.requires_grad, "with x frozen"),
    ],
)
def test_every_mode_of_calling_is_judged(tmp_path, monkeypatch, when, condition):
    sound = fast.rms_norm
    monkeypatch.setattr(
        fast, "rms_norm", lambda x, weight, **rest: sound(x, weight, **rest) * (1 + when(x, weight) / 99)
    )
    with pytest.raises(ParityFailure, match=condition):
        run(tmp_path, Stack(lambda ops: [twinops.nn.RMSNorm(8)]))


def test_a_wrong_backward_of_the_projections_stops_the_run(twinops, config_file, monkeypatch):
    sound = projections._summed_matmuls
    monkeypatch.setattr(projections, "_summed_matmuls", lambda lefts, rights: 1.01 * sound(lefts, rights))
    result = twinops("train", config_file, "--ops", "reference,shared_projections=fast", "--out", "run")
    assert result.status == 1 and "shared_projections (torch) failed its parity check: dx" in result.err


def test_a_wrong_dq_from_sdpa_stops_the_run(twinops, monkeypatch):
    dense_attention = import_module("twinops.fast.dense_attention.torch")
    sound = dense_attention.scaled_dot_product_attention

    def sdpa(q, *rest, **options):
        return sound(with_gradient(q, lambda dq: 1.01 * dq), *rest, **options)

    monkeypatch.setattr(dense_attention, "scaled_dot_product_attention", sdpa)
    result = twinops("train", "wan-tiny", "--ops", "reference,dense_attention=fast", "--out", "run")
    assert result.status == 1 and "dense_attention (torch) failed its parity check: dq" in result.err


def test_a_wrong_dq_from_causal_attention_stops_the_run(twinops, config_file, monkeypatch):
    sliced = import_module("twinops.fast.causal_attention.torch")
    sound = sliced.backward
    monkeypatch.setattr(sliced, "backward", lambda *args: [1.01 * sound(*args)[0], *sound(*args)[1:]])
    result = twinops("train", config_file, "--ops", "reference,causal_attention=fast", "--out", "run")
    assert result.status == 1 and "causal_attention (torch) failed its parity check: dq" in result.err


@pytest.mark.parametrize("swapped", ["the op", "its helper", "a step"])
def test_an_op_that_is_swapped_in_does_not_pass_from_the_cache(tmp_path, monkeypatch, swapped):
    recipe, op, step = partial(Stack, lambda ops: [Normed(ops)]), fast.rms_norm, norm.forward
    run(tmp_path / "sound", recipe())
    if swapped == "the op":
        monkeypatch.setattr(fast, "rms_norm", lambda *args, **options: 0 * op(*args, **options))
    elif swapped == "its helper":
        monkeypatch.setattr("twinops.fast.norm._norm", lambda ops, op, x, *rest, **options: (0 * x, None))
    else:
        monkeypatch.setattr(norm, "forward", lambda *args: (0 * step(*args)[0], None))
    with pytest.raises(ParityFailure, match=r"rms_norm \(compiled\) failed"):
        run(tmp_path / "swapped", recipe())


@pytest.mark.parametrize("raising", [(Trainer, "rerun"), (Capture, "judge")])
@pytest.mark.parametrize("error", [ZeroDivisionError, torch.OutOfMemoryError])
def test_audits_go_on_after_one_has_raised(tmp_path, monkeypatch, capsys, raising, error):
    sound, method, errors, steps_begun = fast.rms_norm, getattr(*raising), [error("once")], []
    update = Trainer.step

    def once_raising(*args, **options):
        if errors:
            raise errors.pop()
        return method(*args, **options)

    def wearing(x, **options):
        return sound(with_gradient(x, lambda dx: dx * (1.03 if len(steps_begun) > 2 else 1)), **options)

    monkeypatch.setattr(*raising, once_raising)
    monkeypatch.setattr(fast, "rms_norm", wearing)
    monkeypatch.setattr(Trainer, "step", lambda self, **rest: steps_begun.append(None) or update(self, **rest))
    run(tmp_path, Stack(lambda ops: [Normed(ops)]), steps=4, audit_every=2)
    said = capsys.readouterr().out
    assert "step 2 is not audited" in said and "1 audits unfinished" in said
    assert [(one["step"], one["cause"]) for one in rows(tmp_path / "incidents.jsonl")] == [(4, "kernel")]


@pytest.mark.parametrize(("clamp", "passes"), [(-torch.inf, True), (-5, False)])
def test_an_input_with_a_fill_is_tried_at_other_scales(clamp, passes):
    def decay(x, g):
        return (x.to(torch.promote_types(x.dtype, torch.float32)) * g.exp()).to(x.dtype)

    tensors = {"inputs": {"x": "t d", "g": "t d"}, "outputs": {"y": "t d"}, "sizes": {"t": 20, "d": 8}}
    parity.register(parity.op_spec(decay, **tensors, fp32=["g"], fills={"g": nn.functional.logsigmoid}))
    report = parity.check(
        "decay", lambda x, g: decay(x, g.clamp(min=clamp)), quick=True, isolate=False, dtypes=["fp32"]
    )
    assert report.passed == passes and all("g from noise at scale" in one.case for one in report.failures)


def patched(ops, choice="fast"):
    twinops.patch(block := nn.Sequential(nn.RMSNorm(8, eps=1e-6), nn.Linear(8, 8)), ops=choice, log=None)
    return [block]


@pytest.mark.parametrize("make", [patched, lambda ops: [twinops.nn.RMSNorm(8)]])
@pytest.mark.parametrize("compile", [False, True])
def test_a_patched_model_in_a_recipe_is_audited_and_in_the_certificate(tmp_path, capsys, make, compile):
    certificate = run(tmp_path, Stack(make), audit_every=1, compile=compile)
    assert capsys.readouterr().out.count("audited, share of the bound used: rms_norm") == 2
    assert [(call["op"], call["range"]) for call in certificate["calls"]] == [("rms_norm", {})]
    assert len(certificate["blocks"]) == compile


def test_a_patched_models_nan_is_blamed_on_its_kernel_and_pinned(tmp_path, monkeypatch):
    sound, recipe = fast.rms_norm, Stack(patched)
    rare = recipe.batch(2, range(2, 4)).tensors["x"][0, 0, 0]
    monkeypatch.setattr(
        fast, "rms_norm", lambda x, *rest, **more: sound(x, *rest, **more).masked_fill(x == rare, torch.nan)
    )
    run(tmp_path, recipe, steps=3, policy="pin")
    (incident,) = rows(tmp_path / "incidents.jsonl")
    assert [incident[key] for key in ("cause", "op", "layer", "pin")] == [
        *("kernel", "rms_norm", "0.0", "fast,rms_norm=reference")
    ]
    assert not any(row["skipped"] for row in rows(tmp_path / "metrics.jsonl"))


def test_a_run_says_which_patched_ops_it_cannot_audit(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        fast.default, "_choose", lambda device_type: "uncompiled"
    )  # as triton is, it is another backend
    run(tmp_path, Stack(partial(patched, choice="compiled")), audit_every=1)
    said = "rms_norm in a patched module is certified but not audited, since it is pinned to compiled"
    assert capsys.readouterr().out.count(said) == 1
