"""Padding repeats one row many times. Added term by term, its rounding errors all have one sign, and an audit fails."""

import pytest
import torch

from twinops import fast
from twinops.parity import SPECS, Case, TensorSpec, judge
from twinops.parity.judge.fault_kinds import FaultKind
from twinops.parity.judge.trial import TrialOptions

TOKENS = 500


def fp32(*shape):
    return TensorSpec(shape, torch.float32)


CALLS = {
    "rms_norm": ((1, TOKENS, 64), {}),
    "gated_rms_norm": ((1, TOKENS, 64), {}),
    "rms_norm_rotary": ((1, TOKENS, 2, 32), {}),
    "modulated_layer_norm": ((1, TOKENS, 64), {"update": fp32(1, TOKENS, 64), "gate": fp32(1, 64)}),
    "causal_conv1d": ((1, TOKENS, 64), {"bias": fp32(64)}),
    "gelu_mlp": ((TOKENS, 32, 64), {}),
}


def first_row(noise):
    return noise.narrow(noise.shape.index(TOKENS), 0, 1).expand_as(noise).contiguous()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("op", [op if op == "rms_norm" else pytest.param(op, marks=pytest.mark.slow) for op in CALLS])
def test_a_weights_gradient_over_equal_rows_is_within_rounding(op, device):
    shape, more = CALLS[op]
    call = SPECS[op].shaped(torch.float32, shape) | more
    by_token = [name for name, x in call.items() if TOKENS in getattr(x, "shape", ())]
    case = Case("equal rows", FaultKind.PRECISION, call, fills=dict.fromkeys([*by_token, "dy", "dtotal"], first_row))
    verdict = judge(SPECS[op], case, getattr(fast, op), torch.device(device), TrialOptions(live=True))
    assert verdict.status == "pass", verdict.reason
