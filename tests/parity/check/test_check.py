"""Test `twinops check` on users' functions, as they would run it."""

import json
import shlex
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from importlib import import_module

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.parity.cases import families
from twinops import fast, reference
from twinops.errors import UsageError
from twinops.ops import REGISTERED
from twinops.parity import SPECS, Case, FaultKind, Report, Verdict, assert_parity, check, op_spec, register
from twinops.parity.judge.axes import shrink
from twinops.parity.judge.fault_kinds import kind_names
from twinops.parity.judge.outside import Adapter
from twinops.parity.judge.trial import Trial, TrialOptions, outline

KERNELS = """
import ctypes, os, torch
from twinops import parity

def sound(x, w):
    return torch.nn.functional.rms_norm(x, w.shape, w, 1e-6)

def bad_tail(x, w):
    rows = x.reshape(-1, len(w))
    return torch.cat([sound(rows[:64], w), sound(rows[64:], w.detach())]).view(x.shape)

def dies(x, w):
    if len(w) == 128:
        ctypes.string_at(0)
    if len(w) == 129:
        os._exit(3)
    while len(w) == 5120:
        pass
    return sound(x, w)

calls = []

def wrong_at_first_in_fp16(x, w):
    calls.append(x.dtype)
    return sound(x, w) * (2 if calls == [torch.float16] else 1)

def declines(x, w):
    raise NotImplementedError("only on Tuesdays")

def softplus(x):
    return x.to(torch.promote_types(x.dtype, torch.float32)).logaddexp(torch.zeros(())).to(x.dtype)

def naive_softplus(x):
    return x.float().exp().log1p().to(x.dtype)

parity.register(parity.op_spec(softplus, inputs={"x": "n d"}, outputs={"y": "n d"}, sizes={"n": 40, "d": 96}))
"""


@pytest.fixture
def kernels(tmp_path):
    (tmp_path / "my_kernels.py").write_text(KERNELS)
    yield
    sys.modules.pop("my_kernels", None)
    REGISTERED.pop("softplus", None)


@pytest.fixture
def no_shrinking(monkeypatch):
    monkeypatch.setattr(import_module("twinops.parity.check.api"), "_SHRUNK_PER_OP", 0)


def verdicts(tmp_path):
    report = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    return {verdict["case"]: verdict for verdict in report["verdicts"]}


@pytest.mark.usefixtures("kernels")
def test_a_failure_is_shrunk_and_its_command_reproduces_it(twinops, tmp_path):
    words = ["--quick", "--dtype", "fp32", "--seed", 7, "--jobs", 1, "--json", "report.json", "--html", "report.html"]
    result = twinops("check", "rms_norm", "--impl", "my_kernels:bad_tail", *words)
    first = next(one for one in verdicts(tmp_path).values() if one["status"] == "fail")
    assert result.status == 1 and first["shrunk"].startswith("x=fp32[65, 8], weight=fp32[8]: dweight [8]")
    assert first["command"] in result.out and "<svg" in (tmp_path / "report.html").read_text()
    again = twinops(*shlex.split(first["command"])[1:])
    assert again.status == 1 and first["shrunk"].partition(": ")[2] in again.out


@pytest.mark.usefixtures("kernels")
def test_a_crash_or_a_hang_is_one_verdict(twinops, tmp_path, monkeypatch):
    monkeypatch.setattr(import_module("twinops.parity.check.api"), "_SHRUNK_PER_OP", 1)
    words = ["--case", "fp32, widths", "--timeout", 5, "--jobs", 1, "--device", "cpu", "--json", "report.json"]
    assert twinops("check", "rms_norm", "--impl", "my_kernels.py:dies", *words).status == 1
    found = {case.rpartition(" ")[2]: verdict for case, verdict in verdicts(tmp_path).items()}
    assert "SIGSEGV" in found["128"]["reason"] and found["128"]["shrunk"].startswith("x=fp32[1, 128]")
    assert "exit status 3" in found["129"]["reason"]
    assert "did not return in 5 s in dies (my_kernels.py:" in found["5120"]["reason"]
    assert [found[width]["status"] for width in ("2", "1024", "4096", "20000")] == ["pass"] * 3 + ["skipped"]


HANGS = """
import ctypes, os, tempfile
from twinops.parity.check.sweep import _deadline

def spins():
    while (lambda: True)():
        pass

def holds_the_gil():
    ctypes.PyDLL(None).pause()

for hang in [spins] * 150 + [holds_the_gil]:
    stacks = tempfile.TemporaryFile()
    if not (child := os.fork()):
        with _deadline(0.005 if hang is spins else 1, stacks):
            hang()
    os.waitpid(child, 0)
    stacks.seek(0)
    dump = stacks.read().decode()
    # On a busy machine, the time may be up before the call.
    assert dump.startswith("Timeout") and "in <module>" in dump, dump
assert "in holds_the_gil" in dump
"""


@pytest.mark.usefixtures("kernels")
def test_the_command_for_a_failure_that_passes_alone_keeps_the_dtypes(twinops):
    source, options = "my_kernels.py:wrong_at_first_in_fp16", {"dtypes": "fp16", "case": "scale 16", "isolate": False}
    (failure,) = check("rms_norm", source, **options).failures
    assert "it passes by itself" in failure.reason
    module = sys.modules["my_kernels"]
    module.calls.clear()
    assert twinops(*shlex.split(failure.command)[1:], "--in-process").status == 1
    module.calls.clear()
    (failure,) = check("rms_norm", lambda x, w: module.wrong_at_first_in_fp16(x, w), **options).failures
    assert "dtypes=('fp16',)" in failure.command


@pytest.mark.slow
def test_the_stack_of_a_hang_is_always_whole():
    """Hang 151 times, since faulthandler's watchdog alone crashes on a changing frame once in about a hundred."""
    subprocess.run([sys.executable, "-c", HANGS], check=True)


@pytest.mark.slow
@pytest.mark.usefixtures("kernels")
def test_exit_statuses_and_an_op_of_ones_own(twinops):
    words = ["--jobs", 1, "--dtype", "bf16"]
    assert twinops("check", "rms_norm", "--impl", "my_kernels:sound", "--shape", "3x5x24", *words).status == 0
    declined = twinops("check", "rms_norm", "--impl", "my_kernels:declines", "--quick", *words)
    assert declined.status == 2 and "only on Tuesdays" in declined.out and "no case could be judged" in declined.err
    own = twinops("check", "softplus", "--impl", "my_kernels:naive_softplus", "--case", "scale", *words)
    assert own.status == 1 and "fail: softplus (bf16, usual sizes: scale 32)" in own.out
    assert "with --impl" in twinops("check", "softplus").err


@pytest.mark.usefixtures("no_shrinking")
def test_the_pytest_helper_takes_a_closure_to_another_process():
    def scaled(factor):
        return lambda x, weight: fast.uncompiled.rms_norm(x, weight) * factor

    with pytest.raises(
        AssertionError, match=r"(?s)y \[67, 96\].*reproduce: twinops.parity.check\('rms_norm', function"
    ):
        assert_parity("rms_norm", scaled(1.03), case="bf16, width 96: scale 16", jobs=1)
    assert assert_parity("rms_norm", scaled(1), case="bf16, width 96: scale 16", isolate=False).counts["pass"] == 1


def test_a_case_that_needs_a_missing_keyword_is_listed_as_skipped():
    def conv(x, weight, bias=None, **unused):
        return fast.uncompiled.causal_conv1d(x, weight, bias)

    def forwarding(*args, **kwargs):
        return (lambda x, weight, bias=None: conv(x, weight, bias))(*args, **kwargs)

    for function in (conv, forwarding):
        report = check("causal_conv1d", function, case="two tokens", dtypes=["fp32"], device="cpu", isolate=False)
        assert [(one.status, one.reason) for one in report.verdicts] == [
            ("skipped", "the function takes no activation"),
            ("pass", ""),
        ]


def test_arguments_go_by_name_or_else_by_place():
    call = {"x": "x", "weight": "w", "weight_offset": 0.0}
    assert Adapter(SPECS["rms_norm"], lambda a, b, /, eps: (a, b, eps))(**call) == ("x", "w", 1e-6)
    assert Adapter(SPECS["rms_norm"], lambda weight, x, eps=1e-5: (x, weight, eps))(**call) == ("x", "w", 1e-5)
    assert Adapter(SPECS["rms_norm"], lambda *args: args)(**call) == ("x", "w", 1e-6)
    with pytest.raises(UsageError, match="needs bias, which is no argument of rms_norm"):
        Adapter(SPECS["rms_norm"], lambda x, weight, eps, bias: x)


def test_a_seed_decides_the_inputs():
    def errors(seed):
        report = check("rotary", fast.uncompiled.rotary, case="bf16, halves: one head", seed=seed, isolate=False)
        return [score.error for score in report.verdicts[0].scores]

    assert errors(1) == errors(1) != errors(2)


SMALL = [
    (op, case)
    for op in SPECS
    for family in families([op], [torch.float32])
    for case in family.cases
    if case.name.endswith(("memory and repeats", "indices and counts", "a window for each head", "empty segments"))
]


@given(st.sampled_from(SMALL), st.data())
def test_any_cut_of_a_case_is_a_call_that_the_reference_takes(chosen, data):
    op, case = chosen
    cuts = {}
    for name, axis in SPECS[op].axes(outline(SPECS[op], case)).items():
        start = data.draw(st.integers(0, axis.size - 1)) // axis.step * axis.step
        cuts[name] = start, data.draw(st.integers(start + 1, axis.size))
    trial = Trial(SPECS[op], case, getattr(reference, op), torch.device("cpu"), TrialOptions(cuts=cuts))
    trial.first_call()
    assert trial.results.keys() == trial.expected.keys() and all(x.isfinite().all() for x in trial.results.values())


def test_the_cut_cases_cover_every_op():
    assert {op for op, _ in SMALL} == set(SPECS)
    assert all(SPECS[op].axes(outline(SPECS[op], case)) for op, case in SMALL)


@given(st.integers(0, 999), st.integers(0, 6))
def test_shrinking_finds_the_one_token_and_head_that_matter(token, head):
    def fails(cuts):
        return token in range(*cuts.get("tokens", (0, 1000))) and head in range(*cuts.get("heads", (0, 7)))

    x, table = torch.empty(1, 1000, 7, 8), torch.empty(1000, 4)
    cuts = shrink(SPECS["rotary"].axes, {"x": x, "cos": table, "sin": table}, fails, 60)
    assert cuts == {"tokens": (token, token + 1), "heads": (head, head + 1)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sizes": {"n": 3}}, "sizes lacks the axis d"),
        ({"inputs": {"z": "n d"}}, "the reference has no argument z"),
        ({"fp32": ["w"]}, "no tensor named w"),
        ({"name": "rotary"}, "one of twinops' ops"),
    ],
)
def test_a_spec_that_cannot_work_is_refused(changes, message):
    fields = {"inputs": {"x": "n d"}, "outputs": {"y": "n d"}, "sizes": {"n": 3, "d": 4}, "name": "double"}
    with pytest.raises(UsageError, match=message):
        register(op_spec(lambda x: 2 * x, **fields | changes))


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("href", "src") or name.startswith("on")]

    def handle_data(self, text):
        self.text += text


def test_users_text_stays_text(tmp_path):
    name = '"><script>alert(1)</script><img src=x onerror=alert(1)>[red]{{ 1 + 1 }}\x1b[2J'

    def raising(x):
        raise ValueError(name)

    spec = op_spec(lambda x: 2 * x, inputs={"x": "n"}, outputs={"y": "n"}, sizes={"n": 3}, name=name)
    report = check(spec, raising, case="fp32, usual sizes: scale 16", isolate=False)
    page = page_of(report, tmp_path)
    assert not page.tags & {"script", "img", "link"} and page.links == ["#v0"] and f"ValueError: {name}" in page.text
    assert name.replace("\x1b", r"\x1b") in str(report)


DOUBLE = op_spec(lambda x: 2 * x, inputs={"x": "n"}, outputs={"y": "n"}, sizes={"n": 8}, name="double")


def doubling(*cases, dtypes=(torch.float32, torch.bfloat16, torch.float16)):
    """Return the spec of 2 * x, with a case for each (name, kinds) in each of `dtypes`."""

    def small(dtype):
        return {"all": [Case(name, kinds, DOUBLE.shaped(dtype, (8,))) for name, kinds in cases if dtype in dtypes]}

    return replace(DOUBLE, families=small)


def only_in_bf16(x):
    if x.dtype != torch.bfloat16:
        raise NotImplementedError("it takes bf16")
    return 2 * x


def page_of(report, folder):
    report.write_html(folder / "page.html")
    return Page((folder / "page.html").read_text())


def test_people_read_kinds_by_name_and_files_keep_their_codes(tmp_path):
    spec = doubling(("ours", FaultKind.RAGGED | FaultKind.STRAY_MEMORY), ("theirs", "off by one"))
    report = check(spec, DOUBLE.reference, dtypes="fp32", isolate=False)
    report.write_json(tmp_path / "report.json")
    assert [one["kinds"] for one in verdicts(tmp_path).values()] == ["K3 K8", "off by one"]
    text = page_of(report, tmp_path).text
    assert "ragged, stray memory" in text and "off by one" in text and FaultKind.RAGGED not in text + str(report)


def test_every_kind_has_its_released_code_and_a_name_of_its_own():
    assert list(FaultKind) == [f"K{n}" for n in range(1, 17)]
    assert len(set(map(kind_names, FaultKind)) - set(FaultKind)) == 16
    assert kind_names(FaultKind.MAGNITUDE | "mine" | FaultKind.PRECISION) == "magnitude, mine, precision"


@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize(
    ("spec", "function", "reason"),
    [
        (doubling(("usual", FaultKind.MAGNITUDE)), only_in_bf16, "it takes bf16"),
        (doubling(("usual", FaultKind.MAGNITUDE), dtypes=[torch.bfloat16]), DOUBLE.reference, "no cases in this dtype"),
    ],
    ids=["declined", "no cases"],
)
def test_a_dtype_with_nothing_judged_is_named_and_fails_if_it_was_asked_for(spec, function, reason, quick, tmp_path):
    usual = check(spec, function, quick=quick, isolate=False)
    assert usual.passed and usual.unjudged == ["double in fp32", "double in fp16"][: 2 - quick]
    line = "no case passed or failed: double in fp32"
    assert reason in str(usual) and line in str(usual) and line in page_of(usual, tmp_path).text
    with pytest.raises(AssertionError, match=r"^no case could be judged for double in fp32\n"):
        assert_parity(spec, function, dtypes=["fp32", "bf16"], quick=quick, isolate=False)
    judged = assert_parity(spec, function, dtypes=["bf16"], quick=quick, isolate=False)
    assert judged.unjudged == [] and "not judged" not in (str(judged) + page_of(judged, tmp_path).text).lower()


def test_the_command_fails_on_a_dtype_with_nothing_judged(twinops):
    words = ["--case", "wide values", "--dtype", "bf16", "--device", "cpu"]
    result = twinops("check", "gated_delta_rule", *words)
    assert result.status == 2 and "needs a GPU" in result.out and "failed: gated_delta_rule in bf16" in result.out
    assert result.out.startswith("device cpu")  # off a terminal, the progress bar leaves no trace


@pytest.mark.parametrize("status", ["skipped", "inconclusive"])
def test_one_ops_passes_do_not_cover_for_another(status):
    passed = Verdict("rms_norm", "fp32, usual", "", call="", status="pass")
    report = Report((passed, replace(passed, op="rotary", status=status)), {})
    assert not report.passed and report.unjudged == ["rotary in fp32"]
    assert Report((passed, replace(passed, status=status)), {}).passed and not Report((), {}).passed


def test_a_quick_check_says_why_nothing_ran():
    spec = replace(
        DOUBLE, families=lambda dtype: {"all": [Case("big", "", DOUBLE.shaped(dtype, (8,)), needs_gpu=True)]}
    )
    report = check(spec, DOUBLE.reference, quick=True, device="cpu", isolate=False)
    assert not report.passed and [one.reason for one in report.verdicts] == ["needs a GPU"] * 2


@pytest.mark.parametrize("quick", [False, True])
def test_cases_with_no_kind_or_with_one_name_all_run(quick):
    report = check(doubling(("same", ""), ("same", "")), DOUBLE.reference, dtypes="fp32", quick=quick, isolate=False)
    assert {one.case: one.status for one in report.verdicts} == {
        "fp32, all: same": "pass",
        "fp32, all: same (2)": "pass",
    }


@pytest.mark.usefixtures("no_shrinking")
def test_the_heat_map_shows_a_bad_tail_block():
    def scan(q, k, v, g, beta):
        o, _ = fast.uncompiled.gated_delta_rule(q, k, v, g, beta)
        return torch.cat([o[:, :192], o[:, 192:] * torch.tensor([[1], [1.1], [1]])], 1)

    heat = check("gated_delta_rule", scan, case="fp32, no options: scale 16", isolate=False).failures[0].heat
    hot = {(row, 2 * column) for row, cells in enumerate(heat.cells) for column, used in enumerate(cells) if used > 9}
    assert (heat.axes, heat.strides) == (("head", "token"), (1, 2)) and hot == {(1, n) for n in range(192, 203, 2)}
