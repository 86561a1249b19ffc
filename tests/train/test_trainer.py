import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from twinops.train import (
    Batch,
    LanguageModelRecipe,
    LoopConfig,
    Objective,
    OptimizerConfig,
    Parts,
    Recipe,
    Trainer,
    resolve,
    sample_generator,
)
from twinops.train.optim.schedule import learning_rate


def trainer_for(config, **changes):
    config = replace(config, **changes)
    return Trainer(config, LanguageModelRecipe(config))


def raw_gradients(trainer):
    (loss,) = trainer.accumulate_gradients()
    return loss, {name: parameter.grad for name, parameter in trainer.recipe.model.named_parameters()}


@pytest.mark.parametrize(
    "changes",
    [
        {"micro_batch_size": 1},
        {"micro_batch_size": 3},
        {"activation_checkpointing": True},
        {"recompute_ops": True},
        {"activation_checkpointing": True, "keep_attention": 0.5},
    ],
)
def test_how_a_batch_is_run_does_not_change_its_raw_gradients(config, changes):
    whole = trainer_for(config)
    assert len({whole.recipe.batch(1, range(n, n + 1)).weight for n in range(4)}) > 1
    assert_close(raw_gradients(trainer_for(config, **changes)), raw_gradients(whole), atol=1e-6, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["activation_checkpointing", "recompute_ops"])
def test_compiled_and_checkpointed_blocks_give_the_references_gradients(config, setting):
    model = replace(config.model, attn=None)
    fast = trainer_for(config, model=model, ops="fast", compile=True, **{setting: True})
    assert_close(raw_gradients(fast), raw_gradients(trainer_for(config, model=model)), atol=1e-6, rtol=1e-4)


def test_steps_equal_a_plain_pytorch_loop(config):
    trainer = trainer_for(config)
    twin, settings = copy.deepcopy(trainer.recipe.model), config.optimizer
    groups = [{"params": [p], "weight_decay": settings.weight_decay * (p.ndim > 1)} for p in twin.parameters()]
    optimizer = torch.optim.AdamW(groups, betas=settings.betas, eps=settings.eps)
    for step in (1, 2, 3):
        batch = trainer.recipe.batch(step, range(4 * step - 4, 4 * step))
        loss = twin.loss(**batch.tensors) / (batch.tensors["labels"] != -100).sum()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(twin.parameters(), settings.clip_norm)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(settings, step, config.steps)
        optimizer.step()
        optimizer.zero_grad()
        scalars = trainer.step().scalars
        assert (scalars["loss"], scalars["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    assert_close(trainer.recipe.model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("poison", ["loss", "gradient"])
def test_a_step_that_is_not_finite_changes_nothing(config, poison, device):
    trainer = trainer_for(config, device=device)
    trainer.step()
    model, loss = trainer.recipe.model, trainer.recipe.loss
    before = copy.deepcopy((model.state_dict(), trainer.optimizers[0].state()))
    with pytest.MonkeyPatch.context() as patch:
        if poison == "loss":
            patch.setattr(trainer.recipe, "loss", lambda *args: loss(*args) + float("inf"))
        hook = model.model.norm.weight.register_hook(lambda x: x * float("nan" if poison == "gradient" else 1))
        assert not trainer.step().applied
        hook.remove()
    assert_close((model.state_dict(), trainer.optimizers[0].state()), before, atol=0, rtol=0)
    assert trainer.step().applied
    assert all(not torch.equal(x, before[0][name]) for name, x in model.state_dict().items())


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.usefixtures("uncompiled")
def test_the_fast_loss_curve_follows_the_references(device):
    # At the preset's own rate, the reference parts from itself by 10% once its weights are nudged by 1e-7.
    config = replace(resolve("lm-tiny"), optimizer=OptimizerConfig(lr=1e-3))
    config = replace(config, steps=100, batch_size=4, device=device, data=replace(config.data, sequence_length=72))
    trainers = [trainer_for(config, ops=ops) for ops in ("fast", "reference")]
    fast, reference = (torch.tensor([one.step().scalars["loss"] for _ in range(100)]) for one in trainers)
    assert reference[-10:].mean() < reference[0] - 2
    assert_close(fast, reference, rtol=1e-5 if device == "cpu" else 3e-3, atol=0)


@given(st.integers(20, 500))
def test_the_schedule_warms_up_to_its_peak_and_ends_on_its_floor(steps):
    rates = [learning_rate(OptimizerConfig(lr=1.0), step, steps) for step in range(1, steps + 1)]
    peak = round(steps * 0.05)
    assert rates[:peak] == pytest.approx([step / peak for step in range(1, peak + 1)])
    assert rates[peak - 1 :] == sorted(rates[peak - 1 :], reverse=True) and rates[-1] == pytest.approx(0.1)


def test_each_part_of_a_samples_key_matters():
    keys = [(0, 1, 2, "noise"), (1, 1, 2, "noise"), (0, 2, 2, "noise"), (0, 1, 3, "noise"), (0, 1, 2, "time")]
    draws = [torch.rand((), generator=sample_generator(*key)).item() for key in (*keys, keys[0])]
    assert len(set(draws)) == 5 and draws[0] == draws[-1]


class TwoModels(Recipe):
    """Each loss passes through both models, as in distillation."""

    fingerprint = "none"

    def build(self, ops, device, *, resuming):
        self.models = {name: torch.nn.Linear(1, 1, bias=False) for name in ("critic", "student")}
        objectives = [
            Objective(name, self.models[name], OptimizerConfig(), every=every)
            for name, every in (("critic", 1), ("student", 2))
        ]
        return Parts(objectives, self.models)

    def batch(self, step, samples):
        return Batch({"x": torch.ones(len(samples), 1)}, len(samples), len(samples))

    def loss(self, objective, tensors):
        return sum(model(tensors["x"]).sum() for model in self.models.values()) * (3 if objective == "critic" else 5)


def test_each_of_two_optimizers_follows_only_its_own_loss():
    trainer = Trainer(LoopConfig(device="cpu"), TwoModels())
    first, second = trainer.step().scalars, trainer.step().scalars
    assert "student/loss" not in first
    assert (first["grad_norm"], second["grad_norm"], second["student/grad_norm"]) == (3, 3, 5)
