"""The causal recipes, against formulas on diffusers' model under a mask, which has no cache."""

import json
import shutil

import diffusers
import pytest
import torch

from tests.fast.test_block_causal import rolling_mask
from tests.train.video.helpers import assert_near, metrics, settings
from tests.train.video.pipelines import perturbed
from tests.train.video.test_recipes import gradients, trainer_for
from twinops import models
from twinops.errors import UsageError

MODEL = ["model.num_layers=2", "model.attention_head_dim=16", "model.ffn_dim=32"]
SIZE = ["data.height=8", "data.width=8"]
# Seven latent frames of four tokens: the cache drops frames, and the last block is short.
CAUSAL = [*SIZE, "data.frames=13", "attention.window_frames=4", "attention.sink_frames=1", "flow.shift=5"]
STEPS = ["distill.timesteps=[1000,750,500,250]", "distill.guidance=3"]
SELF_FORCING = ["wan-self-forcing-tiny", *MODEL, *CAUSAL, *STEPS, "distill.student_every=1"]
ODE = ["wan-ode-tiny", *MODEL, *CAUSAL, *STEPS, "distill.teacher_steps=8", "distill.noises_per_prompt=2"]
SIGMAS = [1.0, 0.9375, 5 / 6, 0.625]


class Oracle:
    """A model's weights in diffusers' class. A causal one always takes the whole clip so far, under a mask."""

    def __init__(self, model, text):
        self.theirs, self.text = diffusers.WanTransformer3DModel.from_config(model.config.to_dict()), text
        self.theirs.load_state_dict(model.state_dict())
        one = model.attention
        self.block, self.sizes = one.block_frames, (one.block_frames, one.window_frames, one.sink_frames)
        for block in self.theirs.blocks if one.is_causal else ():
            block.attn1.register_forward_pre_hook(lambda _, given: (given[0], None, self.mask, given[3]))
            for layer in (block.attn1.norm_k, block.attn1.to_v):  # the cache has no gradient
                layer.register_forward_hook(
                    lambda _, __, y: torch.cat([y[:, : self.cached].detach(), y[:, self.cached :]], 1)
                )

    def velocity(self, x, sigmas, cached=0, text=None):
        frame = x.shape[3] * x.shape[4] // 4
        self.mask, self.cached = rolling_mask(frame * x.shape[2], 0, *(frame * n for n in self.sizes)), frame * cached
        times = (1000 * sigmas).expand(len(x), x.shape[2]).repeat_interleave(frame, 1)
        return self.theirs(x, times, self.text if text is None else text).sample

    def next_block(self, context, context_sigma, noises, sigmas):
        """Denoise a block after the frames of `context`, in one step for each noise."""
        clean, done = 0, context.shape[2]
        for step, (noise, sigma) in enumerate(zip(noises, sigmas, strict=False)):
            x = (1 - sigma) * (clean.detach() if step else 0) + sigma * noise
            by_frame = torch.tensor([context_sigma] * done + [sigma] * x.shape[2])
            clean = x - sigma * self.velocity(torch.cat([context, x], 2), by_frame, done)[:, :, done:]
        return clean

    def gradient(self, loss, like):
        loss.backward()
        named = dict(self.theirs.named_parameters())
        return torch.cat([named[name].grad.flatten() for name, _ in like.named_parameters()])


def flat_gradient(model):
    return torch.cat([x.grad.flatten() for x in model.parameters()])


@pytest.mark.parametrize(
    "more", [[], ["distill.same_step=false", "distill.context_noise=100", "distill.first_gradient_frame=2"]]
)
def test_the_students_gradient_is_dmds_on_its_own_rollout(more):
    trainer = trainer_for(*SELF_FORCING, *more, "batch_size=2", "seed=3")
    recipe, tensors, distill = trainer.recipe, trainer.batches(1)[0].tensors, trainer.config.distill
    perturbed(recipe.critic, 1), perturbed(recipe.model, 2)
    student, critic, teacher = (
        Oracle(one, tensors["text_embedding"]) for one in (recipe.model, recipe.critic, recipe.teacher)
    )
    exits, noise = tensors["student.exits"].tolist(), tensors["student.noise"]
    assert max(exits) > 0 and (len(set(exits)) == 1) == distill.same_step

    context, blocks, low = noise[0, :, :, :0], [], distill.context_noise / 1000
    for noises, last in zip(noise.split(2, 3), exits, strict=True):
        block = student.next_block(context, low, noises[: last + 1], SIGMAS)
        blocks.append(block if context.shape[2] >= distill.first_gradient_frame else block.detach())
        context = torch.cat([context, (1 - low) * block.detach() + low * noises[-1]], 2)
    x, sigma = torch.cat(blocks, 2), tensors["student.score_level"].view(2, 1, 1, 1, 1)
    with torch.no_grad():
        noisy, time = (1 - sigma) * x + sigma * tensors["student.score_noise"], sigma.view(2, 1)
        away = teacher.velocity(noisy, time, text=0 * teacher.text)
        real = noisy - sigma * (away + 3 * (teacher.velocity(noisy, time) - away))
        fake = noisy - sigma * critic.velocity(noisy, time)
        target = x - (fake - real) / (x - real).abs().mean((1, 2, 3, 4), keepdim=True)
    trainer.accumulate_gradients()
    wanted = student.gradient(0.5 * (x - target).square().mean(), recipe.model)
    assert_near(flat_gradient(recipe.model), wanted, bound=1e-3)


def test_every_step_is_an_exit_about_as_often():
    recipe = trainer_for(*SELF_FORCING, "distill.same_step=false").recipe
    counts = torch.cat([recipe._exits(step, "student", 4) for step in range(100)]).bincount()
    assert len(counts) == 4 and counts.min() > 75


def test_trajectories_are_the_teachers_under_diffusers_euler_scheduler():
    recipe = trainer_for(*ODE, "steps=6").recipe  # with no start, the student begins as the random teacher is
    row = recipe.rows[1]
    states, text = recipe.trajectories.read(row, 1), recipe.read(row)["text_embedding"][None]
    teacher = diffusers.WanTransformer3DModel.from_config(recipe.model.config.to_dict())
    teacher.load_state_dict(recipe.model.state_dict())
    scheduler, seen = diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0), [states[:1]]
    scheduler.set_timesteps(sigmas=[1 - n / 8 for n in range(8)])
    for time in scheduler.timesteps:
        toward, away = (teacher(seen[-1], time[None], one).sample for one in (text, 0 * text))
        seen.append(scheduler.step(away + 3 * (toward - away), time, seen[-1]).prev_sample)
    assert_near(states, torch.cat(seen[::2]), bound=1e-3)  # they are stored in fp16
    others = [recipe.trajectories.read(*one)[0] for one in ((row, 0), (recipe.rows[0], 1))]
    assert not any(torch.equal(states[0], other) for other in others)


def test_the_ode_student_may_lose_its_caption():
    for chance, has_text in ((0, True), (1, False)):
        [batch] = trainer_for(*ODE, f"distill.caption_dropout={chance}").batches(1)
        assert bool(batch.tensors["text_embedding"].any()) == has_text


def test_the_ode_loss_is_the_error_of_the_clean_prediction_on_noisy_frames():
    trainer = trainer_for(*ODE, "batch_size=6")
    recipe, tensors = trainer.recipe, trainer.batches(1)[0].tensors
    noisy, sigmas, student = (
        tensors["noisy"],
        tensors["level"],
        Oracle(perturbed(recipe.model), tensors["text_embedding"]),
    )
    assert torch.equal(sigmas[:, :6:2], sigmas[:, 1::2]) and len(sigmas.unique()) == 5
    predicted, losses = noisy - sigmas[:, None, :, None, None] * student.velocity(noisy, sigmas), []
    for sample, own in enumerate(sigmas):
        states = recipe.trajectories.read(recipe.order.row(sample), 0)
        for frame, sigma in enumerate(own):
            state = (torch.tensor([*SIGMAS, 0.0]) - sigma).abs().argmin()
            assert torch.equal(noisy[sample, :, frame], states[state, :, frame])
        losses.append((predicted[sample] - states[-1])[:, own > 0].square().mean())
    wanted = torch.stack(losses).mean()
    assert_near(trainer.accumulate_gradients()[0], wanted)
    assert_near(flat_gradient(recipe.model), student.gradient(wanted, recipe.model), bound=1e-3)


@pytest.mark.parametrize("words", [ODE, SELF_FORCING, [*SELF_FORCING, "lora.rank=2"]], ids=["ode", "dmd", "lora"])
def test_gradients_do_not_depend_on_the_split_or_on_recomputing(words):
    trainers = [
        trainer_for(*words, "batch_size=2", *more)
        for more in ([], ["micro_batch_size=1", "activation_checkpointing=true", "keep_attention=0.5"])
    ]
    for whole, split in zip(*map(gradients, trainers), strict=True):
        assert whole.norm() > 0
        assert_near(whole, split, bound=1e-3)


@pytest.mark.slow
def test_a_trajectory_is_made_once_and_anew_when_a_cause_changes(tmp_path):
    def files(*more):
        trainer_for(*ODE, "steps=1", f"distill.trajectories={tmp_path}", *more)
        return {path.name: path.stat().st_mtime_ns for path in tmp_path.iterdir()}

    first = files()
    assert len(first) == 1 and files("optimizer.lr=0.1", "attention.block_frames=1") == first
    changes = ["distill.guidance=2", "distill.teacher_steps=4", "flow.shift=3", "seed=1", "negative_prompt=blur"]
    for count, change in enumerate([*changes, "distill.timesteps=[1000,500]", "model.ffn_dim=16", "steps=2"], 2):
        assert len(files(change)) == count, change


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["wan-tiny", "attention.kind=causal"], "which the recipes ode and self-forcing train, and flow does not"),
        ([*ODE, "attention.kind=dense"], "needs attention.kind causal, not dense"),
        (["hunyuan-tiny", "recipe=ode", "attention.kind=causal"], "hunyuan has no causal attention"),
        (["wan-i2v-tiny", "recipe=ode", "attention.kind=causal"], "this model is image-to-video"),
        ([*SELF_FORCING, "experts.boundary=0.9"], "trains one transformer"),
        ([*SELF_FORCING, "distill.simulate=false"], "distill.simulate must be on"),
        ([*SELF_FORCING, "distill.first_gradient_frame=7"], "the last block starts at 6"),
    ],
)
def test_what_cannot_be_trained_is_refused(words, message):
    with pytest.raises(UsageError, match=message):
        trainer_for(*words).batches(1)


@pytest.mark.slow
def test_from_a_teacher_to_a_student_that_streams_with_resumes(twinops, tmp_path):
    def train(out, preset, *words):
        common = "--ops", "reference", "--steps", 4, *settings("checkpoint.every=2", "validation.every=4")
        return twinops("train", preset, "--out", out, *common, *words)

    def assert_resumes(run):
        copy = shutil.copytree(tmp_path / run, tmp_path / f"{run}-again")
        shutil.rmtree(copy / "checkpoints/step-00000004")
        assert twinops("train", "--out", copy, "--resume").status == 0
        assert metrics(copy) == metrics(tmp_path / run)

    assert train("teacher", "wan-tiny", *settings(*MODEL, *SIZE)).status == 0
    kept = f"distill.trajectories={tmp_path / 'kept'}", "data.validation_share=0.34"
    assert train("ode", ODE[0], "--model", "teacher", *settings(*CAUSAL, *STEPS, *kept)).status == 0
    assert "validation_loss" in metrics(tmp_path / "ode")[-1]
    shutil.rmtree(tmp_path / "kept")
    assert_resumes("ode")

    student = SELF_FORCING[0], "--model", "ode", *settings(*CAUSAL, *STEPS)
    assert "is causal: name a model that sees whole clips in distill.teacher" in train("student", *student).err
    assert "is a causal model" in train("student", "wan-dmd-tiny", "--model", "ode").err
    assert train("student", *student, *settings("distill.teacher=teacher")).status == 0
    origins = json.loads((tmp_path / "student/checkpoints/step-00000004/origins.json").read_text())
    assert origins["critic"] == origins["teacher"] and (tmp_path / "student/clips/step-00000004-0.mp4").is_file()
    assert_resumes("student")

    assert "diffusers has no causal Wan" in twinops("export", "--model", "student", "--out", "export").out
    for model in ("student", "export"):
        assert (
            twinops("generate", "--model", model, "--prompt", "red", "--frames", 41, "--out", f"{model}.mp4").status
            == 0
        )
    assert (tmp_path / "student.mp4").read_bytes() == (tmp_path / "export.mp4").read_bytes()


def test_a_start_that_was_trained_with_other_attention_is_named(tmp_path, capsys):
    models.save(trainer_for("wan-tiny", *MODEL).recipe.model, plain := tmp_path / "plain")
    models.save(trainer_for("wan-self-forcing-tiny", *MODEL).recipe.model, causal := tmp_path / "causal")

    def said(start, *more):
        capsys.readouterr()
        trainer_for("wan-self-forcing-tiny", f"start_from={start}", f"distill.teacher={plain}", "encoders=tiny", *more)
        return capsys.readouterr().out

    assert "usually starts from a run of ode" in said(plain)
    assert "block_frames is 3, where the starting model's is 2" in said(causal, "attention.block_frames=3")
    assert "starting model's" not in (out := said(causal)) and "usually" not in out
