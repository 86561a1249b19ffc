"""The recipes' maths, against formulas written out here."""

from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.train.video.helpers import assert_near
from tests.train.video.pipelines import perturbed
from twinops import models
from twinops.cli.settings import settings_from
from twinops.errors import UsageError
from twinops.fast.sparse_attention import torch as sparse
from twinops.ops import Ops
from twinops.train import Trainer
from twinops.train.launch import plan
from twinops.train.video.config import FlowConfig, RampConfig
from twinops.train.video.noise import draw_sigma, sigmas_of
from twinops.train.video.stored import StoredModel

SMALL = ["ops=reference", "data.frames=3", "data.height=20", "data.width=8", "validation.every=0"]


def trainer_for(preset, *assignments):
    config, open_recipe = plan(settings_from(preset, {}, [*SMALL, *assignments], None))
    return Trainer(config, open_recipe())


def gradients(trainer):
    trainer.accumulate_gradients()
    return [torch.cat([x.grad.flatten() for x in one.parameters if x.grad is not None]) for one in trainer.optimizers]


DMD = ("distill.student_every=1", "distill.guidance=3", "distill.timesteps=[1000,757,522]", "flow.shift=8")


@pytest.mark.parametrize(
    "preset, assignments",
    [
        ("wan-i2v-tiny", ["flow.caption_dropout=0.5"]),
        ("wan-dmd-tiny", DMD),
        ("wan-dmd-tiny", [*DMD, "distill.simulate=false", "lora.rank=2"]),
        ("hunyuan-tiny", [*DMD, "recipe=dmd", "lora.rank=2"]),
        ("hunyuan15-i2v-tiny", [*DMD, "recipe=dmd"]),
    ],
    ids=["flow", "dmd", "dmd-lora-on-data", "hunyuan-dmd-lora", "hunyuan15-dmd"],
)
def test_gradients_do_not_depend_on_the_split_or_on_checkpointing(preset, assignments):
    whole = gradients(trainer_for(preset, *assignments, "batch_size=4"))
    split = gradients(
        trainer_for(preset, *assignments, "batch_size=4", "micro_batch_size=1", "activation_checkpointing=true")
    )
    for a, b in zip(whole, split, strict=True):
        assert a.norm() > 0
        assert_near(a, b, bound=1e-3)


def test_the_flow_loss_is_the_error_of_the_velocity():
    trainer = trainer_for("wan-tiny", "batch_size=3", "flow.caption_dropout=0")
    recipe, tensors = trainer.recipe, trainer.batches(1)[0].tensors
    clean = torch.stack([recipe.inputs.data.read(recipe.order.row(n))["vae_latent"] for n in range(3)]) / 0.25
    level = tensors["level"].view(3, 1, 1, 1, 1)
    velocity = recipe.model(
        (1 - level) * clean + level * tensors["noise"], 1000 * tensors["level"], tensors["text_embedding"], sparsity=0.0
    )
    assert_near(trainer.accumulate_gradients()[0], torch.nn.functional.mse_loss(velocity, tensors["noise"] - clean))


def test_the_preconditioned_loss_is_the_error_of_the_clean_clip():
    trainer = trainer_for("wan-tiny", "batch_size=3", "flow.precondition_outputs=true", "flow.shift=1")
    tensors = trainer.batches(1)[0].tensors
    clean, sigma = tensors["vae_latent"], tensors["level"].view(3, 1, 1, 1, 1)
    noisy = (1 - sigma) * clean + sigma * tensors["noise"]
    velocity = trainer.recipe.model(noisy, 1000 * tensors["level"], tensors["text_embedding"], sparsity=0.0)
    assert_near(trainer.accumulate_gradients()[0], torch.nn.functional.mse_loss(noisy - sigma * velocity, clean))


def test_with_no_caption_and_no_negative_text_guidance_does_nothing():
    def student(*assignments):
        return gradients(
            trainer_for("wan-dmd-tiny", *DMD, "negative_prompt=blur", "distill.critic_lr=0", *assignments)
        )[1]

    dropped, zero = "distill.caption_dropout=1", "distill.zero_negative=true"
    assert not student(dropped, zero).any()  # the critic starts as the teacher
    assert student(dropped).any() and student(zero).any()


def test_the_critic_may_have_betas_of_its_own():
    trainer = trainer_for("wan-dmd-tiny", "optimizer.betas=[0.5,0.6]", "distill.critic_betas=[0,0.999]")
    assert [one.objective.optimizer.betas for one in trainer.optimizers] == [(0, 0.999), (0.5, 0.6)]
    with pytest.raises(UsageError, match="critic_betas must be"):
        trainer_for("wan-dmd-tiny", "distill.critic_betas=[0,1]")


def test_a_lora_target_may_have_a_wildcard():
    model = trainer_for("hunyuan-tiny", "lora.rank=2", "lora.targets=['transformer_blocks.*.to_q']").recipe.model
    adapted = {name.partition(".lora_")[0] for name, x in model.named_parameters() if x.requires_grad}
    assert adapted == {"transformer_blocks.0.attn.to_q"}


def test_dmd_follows_its_equations():
    trainer = trainer_for("wan-dmd-tiny", *DMD, "batch_size=5", "negative_prompt=blur")
    recipe, tensors = trainer.recipe, trainer.batches(1)[0].tensors
    perturbed(recipe.critic)
    assert len({*tensors["student.step"].tolist()}) == 3
    negative, levels = torch.zeros(1, 16, 64), [1.0, 0.756757, 0.521739]
    negative[0, :1] = recipe.inputs.encoders.encode_text("blur")["text_embedding"]

    def clean(model, x, timestep, level, text):
        return x - level * model(x, torch.tensor([float(timestep)]), text)

    def sample(role, n):
        text, chosen, x = tensors["text_embedding"][n : n + 1], tensors[f"{role}.step"][n], None
        for step in range(chosen + 1):
            noise = tensors[f"{role}.noise"][step, n : n + 1]
            noisy = noise if x is None else (1 - levels[step]) * x.detach() + levels[step] * noise
            x = clean(recipe.model, noisy, (1000, 757, 522)[step], levels[step], text)
        level, noise = tensors[f"{role}.score_level"][n], tensors[f"{role}.score_noise"][n]
        return x, (1 - level) * x.detach() + level * noise, level, noise, text

    student = critic = 0
    for n in range(5):
        x, noisy, level, _, text = sample("student", n)
        toward, away = (clean(recipe.teacher, noisy, 1000 * level, level, one) for one in (text, negative))
        real = toward + 2 * (toward - away)
        direction = (clean(recipe.critic, noisy, 1000 * level, level, text) - real) / (x - real).abs().mean()
        student += 0.5 * (x - (x - direction).detach()).square().mean() / 5
        x, noisy, level, noise, text = sample("critic", n)
        critic += (recipe.critic(noisy, 1000 * level[None], text) - (noise - x.detach())).square().mean() / 5
    wanted = [
        torch.autograd.grad(loss, one.parameters)
        for loss, one in zip((critic, student), trainer.optimizers, strict=True)
    ]
    for got, parts in zip(gradients(trainer), wanted, strict=True):
        assert_near(got, torch.cat([x.flatten() for x in parts]), bound=1e-3)


def test_only_the_critic_moves_between_the_students_steps_and_the_average_follows_the_student():
    trainer = trainer_for("wan-dmd-tiny", "distill.student_every=2", "distill.guidance=2", "ema.decay=0.75", "steps=99")
    recipe = trainer.recipe

    def weights():
        return [one.proj_out.weight.clone() for one in (recipe.critic, recipe.model, recipe.teacher)]

    first = weights()
    assert "student/loss" not in trainer.step().scalars
    assert [torch.equal(*pair) for pair in zip(first, weights(), strict=True)] == [False, True, True]
    assert trainer.step().scalars["student/grad_norm"] > 0
    assert [torch.equal(*pair) for pair in zip(first, weights(), strict=True)] == [False, False, True]
    trainer.step()
    assert_near(recipe.average.weights["proj_out.weight"] - first[1], 0.25 * (weights()[1] - first[1]), bound=1e-2)


def test_lora_networks_share_one_frozen_base():
    trainer = trainer_for("wan-dmd-tiny", "lora.rank=2")
    recipe = trainer.recipe
    assert (
        len({one.blocks[0].attn1.to_q.weight.data_ptr() for one in (recipe.model, recipe.critic, recipe.teacher)}) == 1
    )
    assert all("lora_" in name for one in trainer.optimizers for name in one.names)
    assert [any("to_gate_compress" in name for name in one.names) for one in trainer.optimizers] == [False, True]


def test_teacher_and_critic_may_be_other_models(tmp_path, monkeypatch):
    monkeypatch.setattr(StoredModel, "fingerprint", "alike")  # it reads only pieces of a file
    config = trainer_for("wan-tiny").recipe.model.config
    for name, layers in (("student", 1), ("teacher", 2), ("critic", 3)):
        models.save(
            models.WanTransformer(config.from_dict(config.to_dict() | {"num_layers": layers}), Ops()), tmp_path / name
        )
    places = [f"{key}={tmp_path / key.rpartition('.')[2]}" for key in ("distill.teacher", "distill.critic")]
    trainer = trainer_for("wan-dmd-tiny", f"start_from={tmp_path / 'student'}", *places, "distill.student_every=1")
    recipe = trainer.recipe
    assert [len(one.blocks) for one in (recipe.model, recipe.teacher, recipe.critic)] == [1, 2, 3]
    assert torch.equal(
        recipe.teacher.proj_out.weight, StoredModel.open(str(tmp_path / "teacher")).weights()["proj_out.weight"]
    )
    assert trainer.step().applied


def test_captions_are_dropped_afresh_each_epoch_and_raise_no_alarm():
    trainer = trainer_for("wan-tiny", "flow.caption_dropout=0.5", "model.num_layers=1")
    dropped = Counter(
        trainer.recipe.order.row(n).id
        for n in range(60)
        if not trainer.batches(n + 1)[0].tensors["text_embedding"].any()
    )
    assert len(dropped) == 3 and all(4 <= count <= 16 for count in dropped.values())
    assert not any(trainer.step().silent for _ in range(8))


def test_the_ramp_reaches_its_end_exactly_and_reaches_the_op():
    assert [RampConfig(rate=0.03, every=30).sparsity(step, 0.9) for step in (1, 29, 30, 899, 900, 9999)] == [
        0,
        0,
        0.03,
        0.87,
        0.9,
        0.9,
    ]
    trainer, seen = trainer_for("wan-tiny", "ramp.every=1", "ramp.rate=0.2", "model.num_layers=1"), []
    trainer.admit()
    trainer.taps.serving = Ops(
        video_sparse_attention=lambda q, k, v, gate, sparsity, **_: seen.append(float(sparsity)) or q + k + v + gate
    )
    for _ in range(3):
        trainer.step()
    assert seen == [0.2, 0.4, 0.5]


def test_fastwans_levels():
    assert sigmas_of([1000, 757, 522], 8) == pytest.approx([1, 0.756757, 0.521739], abs=1e-6)
    warped = trainer_for("wan-dmd-tiny", "distill.warp=true", "distill.timesteps=[1000,500]", "flow.shift=3").recipe
    assert warped.sampling().timesteps == (1000, 750)


@pytest.mark.parametrize("scheme, middle_share", [("uniform", 0.5), ("logit_normal", 0.728), ("mode", 0.733)])
def test_timestep_sampling(scheme, middle_share):
    generator = torch.Generator().manual_seed(0)
    levels = torch.tensor([draw_sigma(FlowConfig(shift=1.0, timesteps=scheme), generator) for _ in range(4000)])
    assert ((levels - 0.5).abs() < 0.25).float().mean() == pytest.approx(middle_share, abs=0.025)


@given(st.floats(0.1, 20), st.integers(0, 999))
def test_a_shift_moves_a_level_by_its_formula(shift, seed):
    plain, moved = (draw_sigma(FlowConfig(shift=one), torch.Generator().manual_seed(seed)) for one in (1.0, shift))
    assert 0 < plain <= 1 and moved == pytest.approx(shift * plain / (1 + (shift - 1) * plain))


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("kind", ["vsa", "sliding"])
def test_kept_attention_is_not_computed_again(kind, monkeypatch):
    calls, forward = [], sparse.forward
    monkeypatch.setattr(sparse, "forward", lambda call: calls.append(1) or forward(call))
    settings = [
        "ops=fast",
        "batch_size=1",
        "model.num_layers=4",
        f"attention.kind={kind}",
        "activation_checkpointing=true",
    ]
    results = {}
    for share in (0, 0.5, 1):
        (trainer := trainer_for("wan-tiny", *settings, f"keep_attention={share}")).admit()
        calls.clear()
        results[share] = gradients(trainer)
        assert len(calls) == 8 - 4 * share
        assert all(torch.equal(a, b) for a, b in zip(results[share], results[0], strict=True))


@pytest.mark.usefixtures("uncompiled")
def test_a_pin_in_the_middle_of_a_run_reaches_a_fused_ops_part():
    trainer = trainer_for("wan-tiny", "model.num_layers=1")
    assert trainer.step().applied and "rms_norm_rotary" in trainer.gate.called_ops
    trainer.use_ops("reference,rotary=fast")
    assert trainer.step().applied and trainer.gate.certified_ops == ["rotary"]
    assert "rms_norm_rotary" not in trainer.gate.called_ops
