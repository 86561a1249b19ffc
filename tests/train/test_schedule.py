from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.optimization import get_cosine_with_min_lr_schedule_with_warmup, get_wsd_schedule

from tests.train.video.helpers import metrics, settings
from twinops.errors import UsageError
from twinops.train import OptimizerConfig
from twinops.train.optim.schedule import describe_schedule, learning_rate
from twinops.train.settings import override

SHAPES = st.sampled_from(["linear", "cosine", "1-sqrt"])
FLOORS = st.sampled_from([0.0, 0.1, 0.5])


def rates(config, steps):
    return [learning_rate(config, step, steps) for step in range(1, steps + 1)]


def transformers_rates(schedule, steps, **options):
    [share] = schedule(torch.optim.SGD([torch.zeros(1)], lr=1.0), **options).lr_lambdas
    return [share(step) for step in range(1, steps + 1)]


@given(st.integers(0, 9), st.integers(0, 9), st.integers(1, 30), SHAPES, FLOORS)
def test_wsd_is_that_of_transformers(warmup, stable, decay, shape, floor):
    config = OptimizerConfig(
        lr=1.0, schedule="wsd", warmup_steps=warmup, decay_steps=decay, decay_shape=shape, final_lr_share=floor
    )
    steps = warmup + stable + decay
    lengths = {"num_warmup_steps": warmup, "num_stable_steps": stable, "num_decay_steps": decay}
    theirs = transformers_rates(get_wsd_schedule, steps, **lengths, decay_type=shape, min_lr_ratio=floor)
    # transformers warms up from the floor, and twinops from 0.
    assert rates(config, steps)[warmup:] == pytest.approx(theirs[warmup:])
    assert rates(config, steps)[:warmup] == pytest.approx([step / warmup for step in range(1, warmup + 1)])


@given(st.integers(1, 9), st.integers(1, 30), FLOORS)
def test_the_cosine_is_that_of_transformers(warmup, decay, floor):
    config, steps = OptimizerConfig(lr=1.0, warmup_steps=warmup, final_lr_share=floor), warmup + decay
    options = {"num_warmup_steps": warmup, "num_training_steps": steps, "min_lr_rate": floor}
    theirs = transformers_rates(get_cosine_with_min_lr_schedule_with_warmup, steps, **options)
    assert rates(config, steps) == pytest.approx(theirs)


@given(st.integers(1, 9), st.integers(1, 30), FLOORS)
def test_a_clamped_cosine_is_the_one_to_zero_until_it_meets_the_floor(warmup, decay, floor):
    config = OptimizerConfig(lr=1.0, warmup_steps=warmup, final_lr_share=floor, clamp_at_floor=True)
    options = {"num_warmup_steps": warmup, "num_training_steps": warmup + decay, "min_lr_rate": 0.0}
    to_zero = transformers_rates(get_cosine_with_min_lr_schedule_with_warmup, warmup + decay, **options)
    assert rates(config, warmup + decay) == pytest.approx(to_zero[:warmup] + [max(floor, x) for x in to_zero[warmup:]])


@given(st.integers(1, 200), st.integers(0, 5), st.integers(0, 5), SHAPES)
def test_wsd_rises_and_then_falls_whatever_the_shares_round_to(steps, warmup, decay, shape):
    config = OptimizerConfig(schedule="wsd", warmup_share=warmup / 10, decay_share=decay / 10, decay_shape=shape)
    found = rates(config, steps)
    peak = found.index(max(found))
    assert min(found) > 0 and max(found) <= config.lr
    assert all(a < b for a, b in pairwise(found[: peak + 1])) and all(a >= b for a, b in pairwise(found[peak:]))


def test_shares_and_steps_say_the_same():
    shares = OptimizerConfig(schedule="wsd", warmup_share=0.1, decay_share=0.3)
    assert rates(shares, 50) == rates(OptimizerConfig(schedule="wsd", warmup_steps=5, decay_steps=15), 50)
    wanted = "warm-up to 0.001 at step 5, stable to step 35, linear decay to 0.0001 at step 50"
    assert describe_schedule(shares, 50) == wanted


def test_a_share_takes_the_place_of_the_steps_that_it_is_laid_over():
    config = OptimizerConfig(schedule="wsd", warmup_steps=5, decay_steps=15)
    assert rates(override(config, {"warmup_share": 0.0, "decay_share": 0.0}), 30) == [config.lr] * 30


def test_the_cosine_drops_the_decay_that_it_is_laid_over():
    config = OptimizerConfig(schedule="wsd", decay_steps=0, decay_share=0.5, decay_shape="1-sqrt")
    assert override(config, {"schedule": "cosine"}) == OptimizerConfig()
    assert override(config, {"schedule": "wsd"}) == config


def test_a_schedule_that_starts_later_warms_up_from_there():
    config = OptimizerConfig(lr=1.0, schedule="wsd", schedule_start=10, warmup_share=0.4, final_lr_share=0)
    assert rates(config, 20)[10:] == pytest.approx([0.25, 0.5, 0.75, 1, 1, 1, 1, 1, 0.5, 0])


def test_shares_of_more_than_the_run_are_refused():
    with pytest.raises(UsageError, match="warmup_share plus decay_share must be at most 1"):
        OptimizerConfig(schedule="wsd", warmup_share=0.5, decay_share=0.6)


def test_a_run_follows_its_flags(twinops, config_file, tmp_path):
    flags = ["--schedule", "wsd", "--lr", 0.01, "--warmup-steps", 2, "--decay-steps", 2]
    out = twinops("train", config_file, "--out", "run", *flags, *settings("optimizer.final_lr_share=0")).out
    assert "learning rate: warm-up to 0.01 at step 2, stable to step 4, linear decay to 0 at step 6" in out
    assert [row["lr"] for row in metrics(tmp_path / "run")] == pytest.approx([0.005, 0.01, 0.01, 0.01, 0.005, 0])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--decay-steps 2", "optimizer.decay_steps is for --schedule wsd"),
        ("--schedule wsd --warmup-steps 3 --decay-steps 4", "at step 3, and the run's, at step 6"),
        ("--set optimizer.schedule_start=1", "it is for a branch"),
        ("--schedule linear", "wsd"),
    ],
)
def test_a_schedule_that_cannot_be_followed_is_refused(flags, message, twinops, config_file, tmp_path):
    result = twinops("train", config_file, "--out", "run", *flags.split())
    assert result.status == 2 and message in result.err
    assert not (tmp_path / "run/run.json").exists()


def test_more_steps_say_when_they_make_the_rate_jump(twinops, config_file, tmp_path):
    twinops("train", config_file, "--out", "run", "--lr", 0.01)
    out = twinops("train", "--out", "run", "--resume", "--steps", 14).out
    before, after = (row["lr"] for row in metrics(tmp_path / "run")[5:7])
    assert after > 6 * before
    assert f"the learning rate jumps from 0.001 at step 6 to {after:.3g} at step 7 (6 times)" in out


def test_a_stable_rate_goes_on_without_a_note(twinops, config_file):
    flags = ["--schedule", "wsd", "--warmup-steps", 1, "--decay-steps", 0]
    twinops("train", config_file, "--out", "run", *flags)
    result = twinops("train", "--out", "run", "--resume", "--steps", 8)
    assert result.status == 0 and "jumps" not in result.out
