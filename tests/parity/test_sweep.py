"""The whole sweep, on each backend that this machine has."""

import json
import subprocess
import sys

import pytest
import torch

from twinops.fast import launch
from twinops.parity import SPECS
from twinops.parity.sweep import DTYPES, check_family, families

FAMILIES = families(list(SPECS), list(DTYPES.values()))


def failures(verdicts):
    return [f"{verdict.case}: {verdict.reason}" for verdict in verdicts if verdict.status == "fail"]


def check(tmp_path, *arguments):
    command = [sys.executable, "-m", "twinops", "check", *arguments, "--json", tmp_path / "report.json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]
    return json.loads((tmp_path / "report.json").read_text())


@pytest.mark.parametrize("op", SPECS)
def test_on_a_cpu(op, tmp_path):
    report = check(tmp_path, op, "--device", "cpu")
    passed = [verdict for verdict in report["verdicts"] if verdict["status"] == "pass"]
    assert {verdict["backend"] for verdict in passed} == {"compiled", "uncompiled"}
    assert {verdict["case"][:4] for verdict in passed} == set(DTYPES)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: f"{family.op}, {family.label}")
def test_the_kernels_on_a_gpu(family):
    assert failures(check_family(family, "fast", torch.device("cuda"))) == []


@pytest.mark.gpu
@pytest.mark.parametrize(
    "family", families(list(SPECS), [torch.bfloat16]), ids=lambda family: f"{family.op}, {family.name}"
)
def test_the_conservative_table_on_a_gpu(family, monkeypatch):
    monkeypatch.setattr(launch, "TUNED", {})
    assert failures(check_family(family, "fast", torch.device("cuda"), huge=False)) == []


@pytest.mark.parametrize("op", SPECS)
def test_the_cases_cover_the_kinds_of_fault(op):
    kinds = {kind for family in FAMILIES if family.op == op for case in family.cases for kind in case.kinds.split()}
    without_gates = set() if op == "gated_delta_rule" else {2}
    stateless = {14} if "norm" in op or op == "rotary" else set()
    as_the_convolution = {4, 9, 11, 12} if op == "causal_conv1d_step" else set()
    assert {int(kind[1:]) for kind in kinds} == set(range(1, 17)) - without_gates - stateless - as_the_convolution
