"""A step that goes wrong is not applied, its cause is named, and the evidence reproduces it."""

import json
import shlex
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from twinops import fast
from twinops.errors import RunError
from twinops.ops import REGISTERED, RegisteredOp
from twinops.parity.guard.capture import Capture
from twinops.train import (
    Batch,
    GuardConfig,
    LoggingConfig,
    LoopConfig,
    Objective,
    OptimizerConfig,
    Parts,
    Recipe,
    Trainer,
    run_recipe,
    sample_generator,
    train,
)
from twinops.train.parallel.ranks import ALONE
from twinops.train.step.checked_ops import CheckedOps
from twinops.train.step.execution import Execution

pytestmark = pytest.mark.usefixtures("uncompiled")

# The command, with a scan whose dv is NaN at a token with a value of beta that no check draws, but training reaches.
PLANTED = """
from twinops import fast
from twinops.cli import main
from twinops.fast import backends
backends._has_cpp_compiler = lambda: False
sound = fast.gated_delta_rule
def scan(q, k, v, g, beta, **options):
    v, rare = v * 1, (beta.detach() - RARE).abs() < 1e-7
    if v.requires_grad:
        v.register_hook(lambda dv: dv.masked_fill(rare[..., None], float("nan")))
    return sound(q, k, v, g, beta, **options)
fast.gated_delta_rule = fast.default.gated_delta_rule = fast.uncompiled.gated_delta_rule = scan
main()
"""


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def weights(run, step):
    return load_file(run / f"checkpoints/step-{step:08d}/model.safetensors")


@pytest.mark.slow
def test_a_kernel_that_fails_on_a_rare_value_at_a_late_step(config, config_file, tmp_path, monkeypatch, twinops):
    betas, scan = [], fast.gated_delta_rule
    with monkeypatch.context() as patch:
        patch.setattr(fast, "gated_delta_rule", lambda *x, **rest: betas.append(x[4:]) or scan(*x, **rest))
        every_step = replace(config.checkpoint, every=1, keep=9)
        model, no_validation = replace(config.model, attn=None), replace(config.validation, every=0)
        sound = replace(config, ops="fast", steps=20, checkpoint=every_step, validation=no_validation, model=model)
        train(sound, tmp_path / "sound")
    rare = betas[-5][0].max().item()  # of the second layer, on step 18

    def planted(*words):
        command = [sys.executable, "-c", PLANTED.replace("RARE", repr(rare)), *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True)

    stopped = planted("train", "sound/config.toml", "--out", "run", "--on-bad-step", "stop")
    assert stopped.returncode == 1 and "step 18 was not applied, since its gradient is not finite" in stopped.stderr
    assert "the kernel: gated_delta_rule in model.layers.1.attn, backward: dv [1, 64, 2, 8]" in stopped.stderr
    assert_close(weights(tmp_path / "run", 17), weights(tmp_path / "sound", 17), atol=0, rtol=0)

    (incident,) = lines(tmp_path / "run/incidents.jsonl")
    path = tmp_path / "run" / incident["capture"]
    capture = Capture.load(path)
    assert capture.upstream["do"].any() and capture.facts["environment"]["torch"] == torch.__version__
    replayed = planted("replay", path)
    assert replayed.returncode == 1 and "reproduced, the kernel: dv" in replayed.stdout
    small = Capture.load(path.with_name(f"{path.stem}-shrunk.safetensors"))
    assert small.arguments["beta"].flatten().tolist() == [rare]
    mended = twinops("replay", path)
    assert mended.status == 0 and "both paths agree here, but in the run itself, dv" in mended.out

    resumed = planted(*shlex.split(stopped.stderr.rpartition("twinops ")[2]))
    assert resumed.returncode == 0 and not any(row["skipped"] for row in lines(tmp_path / "run/metrics.jsonl"))
    assert_close(weights(tmp_path / "run", 20), weights(tmp_path / "sound", 20))


class Layer(torch.nn.Linear):
    def __init__(self, ops):
        super().__init__(8, 8)
        self.ops, self.gain = ops, torch.nn.Parameter(torch.ones(8))

    def forward(self, x):
        return x + self.ops.gated_rms_norm(super().forward(x), x, self.gain)


class Regression(Recipe):
    """On step 8, and only then, its first input is `odd`."""

    fingerprint = "none"

    def __init__(self, odd=77.0, spoil=lambda loss, x: loss):
        self.odd, self.spoil = odd, spoil

    def build(self, ops, device, *, resuming):
        self.model = torch.nn.Sequential(Layer(ops), Layer(ops)).to(device)
        return Parts([Objective("model", self.model, OptimizerConfig())], {"model": self.model}, list(self.model))

    def batch(self, step, samples):
        x = torch.stack([torch.randn(5, 8, generator=sample_generator(0, step, n, "x")) for n in samples])
        if step == 8:
            x[0, 0, 0] = self.odd
        return Batch({"x": x}, len(samples), len(samples))

    def loss(self, objective, tensors):
        return self.spoil(self.model(tensors["x"]).tanh().sum(), tensors["x"])


def plant(monkeypatch, forward=lambda y, odd: y, backward=lambda dgate, odd: dgate):
    sound = fast.gated_rms_norm

    def faulty(x, gate, *rest, **options):
        x, odd = x * 1, gate.detach() == 77
        if x.requires_grad:
            x.register_hook(lambda dx: backward(dx, odd))
        return forward(sound(x, gate, *rest, **options), odd)

    monkeypatch.setattr(fast, "gated_rms_norm", faulty)


def run(tmp_path, recipe=None, *, steps=10, resume=False, device="cpu", saving=None, ops="fast", **guard):
    config = LoopConfig(steps=steps, batch_size=4, device=device, guard=GuardConfig(**guard), compile=False)
    config = replace(config, ops=ops, logging=LoggingConfig(tensorboard=False), **({saving: True} if saving else {}))
    run_recipe(config, lambda: recipe or Regression(), tmp_path, resume=resume)
    incidents = lines(tmp_path / "incidents.jsonl") if (tmp_path / "incidents.jsonl").exists() else []
    return [row["step"] for row in lines(tmp_path / "metrics.jsonl") if row["skipped"]], incidents


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("saving", [None, "activation_checkpointing", "recompute_ops"])
@pytest.mark.parametrize(
    ("direction", "fault", "problem"),
    [
        ("forward", lambda y, odd: y.masked_fill(odd, torch.nan), "loss is not finite"),
        ("backward", lambda dx, odd: dx.masked_fill(odd, torch.inf), "gradient is not finite"),
        ("backward", lambda dx, odd: dx.masked_fill(odd, 1e5), "gradient spikes"),
    ],
)
def test_the_call_is_named(tmp_path, monkeypatch, direction, fault, problem, saving, device):
    plant(monkeypatch, **{direction: fault})
    skipped, (incident,) = run(tmp_path, saving=saving, device=device)
    assert skipped == [8] and problem in incident["problem"]
    assert [incident[key] for key in ("cause", "op", "layer", "pass")] == ["kernel", "gated_rms_norm", "0", direction]
    capture = Capture.load(tmp_path / incident["capture"])
    assert capture.arguments["gate"][0, 0, 0] == 77 and capture.upstream["dy"].isfinite().all()


def test_a_pinned_op_takes_the_step_again_and_stays_pinned(tmp_path, monkeypatch, capsys):
    run(tmp_path / "sound")
    plant(monkeypatch, lambda y, odd: y.masked_fill(odd, torch.nan))
    skipped, (incident,) = run(tmp_path / "pinned", policy="pin")
    assert skipped == [] and incident["pin"] == "fast,gated_rms_norm=reference"
    assert incident["pin"] in capsys.readouterr().out and incident["pin"] in (tmp_path / "pinned/run.json").read_text()
    assert_close(weights(tmp_path / "pinned", 10), weights(tmp_path / "sound", 10))


def test_a_users_kernel_is_captured_under_a_plain_name_and_pinned_away(tmp_path, monkeypatch):
    def norm(x, gate, weight):
        return fast.uncompiled.gated_rms_norm(x, gate, weight).masked_fill(gate == 77, torch.nan)

    monkeypatch.setitem(sys.modules, "own_kernels", SimpleNamespace(norm=norm))
    monkeypatch.setattr(sys, "path", list(sys.path))
    skipped, (incident,) = run(tmp_path, ops="fast,gated_rms_norm=own_kernels:norm", policy="pin")
    assert skipped == [] and (incident["cause"], incident["pin"]) == ("kernel", "fast,gated_rms_norm=compiled")
    assert incident["capture"] == "captures/step-00000008-gated_rms_norm-own_kernels_norm.safetensors"
    assert Capture.load(tmp_path / incident["capture"]).facts["environment"]["backend"] == "own_kernels:norm"


def test_only_a_pin_to_a_reference_stops_compiling(monkeypatch):
    monkeypatch.setitem(REGISTERED, "unused", RegisteredOp(torch.neg, kernel=None, spec=None))
    execution = replace(Execution.plan(LoopConfig(device="cpu")), compile=True)
    ops = CheckedOps("fast", execution, ALONE, log=None)
    for backend, is_eager in (("compiled", False), ("reference", True)):
        ops.switch_to(f"fast,rotary={backend}")
        assert ops.forces_eager == is_eager


def test_a_fault_that_does_not_come_back_is_transient(tmp_path, monkeypatch):
    run(tmp_path / "skipped", Regression(torch.nan))
    once = iter([torch.nan])
    plant(monkeypatch, lambda y, odd: y * next(once, 1) if odd.any() and torch.is_grad_enabled() else y)
    skipped, (incident,) = run(tmp_path / "once", policy="pin")
    assert (skipped, incident["cause"], incident.get("op"), incident["rank"]) == ([8], "transient", None, 0)
    assert_close(weights(tmp_path / "once", 10), weights(tmp_path / "skipped", 10), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("recipe", "cause", "words"),
    [
        (Regression(torch.nan), "data", "x is not finite in samples 28 to 31"),
        (Regression(1e6, lambda loss, x: loss + x.exp().sum()), "data", "x reaches 1e+06 in samples 28 to 31"),
        (Regression(spoil=lambda loss, x: loss * (1 + 1e4 * (x == 77).any())), "data", "look at samples 28 to 31"),
        (
            Regression(spoil=lambda loss, x: loss / (x != 77).all()),
            "maths",
            "is the dy that reaches gated_rms_norm in 1",
        ),
    ],
)
def test_sound_kernels_are_cleared(tmp_path, recipe, cause, words):
    skipped, (incident,) = run(tmp_path, recipe, policy="pin")
    assert skipped == [8] and incident["cause"] == cause and words in incident["detail"]


def test_an_overflow_in_the_reference_too_is_the_maths(tmp_path, twinops):
    class Overflowing(Regression):
        def loss(self, objective, tensors):
            x = tensors["x"]
            large = self.model[0].ops.gated_rms_norm(x, x * 1e30, self.model[0].gain * 1e6)
            return super().loss(objective, tensors) + 0 * large.sum()

    _, (incident,) = run(tmp_path, Overflowing(300.0))
    assert (incident["cause"], incident["op"], incident["pass"]) == ("maths", "gated_rms_norm", "forward")
    replayed = twinops("replay", tmp_path / incident["capture"])
    assert replayed.status == 1 and "reproduced, the maths" in replayed.out and "x=fp32[1, 1, 8]" in replayed.out


def test_trouble_in_tracing_is_told_and_does_not_end_the_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Trainer, "rerun", lambda *args, **options: 1 / 0)
    spoilt = Regression(spoil=lambda loss, x: loss / (x != 77).all())
    skipped, (incident,) = run(tmp_path, spoilt, audit_every=2)
    assert skipped == [8] and incident["cause"] == "unknown" and "ZeroDivisionError" in incident["detail"]
    assert capsys.readouterr().out.count("raised ZeroDivisionError: division by zero. The next is due") == 5


def test_a_resumed_run_remembers_the_usual_norm(tmp_path):
    def spiking():
        return Regression(spoil=lambda loss, x: loss * (1 + 1e4 * (x == 77).any()))

    with pytest.raises(RunError, match="step 8 was not applied, since its gradient spikes"):
        run(tmp_path, spiking(), policy="stop")
    assert run(tmp_path, spiking(), resume=True)[0] == [8]
    assert run(tmp_path / "off", spiking(), spike_factor=0) == ([], [])


def test_an_audit_finds_a_gradient_that_is_wrong_and_finite(tmp_path, monkeypatch):
    assert run(tmp_path / "sound", audit_every=1) == ([], [])
    run(tmp_path / "unaudited", audit_every=0)
    assert_close(weights(tmp_path / "sound", 10), weights(tmp_path / "unaudited", 10), atol=0, rtol=0)

    worn, update = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, **rest: worn.append(None) or update(self, **rest))
    plant(monkeypatch, backward=lambda dx, odd: dx * (1.03 if len(worn) > 2 else 1))
    skipped, incidents = run(tmp_path / "planted", steps=12, audit_every=4)
    assert skipped == list(range(4, 13)) and {(one["cause"], one["pass"]) for one in incidents} == {
        ("kernel", "backward")
    }
    assert len(list((tmp_path / "planted/captures").glob("*.safetensors"))) == GuardConfig().captures


class Adapted(Regression):
    """A frozen layer with a LoRA, behind a gate and a head that start at zero."""

    def __init__(self, broken):
        self.broken, self.odd = broken, 0.0

    def build(self, ops, device, *, resuming):
        names = ("frozen", "a", "b", "gate", "head", *self.broken)
        draws = {name: torch.zeros(8, 8) if name in ("b", "gate", "head") else torch.randn(8, 8) for name in names}
        self.model = torch.nn.ParameterDict(draws)
        self.model["frozen"].requires_grad_(False)
        return Parts([Objective("model", self.model, OptimizerConfig(lr=1e-9))], {"model": self.model})

    def loss(self, objective, tensors):
        x, p = tensors["x"], self.model
        loss = ((x + x @ (p["frozen"] + p["a"] @ p["b"]) @ p["gate"]) @ p["head"] - x).square().sum()
        return loss + 0 * p["dead"].sum() + (x[0, 0, 0] != 0) * p["fading"].sum() if self.broken else loss


def test_a_parameter_with_no_gradient_is_named_once(tmp_path, capsys):
    assert run(tmp_path / "sound", Adapted(()), spike_factor=0) == ([], [])
    _, incidents = run(tmp_path / "broken", Adapted(("unused", "dead", "fading")), spike_factor=0)
    found = [(one["step"], one["problem"].removeprefix("the gradient is "), *one["parameters"]) for one in incidents]
    assert found == [(1, "missing", "unused"), (5, "all zero", "dead"), (8, "all zero", "fading")]
    assert "step 5: the gradient is all zero for dead" in capsys.readouterr().out


@pytest.mark.gpu
def test_a_step_waits_for_the_gpu_once_and_not_for_its_update(recwarn, monkeypatch):
    trainer = Trainer(LoopConfig(device="cuda", compile=False), Regression())
    for _ in range(6):
        trainer.step()
    recwarn.clear()
    update, wait, still_busy = trainer.optimizers[0].update, torch.cuda.Event.synchronize, []

    def slow_update(*arguments):
        update(*arguments)
        torch.cuda._sleep(4_000_000_000)

    def waiting(event):
        wait(event)
        still_busy.append(not torch.cuda.current_stream().query())

    monkeypatch.setattr(trainer.optimizers[0], "update", slow_update)
    monkeypatch.setattr(torch.cuda.Event, "synchronize", waiting)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        trainer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert still_busy == [True] and not any("called a synchronizing" in str(warning.message) for warning in recwarn)


def test_compare_names_the_first_call_on_which_two_choices_part(twinops, config_file, monkeypatch):
    words = ["compare", config_file, "--ops", "fast", "--ops", "reference", "--steps", 2, "--set", "model.attn=none"]
    sound = twinops(*words)
    assert sound.status == 0 and "they agree within rounding on 40 calls" in sound.out

    plant(monkeypatch, backward=lambda dx, odd: dx * 1.001)
    parted = twinops(*words, "--capture", "call.safetensors")
    assert parted.status == 1 and "on step 1, at gated_rms_norm in model.layers.1.attn, backward" in parted.out
    assert "under --ops fast, dx" in parted.out and twinops("replay", "call.safetensors").status == 0
    plant(monkeypatch, lambda y, odd: y * 1.001)
    assert "at gated_rms_norm in model.layers.0.attn, forward" in twinops(*words).out
