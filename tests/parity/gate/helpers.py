import json
from contextlib import contextmanager

import torch
from torch import nn

from twinops.train import (
    Batch,
    GuardConfig,
    LoggingConfig,
    LoopConfig,
    Objective,
    OptimizerConfig,
    Parts,
    Recipe,
    run_recipe,
    sample_generator,
)

aten = torch.ops.aten


class Stack(Recipe):
    """A user's recipe. `make` builds its blocks from the ops, and they map x [2, *shape] to the same."""

    fingerprint = "none"

    def __init__(self, make, shape=(5, 8)):
        self.make, self.shape = make, shape

    def build(self, ops, device, *, resuming):
        self.model = nn.Sequential(*self.make(ops)).to(device)
        return Parts([Objective("model", self.model, OptimizerConfig())], {"model": self.model}, list(self.model))

    def batch(self, step, samples):
        x = torch.stack([torch.randn(self.shape, generator=sample_generator(0, step, n, "x")) for n in samples])
        return Batch({"x": x}, len(samples), len(samples))

    def loss(self, objective, tensors):
        return (self.model(tensors["x"]) - 1).square().sum()


def run(out, recipe, *, steps=2, compile=False, device="cpu", ops="fast", **guard):
    """Returns the run's certificate."""
    settings = {"steps": steps, "batch_size": 2, "device": device, "compile": compile, "ops": ops}
    config = LoopConfig(**settings, guard=GuardConfig(**guard), logging=LoggingConfig(tensorboard=False))
    run_recipe(config, lambda: recipe, out)
    return json.loads((out / "certificate.json").read_text())


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


@contextmanager
def miscompiling(target, factor, where=lambda graph: True):
    """Inductor itself multiplies each result of `target` by `factor`, in the graphs that `where` accepts."""

    def spoil(graph):
        for node in list(graph.nodes) if where(graph) else ():
            if node.target is target:
                with graph.inserting_after(node):
                    wrong = graph.call_function(aten.mul.Tensor, (node, factor))
                wrong.meta = dict(node.meta)
                node.replace_all_uses_with(wrong, lambda user, wrong=wrong: user is not wrong)

    with torch._inductor.config.patch(post_grad_custom_post_pass=spoil):
        yield


def is_backward(graph):
    return any(node.name.startswith("tangents") for node in graph.nodes)


def with_gradient(x, change):
    """`x`, with `change` applied to its gradient."""
    x = x * 1
    if x.requires_grad:
        x.register_hook(change)
    return x
