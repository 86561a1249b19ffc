"""The guard on a plain nn.Module and a closure, with no Trainer."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from twinops import fast
from twinops.ops import Ops
from twinops.parity.guard.audit import Auditor
from twinops.parity.guard.capture import Capture
from twinops.parity.guard.gradients import SpikeDetector
from twinops.parity.guard.incidents import Incidents
from twinops.parity.guard.investigation import Finding, investigate
from twinops.parity.guard.step import SINGLE_PROCESS, Step, TappedModel
from twinops.parity.guard.tracing import Taps

pytestmark = pytest.mark.usefixtures("uncompiled")

CPU, RARE = torch.device("cpu"), 77.0


class Block(nn.Module):
    def __init__(self, ops):
        super().__init__()
        self.ops, self.linear, self.gain = ops, nn.Linear(8, 8), nn.Parameter(torch.ones(8))

    def forward(self, x):
        return x + self.ops.gated_rms_norm(self.linear(x), x, self.gain)


def tapped_model():
    torch.manual_seed(0)
    taps = Taps(Ops.parse("fast"))
    module = nn.Sequential(Block(taps.ops), Block(taps.ops), nn.BatchNorm1d(8))
    return TappedModel({"model": module}, taps, "fast", CPU)


def step_of(model, number, first=0.5, **options):
    x = torch.randn(6, 8, generator=torch.Generator().manual_seed(number))
    x[0, 0] = first

    def closure():
        (loss := (model.modules["model"](x) - 1).tanh().sum()).backward()
        return loss

    return model.step(number, closure, micro_batches=lambda: [{"x": x}], **options)


def plant(monkeypatch, forward=lambda y, rare: y, backward=lambda dx, rare: dx):
    sound = fast.gated_rms_norm

    def faulty(x, gate, *rest, **options):
        x, rare = x * 1, gate.detach() == RARE
        if x.requires_grad:
            x.register_hook(lambda dx: backward(dx, rare))
        return forward(sound(x, gate, *rest, **options), rare)

    monkeypatch.setattr(fast, "gated_rms_norm", faulty)


def test_the_guard_loads_nothing_of_the_trainer():
    script = (
        "import sys; from twinops.parity.guard import audit, gradients, incidents, investigation, step\n"
        "print([name for name in sys.modules if name.startswith('twinops.train')])"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[3], capture_output=True)
    assert result.stdout.strip() == b"[]", result.stderr


def test_an_audit_passes_a_sound_op_and_leaves_weights_buffers_and_gradients_alone():
    model, said = tapped_model(), []
    module = model.modules["model"]
    module[0].gain.grad = gradient = torch.full((8,), 3.0)
    before = {name: x.clone() for name, x in module.state_dict().items()}
    auditor = Auditor(said.append, every=2)
    assert [auditor.audit(step_of(model, number), ["gated_rms_norm"]) for number in (1, 2, 3)] == [None] * 3
    assert len(said) == 1 and said[0].startswith("step 2 audited, share of the bound used: gated_rms_norm")
    assert_close(module.state_dict(), before, atol=0, rtol=0)
    assert module[0].gain.grad is gradient and (gradient == 3).all() and module[1].gain.grad is None


def test_an_audit_finds_a_gradient_that_is_wrong_and_finite(monkeypatch):
    plant(monkeypatch, backward=lambda dx, rare: dx * 1.03)
    finding = Auditor(print, every=1).audit(step_of(tapped_model(), 1), ["gated_rms_norm"])
    assert (finding.cause, finding.capture.op, finding.capture.facts["pass"]) == (
        "kernel",
        "gated_rms_norm",
        "backward",
    )


@pytest.mark.parametrize(
    ("direction", "fault"),
    [
        ("forward", lambda y, rare: y.masked_fill(rare, torch.nan)),
        ("backward", lambda dx, rare: dx.masked_fill(rare, torch.inf)),
        ("backward", lambda dx, rare: dx.masked_fill(rare, 1e5)),
    ],
)
def test_a_bad_step_is_traced_to_its_call_and_logged(monkeypatch, tmp_path, direction, fault):
    plant(monkeypatch, **{direction: fault})
    model, spikes, said = tapped_model(), SpikeDetector(factor=50), []
    spikes.recent[""] = [30.0] * 5
    bad = step_of(model, 20, RARE, spikes=spikes)
    finding = investigate(bad, step_of(model, 19, spikes=spikes))
    assert str(finding).startswith(f"the kernel: gated_rms_norm in 0, {direction}")

    incidents = Incidents(tmp_path, said.append, max_captures=1)
    path = incidents.save_capture(bad, finding)
    incidents.log_bad_step(bad, "it is bad", finding, capture=path)
    row = json.loads((tmp_path / "incidents.jsonl").read_text())
    assert [row[key] for key in ("format_version", "step", "cause", "layer")] == [1, 20, "kernel", "0"]
    assert Capture.load(tmp_path / row["capture"]).judge(fast.gated_rms_norm, CPU).status == "fail"
    assert incidents.save_capture(bad, finding) is None and "no capture is saved" in said[-1]


def test_sound_ops_are_cleared():
    model = tapped_model()
    assert str(investigate(step_of(model, 2, torch.nan))).startswith("the data: x is not finite in the batch")
    assert investigate(step_of(model, 2)).cause == "unknown"
    model.modules["model"][2].weight.data[0] = torch.nan
    finding = investigate(step_of(model, 2))
    assert finding.cause == "maths" and finding.detail.endswith("not finite is the output of 2")


@given(
    st.sampled_from(["my_kernels:scan", "../a b/kernels.py:scan", "x" * 300]) | st.text(st.characters(codec="utf-8"))
)
def test_any_backend_gives_a_plain_file_name(tmp_path_factory, backend):
    model, folder = (
        SimpleNamespace(backend=lambda op: backend, device=CPU, ranks=SINGLE_PROCESS),
        tmp_path_factory.mktemp("run"),
    )
    finding = Finding("kernel", "", Capture("rms_norm", {"x": torch.ones(2, 4)}, {}))
    path = Incidents(folder, print, max_captures=1).save_capture(Step(model, 3, rerun=None), finding)
    assert path.parent == folder / "captures" and not {*path.name} & {*":/\\ "}
    assert Capture.load(path).facts["environment"]["backend"] == backend


def test_by_default_audits_never_take_a_hundredth_of_the_time(monkeypatch):
    """With what each op's audit costs gdn-370m on an H200, in steps."""
    costs, clock, audited = {"norm": 2.4, "conv": 2.2, "scan": 30, "gated": 2, "loss": 3.3}, [0.0], []
    model, auditor = SimpleNamespace(backend=lambda op: "triton", ranks=SINGLE_PROCESS), Auditor(print)

    def judge(step, ops, seed):
        audited.extend(ops)
        clock[0] += costs[ops[0]]

    monkeypatch.setattr("twinops.parity.guard.audit.time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(auditor, "judge", judge)
    for step in range(1, 20_001):
        auditor.audit(Step(model, step, rerun=None), list(costs))
        auditor.count_step(1.0)
        assert auditor.seconds < 0.01 * step
    assert audited[:10] == 2 * list(costs) and auditor.seconds < 0.005 * 20_000
