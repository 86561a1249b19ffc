"""The cases of Wan's fused ops catch the mistakes that are particular to them."""

import pytest
import torch
from torch.nn.functional import gelu, linear

from tests.parity.cases import families
from twinops import reference
from twinops.parity import SPECS, judge


def first_samples_scale(x, scale, shift, **rest):
    return reference.modulated_layer_norm(x, scale[:1].expand_as(scale), shift, **rest)


def gate_misses_the_residual_path(x, scale, shift, update=None, gate=None, **rest):
    y, _ = reference.modulated_layer_norm(x, scale, shift, update, gate, **rest)
    return y, reference.modulated_layer_norm(x, scale, shift, update, None if gate is None else gate.detach())[1]


def norm_by_head(x, weight, cos, sin, eps=1e-6):
    normed = reference.rms_norm(x, None, eps) * weight.view(x.shape[2:])
    return reference.rotary(normed, cos, sin, interleaved=True)


def exact_gelu_without_gradients(x, up_weight, up_bias, down_weight, down_bias):
    form = "tanh" if any(one.requires_grad for one in (x, up_weight, up_bias, down_weight, down_bias)) else "none"
    return linear(gelu(linear(x, up_weight, up_bias), approximate=form), down_weight, down_bias)


@pytest.mark.parametrize(
    ("op", "faulty", "family", "case", "reason"),
    [
        ("modulated_layer_norm", first_samples_scale, "alone", "scale 32", "y "),
        ("modulated_layer_norm", gate_misses_the_residual_path, "a gated update", "scale 32", "dgate "),
        ("rms_norm_rotary", norm_by_head, "width 96", "heads of unequal size", "y "),
        ("gelu_mlp", exact_gelu_without_gradients, "usual widths", "frozen inputs", "with every input frozen, y "),
    ],
)
def test_a_planted_fault_is_caught(op, faulty, family, case, reason):
    cases = {one.name: one for each in families([op], [torch.float32]) for one in each.cases}
    verdict = judge(SPECS[op], cases[f"fp32, {family}: {case}"], faulty, torch.device("cpu"))
    assert verdict.status == "fail" and verdict.reason.startswith(reason), verdict.reason
