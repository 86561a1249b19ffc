"""The whole sweep, on each backend that this machine has."""

import inspect
import json
import subprocess
import sys
from collections import Counter

import pytest
import torch

from twinops.fast.common import configs as launch
from twinops.fast.op import OPS
from twinops.parity import SPECS
from twinops.parity.check.plan import DTYPES, families
from twinops.parity.check.subject import Subject
from twinops.parity.judge.trial import TrialOptions

FAMILIES = families(list(SPECS), list(DTYPES.values()))
# With no optional keyword, these have nothing that can be empty (4), one build (11), or no boundary (14).
NO_SUCH_FAULT = {
    **dict.fromkeys(("rms_norm", "add_rms_norm", "gated_rms_norm"), frozenset({14})),
    "rotary": {4, 14},
    "causal_conv1d": {4},
    "causal_conv1d_step": {4, 11},
    "gated_delta_rule": {4},
    "sliding_tile_attention": {4},
    "frame_causal_attention": {4},
    "dense_attention": {4},
    "shared_projections": {4},
}


def failures(family, huge=True):
    subject = Subject(SPECS[family.op], torch.device("cuda"))
    steps = [step for step in subject.steps([family.dtype]) if step.family.name == family.name]
    verdicts = (subject.judge(step, TrialOptions()) for step in steps if huge or not step.case.gpu_bytes)
    return [f"{verdict.case}: {verdict.reason}" for verdict in verdicts if verdict.status == "fail"]


def check(tmp_path, *arguments):
    command = [sys.executable, "-m", "twinops", "check", *arguments, "--json", tmp_path / "report.json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]
    return json.loads((tmp_path / "report.json").read_text())


@pytest.mark.parametrize("op", SPECS)
def test_on_a_cpu(op, tmp_path):
    report = check(tmp_path, op, "--device", "cpu", "--jobs", "1")
    passed = [verdict for verdict in report["verdicts"] if verdict["status"] == "pass"]
    assert {verdict["backend"] for verdict in passed} == ({"torch"} if OPS[op].native else {"compiled", "uncompiled"})
    assert {verdict["case"][:4] for verdict in passed} == set(DTYPES)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: f"{family.op}, {family.label}")
def test_the_kernels_on_a_gpu(family):
    assert failures(family) == []


@pytest.mark.gpu
@pytest.mark.parametrize(
    "family", families(list(SPECS), [torch.bfloat16]), ids=lambda family: f"{family.op}, {family.name}"
)
def test_the_conservative_table_on_a_gpu(family, monkeypatch):
    monkeypatch.setattr(launch, "TUNED", {})
    assert failures(family, huge=False) == []


@pytest.mark.parametrize("op", SPECS)
def test_a_function_with_no_optional_keyword_meets_every_kind_of_fault_on_a_cpu(op):
    ours = inspect.signature(SPECS[op].reference).parameters.values()
    wanted = [one for one in ours if one.default is one.empty or one.name in ("weight", "gate", "sparsity")]

    def bare(*args, **kwargs):
        return kwargs

    bare.__signature__ = inspect.Signature(wanted)
    steps = Subject(SPECS[op], torch.device("cpu"), bare, strict=False).steps([torch.bfloat16])
    kinds = {int(kind[1:]) for step in steps if not step.skip for kind in step.case.kinds.split()}
    assert kinds == set(range(1, 17)) - NO_SUCH_FAULT.get(op, set()) - ({2} if op != "gated_delta_rule" else set())


def test_no_two_cases_share_a_name():
    names = Counter((family.op, case.name) for family in FAMILIES for case in family.cases)
    assert [name for name, times in names.items() if times > 1] == []
