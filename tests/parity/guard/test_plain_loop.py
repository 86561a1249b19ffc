"""`twinops.Guard` in one process, on a plain nn.Module and a closure."""

import itertools
import random
import socket
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import twinops
from tests.parity.guard.toy_loop import (
    CPU,
    FAULTS,
    KERNEL,
    RARE,
    SOUND,
    WATCH,
    Checkpointed,
    batch_of,
    build,
    no_faults,  # noqa: F401
    norm,
    passes,
    rows,
    train,
)
from twinops.parity.guard.capture import Capture

pytestmark = pytest.mark.usefixtures("uncompiled")


def test_the_guard_loads_nothing_of_the_trainer():
    script = (
        "import sys; from twinops import Guard\n"
        "print([name for name in sys.modules if name.startswith('twinops.train')])"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[3], capture_output=True)
    assert result.stdout.strip() == b"[]", result.stderr


@pytest.mark.parametrize("served", [False, True])
def test_audits_and_investigations_leave_no_trace(tmp_path, served):
    def accumulate(run):
        model = build(served)
        guard = twinops.Guard(model, tmp_path, watch=None if served else WATCH, audit_every=1, log=said.append)
        random.seed(0), numpy.random.seed(0)
        for number in range(8):
            x, spike = batch_of(number), 1e4 if number == 7 else 1
            run(guard, lambda: passes(model, x, lambda y: y * spike * (2 + random.random() + numpy.random.rand())))  # noqa: B023
        return (
            model.state_dict(),
            [x.grad for x in model.parameters()],
            random.random(),
            numpy.random.rand(),
            torch.rand(1),
        )

    said = []
    assert_close(accumulate(twinops.Guard.run), accumulate(lambda _, closure: closure()), atol=0, rtol=0)
    assert sum("audited, share of the bound used: gated_rms_norm" in line for line in said) == 7
    assert [(row["step"], row["cause"]) for row in rows(tmp_path)] == [(8, "data")]


def test_a_rerun_draws_what_the_step_drew_and_a_sound_step_is_run_once(tmp_path):
    def drawing(model, x):
        draws.append((random.random(), numpy.random.rand(), torch.rand(1).item(), model[2].num_batches_tracked.item()))
        return passes(model, x)

    model, draws = build(), []
    train(model, twinops.Guard(model, tmp_path), [0.5, 0.5, 0.5, torch.nan], drawing)
    assert [len(list(same)) for _, same in itertools.groupby(draws)] == [2, 1, 1, 2]


@pytest.mark.parametrize("served", [False, True])
def test_an_audit_finds_a_gradient_that_is_wrong_and_finite(tmp_path, served):
    model = build(served)
    guard = twinops.Guard(model, tmp_path, watch=None if served else WATCH, audit_every=2)
    assert all(train(model, guard, SOUND[:3]))
    FAULTS["backward"] = lambda dx, rare: dx * 1.03
    (outcome,) = train(model, guard, SOUND[:1])
    assert (outcome.ok, outcome.problem, outcome.cause, outcome.op) == (
        False,
        "an audit failed",
        "kernel",
        "gated_rms_norm",
    )


@pytest.mark.parametrize(("served", "reentrant"), [(True, None), (False, None), (True, False), (False, True)])
@pytest.mark.parametrize(
    ("direction", "fault"),
    [
        ("forward", lambda y, rare: y.masked_fill(rare, torch.nan)),
        ("backward", lambda dx, rare: dx.masked_fill(rare, torch.inf)),
        ("backward", lambda dx, rare: dx.masked_fill(rare, 1e7)),
    ],
)
def test_a_bad_step_is_traced_to_its_call_and_logged(tmp_path, direction, fault, served, reentrant):
    FAULTS[direction] = fault
    model = build(served, nn.Sequential if reentrant is None else Checkpointed)
    model.reentrant = reentrant
    guard = twinops.Guard(model, tmp_path, watch=None if served else WATCH, captures=1)
    outcomes = train(model, guard, [*SOUND, RARE, 0.5, RARE])
    bad, layer = outcomes[6], "0.norm" if served else "0"
    assert [one.ok for one in outcomes] == [True] * 6 + [False, True, False] and outcomes[8].capture is None
    assert (bad.cause, bad.op, bad.layer) == ("kernel", "gated_rms_norm", layer)
    row = rows(tmp_path)[0]
    assert [row[key] for key in ("format_version", "step", "layer", "pass")] == [1, 7, layer, direction]
    assert tmp_path / row["capture"] == bad.capture and "repeats" not in row
    assert KERNEL in (bad.capture.with_name(f"{bad.capture.stem}-report") / "report.md").read_text()
    assert Capture.load(bad.capture).judge(norm, CPU, strict=False).status == "fail"
    assert all(x.isfinite().all() for x in model.state_dict().values())


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(
    ("direction", "fault"),
    [
        ("forward", lambda y, rare: y.masked_fill(rare, torch.nan)),
        ("backward", lambda dx, rare: dx.masked_fill(rare, torch.nan)),
        ("backward", lambda dx, rare: dx.masked_fill(rare, 1e7)),
    ],
)
def test_without_a_reference_the_module_is_named(tmp_path, direction, fault, reentrant):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, rare):
            ctx.rare = rare
            return fault(x, rare) if direction == "forward" else x.clone()

        @staticmethod
        def backward(ctx, dx):
            return fault(dx, ctx.rare) if direction == "backward" else dx, None

    class Odd(nn.Linear):
        def forward(self, x):
            return Kernel.apply(super().forward(x), x == RARE)

    model = (nn.Sequential if reentrant is None else Checkpointed)(nn.Sequential(Odd(8, 8), nn.Tanh()), nn.Linear(8, 8))
    model[0][1], model.reentrant = nn.Identity(), reentrant
    bad = train(model, twinops.Guard(model, tmp_path), [*SOUND, RARE])[-1]
    assert (bad.ok, bad.op, bad.layer, bad.capture, rows(tmp_path)[0]["pass"]) == (False, None, "0.0", None, direction)


def test_buffers_that_a_pass_replaces(tmp_path):
    class Caching(nn.Linear):
        def __init__(self):
            super().__init__(8, 8)
            self.table, self.calls, self.cached = nn.Buffer(torch.ones(1)), nn.Buffer(torch.zeros(())), 1

        def forward(self, x):
            if self.cached < 8:
                self.table, self.cached = torch.ones(8), 8
            self.calls = self.calls + 1
            seen.append(self.calls.item())
            return super().forward(x) * self.table[7]

    model, seen = Caching(), []
    assert [one.cause for one in train(model, twinops.Guard(model, tmp_path), [0.5, torch.nan])] == [None, "data"]
    assert seen == [1, 1, 2, 2] and model.calls == 2


def test_sound_ops_are_cleared(tmp_path):
    model = build(served=True)
    guard = twinops.Guard(model, tmp_path)
    assert train(model, guard, [0.5, torch.nan])[-1].cause == "data"
    model[2].weight.data[0] = torch.nan
    assert [(one.cause, one.layer) for one in train(model, guard, [0.5])] == [("maths", "2")]
    assert rows(tmp_path)[0]["detail"].startswith("input is not finite in the model's inputs")
    assert rows(tmp_path)[1]["detail"].endswith("the output of 2, whose weight is not finite")


def test_a_bad_micro_batch_spoils_the_rest_of_its_accumulation_and_is_one_incident(tmp_path):
    FAULTS["backward"] = lambda dx, rare: dx.masked_fill(rare, torch.nan)
    model = build()
    guard = twinops.Guard(model, tmp_path, watch=WATCH)
    outcomes = [guard.run(lambda first=first: passes(model, batch_of(1, first))) for first in (0.5, RARE, 0.5, 0.5)]
    assert [one.cause for one in outcomes] == [None, "kernel", "kernel", "kernel"] and len(rows(tmp_path)) == 1
    assert guard.run(lambda: model.zero_grad() or passes(model, batch_of(1))).ok


def test_a_loss_scaler_overflows_in_peace_and_hides_no_fault(tmp_path):
    def steps(guarded, firsts):
        model, scaler = build(), torch.amp.GradScaler("cpu", init_scale=2.0**22, growth_interval=4)
        guard, optimizer = twinops.Guard(model, tmp_path, watch=WATCH), torch.optim.SGD(model.parameters(), lr=1e-3)

        def closure():
            with torch.autocast("cpu", torch.float16):
                loss = (model(x) - 1).tanh().mean()
            scaler.scale(loss).backward()
            return loss

        for number, first in enumerate(firsts):
            x = batch_of(number, first)
            if guard.run(closure).ok if guarded else closure() is not None:
                scaler.step(optimizer)
                scaler.update()
            optimizer.zero_grad()
        return model.state_dict(), scaler.get_scale()

    assert_close(guarded := steps(True, [0.5] * 20), steps(False, [0.5] * 20), atol=0, rtol=0)
    assert guarded[1] < 2.0**22 and rows(tmp_path) == []
    FAULTS["backward"] = lambda dx, rare: dx.masked_fill(rare, torch.nan)
    steps(True, [0.5] * 12 + [RARE])
    assert [(row["step"], row["cause"], row["layer"]) for row in rows(tmp_path)] == [(13, "kernel", "0")]


def test_a_compiled_model_is_traced_uncompiled_and_a_fault_of_its_compiler_is_told(tmp_path):
    def compiler(graph, _):
        builds.append(graph)
        return lambda *inputs: [y * (torch.nan if is_broken else 1) for y in graph(*inputs)]

    builds, is_broken = [], False
    model = torch.compile(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), backend=compiler, fullgraph=True)
    guard = twinops.Guard(model, tmp_path)
    assert [(one.cause, one.layer) for one in train(model, guard, [0.5, torch.inf, 0.5])][1] == ("data", None)
    is_broken = True
    assert train(model, guard, [0.5])[0].cause == "compiler" and len(builds) == 1


@pytest.mark.parametrize(
    ("errors", "cause", "op"),
    [
        ([torch.nan], "transient", None),
        ([torch.nan, 1, 1, torch.nan], "kernel", "gated_rms_norm"),
        ([torch.nan, 1, 1.5], "kernel", "gated_rms_norm"),
        ([torch.nan, 1] * 20, "kernel", "gated_rms_norm"),
    ],
)
def test_a_fault_that_does_not_repeat(tmp_path, errors, cause, op):
    errors = iter(errors)
    FAULTS["forward"] = lambda y, rare: y * next(errors, 1) if rare.any() else y
    model = build()
    bad = train(model, twinops.Guard(model, tmp_path, watch=WATCH), [0.5, RARE])[-1]
    (row,) = rows(tmp_path)
    assert (bad.ok, bad.cause, bad.op) == (False, cause, op)
    assert row["repeats"] is False if op else (row["rank"], row["host"]) == (0, socket.gethostname())
