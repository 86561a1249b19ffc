"""`twinops.Guard` in one process, on a plain nn.Module and a closure."""

import itertools
import json
import random
import socket
import subprocess
import sys
from copy import deepcopy
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import twinops
from twinops.errors import UsageError
from twinops.fast import uncompiled as fast_ops
from twinops.parity.guard.audit import Auditor
from twinops.parity.guard.capture import Capture
from twinops.parity.guard.finding import Finding
from twinops.parity.guard.incidents import Incidents
from twinops.parity.guard.step import SINGLE_PROCESS, Step
from twinops.parity.guard.stragglers import Stragglers

pytestmark = pytest.mark.usefixtures("uncompiled")

CPU, RARE = torch.device("cpu"), 77.0
KERNEL = f"{__name__}:norm"
FAULTS = {}  # "forward" or "backward": a function of a tensor, and of where the input is RARE


def norm(x, gate, weight, eps=1e-6):
    x, rare = x * 1, gate.detach() == RARE
    if x.requires_grad and "backward" in FAULTS:
        x.register_hook(lambda dx: FAULTS["backward"](dx, rare))
    return FAULTS.get("forward", lambda y, rare: y)(fast_ops.gated_rms_norm(x, gate, weight, eps=eps), rare)


@pytest.fixture(autouse=True)
def no_faults(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    FAULTS.clear()


class Block(nn.Module):
    """Its kernel is served by `twinops.nn`, or else is called as it is."""

    def __init__(self, served):
        super().__init__()
        self.linear, self.gain = nn.Linear(8, 8), nn.Parameter(torch.ones(8))
        self.norm = twinops.nn.Op("gated_rms_norm", ops=f"fast,gated_rms_norm={KERNEL}") if served else None

    def forward(self, x):
        return x + (self.norm or norm)(self.linear(x), x, self.gain)


class Checkpointed(nn.Sequential):
    reentrant = False

    def forward(self, x):
        for layer in self:
            x = checkpoint(layer, x.requires_grad_(), use_reentrant=self.reentrant)
        return x


def build(served=False, kind=nn.Sequential):
    torch.manual_seed(0)
    return kind(Block(served), Block(served), nn.BatchNorm1d(8), nn.Dropout(0.1))


def batch_of(number, first=0.5):
    x = torch.randn(6, 8, generator=torch.Generator().manual_seed(number))
    x[0, 0] = first
    return x


def passes(model, x, spoil=lambda loss: loss):
    (loss := spoil((model(x) - 1).tanh().sum())).backward()
    return loss


def train(model, guard, firsts, run=passes):
    """Take a step for each value of the batch's first element, and return the outcomes."""
    optimizer, outcomes = torch.optim.SGD(model.parameters(), lr=1e-3), []
    for number, first in enumerate(firsts):
        x = batch_of(number, first)
        outcomes.append(guard.run(lambda: run(model, x)))  # noqa: B023
        if outcomes[-1].ok:
            optimizer.step()
        optimizer.zero_grad()
    return outcomes


def rows(folder):
    log = folder / "incidents.jsonl"
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


WATCH, SOUND = {"gated_rms_norm": KERNEL}, [0.5] * 6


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


def test_a_closure_that_takes_another_batch_each_time_blames_no_hardware(tmp_path):
    model, numbers = build(), itertools.count()
    bad = twinops.Guard(model, tmp_path).run(
        lambda: passes(model, batch_of(n := next(numbers), 0.5 if n else torch.nan))
    )
    assert bad.cause == "unknown" and "must repeat its data" in rows(tmp_path)[0]["detail"]


@pytest.mark.parametrize(("batches", "words"), [(9, "step 1 gave a loss of"), (1, "raised StopIteration")])
def test_a_closure_that_takes_its_own_batch_is_told_on_the_first_step(tmp_path, batches, words):
    model, loader, said = build(), map(batch_of, range(batches)), []
    assert twinops.Guard(model, tmp_path, log=said.append).run(lambda: passes(model, next(loader))).ok
    assert len(said) == 1 and words in said[0] and "take the batch" in said[0]


def test_a_watched_function_that_the_model_never_calls_is_named(tmp_path):
    model, said = build(), []
    watch = WATCH | {"rms_norm": "twinops.reference:rms_norm"}
    assert all(train(model, twinops.Guard(model, tmp_path, watch=watch, log=said.append), SOUND[:2]))
    assert said == ["watch: step 1 made no call of twinops.reference:rms_norm that could be judged"]


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("problem", ["an audit failed", "its loss is not finite"])
def test_bad_gradients_that_look_sound_spoil_their_accumulation_too(tmp_path, problem, set_to_none):
    model = build()
    guard = twinops.Guard(model, tmp_path, watch=WATCH, audit_every=1)
    if problem == "an audit failed":
        FAULTS["backward"] = lambda dx, rare: dx * 1.03
    outcomes = [guard.run(lambda: passes(model, batch_of(0), lambda loss: loss + (0 if FAULTS else torch.inf)))]
    FAULTS.clear()
    outcomes += [guard.run(lambda number=number: passes(model, batch_of(number))) for number in (1, 2)]
    assert [one.problem for one in outcomes] == [problem] * 3 and len(rows(tmp_path)) == 1
    assert guard.run(lambda: model.zero_grad(set_to_none) or passes(model, batch_of(3))).ok


def test_micro_batches_that_share_a_number_share_an_audit(tmp_path):
    model, said = build(), []
    guard = twinops.Guard(model, tmp_path, watch=WATCH, audit_every=2, log=said.append)
    for step in (1, 1, 2, 2, 2, 3, 4, 4):
        guard.run(lambda: passes(model, batch_of(0)), step=step)
    assert [line.partition(",")[0] for line in said] == ["step 2 audited", "step 4 audited"]


def test_a_restart_keeps_the_captures_that_earlier_rows_name(tmp_path):
    def start(weight):
        (model := build())[0].gain.data.fill_(weight)
        return train(model, twinops.Guard(model, tmp_path, watch=WATCH, captures=3), [RARE])[0].capture

    FAULTS["forward"] = lambda y, rare: y.masked_fill(rare, torch.nan)
    first = start(1.0)
    first.with_stem(f"{first.stem}-shrunk").touch()  # as a replay leaves it, which does not count
    captures = [first, *map(start, (2.0, 1.0, 3.0))]
    assert [Capture.load(path).arguments["weight"][0] for path in captures] == [1, 2, 1, 3] and captures[2] == first
    assert [tmp_path / row["capture"] for row in rows(tmp_path)] == captures and start(4.0) is None


def test_a_loss_that_goes_wrong_outside_the_model_blames_no_part_of_it(tmp_path):
    model = build()
    for spoil in (lambda loss: loss * torch.nan, lambda loss: (-loss.abs()).sqrt()):
        model.zero_grad()
        assert twinops.Guard(model, tmp_path).run(partial(passes, model, batch_of(0), spoil)).layer is None
    assert [row["detail"].endswith("not finite is the loss") for row in rows(tmp_path)] == [True, True]


@pytest.mark.parametrize("reentrant", [False, True])
def test_reruns_add_nothing_to_weights_that_are_outside_the_model(tmp_path, reentrant):
    def accumulate(guarded):
        model, head, temperature = build(), nn.Linear(8, 8), nn.Parameter(torch.ones(()))
        run = twinops.Guard(model, tmp_path, watch=WATCH, audit_every=1).run if guarded else lambda closure: closure()

        def closure():
            y = checkpoint(head, model(batch_of(0)), use_reentrant=reentrant)
            (loss := (y * temperature).tanh().sum()).backward()
            return loss

        assert run(closure) and run(closure)
        return [x.grad for x in (*model.parameters(), *head.parameters(), temperature)]

    assert_close(accumulate(True), accumulate(False), atol=0, rtol=0)


def test_several_models_are_guarded_as_one_dict(tmp_path):
    both = nn.ModuleDict({"body": build(), "head": nn.Linear(8, 8)})
    both.head.weight.data[0, 0] = torch.nan
    outcome = twinops.Guard(both, tmp_path).run(lambda: passes(both.head, both.body(batch_of(0))))
    assert (outcome.cause, outcome.layer) == ("maths", "head")


def test_a_loop_that_keeps_bad_gradients_is_told_once(tmp_path):
    model, said = build(), []
    guard = twinops.Guard(model, tmp_path, log=said.append)
    assert not any(guard.run(partial(passes, model, batch_of(0, first))) for first in (torch.nan, 0.5, 0.5, 0.5))
    assert len(said) == 3 and "call zero_grad() after a bad step too" in said[2]


def test_a_forward_pass_outside_the_closure_is_told(tmp_path):
    model, said = build(), []
    loss = model(batch_of(0)).tanh().sum()
    assert twinops.Guard(model, tmp_path, log=said.append).run(lambda: loss.backward() or loss).ok
    assert len(said) == 1 and said[0].endswith("run the whole forward pass in it")


@pytest.mark.parametrize("step", [numpy.int64(7), torch.tensor(7)])
def test_a_step_of_any_integer_type_gets_its_row(tmp_path, step):
    model = build()
    twinops.Guard(model, tmp_path).run(partial(passes, model, batch_of(0, torch.nan)), step=step)
    assert [row["step"] for row in rows(tmp_path)] == [7]


def test_misuse_is_refused(tmp_path):
    model = build()
    before, optimizer = deepcopy(model[0].state_dict()), torch.optim.SGD(model.parameters(), lr=1)
    (tmp_path / "file").touch()
    for call, words in [
        (lambda: twinops.Guard("model", tmp_path), "torch.nn.Module"),
        (lambda: twinops.Guard(model, tmp_path / "file"), "cannot make the folder"),
        (lambda: twinops.Guard(model, None), "path of a folder"),
        (lambda: twinops.Guard(model, tmp_path, log=True), "log must be a function"),
        (lambda: twinops.Guard(model, tmp_path).run(lambda: 0.0, step="3"), "step must be a whole number"),
        (lambda: twinops.Guard(model, tmp_path, audit_every=-1), "audit_every"),
        (lambda: twinops.Guard(model, tmp_path, spike_factor=0.5), "spike_factor"),
        (lambda: twinops.Guard(model, tmp_path, watch={"rms_nrom": KERNEL}), "rms_norm"),
        (lambda: twinops.Guard(model, tmp_path).run(torch.ones(())), "a function"),
        (lambda: twinops.Guard(model, tmp_path).run(lambda: None), "return the loss"),
        (lambda: twinops.Guard(model, tmp_path).run(lambda: model(batch_of(0)).sum()), "must call backward"),
        (lambda: twinops.Guard(model, tmp_path).run(lambda: passes(build(), batch_of(0))), "of that model"),
        (
            lambda: twinops.Guard(model, tmp_path).run(lambda: (passes(model, batch_of(0)), optimizer.step())),
            "must not",
        ),
    ]:
        with pytest.raises(UsageError, match=words):
            call()
    assert_close(model[0].state_dict(), before, atol=0, rtol=0)


@given(st.lists(st.lists(st.sampled_from([1.0, 1.2, 3.0]), min_size=2, max_size=2), max_size=30))
def test_a_rank_is_named_once_and_only_if_it_stays_slow(times):
    stragglers = Stragglers()
    named = [stragglers.record([1.0, *others]) for others in times + [[3.0, 1.0]] * 5]
    assert named.count(1) == 1 and 0 not in named
    for step, rank in enumerate(named[: len(times)]):
        assert rank is None or [one[rank - 1] for one in times[step - 4 : step + 1]] == [3.0] * 5


@given(
    st.sampled_from(["my_kernels:scan", "../a b/kernels.py:scan", "x" * 300]) | st.text(st.characters(codec="utf-8"))
)
def test_any_backend_gives_a_plain_file_name(tmp_path_factory, backend):
    model, folder = (
        SimpleNamespace(backend_of=lambda capture: backend, device=CPU, ranks=SINGLE_PROCESS),
        tmp_path_factory.mktemp("run"),
    )
    finding = Finding("maths", "", Capture("rms_norm", {"x": torch.ones(2, 4)}, {}))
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
