"""What blocks keep under `recompute_ops`, and what they compute again."""

from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from twinops import fast
from twinops.errors import UsageError
from twinops.fast.delta_rule import torch as delta_rule
from twinops.fast.norm import torch as norm
from twinops.train import LanguageModelRecipe, Trainer
from twinops.train.step import execution
from twinops.train.step.recomputing import keeping_inputs

BLOCKS = 2


def trainer_for(config, **changes):
    config = replace(config, model=replace(config.model, attn=None, num_hidden_layers=BLOCKS), **changes)
    return Trainer(config, LanguageModelRecipe(config))


def gradients(trainer):
    trainer.accumulate_gradients()
    return {name: x.grad for name, x in trainer.recipe.model.named_parameters()}


@pytest.fixture
def partitioned(monkeypatch):
    """Compiles blocks as far as the split into forward and backward, which is what decides what they keep."""
    compile_ = partial(torch.compile, backend="aot_eager_decomp_partition")
    monkeypatch.setattr(torch, "compile", lambda function, options=None, **others: compile_(function, **others))
    monkeypatch.setattr(execution, "should_compile", lambda wanted, ops, device: wanted)


@pytest.mark.usefixtures("uncompiled", "partitioned")
@pytest.mark.parametrize(("compiled", "share"), [(False, 0), (False, 1), (True, 0.5)])
def test_what_is_kept_is_not_computed_again(config, compiled, share, monkeypatch):
    trainer = trainer_for(config, ops="fast", compile=compiled, recompute_ops=True, keep_scans=share)
    assert_close(gradients(trainer), gradients(trainer_for(config)), atol=1e-6, rtol=1e-4)

    calls = Counter()

    def counted(module, forward, *arguments):
        calls[module] += 1
        return forward(*arguments)

    for module in (norm, delta_rule):
        monkeypatch.setattr(module, "forward", partial(counted, module, module.forward))
    gradients(trainer)
    norms_again = 2 if compiled else 3  # uncompiled, a block holds its inputs in any case
    assert calls == {norm: BLOCKS * (3 + norms_again) + 1, delta_rule: BLOCKS * (2 - share)}


@pytest.mark.usefixtures("uncompiled", "partitioned")
def test_a_compiled_block_keeps_its_first_norms_results_and_not_its_inputs(config):
    trainer = trainer_for(config, ops="fast", compile=True, recompute_ops=True)
    gradients(trainer)
    saved, inputs = [], []
    trainer.recipe.model.blocks[1].register_forward_pre_hook(lambda block, args: inputs.extend(args[:2]))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        gradients(trainer)
    assert saved and inputs and not {x.data_ptr() for x in saved} & {x.data_ptr() for x in inputs}


@pytest.mark.parametrize("share", [-0.1, 1.5, float("nan")])
def test_a_share_out_of_range_is_refused(config, share):
    with pytest.raises(UsageError, match="keep_scans"):
        replace(config, keep_scans=share)


class _Mlp(torch.nn.Module):
    def __init__(self, op, shapes):
        super().__init__()
        self.op, self.weights = op, torch.nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, x):
        return self.op(x.sin(), *self.weights.parameters())  # torch 2.11's Dynamo cannot unpack the list itself


@pytest.mark.usefixtures("uncompiled", "partitioned")
@pytest.mark.parametrize(
    ("op", "shapes"), [("gelu_mlp", [(24, 8), (24,), (8, 24), (8,)]), ("swiglu_mlp", [(24, 8), (24, 8), (8, 24)])]
)
def test_a_compiled_block_that_keeps_its_inputs_keeps_nothing_that_an_op_saves(op, shapes):
    block, x, saved = _Mlp(getattr(fast, op), shapes), torch.randn(50, 8, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one) or one, lambda one: one):
        y = torch.compile(keeping_inputs, fullgraph=True)(block, x)
    assert {one.data_ptr() for one in saved if len(one) == len(x)} == {x.data_ptr()}
    assert_close(*(torch.autograd.grad(one.sum(), x) for one in (y, block(x))))
