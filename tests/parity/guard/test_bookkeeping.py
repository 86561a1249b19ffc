"""The guard's counts of slow ranks and of audits' time, and its names for files, with no model."""

from types import SimpleNamespace

import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.parity.guard.toy_loop import CPU
from twinops.parity.guard.audit import Auditor
from twinops.parity.guard.capture import Capture
from twinops.parity.guard.finding import Finding
from twinops.parity.guard.incidents import Incidents
from twinops.parity.guard.step import SINGLE_PROCESS, TrainingStep
from twinops.parity.guard.stragglers import Stragglers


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
    path = Incidents(folder, print, max_captures=1).save_capture(TrainingStep(model, 3, rerun=None), finding)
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
        auditor.audit(TrainingStep(model, step, rerun=None), list(costs))
        auditor.count_step(1.0)
        assert auditor.seconds < 0.01 * step
    assert audited[:10] == 2 * list(costs) and auditor.seconds < 0.005 * 20_000
