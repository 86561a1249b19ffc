"""A user's op, a user's kernel for one of ours, and a new backend: each is served, gated, audited and captured."""

import copy
import dataclasses
import json
import sys
import textwrap
from importlib import import_module

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.parity.gate.helpers import Stack, rows, run, with_gradient
from twinops import nn, parity, reference
from twinops.errors import RunError, UsageError
from twinops.ops import OP_NAMES, REGISTERED, Ops, describe_choice, parse_choice, with_pin
from twinops.parity import Gate, ParityFailure
from twinops.parity.guard.capture import how_to_replay

pytestmark = pytest.mark.usefixtures("uncompiled")
CPU, X = torch.device("cpu"), torch.randn(5, 8)

MY_KERNELS = """
import torch
from twinops import fast, parity

def scan(q, k, v, g, beta, scale=None, use_qk_l2norm_in_kernel=False, cu_seqlens=None, initial_state=None,
         output_final_state=False):
    return fast.uncompiled.gated_delta_rule(q, k, v, g, beta, scale=scale, cu_seqlens=cu_seqlens,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel, initial_state=initial_state,
        output_final_state=output_final_state)

def clamped_scan(q, k, v, g, beta, **options):
    return scan(q, k, v, g.clamp(min=-5), beta, **options)

def norm(hidden, gain=None):
    return fast.uncompiled.rms_norm(hidden, gain)

def doubled(x, gate, weight, eps):
    return 2 * fast.uncompiled.gated_rms_norm(x, gate, weight, eps)

def needs_a_bias(x, weight, eps, bias):
    return x
"""


def swiglu(gate, up):
    dtype = torch.promote_types(gate.dtype, torch.float32)
    return (torch.nn.functional.silu(gate.to(dtype)) * up.to(dtype)).to(gate.dtype)


def kernel(gate, up):
    return (gate.float() * gate.float().sigmoid() * up).to(gate.dtype)


def overflowing(gate, up):
    grown = gate.float().exp()
    return (gate * grown / (1 + grown) * up).to(gate.dtype)


def wrong_on_a_marker(gate, up):
    """No drawn case holds the marker, so only an audit can see it."""
    return kernel(with_gradient(gate, lambda gradient: gradient * (1 + (up == 0.125).all())), up)


AXES = "batch tokens width"
SPEC = parity.op_spec(
    swiglu, inputs={"gate": AXES, "up": AXES}, outputs={"y": AXES}, sizes={"batch": 2, "tokens": 7, "width": 16}
)


class Block(torch.nn.Linear):
    def __init__(self, activation):
        super().__init__(8, 8)
        self.activation = activation

    def forward(self, x):
        return self.activation(super().forward(x), torch.full_like(x, 0.125))


@pytest.fixture(autouse=True)
def nothing_stays_registered():
    before = dict(REGISTERED)
    REGISTERED.clear()
    yield
    REGISTERED.clear()
    REGISTERED.update(before)


@pytest.fixture
def my_kernels(tmp_path, monkeypatch):
    (tmp_path / "my_kernels.py").write_text(MY_KERNELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_kernels", None)


def test_ops_serves_a_registered_op_by_the_choice():
    early = Ops()
    parity.register(SPEC, kernel)
    assert Ops.parse("fast").swiglu.function is kernel
    assert Ops().swiglu is Ops.parse("compiled").swiglu is Ops.parse("fast,swiglu=reference").swiglu is swiglu
    changed = dataclasses.replace(Ops.parse("fast"), rms_norm=abs)
    assert changed.swiglu.function is kernel and copy.deepcopy(changed) is changed
    assert dataclasses.replace(changed, swiglu=max).swiglu is max
    assert tuple(field.name for field in dataclasses.fields(changed)) == OP_NAMES
    with pytest.raises(AttributeError, match="registered after this bundle was made"):
        early.swiglu(X, X)


def test_an_op_without_a_kernel_is_its_reference_and_changes_no_run():
    parity.register(SPEC)
    assert Gate("fast", CPU).ops.swiglu is swiglu and describe_choice("fast", CPU)["swiglu"] == "reference"
    assert tuple(parse_choice("fast")) == OP_NAMES
    with pytest.raises(UsageError, match="registered without a kernel"):
        Ops.parse("fast,swiglu=fast")


@pytest.mark.parametrize(
    ("name", "function", "cause"),
    [
        ("rms_norm", kernel, "one of twinops' ops.*--ops fast,rms_norm=MODULE:FUNCTION"),
        ("parse", kernel, "cannot serve an op named 'parse'"),
        ("my op", kernel, "cannot serve an op named 'my op'"),
        ("mine", "kernel", "is a str, which cannot be called"),
        ("mine", lambda gate: gate, "takes no up"),
    ],
)
def test_a_bad_registration_names_the_cause_and_registers_nothing(name, function, cause):
    with pytest.raises(UsageError, match=cause):
        parity.register(dataclasses.replace(SPEC, name=name), function)
    assert REGISTERED == {}


@pytest.mark.parametrize("as_module", [False, True])
def test_a_registered_op_is_certified_and_audited(tmp_path, capsys, as_module):
    parity.register(SPEC, kernel)
    recipe = Stack(lambda ops: [Block(nn.Op("swiglu") if as_module else ops.swiglu)])
    (entry,) = run(tmp_path / "run", recipe, audit_every=1)["calls"]
    assert entry["op"] == "swiglu" and entry["function"].endswith(".kernel") and entry["range"] == {}
    assert {verdict["status"] for verdict in entry["verdicts"]} == {"pass"} and len(entry["verdicts"]) > 3
    assert "step 2 audited, share of the bound used: swiglu" in capsys.readouterr().out


def test_the_gate_refuses_a_wrong_kernel(tmp_path):
    parity.register(SPEC, overflowing)
    with pytest.raises(ParityFailure, match=r"(?s)swiglu .* failed its parity check.*--ops fast,swiglu=reference"):
        run(tmp_path / "run", Stack(lambda ops: [Block(ops.swiglu)], shape=(200, 8)))


def test_a_fault_that_only_real_data_shows_is_captured_and_replayed(tmp_path, twinops):
    parity.register(SPEC, wrong_on_a_marker)
    with pytest.raises(RunError, match=r"(?s)the kernel: swiglu.*--ops fast,swiglu=reference"):
        run(tmp_path / "run", Stack(lambda ops: [Block(ops.swiglu)]), audit_every=1, policy="stop")
    (incident,) = rows(tmp_path / "run" / "incidents.jsonl")
    assert (incident["op"], incident["pass"]) == ("swiglu", "backward")
    replayed = twinops("replay", tmp_path / "run" / incident["capture"])
    assert f"--impl {__name__}:wrong_on_a_marker" in replayed.out  # which also holds what the run printed
    assert replayed.status == 1 and "reproduced, the kernel: dgate" in replayed.out


def test_the_pin_policy_goes_on_with_the_reference(tmp_path):
    parity.register(SPEC, wrong_on_a_marker)
    certificate = run(tmp_path / "run", Stack(lambda ops: [Block(ops.swiglu)]), audit_every=1, policy="pin")
    assert certificate["ops"]["swiglu"] == "reference"
    assert [row["skipped"] for row in rows(tmp_path / "run" / "metrics.jsonl")] == [False, False]


def test_a_registered_op_is_traced_into_a_compiled_block():
    parity.register(SPEC, kernel)
    gate, x = Gate("fast", CPU), X[None]
    with gate.admitting():
        gate.ops.swiglu(x, up=x)
    compiled = torch.compile(lambda x: gate.ops.swiglu(x, up=x), backend="aot_eager", fullgraph=True)
    assert_close(compiled(x), swiglu(x, x))


def test_check_takes_the_registered_kernel():
    parity.register(SPEC, overflowing)
    assert "scale 32" in parity.check("swiglu", case="scale", dtypes="fp32", isolate=False).failures[0].case


@pytest.mark.usefixtures("my_kernels")
def test_a_users_scan_trains_a_preset_and_a_wrong_one_does_not(twinops, tmp_path):
    words = ["train", "--steps", 2, "--batch-size", 1, "--sequence-length", 16, "--set", "sample.tokens=0"]
    words += ["--set", "validation.every=0"]
    done = twinops(*words, "--out", "run", "--ops", "reference,gated_delta_rule=my_kernels:scan")
    assert done.status == 0 and "ops (my_kernels:scan): gated_delta_rule" in done.out, done.err
    (entry,) = json.loads((tmp_path / "run" / "certificate.json").read_text())["calls"]
    assert (entry["op"], entry["function"]) == ("gated_delta_rule", "my_kernels.scan")
    wrong = twinops(*words, "--out", "other", "--ops", "reference,gated_delta_rule=my_kernels.py:clamped_scan")
    assert wrong.status == 1 and "failed its parity check" in wrong.err and "gated_delta_rule=fast" in wrong.err


@pytest.mark.usefixtures("my_kernels")
def test_an_argument_that_a_kernel_lacks_is_never_dropped():
    choice = "fast,rms_norm=my_kernels:norm"
    assert_close(nn.Op("rms_norm", ops=choice)(X, weight=X[0]), reference.rms_norm(X, X[0]))
    with pytest.raises(UsageError, match="the function takes no eps"):
        Ops.parse(choice).rms_norm(X, eps=0.5)
    with pytest.raises(ParityFailure, match="could not be certified: the function takes no eps"):
        nn.Op("rms_norm", ops=choice, eps=0.5)(X)
    with pytest.raises(TypeError, match=r"rms_norm takes x, weight, eps, .* given 1 by position and epsilon"):
        Ops.parse(choice).rms_norm(X, epsilon=0.5)


@pytest.mark.usefixtures("my_kernels")
@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        ("my_kernels:norm", "say which op my_kernels:norm serves"),
        ("rms_norm=my_kernels.norm", "MODULE:FUNCTION or FILE.py:FUNCTION"),
        ("rms_norm=my_kernels:", "MODULE:FUNCTION or FILE.py:FUNCTION"),
        ("rms_norm=my_kernels:nrom", "--ops: my_kernels has no nrom"),
        ("rms_norm=absent:norm", "--ops: importing absent raised ModuleNotFoundError"),
        ("rms_norm=my_kernels:needs_a_bias", "cannot serve rms_norm: the function needs bias"),
    ],
)
def test_a_bad_kernel_choice_names_the_cause(twinops, choice, cause):
    for use in (Ops.parse, lambda choice: nn.RMSNorm(8, ops=choice)):
        with pytest.raises(UsageError, match=cause):
            use(choice)
    assert cause in twinops("doctor", "--ops", choice).err


@pytest.mark.usefixtures("my_kernels")
def test_a_kernel_that_the_model_never_calls_is_named(tmp_path, capsys):
    run(tmp_path / "run", Stack(lambda ops: [Block(torch.add)]), ops="fast,rms_norm=my_kernels:norm")
    assert "has not called rms_norm, so my_kernels:norm has neither run nor been checked" in capsys.readouterr().out


@pytest.mark.usefixtures("my_kernels")
def test_compare_prints_a_command_that_runs_the_kernel_at_fault(twinops):
    words = ["compare", "--steps", 1, "--batch-size", 1, "--sequence-length", 16, "--capture", "call.safetensors"]
    printed = twinops(*words, "--ops", "reference,gated_rms_norm=my_kernels:doubled").out
    assert printed.endswith("twinops replay call.safetensors --impl my_kernels:doubled\n")
    assert twinops("replay", "call.safetensors", "--impl", "my_kernels:doubled", "--no-shrink").status == 1
    unnamed = twinops("replay", "call.safetensors")
    assert unnamed.status == 2 and "(my_kernels:doubled) is not the one that runs here" in unnamed.out
    assert twinops("replay", "call.safetensors", "--form", "uncompiled").status == 0


class Swiglu(torch.autograd.Function):
    pass


@pytest.mark.parametrize(
    ("function", "impl"), [(Swiglu.apply, f"{__name__}:Swiglu.apply"), (lambda gate, up: up, "MODULE:FUNCTION, once")]
)
def test_the_replay_command_names_the_kernel_or_says_what_it_needs(function, impl):
    parity.register(SPEC, function)
    assert f"--impl {impl}" in how_to_replay("call.safetensors", describe_choice("fast", CPU)["swiglu"])


def test_a_call_with_other_axes_than_the_specs_says_so():
    parity.register(SPEC, kernel)
    with pytest.raises(UsageError, match=r"swiglu: gate has the shape \[5, 8\], and op_spec gave it the axes 'batch"):
        nn.Op("swiglu")(X, X)


@pytest.mark.usefixtures("my_kernels")
def test_reading_a_choice_runs_no_code():
    """A run's stored settings are read by commands that never train."""
    assert describe_choice("rms_norm=my_kernels:norm", CPU)["rms_norm"] == "my_kernels:norm"
    assert "my_kernels" not in sys.modules


@given(st.lists(st.tuples(st.sampled_from(OP_NAMES), st.sampled_from(["fast", "compiled", "reference", "a.b:c"]))))
def test_the_last_pin_of_an_op_holds(pins):
    choice = "compiled"
    for op, backend in pins:
        choice = with_pin(choice, op, backend)
    assert parse_choice(choice) == dict.fromkeys(OP_NAMES, "compiled") | dict(pins)


def test_a_new_backend_is_one_file_in_the_ops_folder(tmp_path, monkeypatch, twinops):
    source = """
        from twinops.fast.rotary import torch as torch_backend

        def forward(x, *rest):
            forward.calls += 1
            return torch_backend.forward(x, *rest)

        forward.calls = 0
    """
    (tmp_path / "backends").mkdir()
    (tmp_path / "backends" / "novel.py").write_text(textwrap.dedent(source))
    folder = import_module("twinops.fast.rotary")
    monkeypatch.setattr(folder, "__path__", [*folder.__path__, str(tmp_path / "backends")])
    x = torch.randn(1, 5, 2, 8)
    try:
        assert_close(nn.Rotary(8, ops="fast,rotary=novel")(x), nn.Rotary(8, ops="reference")(x))
        assert sys.modules["twinops.fast.rotary.novel"].forward.calls > 5  # it was certified
    finally:
        del sys.modules["twinops.fast.rotary.novel"], folder.novel
    assert "novel" in twinops("doctor", "--ops", "fast,rotary=novel").out
    assert "unknown backend 'novel'" in twinops("check", "rms_norm", "--form", "novel").err
