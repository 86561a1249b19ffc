"""`twinops check --from`, `--sanitize`, and the case on a side stream."""

import json
import os
import shlex
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from tests.parity.cases import families
from tests.parity.guard import libraries
from tests.parity.guard.libraries import CPU, Recorder, tapped
from tests.parity.guard.test_foreign import both_passes, leaf, scan_as_flas_layer_calls_it, sparse_call
from twinops import parity
from twinops.parity import SPECS
from twinops.parity.check import api, plan
from twinops.parity.check.plan import side_stream_step
from twinops.parity.check.recorded import RecordedCall, _parse_call, calls_in, read_calls, write_calls
from twinops.parity.check.subject import Subject
from twinops.parity.guard.foreign import watching
from twinops.parity.guard.incidents import record_calls
from twinops.parity.judge import probes
from twinops.parity.judge.cases import describe
from twinops.parity.judge.trial import outline

pytestmark = pytest.mark.usefixtures("uncompiled")

STORED = Path(__file__).parents[2] / "stored"


def record(folder, *forwards):
    model = tapped()
    with watching(model), record_calls(model, folder) as ops:
        for forward in forwards:
            model.trace(partial(both_passes, partial(forward, model.taps.ops)), Recorder())
    return ops


def norm_of(x):
    return lambda ops: ops.rms_norm(x, leaf(x.shape[-1]))


def packed_conv(*offsets):
    return lambda ops: ops.causal_conv1d(leaf(1, 9, 4), leaf(4, 3), cu_seqlens=torch.tensor(offsets))


def test_each_distinct_call_is_recorded_once_over_several_passes(tmp_path):
    assert record(tmp_path, norm_of(leaf(3, 8)), packed_conv(0, 9), norm_of(leaf(3, 8))) == {
        "rms_norm",
        "causal_conv1d",
    }
    record(tmp_path, norm_of(leaf(3, 8)), norm_of(leaf(3, 24)[:, :8]), packed_conv(0, 2, 9))
    calls = calls_in(tmp_path)
    assert [call.tensors["x"].strides for call in calls] == [(8, 1), (36, 4, 1), (24, 1)]


@pytest.mark.parametrize("op", SPECS)
def test_any_call_comes_back_from_a_file_and_from_a_certificate_as_cases(op, tmp_path):
    spec = SPECS[op]
    for family in families([op], [torch.bfloat16]):
        case = next((case for case in family.cases if not plan.is_empty(case) and not case.needs_gpu), None)
        if case is None or family.name == "large":
            continue
        call = RecordedCall.of(op, None, {name: outline(spec, case)[name] for name in case.template})
        write_calls(tmp_path / "calls.jsonl", [call])
        assert read_calls(tmp_path / "calls.jsonl") == [call]
        for one in (call, _parse_call(op, describe(case.template))):
            made = plan.recorded_family(spec, "call 1", one).cases[0].template
            assert {x: made[x] for x in plan.tensor_specs(made)} == plan.tensor_specs(case.template)


def assumes_rows_of_its_width(x, weight):
    """It is right on any strides but those of a slice of five."""
    return rms_norm(x, weight.shape, weight, 1e-6) * (2 if x.stride(0) == 5 * x.shape[1] else 1)


def test_a_fault_at_the_runs_own_strides_is_found_and_its_command_finds_it_again(twinops, tmp_path):
    record(tmp_path, norm_of(leaf(7, 40)[:, :8]), norm_of(leaf(1, 8).expand(4, 8)), packed_conv(0, 9))
    impl = f"{__name__}:assumes_rows_of_its_width"
    result = twinops("check", "rms_norm", "--impl", impl, "--from", tmp_path, "--in-process", "--json", "out.json")
    verdicts = {one["case"]: one for one in json.loads(Path("out.json").read_text())["verdicts"]}
    failed = [name for name, one in verdicts.items() if one["status"] != "pass"]
    assert result.status == 1 and failed == ["fp32, call 1: the run's strides"]
    assert "fp32, call 2: the run's strides" in verdicts
    assert twinops(*shlex.split(verdicts[failed[0]]["command"])[1:], "--in-process").status == 1


def grouped_attention(ops):
    q, k = leaf(2, 6, 4, 8).transpose(1, 2), leaf(2, 6, 2, 8).transpose(1, 2)
    return scaled_dot_product_attention(q, k, k, is_causal=True, scale=0.2, enable_gqa=True)


def plain_attention(q, k, v, causal=False):
    return scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=causal).transpose(1, 2)


def test_a_librarys_calls_go_to_that_library_or_to_impl(twinops, tmp_path, monkeypatch):
    libraries.install(monkeypatch)
    record(tmp_path, grouped_attention, lambda ops: scan_as_flas_layer_calls_it()(), lambda ops: sparse_call()())
    check = partial(twinops, "check", "--from", tmp_path, "--in-process")
    assert check("dense_attention", "--impl", f"{__name__}:plain_attention", "--case", "usual").status == 0
    for op in ("dense_attention", "gated_delta_rule", "block_sparse_attention"):
        assert check(op, "--case", "usual").status == 0
    libraries.FAULTS["A_log"] = 1.5
    monkeypatch.setattr(api, "_SECONDS_TO_SHRINK", 0)
    result = check("gated_delta_rule", "--case", "usual")
    assert result.status == 1 and f"call 2 of {libraries.FLA_SCAN}: usual values): dA_log" in result.out


def test_a_mask_that_a_library_does_not_define_is_skipped(twinops, tmp_path, monkeypatch):
    libraries.install(monkeypatch)
    record(tmp_path, lambda ops: sparse_call()())
    monkeypatch.setattr("twinops.parity.specs.block_sparse._random_mask", lambda *shape, **_: torch.zeros(shape).bool())
    result = twinops("check", "--from", tmp_path, "--in-process")
    assert result.status == 2 and "a query may see no key" in result.out


@pytest.mark.slow
def test_workers_check_two_kernels_of_one_op(twinops, tmp_path):
    x = leaf(2, 6, 2, 8)
    record(tmp_path, grouped_attention, lambda ops: ops.dense_attention(x, x, x))
    assert twinops("check", "--from", tmp_path, "--jobs", 1, "--json", "out.json").status == 0
    verdicts = json.loads(Path("out.json").read_text())["verdicts"]
    assert {one["backend"] for one in verdicts if one["status"] == "pass"} == {"outside", "torch"}


def test_a_run_of_the_trainer_is_checked_at_what_it_certified(twinops):
    result = twinops("check", "--from", STORED / "v1" / "run", "--quick", "--in-process", "--json", "out.json")
    calls = {one["call"] for one in json.loads(Path("out.json").read_text())["verdicts"]}
    assert result.status == 0 and calls == {"x=fp32[1, 64, 2, 4], gate=fp32[1, 64, 2, 4], weight=fp32[4], eps=1e-06"}


def test_the_stored_calls_of_version_1_open():
    calls = calls_in(STORED / "v1" / "guarded")
    assert [call.op for call in calls] == ["causal_conv1d", "gated_delta_rule", "gated_rms_norm"]
    assert calls[1].kernel == libraries.FLA_SCAN and calls[1].options["use_gate_in_kernel"]
    assert calls[1].template()["A_log"] == ((2,), torch.float16) and calls[1].strides


@pytest.mark.parametrize(
    ("change", "words", "message"),
    [
        (lambda text: "", (), "records no call"),
        (lambda text: text[:-9], (), "calls.jsonl is damaged"),
        (lambda text: text.replace("fp32", "fp33"), (), "calls.jsonl is damaged"),
        (lambda text: text.replace('version": 1', 'version": 2'), (), "upgrade twinops"),
        (lambda text: text.replace("null", '"os:abort"'), (), "no case could be judged"),
        (str, ("rotary",), "no call of rotary, only of rms_norm"),
        (str, ("rms_norm", "--shape", "3,8"), "give one"),
        (str, ("--sanitize", "--device", "cpu"), "needs an NVIDIA GPU"),
        (str, ("--sanitize", "--jobs", "2"), "one process"),
    ],
)
def test_a_bad_folder_or_flag_gets_one_line(twinops, tmp_path, change, words, message):
    record(tmp_path, norm_of(leaf(3, 8)))
    (path := tmp_path / "calls.jsonl").write_text(change(path.read_text()))
    result = twinops("check", "--from", tmp_path, "--in-process", *words)
    assert result.status == 2 and message in result.err and result.err.count("\n") == 1


STAND_IN = """#!/bin/sh
printf '%s\\n' "$PYTORCH_NO_CUDA_MEMORY_CACHING" "$@" > seen.txt
shift 3
{ending}
"""


@pytest.fixture
def sanitizer(twinops, tmp_path, monkeypatch):
    """Put a stand-in for compute-sanitizer on the PATH, and let the command believe that it has a GPU."""

    def install(ending):
        (program := tmp_path / "compute-sanitizer").write_text(STAND_IN.format(ending=ending))
        program.chmod(0o755)

    if os.name == "nt":
        pytest.skip("the stand-in is a shell script")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(api, "pick_device", lambda name: torch.device("cuda"))
    return install


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        (None, 2, "comes with the CUDA toolkit"),
        ("exit 0", 0, ""),
        ("exit 1", 1, ""),
        ("exit 86", 1, "compute-sanitizer found errors"),
        ("exit 255", 1, "status 255"),
    ],
)
def test_the_sanitizers_status_becomes_the_commands(twinops, sanitizer, ending, status, message):
    if ending:
        sanitizer(ending)
    result = twinops("check", "rms_norm", "--sanitize")
    assert result.status == status and message in result.out + result.err


@pytest.mark.slow
def test_the_sanitizer_is_given_the_same_check(twinops, sanitizer):
    sanitizer('exec "$@"')
    flags = ("--case", "one row", "--dtype", "fp32", "--dtype", "bf16", "--form", "uncompiled", "--device", "cpu")
    assert twinops("check", "rms_norm", "--sanitize", *flags, "--json", "a b; c.json").status == 0
    assert Path("seen.txt").read_text().split("\n")[:5:2] == ["1", "--error-exitcode=86", sys.executable]
    cases = [one["case"] for one in json.loads(Path("a b; c.json").read_text())["verdicts"]]
    assert cases == ["fp32, options: one row", "bf16, options: one row"]


@pytest.mark.parametrize("op", SPECS)
def test_a_check_has_a_side_stream_only_on_a_gpu(op):
    on_a_cpu = Subject(SPECS[op], CPU, SPECS[op].reference)
    for subject, count in ((on_a_cpu, 0), (replace(on_a_cpu, device=torch.device("cuda")), 1)):
        assert sum(probes.side_stream in step.case.probes for step in subject.steps([torch.bfloat16])) == count


@pytest.mark.slow
@pytest.mark.parametrize("op", SPECS)
def test_where_streams_do_nothing_a_sound_function_passes_the_side_streams_case(op, monkeypatch):
    for name in ("Stream", "stream", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, nullcontext)
    monkeypatch.setattr(probes, "_BALLAST", 2)

    def steps(self, dtypes, _shape, usual=Subject.steps):
        (step,) = side_stream_step(usual(self, dtypes))
        return [replace(step, case=replace(step.case, needs_gpu=False))]

    monkeypatch.setattr(Subject, "steps", steps)
    report = parity.check(op, SPECS[op].reference, dtypes="fp32", device="cpu", isolate=False)
    assert [(verdict.status, "on a side stream" in verdict.case) for verdict in report.verdicts] == [("pass", True)]


@pytest.mark.gpu
@pytest.mark.parametrize("ignores_the_stream", [False, True])
def test_a_kernel_that_ignores_the_current_stream_is_found(ignores_the_stream):
    def norm(x, weight, eps=1e-6):
        with torch.cuda.stream(torch.cuda.default_stream() if ignores_the_stream else torch.cuda.current_stream()):
            return rms_norm(x, weight.shape, weight, eps)

    report = parity.check("rms_norm", norm, case="on a side stream", dtypes="fp32", device="cuda", isolate=False)
    assert [verdict.status for verdict in report.verdicts] == ["fail" if ignores_the_stream else "pass"]
    assert all("on a side stream" in verdict.reason for verdict in report.failures)
