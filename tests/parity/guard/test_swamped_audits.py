"""Audits of attention in bf16 on tokens that are alike, as they are early in training."""

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import twinops
from twinops.parity.guard.capture import Capture

CPU, FAULT = torch.device("cpu"), {}


def attention(q, k, v, causal=False):
    if q.requires_grad:
        (q := q * 1).register_hook(lambda dq: dq * FAULT.get("dq", 1))
    return scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=causal).transpose(1, 2)


class Attention(nn.Linear):
    def forward(self, x):
        return attention(*super().forward(x).unflatten(-1, (3, 2, 16)).unbind(2), causal=True)


def audit(folder, watch):
    torch.manual_seed(0)
    model, x, said = Attention(32, 96), torch.randn(32) + 0.02 * torch.randn(2, 48, 32), []

    def closure():
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(x).float().square().mean()
        loss.backward()
        return loss

    return twinops.Guard(model, folder, watch=watch, audit_every=1, log=said.append).run(closure), said


@pytest.mark.parametrize("watch", [None, {"dense_attention": attention}])
def test_a_sound_kernel_passes_on_drawn_values_and_the_line_says_why(tmp_path, watch):
    outcome, (line,) = audit(tmp_path, watch)
    assert outcome.ok and line.endswith("% (on drawn values, since on the run's rounding alone swamps dq, dk)")


@pytest.mark.parametrize("factor", [0.0, 1.1])
def test_a_fault_that_the_activations_hide_is_found_and_replays(tmp_path, monkeypatch, factor):
    monkeypatch.setitem(FAULT, "dq", factor)
    outcome, said = audit(tmp_path, {"dense_attention": attention})
    assert (outcome.cause, outcome.op) == ("kernel", "dense_attention") and "on drawn values" in said[1]
    capture = Capture.load(outcome.capture)
    assert capture.facts["values"] == "drawn"
    assert {capture.arguments[name].stride() for name in "qkv"} == {(48 * 96, 96, 16, 1)}  # views of one projection
    assert capture.judge(lambda autocast, **call: attention(**call), CPU).symptom == "dq"
