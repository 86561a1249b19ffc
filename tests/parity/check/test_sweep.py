"""Run twinops' own ops through their cases, on each backend that this machine has."""

import inspect
import json
import subprocess
import sys
from collections import Counter

import pytest
import torch

from tests.parity.cases import families
from twinops.fast.common import configs as launch
from twinops.fast.op import OPS
from twinops.parity import SPECS
from twinops.parity.check.plan import DTYPES
from twinops.parity.check.subject import Subject
from twinops.parity.judge.fault_kinds import EMPTY, GATE_VALUES, LEAK, MAGNITUDE, MISCOMPILE, PRECISION, FaultKind
from twinops.parity.judge.trial import TrialOptions

FAMILIES = families(list(SPECS), list(DTYPES.values()))
SCANS = ("gated_delta_rule", "kimi_delta_attention")
# Every case of these families needs a GPU. Any other family must pass a case on a CPU.
GPU_ONLY = {
    "causal_conv1d": {"large"},
    "linear_cross_entropy": {"large"},
    "modulated_layer_norm": {"large"},
    **{op: {"keys of 256", "heads of 16", "wide values", "wide keys", "many heads of 128"} for op in SCANS},
    "dense_attention": {"large"},
    "causal_attention": {"large"},
    "block_causal_attention": {"large"},
}
# With no optional keyword, these ops have nothing that can be empty, a single compiled kernel, or no boundary.
NO_SUCH_FAULT = {
    **dict.fromkeys(("rms_norm", "add_rms_norm", "gated_rms_norm", "rms_norm_rotary"), frozenset({LEAK})),
    "rotary": {EMPTY, LEAK},
    "causal_conv1d": {EMPTY},
    "causal_conv1d_step": {EMPTY, MISCOMPILE},
    **{op: {EMPTY} for op in SCANS},
    "sliding_tile_attention": {EMPTY},
    "frame_causal_attention": {EMPTY},
    "dense_attention": {EMPTY},
    "causal_attention": {EMPTY},
    "block_causal_attention": {EMPTY},
    "shared_projections": {EMPTY},
    "swiglu_mlp": {EMPTY},
    "gelu_mlp": {EMPTY},
    "decode_linear": {EMPTY},
    "decode_delta_rule": {EMPTY},
}


def run_family(family, device, form="fast", huge=True):
    """Judge a family's cases in this process. Without `huge`, leave out those that need gigabytes."""
    subject, verdicts = Subject(SPECS[family.op], torch.device(device), form=form), []
    for step in subject.steps([family.dtype]):
        if step.family.name == family.name and (huge or not step.case.gpu_bytes):
            if step.case.gpu_bytes:  # what earlier cases left in the allocator's cache would not count as free
                torch.cuda.empty_cache()
            needs_a_gpu = step.case.needs_gpu and device == "cpu"
            verdicts.append(subject.skipped(step, step.skip) if needs_a_gpu else subject.judge(step, TrialOptions()))
    return verdicts


def assert_ran_and_passed(verdicts):
    assert [f"{one.case}: {one.reason}" for one in verdicts if one.status == "fail"] == []
    assert any(one.status == "pass" for one in verdicts), f"no case passed: {[one.reason for one in verdicts]}"


def families_without_a_pass(op, passed):
    """Return the families that should have a case among the names in `passed` on a CPU, and have none."""

    def runs(case, dtype):
        # By default, a CPU runs fp16 only on the cases about range and precision.
        return not case.needs_gpu and (dtype != torch.float16 or {MAGNITUDE, EMPTY, PRECISION} & {*case.kinds.split()})

    return [
        family.label
        for family in FAMILIES
        if family.op == op and family.name not in GPU_ONLY.get(op, ())
        if any(runs(case, family.dtype) for case in family.cases)
        if not passed & {case.name for case in family.cases}
    ]


def check(tmp_path, *arguments):
    command = [sys.executable, "-m", "twinops", "check", *arguments, "--json", tmp_path / "report.json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]
    return json.loads((tmp_path / "report.json").read_text())


@pytest.mark.parametrize("op", SPECS)
def test_the_first_family_in_fp32(op):
    family = families([op], [torch.float32])[0]
    verdicts = run_family(family, "cpu", form="uncompiled")
    assert_ran_and_passed(verdicts)
    assert [one.status for one in verdicts] == ["skipped" if case.needs_gpu else "pass" for case in family.cases]


@pytest.mark.slow
@pytest.mark.parametrize("op", SPECS)
def test_on_a_cpu(op, tmp_path):
    report = check(tmp_path, op, "--device", "cpu", "--jobs", "1")
    passed = [verdict for verdict in report["verdicts"] if verdict["status"] == "pass"]
    assert {verdict["backend"] for verdict in passed} == ({"torch"} if OPS[op].native else {"compiled", "uncompiled"})
    assert {verdict["case"][:4] for verdict in passed} == set(DTYPES)
    assert families_without_a_pass(op, {verdict["case"] for verdict in passed}) == []


def test_the_gpu_only_families_are_those_with_no_case_for_a_cpu():
    found = {(family.op, family.name) for family in FAMILIES if all(case.needs_gpu for case in family.cases)}
    assert found == {(op, name) for op, names in GPU_ONLY.items() for name in names}


def test_a_family_in_which_nothing_ran_does_not_pass():
    *others, large = (family for family in FAMILIES if family.op == "causal_conv1d" and family.dtype == torch.float32)
    for verdicts in ([], run_family(large, "cpu")):
        with pytest.raises(AssertionError, match="no case passed"):
            assert_ran_and_passed(verdicts)
    passed = {case.name for family in FAMILIES for case in family.cases} - {case.name for case in others[1].cases}
    assert families_without_a_pass("causal_conv1d", passed) == ["fp32, packed"]


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: f"{family.op}, {family.label}")
def test_the_kernels_on_a_gpu(family):
    assert_ran_and_passed(run_family(family, "cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "family",
    [one for one in FAMILIES if one.dtype == torch.bfloat16 and not all(case.gpu_bytes for case in one.cases)],
    ids=lambda family: f"{family.op}, {family.name}",
)
def test_the_conservative_table_on_a_gpu(family, monkeypatch):
    monkeypatch.setattr(launch, "TUNED", {})
    assert_ran_and_passed(run_family(family, "cuda", huge=False))


@pytest.mark.parametrize("op", SPECS)
def test_a_function_with_no_optional_keyword_meets_every_kind_of_fault_on_a_cpu(op):
    ours = inspect.signature(SPECS[op].reference).parameters.values()
    wanted = [one for one in ours if one.default is one.empty or one.name in ("weight", "gate", "sparsity")]

    def bare(*args, **kwargs):
        return kwargs

    bare.__signature__ = inspect.Signature(wanted)
    steps = Subject(SPECS[op], torch.device("cpu"), bare, strict=False).steps([torch.bfloat16])
    kinds = {kind for step in steps if not step.skip for kind in step.case.kinds.split()}
    has_gates = op in (*SCANS, "decode_delta_rule")
    assert kinds == set(FaultKind) - NO_SUCH_FAULT.get(op, set()) - (set() if has_gates else {GATE_VALUES})


def test_no_two_cases_share_a_name():
    groups = (
        (op, dtype, *group) for op in SPECS for dtype in DTYPES.values() for group in SPECS[op].families(dtype).items()
    )
    names = Counter((op, dtype, family, case.name) for op, dtype, family, cases in groups for case in cases)
    assert names and [name for name, times in names.items() if times > 1] == []
