"""Layers that read one input share their matmuls. That must not change what any of them computes."""

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from twinops import fast
from twinops.models.layers import Linear, project
from twinops.ops import Ops

FAST = Ops.parse("fast")


def layers_of(*widths):
    torch.manual_seed(0)
    return nn.ModuleList(Linear(12, width, 1.0) for width in widths)


def results(forward, x, layers, unused=()):
    torch.manual_seed(1)
    outputs = forward(x)
    loss = sum((y * torch.randn_like(y)).sum() for number, y in enumerate(outputs) if number not in unused)
    leaves = [leaf for leaf in (x, *layers.parameters()) if leaf.requires_grad]
    return outputs, torch.autograd.grad(loss, leaves, materialize_grads=True)


def compiled_projection(layers):
    torch.compiler.reset()
    return torch.compile(lambda x: project(FAST, x, *layers), fullgraph=True, backend="aot_eager")


def compare(layers, x, unused=(), **tolerance):
    """Return the matmuls in the compiled forward and backward passes."""
    compiled = compiled_projection(layers)
    expected = results(lambda x: [layer(x) for layer in layers], x, layers, unused)
    assert_close(results(compiled, x, layers, unused), expected, **tolerance)
    for ops in (FAST, Ops()):
        assert_close(results(lambda x, ops=ops: project(ops, x, *layers), x, layers, unused), expected, **tolerance)
    with torch.profiler.profile(acc_events=True) as profile:
        results(compiled, x, layers, unused)
    return [event.name for event in profile.events() if event.name in ("aten::mm", "aten::addmm_")]


@settings(max_examples=8)
@given(st.lists(st.tuples(st.sampled_from([1, 8, 64, 65, 80]), st.booleans()), min_size=2, max_size=5), st.booleans())
def test_any_widths_with_some_frozen_or_unused(shapes, uses_all):
    layers = layers_of(*(width for width, _ in shapes)).double()
    for layer, (_, learns) in zip(layers, shapes, strict=True):
        layer.requires_grad_(learns)
    compare(layers, torch.randn(2, 3, 12, dtype=torch.float64, requires_grad=True), () if uses_all else (0,))


def test_narrow_layers_are_one_product_and_the_inputs_gradient_is_summed_in_place():
    products = compare(layers_of(80, 4, 80, 4).double(), torch.randn(2, 3, 12, dtype=torch.float64, requires_grad=True))
    assert (products.count("aten::mm"), products.count("aten::addmm_")) == (3 + 1 + 3, 2)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("computed", [torch.bfloat16, torch.float16])
def test_autocast_rounds_as_it_does_for_the_layers(stored, computed):
    with torch.autocast("cpu", computed):
        compare(layers_of(80, 4, 4).to(stored), torch.randn(2, 3, 12), rtol=0, atol=0)


def test_a_backward_pass_under_autocast_keeps_the_forwards_precision():
    layers, x = layers_of(80, 80), torch.randn(2, 3, 12, requires_grad=True)
    loss = sum(y.sum() for y in compiled_projection(layers)(x))
    with torch.autocast("cpu", torch.bfloat16):
        loss.backward()
    assert_close(x.grad, sum(layer.weight.sum(0) for layer in layers).expand_as(x))


@pytest.mark.parametrize("widths", [(80,), (80, 80), (80, 4, 4), (80, 80, 80)])
@pytest.mark.parametrize("frozen", [False, True])
def test_with_nothing_to_differentiate(widths, frozen):
    layers, x = layers_of(*widths).requires_grad_(not frozen), torch.randn(2, 3, 12)
    with torch.set_grad_enabled(frozen):
        assert_close(compiled_projection(layers)(x), [layer(x) for layer in layers])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("learning", [False, True])
def test_plain_layers_always_go_through_the_op(compiled, learning):
    """The gate admits calls in an eager pass without gradients, and the other passes must make the same ones."""
    layers, x = layers_of(80, 4), torch.randn(2, 3, 12)
    ops = Ops(shared_projections=lambda x, *weights: tuple(-y for y in fast.shared_projections(x, *weights)))
    torch.compiler.reset()
    forward = torch.compile(lambda x: project(ops, x, *layers), fullgraph=True, backend="eager", disable=not compiled)
    with torch.set_grad_enabled(learning), torch.autocast("cpu", torch.bfloat16):
        assert_close(forward(x), [-layer(x) for layer in layers])


def test_frozen_weights_cost_no_products():
    layers, x = layers_of(80, 80).requires_grad_(False), torch.randn(2, 3, 12, requires_grad=True)
    with torch.profiler.profile(acc_events=True) as profile:
        results(lambda x: project(FAST, x, *layers), x, layers)
    assert [event.name for event in profile.events()].count("aten::mm") == 2 + 1


def test_a_compiled_call_ignores_autocast_in_both_passes():
    layers, x = layers_of(80, 4), torch.randn(2, 3, 12, requires_grad=True)
    expected = results(lambda x: [layer(x) for layer in layers], x, layers)
    compiled = torch.compile(fast.shared_projections, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(results(lambda x: list(compiled(x, *layers.parameters())), x, layers), expected)


def hook(layers):
    layers[1].register_forward_hook(lambda layer, inputs, y: 2 * y)


def pre_hook(layers):
    layers[1].register_forward_pre_hook(lambda layer, inputs: 2 * inputs[0])


def adapter(layers):
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["1"], init_lora_weights=False), layers)


def parametrization(layers):
    nn.utils.parametrize.register_parametrization(layers[1], "weight", nn.Tanh())


def bias(layers):
    layers[1].bias = nn.Parameter(torch.ones(80))


def own_forward(layers):
    layers[1].forward = lambda x: x.repeat(1, 1, 7)[..., :80]


def shared_weight(layers):
    layers[1].weight = layers[0].weight


@pytest.mark.parametrize("change", [hook, pre_hook, adapter, parametrization, bias, own_forward, shared_weight])
def test_a_layer_that_was_changed_is_still_called(change):
    change(layers := layers_of(80, 80, 4))
    compare(layers.double(), torch.randn(2, 3, 12, dtype=torch.float64, requires_grad=True))


def test_a_hook_on_all_modules_is_still_called():
    with nn.modules.module.register_module_forward_hook(lambda layer, _, y: 2 * y if type(layer) is Linear else y):
        compare(layers_of(80, 4).double(), torch.randn(2, 3, 12, dtype=torch.float64, requires_grad=True))
