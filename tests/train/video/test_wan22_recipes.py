"""The recipes' maths with a given first frame and with two experts, against formulas written out here."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.train.video.helpers import assert_near, metrics, settings
from tests.train.video.pipelines import perturbed
from tests.train.video.test_recipes import DMD, gradients, trainer_for
from twinops import models
from twinops.errors import UsageError
from twinops.models.video.attention import attend
from twinops.models.video.experts import Experts
from twinops.ops import Ops
from twinops.train.video.families.base import sample_mean

SMALL = ("model.num_layers=1", "attention.kind=dense", "flow.caption_dropout=0")
STORED = Path(__file__).parents[2] / "stored" / "v2" / "experts"


def test_a_given_frame_is_clean_has_timestep_zero_and_is_left_out_of_the_loss():
    trainer = trainer_for("wan22-ti2v-tiny", *SMALL, "batch_size=6", "data.frames=5")
    tensors, total = trainer.batches(1)[0].tensors, 0
    assert set(tensors["has_clean_frame"].tolist()) == {False, True}
    for n, first in enumerate(tensors["has_clean_frame"].int().tolist()):
        clean, noise, text = (tensors[name][n : n + 1] for name in ("vae_latent", "noise", "text_embedding"))
        sigmas = torch.tensor([0.0] * first + [tensors["level"][n]] * (3 - first))
        velocity = trainer.recipe.model(clean.lerp(noise, sigmas.view(3, 1, 1)), 1000 * sigmas[None], text)
        total += (velocity - (noise - clean))[:, :, first:].square().mean() / 6
    assert_near(trainer.accumulate_gradients()[0], total)


def test_a_still_image_is_never_given():
    trainer = trainer_for("wan22-ti2v-tiny", *SMALL, "flow.first_frame=1", "data.frames=1")
    assert not trainer.batches(1)[0].tensors["has_clean_frame"].any() and trainer.step().applied


@given(st.integers(2, 6), st.lists(st.booleans(), min_size=1, max_size=4))
def test_the_mean_is_over_the_frames_that_are_made(frames, given):
    x = torch.rand(len(given), 2, frames, 1, 3)
    got = sample_mean(x, {"clean_frame": x[:, :, :1], "has_clean_frame": torch.tensor(given)})
    assert_near(got, torch.stack([one[:, int(first) :].mean() for one, first in zip(x, given, strict=True)]))


def test_in_dmd_every_network_sees_the_given_frame_clean():
    trainer = trainer_for("wan22-ti2v-tiny", *SMALL, *DMD, "recipe=dmd", "flow.first_frame=1", "negative_prompt=blur")
    recipe, seen = trainer.recipe, []
    for network in (recipe.model, recipe.critic, recipe.teacher):
        network.register_forward_pre_hook(lambda module, _, inputs: seen.append((module, inputs)), with_kwargs=True)
    first = trainer.batches(1)[0].tensors["vae_latent"][:, :, 0]
    assert trainer.step().applied and len({module for module, _ in seen}) == 3
    for _, inputs in seen:
        assert inputs["hidden_states"][:, :, 0].equal(first) and (inputs["timestep"] == 0).tolist() == [[True, False]]


@pytest.mark.parametrize(
    "preset, assignments",
    [("wan22-experts-tiny", []), ("wan22-ti2v-tiny", [*DMD, "recipe=dmd", "experts.boundary=0.7"])],
    ids=["flow", "dmd"],
)
def test_gradients_do_not_depend_on_the_split_or_on_checkpointing(preset, assignments):
    common = preset, "model.num_layers=1", *assignments, "batch_size=4"
    whole, split = (
        gradients(trainer_for(*common, *more)) for more in ([], ["micro_batch_size=1", "activation_checkpointing=true"])
    )
    for a, b in zip(whole, split, strict=True):
        assert a.norm() > 0
        assert_near(a, b, bound=1e-3)


@pytest.mark.parametrize("trained, lowest, highest", [("high", 0.875, 1), ("low", 0, 0.87499), ("both", 0, 1)])
def test_sigmas_keep_their_distribution_within_the_range_that_is_trained(trained, lowest, highest):
    recipe = trainer_for("wan22-experts-tiny", *SMALL, f"experts.train={trained}", "flow.shift=12").recipe
    drawn = torch.tensor([recipe._sigma(step, step, recipe._expert_at(step)) for step in range(1, 1001)])
    even = torch.linspace(0.001, 1, 1000)
    shifted, quantiles = 12 * even / (1 + 11 * even), torch.tensor([0.1, 0.3, 0.5, 0.7, 0.9])
    wanted = shifted[(shifted >= lowest) & (shifted <= highest)].quantile(quantiles)
    assert lowest <= drawn.min() and drawn.max() <= highest
    assert ((drawn[:, None] <= wanted).float().mean(0) - quantiles).abs().max() < 0.05


def test_a_step_moves_only_the_expert_of_its_sigmas_and_raises_no_alarm():
    trainer, moved = trainer_for("wan22-experts-tiny", *SMALL, "batch_size=3", "optimizer.weight_decay=0.1"), set()
    model = trainer.recipe.model
    for step in range(1, 7):
        (is_high,) = set((trainer.batches(step)[0].tensors["level"] >= 0.875).tolist())
        before = [one.proj_out.weight.clone() for one in (model.low, model.high)]
        assert not trainer.step().silent
        assert [one.proj_out.weight.equal(x) for one, x in zip((model.low, model.high), before, strict=True)] == [
            is_high,
            not is_high,
        ]
        moved.add(is_high)
    assert moved == {False, True}


def test_an_experts_dead_layer_is_still_reported():
    trainer = trainer_for("wan22-experts-tiny", *SMALL)
    trainer.recipe.model.low.proj_out.bias.register_hook(torch.zeros_like)
    assert {name for _ in range(12) for name in trainer.step().silent} == {"low.proj_out.bias"}


def test_one_experts_larger_gradients_are_no_spikes():
    trainer = trainer_for("wan22-experts-tiny", *SMALL, "experts.boundary=0.7", "optimizer.lr=1e-6")
    trainer.recipe.model.low.proj_out.weight.data *= 100
    assert all(trainer.step().applied for _ in range(20))
    assert trainer.spikes.recent["model.low"][0] > trainer.spikes.limit("model.high")


def test_each_expert_is_validated_on_its_own_sigmas():
    trainer = trainer_for("wan22-experts-tiny", *SMALL, "data.validation_share=0.4")
    before = trainer.validation_losses()
    perturbed(trainer.recipe.model.low)
    changed = {key for key, loss in trainer.validation_losses().items() if loss != before[key]}
    assert changed == {"validation_loss", "validation_loss/low"} and "validation_loss/high" in before


def test_in_dmd_each_network_takes_the_expert_for_its_timestep():
    trainer = trainer_for("wan22-experts-tiny", *SMALL, *DMD, "recipe=dmd", "batch_size=3", "negative_prompt=blur")
    recipe, seen = trainer.recipe, {}
    for role in ("model", "critic", "teacher"):
        for name, expert in getattr(recipe, role).named_children():
            times = seen[role, name] = []
            expert.register_forward_pre_hook(
                lambda _, __, inputs, times=times: times.extend(inputs["timestep"]), with_kwargs=True
            )
    assert not any(trainer.step().silent for _ in range(6))
    for (role, name), times in seen.items():
        assert {bool(time >= 875) for time in times} == {name == "high"}, (role, name)


def test_one_transformer_can_be_the_student_of_two_experts(twinops, tmp_path):
    models.save(trainer_for("wan-tiny", *SMALL).recipe.model, tmp_path / "student")
    flags = ["--ops", "reference", "--frames", 3, "--height", 8, "--width", 8, "--set", "validation.every=0"]
    assert twinops("train", "wan22-experts-tiny", "--steps", 1, "--out", "teacher", *flags).status == 0
    trainer = trainer_for("wan-dmd-tiny", *DMD, f"start_from={tmp_path}/student", f"distill.teacher={tmp_path}/teacher")
    recipe = trainer.recipe
    assert [isinstance(one, Experts) for one in (recipe.model, recipe.critic, recipe.teacher)] == [False, False, True]
    assert trainer.step().applied


@pytest.mark.slow
@pytest.mark.usefixtures("uncompiled")
def test_a_teachers_experts_are_both_certified_if_their_attention_differs(tmp_path):
    config, names = trainer_for("wan-tiny", *SMALL).recipe.model.config, ("transformer", "transformer_2")
    for name, kind in zip(names, ("dense", "vsa"), strict=True):
        models.save(models.WanTransformer(config, Ops(), models.VideoAttention(kind=kind)), tmp_path / "pair" / name)
    index = {name: ["diffusers", config.class_name] for name in names} | {"boundary_ratio": 0.8}
    (tmp_path / "pair" / "model_index.json").write_text(json.dumps(index))
    start = f"start_from={tmp_path / 'pair'}", "encoders=tiny", "ops=reference,video_sparse_attention=fast"
    trainer = trainer_for("wan-dmd-tiny", "attention.kind=dense", *DMD, *start)
    trainer.admit()
    assert not trainer.gate.entries  # the first step has only dense experts
    trainer.admit(2)  # ahead of its passes, since a compiled block cannot stop to certify a call
    assert trainer.gate.entries


def test_experts_that_take_turns_are_not_on_the_device_together():
    model = trainer_for("wan22-experts-tiny", *SMALL).recipe.model
    kept = {x.data_ptr() for x in model.parameters()}
    model.take_turns_on(torch.device("cpu"))  # where a copy stands for the one on a GPU
    for timestep, copied in ((875, "high"), (874.9, "low"), (1000, "high")):
        assert model.at(timestep) is getattr(model, copied)
        assert all((x.data_ptr() not in kept) == name.startswith(copied) for name, x in model.named_parameters())


@pytest.mark.gpu
def test_experts_take_turns_on_a_gpu():
    model = trainer_for("wan22-experts-tiny", *SMALL, "device=cpu").recipe.model
    model.take_turns_on(torch.device("cuda"))
    for timestep, copied in ((1000, "high"), (1, "low")):
        model.at(timestep)
        assert all(x.is_cuda == name.startswith(copied) for name, x in model.named_parameters())


@pytest.mark.parametrize(
    "preset, assignments, message",
    [
        ("wan-tiny", ["experts.train=low"], "the model is one transformer: set experts.boundary"),
        ("wan-tiny", ["flow.first_frame=0.5"], "is for a model with expand_timesteps"),
        ("wan22-experts-tiny", ["recipe=dmd", "experts.train=high"], "need both of its experts"),
        ("wan22-experts-tiny", ["experts.train=low", "experts.boundary=1e-6"], "all but misses an expert"),
    ],
)
def test_settings_that_do_not_fit_the_model_are_refused(preset, assignments, message):
    with pytest.raises(UsageError, match=message):
        trainer_for(preset, *SMALL, *assignments).step()


def test_a_stored_run_of_two_experts_resumes_into_the_same_steps(twinops, tmp_path):
    run = shutil.copytree(STORED, tmp_path / "run")
    assert twinops("train", "--out", run, "--resume").status == 0
    for got, row in zip(metrics(run), metrics(STORED), strict=True):
        assert got == pytest.approx(row, rel=1e-3)
    assert twinops("export", "--model", run, "--out", "pair").status == 0
    high, low = (models.load(tmp_path / "pair" / name).proj_out.weight for name in ("transformer", "transformer_2"))
    assert not high.equal(low)


def train_expert(twinops, expert, *more):
    flags = "--ops", "reference", "--frames", 3, "--height", 8, "--width", 8, "--steps", 1, "--validate-every", 0
    changes = settings("model.num_layers=1", f"experts.train={expert}", *more)
    assert twinops("train", "wan22-experts-tiny", *flags, *changes, "--out", expert).status == 0


@pytest.mark.parametrize(("boundary", "has_gap"), [(0.5, True), (0.875, False), (0.9, False)])
def test_sigmas_that_neither_expert_has_learned_are_named(twinops, boundary, has_gap):
    train_expert(twinops, "high")
    train_expert(twinops, "low", f"experts.boundary={boundary}")
    for model, other in (("high", "low"), ("low", "high")):
        result = twinops("export", "--model", model, "--other-expert", other, "--out", f"{model}-pair")
        assert result.status == 0 and ("sigmas from 0.5 to 0.875" in result.out) == has_gap == ("neither" in result.out)


def test_in_validation_clips_the_other_expert_keeps_its_own_sparsity(twinops, tmp_path, monkeypatch):
    train_expert(twinops, "both", "ramp.rate=0", "attention.sparsity=0.75")
    own = "experts.train=low", "ramp.rate=0", "attention.sparsity=0.25", "validation.every=1"
    recipe, seen = trainer_for("wan22-experts-tiny", f"start_from={tmp_path}/both", *own).recipe, set()

    def recording(ops, attention, layout, *tensors):
        seen.add((attention.sparsity, float(layout.sparsity)))
        return attend(ops, attention, layout, *tensors)

    monkeypatch.setattr("twinops.models.video.wan.attend", recording)
    assert list(recipe.previews(torch.no_grad)) and seen == {(0.75, 0.75), (0.25, 0.25)}
