"""A capture of somebody's kernel: its replay, and its report, whose script must run without twinops."""

import ast
import runpy
import subprocess
import sys
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.parity.guard import libraries
from tests.parity.guard.libraries import CPU, FLA_SCAN
from tests.parity.guard.test_foreign import CALLS, leaf, scan_as_flas_layer_calls_it, trace
from twinops import fast
from twinops.parity.environment import describe_environment
from twinops.parity.guard.bug_report import write_bug_report
from twinops.parity.guard.capture import Capture, how_to_replay

pytestmark = pytest.mark.usefixtures("uncompiled")

NORM = """
import torch

def norm(hidden, gain, epsilon=0.25, label=""):
    y = torch.nn.functional.rms_norm(hidden, gain.shape, gain, epsilon)
    return y * torch.where(hidden[..., :1] > {threshold}, 1.1, 1.0)
"""
WITHOUT_TWINOPS = (
    "import runpy, sys; sys.modules['twinops'] = None; runpy.run_path(sys.argv.pop(), run_name='__main__')"
)


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    libraries.install(monkeypatch)
    monkeypatch.setattr(sys, "path", [*sys.path])
    torch.manual_seed(0)


def saved(forward, path, watch=None, **facts):
    (capture,), _ = trace(forward, watch)
    environment = describe_environment(CPU, capture.kernel.source)
    (capture := replace(capture, facts=capture.facts | {"environment": environment} | facts)).save(path)
    return capture


def status_of(folder, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["reproduce.py"])
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(folder / "reproduce.py")
    return ended.value.code


@pytest.fixture
def users_capture(tmp_path, monkeypatch):
    (tmp_path / "my_norms.py").write_text(NORM.format(threshold=50))
    monkeypatch.syspath_prepend(tmp_path)
    x = torch.randn(2, 40, 32)[..., :16]
    x[1, 17, 0] = 99
    call = partial(import_module("my_norms").norm, x.requires_grad_(), leaf(16))
    yield saved(call, tmp_path / "capture.safetensors", {"rms_norm": "my_norms:norm"}, layer="a\n```\n<b>\x1b", step=20)
    del sys.modules["my_norms"]


@pytest.mark.slow
def test_the_script_needs_no_twinops_and_tells_when_the_kernel_is_fixed(users_capture, tmp_path):
    folder = write_bug_report(tmp_path / "capture.safetensors", users_capture, users_capture.kernel, CPU)
    command = [sys.executable, "-B", "-c", WITHOUT_TWINOPS, folder / "reproduce.py"]
    faulty = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert faulty.returncode == 1 and "wrong: y, dx, dweight" in faulty.stdout, faulty.stderr
    (tmp_path / "my_norms.py").write_text(NORM.format(threshold="torch.inf"))
    fixed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert fixed.returncode == 0 and "all within rounding" in fixed.stdout, fixed.stderr


def test_the_page_has_the_facts_and_the_script_and_keeps_text_as_text(users_capture, tmp_path):
    folder = write_bug_report(tmp_path / "capture.safetensors", users_capture, users_capture.kernel, CPU)
    page = (folder / "report.md").read_text()
    expected = ("kernel: my_norms:norm", "call: x=fp32[1, 1, 16]", "shrunk from: x=fp32[2, 40, 16]", "device: cpu")
    assert all(
        line in page for line in (*expected, f"torch: {torch.__version__}", (folder / "reproduce.py").read_text())
    )
    assert "\nseen at: step 20, layer a ``` <b>\\x1b\n" in page and "\n````text\n" in page


def test_a_name_or_an_option_cannot_become_code(users_capture, tmp_path):
    text = '\'"""\n{{ 7 * 7 }}\\\'); raise SystemExit(77)  # \u202e'
    facts = {"environment": {"backend": f"{text}/kernels.py:norm"}}
    capture = replace(users_capture, arguments=users_capture.arguments | {text: text}, facts=facts)
    script = (write_bug_report(tmp_path / "x", capture, capture.kernel, CPU) / "reproduce.py").read_text("ascii")
    nodes = list(ast.walk(ast.parse(script)))
    assert [node.value for node in nodes if isinstance(node, ast.Constant)].count(text) == 3
    assert not any(isinstance(node, ast.Raise) for node in nodes)


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_the_script_calls_a_library_as_the_model_did(name, tmp_path, monkeypatch):
    libraries.FAULTS[name] = 1.02
    monkeypatch.setattr("twinops.parity.guard.bug_report._SECONDS_TO_SHRINK", 0)
    capture = saved(CALLS[name](), path := tmp_path / "capture.safetensors")
    folder = write_bug_report(path, capture, capture.kernel, CPU)
    assert status_of(folder, monkeypatch) == 1
    libraries.FAULTS.clear()
    assert status_of(folder, monkeypatch) == 0


def test_a_fault_that_does_not_come_again_is_said_to_be_so(tmp_path, monkeypatch):
    q, k = leaf(1, 4, 6, 8), leaf(1, 2, 6, 8)
    capture = saved(partial(scaled_dot_product_attention, q, k, k, scale=0.5, enable_gqa=True), tmp_path / "capture")
    capture.results["o"][0, 0] = torch.nan
    folder = write_bug_report(tmp_path / "capture", capture, capture.kernel, CPU)
    assert "not when it was run alone" in (folder / "report.md").read_text() and status_of(folder, monkeypatch) == 0


@pytest.mark.slow
def test_our_own_kernel_gets_a_report_too(twinops, tmp_path, monkeypatch):
    sound = fast.uncompiled.rms_norm
    monkeypatch.setattr(type(fast.uncompiled), "rms_norm", lambda _, x, weight, eps=1e-6: sound(x, weight, eps) * 1.1)
    Capture("rms_norm", {"x": torch.randn(2, 8), "weight": torch.randn(8)}, {}).save(tmp_path / "own.safetensors")
    result = twinops("replay", tmp_path / "own.safetensors", "--form", "uncompiled")
    assert result.status == 1 and status_of(tmp_path / "own-report", monkeypatch) == 1


def test_replay_runs_a_users_kernel_only_when_it_is_named(twinops, users_capture, tmp_path, monkeypatch):
    unnamed = twinops("replay", path := tmp_path / "capture.safetensors")
    assert unnamed.status == 2 and "name it with --impl; but in the run itself, " in unnamed.out
    assert how_to_replay(path, "my_norms:norm").endswith("--impl my_norms:norm")
    named = twinops("replay", path, "--impl", "my_norms:norm")
    assert named.status == 1 and "reproduced, the kernel: y" in named.out and "x=fp32[1, 1, 8]" in named.out
    assert status_of(tmp_path / "capture-report", monkeypatch) == 1
    assert twinops("replay", tmp_path / "capture-shrunk.safetensors", "--impl", "my_norms:norm").status == 1


@pytest.mark.slow
def test_replay_finds_the_library_and_shrinks_along_its_own_arguments(twinops, tmp_path):
    libraries.FAULTS["A_log"] = 1.5
    saved(scan_as_flas_layer_calls_it(), path := tmp_path / "scan.safetensors")
    assert "--impl" not in how_to_replay(path, FLA_SCAN)
    result = twinops("replay", path)
    assert result.status == 1 and "reproduced, the kernel: dA_log" in result.out and "A_log=fp32[1]" in result.out


def test_a_stored_capture_of_a_library_shows_its_fault_without_the_library(twinops, monkeypatch):
    monkeypatch.setitem(sys.modules, "fla", None)
    monkeypatch.delitem(sys.modules, "fla.ops.gated_delta_rule")
    result = twinops("replay", Path(__file__).parents[2] / "stored" / "v2" / "capture.safetensors", "--device", "cpu")
    assert result.status == 2 and "cannot be imported" in result.out and "in the run itself, dv" in result.out


def test_a_replay_that_cannot_run_a_sound_call_is_no_success(twinops, tmp_path, monkeypatch):
    saved(scan_as_flas_layer_calls_it(), path := tmp_path / "scan.safetensors")
    assert twinops("replay", path).status == 0
    monkeypatch.setitem(sys.modules, "fla", None)
    monkeypatch.delitem(sys.modules, "fla.ops.gated_delta_rule")
    result = twinops("replay", path)
    assert result.status == 2 and "the call was not judged here" in result.err and "cannot be imported" in result.err
