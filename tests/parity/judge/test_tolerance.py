"""Test the tolerance rule on results with a known error."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from twinops.parity.judge.tolerance import block_energy, roundoff, score

TRUTH = torch.randn(3000, 96, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
UNIT = roundoff(torch.bfloat16)


def scored(result, truth=TRUTH):
    return score("y", result, truth, block_energy(truth.bfloat16() - truth), UNIT)


@given(st.integers(-60, 60))
def test_the_rule_does_not_depend_on_scale(power):
    truth = TRUTH * 2.0**power
    assert scored(truth.bfloat16(), truth).status == "pass"
    assert scored(truth * 0.98, truth).status == "fail"
    assert scored(truth * 0, truth).status == "fail"


@given(st.integers(0, 2999), st.integers(0, 95), st.sampled_from([0.5, float("nan"), float("inf")]))
def test_one_wrong_element_is_found(row, column, error):
    result = TRUTH.clone()
    result[row, column] += error
    found = scored(result)
    assert (found.status, found.block_at) == ("fail", (row, column))
    assert f"[{row}, {column}]" in found.explain()


@pytest.mark.parametrize("cost", [TRUTH / 10, TRUTH * float("inf"), TRUTH * float("nan")])
def test_a_swamped_answer_is_never_a_pass(cost):
    assert score("y", TRUTH, TRUTH, block_energy(cost), UNIT).status == "inconclusive"


def test_zero_must_be_zero():
    zeros = torch.zeros(5, dtype=torch.float64)
    assert scored(zeros, zeros).status == "pass"
    assert scored(zeros + 1e-30, zeros).status == "fail"
