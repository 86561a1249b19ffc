"""Compare the scan's chunked oracle with the token loop that defines it."""

import ast
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from twinops import fast
from twinops.parity import SPECS, Case, judge
from twinops.parity.judge.trial import Trial
from twinops.parity.judge.verdicts import OVERFLOW
from twinops.parity.specs import oracles

SCAN, CPU = SPECS["gated_delta_rule"], torch.device("cpu")
FAMILIES = SCAN.families(torch.float32)
CASES = [*FAMILIES["heads of 64"], *FAMILIES["one option"], *FAMILIES["packed and grouped"], *FAMILIES["one token"]]


def assert_same_in_fp64(case, spec=SCAN):
    trial = Trial(spec, case, spec.reference, CPU)
    tensors = {name: x.double() for name, x in trial.tensors.items()}
    wanted, found = trial.run(tensors), trial.run(tensors, spec.oracle)
    assert found.keys() == wanted.keys() == trial.expected.keys()
    for name, x in wanted.items():
        assert found[name].shape == x.shape and (found[name] - x).norm() <= 1e-10 * x.norm(), name


@pytest.mark.parametrize("case", [case for case in CASES if not case.needs_gpu], ids=lambda case: case.name)
def test_it_is_the_token_loop_on_the_sweeps_cases(case):
    assert_same_in_fp64(case)


@pytest.mark.parametrize("family", ["heads of 64", "the plain gate", "the bounded gate"])
@pytest.mark.parametrize("at_once", [1, 2**25])
def test_it_is_the_token_loop_with_a_decay_by_channel(family, at_once, monkeypatch):
    monkeypatch.setattr(oracles, "_ELEMENTS_AT_ONCE", at_once)
    spec = SPECS["kimi_delta_attention"]
    assert_same_in_fp64(next(x for x in spec.families(torch.float32)[family] if "any decay" in x.name), spec)


@given(st.lists(st.integers(0, 150), min_size=2, max_size=6), st.integers(0, 9), st.booleans(), st.booleans())
def test_any_segments_with_any_number_of_heads_at_once(bounds, spare, states, one_head_at_once):
    template = dict(SCAN.shaped(torch.float32, (1, max(bounds) + spare, 3, 4)), output_final_state=states)
    template["cu_seqlens"] = torch.tensor(sorted(bounds))
    if states:
        template["initial_state"] = template["q"]._replace(shape=(len(bounds) - 1, 3, 4, 4))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(oracles, "_ELEMENTS_AT_ONCE", 1 if one_head_at_once else 2**25)
        assert_same_in_fp64(Case("drawn", "", template))


def test_it_shares_no_code_with_the_fast_ops():
    nodes = ast.walk(ast.parse(Path(oracles.__file__).read_text()))
    ours = {node.module for node in nodes if isinstance(node, ast.ImportFrom) and "twinops" in node.module}
    assert ours and all(module.startswith("twinops.reference") for module in ours)


def test_only_the_reference_can_fail_a_function():
    def wrong_oracle(*args, **options):
        return 2 * oracles.chunked_delta_rule(*args, **options)[0], None

    case, scan = Case("usual", "", SCAN.shaped(torch.float32, (1, 70, 2, 8))), fast.uncompiled.gated_delta_rule
    assert judge(replace(SCAN, oracle=wrong_oracle), case, scan, CPU).status == "pass"
    assert judge(SCAN, case, lambda **call: (1.001 * scan(**call)[0], None), CPU).status == "fail"


def test_an_overflow_of_fp32_alone_is_not_blamed_on_the_function():
    """The state passes 1e38 on its way, and the outputs do not."""
    huge = {"v": lambda x: x * 1e37, "beta": lambda x: x * 0 + 1e3, "q": lambda x: x * 1e-30, "do": lambda x: x * 1e-9}
    case = Case("huge", "", SCAN.shaped(torch.float32, (1, 2, 1, 8)), huge)
    assert judge(SCAN, case, fast.uncompiled.gated_delta_rule, CPU).symptom == OVERFLOW
