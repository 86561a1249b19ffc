"""The checker rejects each planted fault, on the cases for its kind, and lets sound code through."""

import re
from functools import partial

import pytest
import torch

from benchmarks.checker import faults, kda_faults, row_faults
from benchmarks.checker.attention_faults import flash
from benchmarks.checker.faults import FAULTS, allclose_rejects, failures
from benchmarks.checker.scan_faults import dg_a_little_off, forgets_old_chunks
from benchmarks.checker.sound import ANYWHERE
from tests.parity.cases import families
from twinops import fast, reference
from twinops.parity import SPECS, Case, FaultKind, TensorSpec, check, judge

CPU, good = torch.device("cpu"), fast.uncompiled
# The faults in the scan and in attention take seconds each, so all but one are left to the slow sweep.
QUICK_FAULTS = [
    one for one in FAULTS if one.function.__module__ == row_faults.__name__ or one.function is forgets_old_chunks
]


def slow_unless(quick, values):
    return [pytest.param(value, marks=() if value in quick else pytest.mark.slow) for value in values]


@pytest.mark.parametrize(
    "fault", slow_unless(QUICK_FAULTS, FAULTS), ids=lambda fault: f"{fault.kind.name.lower()}-{fault.function.__name__}"
)
def test_a_planted_fault_is_rejected(fault):
    caught = next(failures(fault, fault.kind), None)
    assert caught is not None and not re.match("raised|expected", caught.reason), caught


@pytest.mark.slow
@pytest.mark.parametrize("fault", [kda_faults.shifts_by_the_heads_mean, kda_faults.drops_a_forgetful_heads_state])
def test_only_extreme_decays_within_a_head_show_some_faults(fault):
    spec = SPECS["kimi_delta_attention"]
    cases = spec.hostile(spec.shaped(torch.float32, (1, 2, 1, 16)))
    failed = {case.name for case in cases if judge(spec, case, fault, CPU).status == "fail"}
    assert "channels from 0 to -100" in failed and all(re.search("-100|any decay|bursts", name) for name in failed)


def test_the_faults_are_many_and_of_every_kind():
    assert len(FAULTS) >= 40 and {fault.kind for fault in FAULTS} == set(FaultKind)
    assert {fault.kind for fault in QUICK_FAULTS} == set(FaultKind)


def test_the_table_of_faults_names_their_kinds(monkeypatch, capsys):
    monkeypatch.setattr(faults, "FAULTS", [one for one in FAULTS if one.function is row_faults.no_epsilon])
    faults.main()
    assert "| magnitude | `rms_norm` | No epsilon | missed | fp32, width 96: scale 0.001 |" in capsys.readouterr().out


def test_the_usual_test_is_no_straw_man():
    assert allclose_rejects("gated_delta_rule", dg_a_little_off)
    assert not allclose_rejects("gated_delta_rule", forgets_old_chunks)


@pytest.mark.parametrize("name", slow_unless(["torch rms_norm", "torch cross_entropy"], ANYWHERE))
def test_sound_code_raises_no_false_alarm(name):
    op, build = ANYWHERE[name]
    report = check(op, build(), quick=True, seed=len(name), device="cpu", isolate=False)
    assert report.passed, report


def norms_the_rounded_sum(x, residual, **rest):
    return good.rms_norm(x + residual, **rest).to(x.dtype), x + residual


def leaks_a_little_of_the_future(x, **rest):
    return good.causal_conv1d(x + 1e-7 * x.roll(-1, 1), **rest)


def constant_tables(x, cos, sin):
    return good.rotary(x, cos.detach(), sin.detach())


@pytest.mark.parametrize(
    ("op", "case", "function", "words"),
    [
        ("add_rms_norm", "bf16, options: rounded once", norms_the_rounded_sum, "rounded as in the reference"),
        ("causal_conv1d", "fp32, batch: causal", leaks_a_little_of_the_future, "when later tokens changed"),
        ("rms_norm", "bf16, width 96: no fallback", lambda **call: reference.rms_norm(**call), "the reference itself"),
        ("rotary", "bf16, halves: one head", constant_tables, "cos gets no gradient"),
    ],
)
def test_a_strict_rule_is_a_note_unless_the_check_is_strict(op, case, function, words):
    usual, strict = (check(op, function, case=case, strict=x, device="cpu", isolate=False) for x in (False, True))
    assert usual.passed and words in usual.verdicts[0].notes[0]
    assert words in strict.failures[0].reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "usual", "strict"),
    [("", "pass", "pass"), ("rounded delta", "pass", "fail"), ("prescale", "fail", "fail")],
)
def test_large_logits_excuse_only_what_every_flash_kernel_loses(fault, usual, strict):
    def attention(q, k, v, block_mask):
        return flash(q, k, v, block_mask, fault=fault)

    case = "bf16, heads of 128: 3 of 8 blocks: q and k at scale 16"
    run = partial(check, "block_sparse_attention", attention, case=case, device="cpu", isolate=False)
    assert [run(strict=x).verdicts[0].status for x in (False, True)] == [usual, strict]


def test_twinops_own_selection_must_settle_ties_as_the_reference_does():
    def ties_go_to_the_higher_number(q, k, **rest):
        selection = good.select_tiles(q, k, **rest)
        return selection.shape[2] - 1 - selection.flip(-1)

    cases = (case for family in families(["select_tiles"], [torch.bfloat16]) for case in family.cases)
    tied = next(case for case in cases if "tied" in case.name)
    assert judge(SPECS["select_tiles"], tied, ties_go_to_the_higher_number, CPU).reason.startswith("selection ")


@pytest.mark.parametrize(
    ("faulty", "reason"),
    [
        (lambda x, weight: good.rms_norm(x, weight).double(), "expected y=fp32[8, 32], got y=fp64[8, 32]"),
        (lambda x, weight: good.rms_norm(x, weight)[1:], "expected y=fp32[8, 32], got y=fp32[7, 32]"),
        (lambda x, weight: good.rms_norm(x, weight).detach(), "y has no backward pass"),
        (lambda x, weight: (x, x), "expected the outputs y, got 2"),
        (lambda x, weight: 1.0, "something that is no tensor"),
        (lambda x, weight: x, "y [8, 32] shares memory with x"),
        (lambda x, weight: 1 / 0, "raised ZeroDivisionError"),
        (lambda x, weight: exit(3), "raised SystemExit"),
    ],
)
def test_a_broken_contract_fails(faulty, reason):
    template = {"x": TensorSpec((8, 32), torch.float32), "weight": TensorSpec((32,), torch.float32)}
    verdict = judge(SPECS["rms_norm"], Case("small", "", template), faulty, CPU)
    assert verdict.status == "fail" and reason in verdict.reason
