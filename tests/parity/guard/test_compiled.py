"""`twinops.Guard` on a model that Inductor has compiled."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import twinops
from tests.parity.gate.helpers import is_backward, miscompiling
from tests.parity.guard.toy_loop import rows
from twinops.parity.guard.capture import Capture

pytestmark = pytest.mark.slow

RARE = 77.0


class LosingRareRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, dx):
        return dx.masked_fill(ctx.saved_tensors[0] > RARE / 2, torch.nan)


def norm(x, weight, eps=1e-6):
    x = LosingRareRows.apply(x)
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gain, self.dropout = nn.Linear(8, 8), nn.Parameter(torch.ones(8)), nn.Dropout(0.1)

    def forward(self, x):
        x = norm(x + self.linear(x) / 8, self.gain)[:, None]
        return self.dropout(scaled_dot_product_attention(x, x, x))[:, 0]


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def build(how):
    torch.manual_seed(0)
    model = nn.Sequential(Block())
    if how == "in place":
        model[0].compile(fullgraph=True)
    return torch.compile(model, fullgraph=True) if how == "wrapped" else model


def train(model, run, firsts):
    """Take a step for each value of the batch's first element. Only the first may compile."""
    optimizer, outcomes = torch.optim.SGD(model.parameters(), lr=1e-2), []

    def closure():
        (loss := (model(x) - 1).square().mean()).backward()
        return loss

    for number, first in enumerate(firsts):
        (x := torch.randn(2, 12, 8))[0, 0, 0] = first
        with torch._dynamo.config.patch(error_on_recompile=True) if number else nullcontext():
            outcomes.append(run(closure))
        if outcomes[-1]:
            optimizer.step()
        optimizer.zero_grad()
    return outcomes


@pytest.mark.parametrize("how", ["wrapped", "in place"])
def test_audits_change_no_bit_and_a_kernel_inside_the_graph_is_named(tmp_path, how):
    train(plain := build(how), lambda closure: closure() is not None, [0.5] * 4)
    model, said = build(how), []
    guard = twinops.Guard(model, tmp_path, watch={"rms_norm": norm}, audit_every=2, log=said.append)
    *sound, bad = train(model, guard.run, [0.5] * 4 + [RARE])
    assert all(sound) and [line.partition(",")[0] for line in said[:2]] == ["step 2 audited", "step 4 audited"], said
    assert "rms_norm" in said[0] and "dense_attention" in said[0]
    assert_close(model.state_dict(), plain.state_dict(), atol=0, rtol=0)
    assert (bad.cause, bad.op, bad.layer) == ("kernel", "rms_norm", "0")
    assert Capture.load(bad.capture).judge(norm, torch.device("cpu")).symptom == "dx"


@pytest.mark.parametrize(
    ("where", "problem"),
    [(lambda graph: not is_backward(graph), "its loss is not finite"), (is_backward, "its gradient is not finite")],
)
def test_a_nan_that_only_the_compiled_code_makes_is_the_compilers(tmp_path, where, problem):
    model = build("wrapped")
    with miscompiling(torch.ops.aten.div.Tensor, torch.nan, where):
        outcomes = train(model, twinops.Guard(model, tmp_path).run, [0.5] * 2)
    assert [(one.problem, one.cause) for one in outcomes] == [(problem, "compiler")] * 2


def test_a_spike_that_comes_with_a_recompilation_is_the_compilers(tmp_path):
    model = build("wrapped")
    guard = twinops.Guard(model, tmp_path)
    assert all(train(model, guard.run, [0.5] * 6))
    torch.compiler.reset()
    with miscompiling(torch.ops.aten.div.Tensor, 100.0, is_backward):  # several in a row, so more would overflow
        (bad,) = train(model, guard.run, [0.5])
    assert "spikes" in bad.problem and bad.cause == rows(tmp_path)[0]["cause"] == "compiler"
