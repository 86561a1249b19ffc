"""The SwiGLU as one op: what it keeps, what it computes again, and when its layers are called instead."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import silu
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from twinops import fast, reference
from twinops.fast.mlp import library
from twinops.fast.mlp import torch as backend
from twinops.models import GatedDeltaNetConfig
from twinops.models.language.base import SwiGLU
from twinops.ops import Ops
from twinops.train.step import recomputing

OPS = Ops(swiglu_mlp=fast.uncompiled.swiglu_mlp, shared_projections=fast.shared_projections)


def mlp_and_input():
    torch.manual_seed(0)
    mlp = SwiGLU(GatedDeltaNetConfig(hidden_size=8, intermediate_size=80, initializer_range=0.3), OPS)
    return mlp, torch.randn(2, 3, 8, requires_grad=True)


def by_layers(mlp, x):
    return mlp.down_proj(silu(mlp.gate_proj(x)) * mlp.up_proj(x))


def results(y, *inputs):
    return y, torch.autograd.grad(y.square().sum(), [x for x in inputs if x.requires_grad])


def count(name, function):
    with torch.profiler.profile(acc_events=True) as profile:
        function()
    return [event.name for event in profile.events()].count(name)


@settings(max_examples=20)
@given(st.integers(0, 5), st.tuples(*[st.integers(1, 9)] * 3), st.tuples(*[st.booleans()] * 4).filter(any))
def test_any_sizes_with_some_inputs_frozen(rows, widths, learns):
    width, hidden, outputs = widths
    shapes = (rows, width), (hidden, width), (hidden, width), (outputs, hidden)
    inputs = [torch.randn(shape).double().requires_grad_(on) for shape, on in zip(shapes, learns, strict=True)]
    assert_close(results(OPS.swiglu_mlp(*inputs), *inputs), results(reference.swiglu_mlp(*inputs), *inputs))


def test_it_keeps_only_the_gate_and_up():
    (mlp, x), saved = mlp_and_input(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one.shape) or one, lambda one: one):
        mlp(x)
    assert [shape for shape in saved if shape[0] == 6] == [(6, 8), (6, 80), (6, 80)]


def test_a_checkpoint_does_not_repeat_the_last_matmul():
    mlp, x = mlp_and_input()
    y = checkpoint(mlp, x, use_reentrant=False)
    assert count("aten::mm", y.sum().backward) == 2 + 5  # and one addmm_


@pytest.mark.parametrize("layer", ["gate_proj", "up_proj", "down_proj"])
def test_a_layer_with_a_hook_is_still_called(layer):
    mlp, x = mlp_and_input()
    getattr(mlp, layer).register_forward_hook(lambda layer, inputs, y: 2 * y)
    assert_close(results(mlp(x), x, *mlp.parameters()), results(by_layers(mlp, x), x, *mlp.parameters()))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("level", "repeats"), [("inputs", 1), ("matmuls", 0), ("everything", 0)])
def test_the_fused_projections_are_kept_as_matmuls_are(level, repeats, compiled, monkeypatch):
    """Only Hopper's backend has them, so PyTorch's stands in."""
    calls = []

    def project(x, *weights):
        calls.append(x)
        gate, up = (x @ weight.T for weight in weights)
        return gate, up, backend.activate(gate, up)

    monkeypatch.setattr(backend, "project", project, raising=False)
    monkeypatch.setattr(library, "GLUON", "uncompiled")
    monkeypatch.setattr(library, "can_fuse", lambda x, hidden: True)
    mlp, x = mlp_and_input()
    forward = partial(recomputing.LEVELS[level], mlp)
    if compiled:
        torch.compiler.reset()
        forward = torch.compile(forward, fullgraph=True, backend="aot_eager_decomp_partition")
    assert_close(results(forward(x), x, *mlp.parameters()), results(by_layers(mlp, x), x, *mlp.parameters()))
    assert len(calls) == 1 + repeats
