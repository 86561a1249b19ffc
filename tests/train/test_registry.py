"""A recipe is one file and one row of the registry, and gets only what it declares."""

import json
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from twinops.errors import UsageError
from twinops.train import (
    Batch,
    FlowRecipe,
    LanguageModelRecipe,
    LoopConfig,
    Objective,
    Parts,
    Recipe,
    resolve,
    sample_generator,
    train,
)
from twinops.train.launch import plan
from twinops.train.parallel.layout import Layout
from twinops.train.presets import PRESETS
from twinops.train.recipe import Capabilities, Plan, RecipeEntry, capabilities_of
from twinops.train.registry import RECIPES, find_recipe
from twinops.train.settings import to_table
from twinops.train.step.execution import Execution


@dataclass(frozen=True, kw_only=True)
class LineConfig(LoopConfig):
    recipe: str = "line"
    slope: float = 1.0


class LineRecipe(Recipe):
    fingerprint = "noise"

    def __init__(self, config):
        self.config = config

    def build(self, ops, device, *, resuming):
        self.model = torch.nn.Linear(1, 1, device=device)
        return Parts([Objective("model", self.model, self.config.optimizer)], {"model": self.model})

    def batch(self, step, samples):
        x = torch.stack([torch.randn(1, generator=sample_generator(0, step, sample, "x")) for sample in samples])
        return Batch({"x": x}, weight=len(samples), tokens=len(samples))

    def loss(self, objective, tensors):
        return (self.model(tensors["x"]) - self.config.slope * tensors["x"]).square().sum()


LINE = RecipeEntry(
    plan=lambda config, resumed: Plan(config, partial(LineRecipe, config)), defaults=lambda settings: LineConfig()
)


def test_a_new_row_is_trained_and_resumed_by_the_command(twinops, monkeypatch, config):
    Path("line.toml").write_text('recipe = "line"\ndevice = "cpu"\nlogging = { tensorboard = false }\n')
    assert "unknown recipe 'line'" in twinops("train", "line.toml").err
    monkeypatch.setitem(RECIPES, "line", LINE)
    assert twinops("train", "line.toml", "--out", "run", "--steps", 30, "--lr", 0.3, "--set", "slope=3").status == 0
    assert "resuming after step 30" in twinops("train", "--out", "run", "--resume", "--steps", 40).out
    losses = [json.loads(line)["loss"] for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert len(losses) == 40 and losses[-1] < losses[0] / 10
    assert resolve("run/config.toml").slope == 3
    with pytest.raises(UsageError, match="another kind of model"):
        train(config, "run", resume=True)


@pytest.mark.parametrize(
    ("preset", "recipe"),
    [
        ("lm-tiny", "LanguageModelRecipe"),
        ("hunyuan15-tiny", "FlowRecipe"),
        ("wan-dmd-tiny", "DistillationRecipe"),
        ("vae-tiny", "VaeRecipe"),
    ],
)
def test_a_preset_selects_its_recipe(preset, recipe):
    assert plan(PRESETS[preset]).open_recipe.func.__name__ == recipe


def test_no_row_hides_the_preset_of_another():
    assert [name for row in RECIPES.values() for name in row.presets] == list(PRESETS)
    assert all(type(find_recipe(table := to_table(one)).defaults(table)) is type(one) for one in PRESETS.values())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"family": "wam"}, r"unknown family 'wam' \(did you mean wan\?\); choose from wan, hunyuan, hunyuan15, vae"),
        ({"family": "wan", "recipe": "vae"}, "unknown recipe 'vae'; choose from flow, dmd"),
        ({"recipe": "dmd"}, "the recipe dmd needs a preset, or a family: one of wan"),
        ({"recipe": ["x"]}, "unknown recipe"),
    ],
)
def test_settings_that_select_no_row_are_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        find_recipe(settings)


@pytest.mark.parametrize("parent", [LanguageModelRecipe, FlowRecipe])
def test_a_subclass_supports_only_what_it_declares(parent):
    silent = type("Silent", (parent,), {"__module__": parent.__module__})
    declaring = type("Declaring", (parent,), {"capabilities": parent.capabilities})
    assert capabilities_of(object.__new__(silent)) == Capabilities() != parent.capabilities
    assert capabilities_of(object.__new__(declaring)) == capabilities_of(object.__new__(parent)) == parent.capabilities


@given(st.builds(Capabilities, sharding=st.booleans(), sequence_parallel=st.booleans(), cuda_graphs=st.booleans()))
def test_a_run_gets_no_layout_or_graph_that_its_recipe_lacks(can):
    recipe = type("Own", (LineRecipe,), {"capabilities": can})(None)
    execution = replace(Execution.plan(LoopConfig(device="cpu")), cuda_graphs=True)
    for layout, is_supported in [
        (Layout(replicate=2), True),
        (Layout(shard=2, fsdp=True), can.sharding),
        (Layout(tensor=2), can.sharding),
        (Layout(replicate=2, sequence=2), can.sequence_parallel),
        (Layout(shard=2, fsdp=True, sequence=2), can.sharding and can.sequence_parallel),
    ]:
        if is_supported:
            assert replace(execution, layout=layout).fitted_to(recipe).cuda_graphs == can.cuda_graphs
        else:
            with pytest.raises(UsageError, match=r"^Own .*: leave"):
                replace(execution, layout=layout).fitted_to(recipe)
