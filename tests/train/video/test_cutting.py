"""Stills beside clips, pixel budgets, windows, trigger words, repeats, and the validation clips of such data."""

import shutil
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.train.video.helpers import metrics, settings
from tests.train.video.prepared_sets import content, follow, fresh_cache, inputs, opened  # noqa: F401
from tests.train.video.test_preparing import write_lossless
from twinops.errors import UsageError
from twinops.ops import Ops
from twinops.train import resolve
from twinops.train.reporting.account import Account
from twinops.train.settings import override
from twinops.train.video import preparing
from twinops.train.video.clips import Clip, find_clips, with_trigger
from twinops.train.video.cutting import clip_of, sides_within, window_starts
from twinops.train.video.encoders import TinyEncoders
from twinops.train.video.latents import BatchOrder, LatentSet, split_rows, with_repeats
from twinops.train.video.media import to_frames
from twinops.train.video.recipes.flow import FlowRecipe

STORED = Path(__file__).parents[2] / "stored"
RUN = ["--ops", "reference", "--attention", "dense", "--frames", 5, "--height", 16, "--width", 16]
RUN += settings("sample.steps=1", "model.num_layers=1", "logging.tensorboard=false")


def add(name, frames=1, sides=(16, 16), caption="a"):
    """Write a picture, or a clip at 8 fps in which frame n is all n."""
    (path := Path("raw", name)).parent.mkdir(parents=True, exist_ok=True)
    pictures = [np.full((*sides, 3), number, np.uint8) for number in range(frames)]
    if path.suffix == ".mov":
        write_lossless(path, pictures, [number / 8 for number in range(frames)])
    else:
        first, *rest = map(Image.fromarray, pictures)
        first.save(path, **({"save_all": True, "append_images": rest, "duration": 125} if rest else {}))
    if caption is not None:
        path.with_suffix(".txt").write_text(caption)


def frame_numbers(stored):
    decode = TinyEncoders().decode_video
    return {row.id: to_frames(decode(stored.read(row)["vae_latent"]))[:, 0, 0, 0].tolist() for row in stored.rows}


def recipe(data="raw", **changes):
    clips = {"path": data, "frames": 5, "height": 16, "width": 16} | changes.pop("clips", {})
    return FlowRecipe(override(resolve("wan-tiny"), {"device": "cpu", "ops": "reference", "data": clips, **changes}))


@given(st.integers(1, 128), st.integers(0, 31), st.sampled_from([4, 16, 32]))
def test_sizes_keep_within_the_budget_and_use_most_of_it(units, more, multiple):
    resolution = units * multiple + more
    found = sides_within(resolution, multiple)
    assert found and {(width, height) for height, width in found} == set(found)
    for height, width in found:
        assert height % multiple == width % multiple == 0 and 0 < height * width <= resolution**2
        assert units < 16 or height * width > 0.85 * resolution**2


def test_budgets_give_the_published_sizes():
    assert (480, 832) in sides_within(632, 16) and (512, 512) in sides_within(512, 16)
    assert (720, 1280) in sides_within(960, 16) and (704, 1280) in sides_within(960, 32)


@given(st.integers(1, 100), st.integers(0, 2000), st.integers(1, 30))
def test_windows_span_the_clip_and_do_not_overlap(length, more, most):
    starts = window_starts(length + more, length, most)
    assert len(starts) == min(most, 1 + more // length) and starts[0] == 0
    assert all(b - a >= length for a, b in pairwise(starts)) and (len(starts) == 1 or starts[-1] == more)


@pytest.mark.parametrize("suffix", ["mov", "png"])
def test_each_window_holds_its_own_frames(suffix):
    for name, frames in {"long": 25, "one": 9, "short": 4, "shortest": 2}.items():
        add(f"{name}.{suffix}", frames)
    add("still.png")
    assert frame_numbers(opened("raw", windows=3, lengths=(3,)).data) == {
        f"long.{suffix}@5x16x16+0": [0, 1, 2, 3, 4],
        f"long.{suffix}@5x16x16+10": [10, 11, 12, 13, 14],
        f"long.{suffix}@5x16x16+20": [20, 21, 22, 23, 24],
        f"one.{suffix}@5x16x16+0": [0, 1, 2, 3, 4],
        f"short.{suffix}@3x16x16+0": [0, 1, 2],
        "still.png@1x16x16+0": [0],
    }


def test_a_clip_is_taken_at_each_resolution_that_does_not_blow_it_up():
    add("a.mov", 6, (36, 64))
    add("b.png", 1, (64, 48))
    add("c.png", 1, (8, 8))
    assert list(frame_numbers(opened("raw", resolutions=(16, 48, 17)).data)) == [
        "a.mov@5x36x64+0",
        "a.mov@5x12x20+0",
        "b.png@1x56x40+0",
        "b.png@1x16x12+0",
        "c.png@1x16x16+0",
    ]


def test_an_image_to_video_model_skips_stills(capsys):
    add("a.mov", 6)
    add("b.png")
    assert [row.id for row in opened("raw", preset="wan-i2v-tiny").data.rows] == ["a.mov"]
    assert "no size has one frame): b.png" in capsys.readouterr().out


@pytest.mark.parametrize(
    "caption, wanted",
    [
        ("a cat", "sks, a cat"),
        ("", "sks"),
        ("a sks cat", "a sks cat"),
        ("two masks", "sks, two masks"),
        ("一只sks猫", "一只sks猫"),
        ("a [trigger] cat", "a sks cat"),
    ],
)
def test_a_caption_has_the_trigger_once(caption, wanted):
    assert with_trigger([Clip("a", caption, None)], "sks", Account())[0].caption == wanted


def test_the_trigger_stands_for_a_missing_caption_and_not_for_an_unreadable_one():
    add("a.png", caption=None)
    add("b.png")
    Path("raw/b.txt").write_bytes(b"caf\xe9 au lait")
    missing, unreadable = find_clips(Path("raw"), trigger="sks")
    assert (missing.caption, missing.problem) == ("sks", None) and "not UTF-8" in str(unreadable.problem)
    (row,) = (stored := opened("raw", trigger="sks").data).rows
    assert stored.read(row)["text_embedding"].equal(TinyEncoders().encode_text("sks")["text_embedding"])


def test_a_cut_folder_is_continued_mended_and_compared_by_clip(twinops, monkeypatch, capsys):
    for name in "abc":
        add(f"{name}.mov", 16)
    cut = {"windows": 3, "resolutions": (12, 16), "trigger": "-o'hwx", "lengths": (3,)}
    assert inputs("raw", **cut).prepare(Path("whole")).added == 18
    encode, calls = TinyEncoders.encode_video, iter(range(8))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):

        def stopping(self, pixels):
            if next(calls, None) is None:
                raise KeyboardInterrupt
            return encode(self, pixels)

        patch.setattr(TinyEncoders, "encode_video", stopping)
        inputs("raw", **cut).prepare(Path("data"))
    done = inputs("raw", **cut).prepare(Path("data"))
    assert (done.found, done.added) == (6, 12)
    Path("data/data_chunk_1.parquet").unlink()
    with pytest.raises(UsageError) as refusal:
        opened("data")
    mended = opened(follow(refusal.value, twinops))
    assert content(mended.data) == content(opened("whole").data) and "differs" not in capsys.readouterr().out
    assert mended.fingerprint == opened("raw", **cut).fingerprint

    Path("raw/b.txt").write_text("another")
    opened("data")
    assert "1 caption changed since: b.mov\n" in capsys.readouterr().out
    with pytest.raises(UsageError, match=r"^b\.mov or its caption has changed since \S+ was prepared: "):
        inputs("raw", **cut).prepare(Path("data"))
    with pytest.raises(UsageError, match="prepared with windows 3, not 1"):
        inputs("raw", **cut | {"windows": 1}).prepare(Path("data"))
    with pytest.raises(UsageError, match="already encoded, and not with trigger 'sks'"):
        opened("data", trigger="sks")


def test_no_clip_is_both_trained_on_and_held_out():
    for name in "abc":
        add(f"{name}.mov", 16)
    rows = opened("raw", windows=3).data.rows
    for share, held_out in {0: "", 0.1: "", 0.2: "c", 0.34: "c", 0.5: "bc", 0.99: "bc"}.items():
        assert [clip_of(row.id)[0] for row in split_rows(rows, share)[1]] == sorted(held_out * 3)
    alike = [replace(row, id="a") for row in rows]  # FastVideo's ids need not differ
    assert len(split_rows(alike, 0.25)[1]) == 2


def test_an_epoch_takes_each_folder_its_number_of_times():
    for name in ("top.png", "e\u0301té/a.png", "e\u0301té/x=y/b.png", "étés/c.png"):
        add(name)
    one = recipe(clips={"repeats": ["./été/=3", "été\\x=y = 2"]})
    assert one.order.steps_per_epoch == 7 and "7 an epoch" in one.describe()
    taken = [one.order.row(sample).id for sample in range(14)]
    assert Counter(name[-5] for name in taken[:7]) == Counter(name[-5] for name in taken[7:]) == Counter("paaabbc")
    resumed = recipe(clips={"repeats": ["été/x=y=2", "été=3"]})
    assert [resumed.order.row(sample).id for sample in reversed(range(14))] == taken[::-1]


def test_repeats_find_prepared_folders_under_one_parent():
    add("a.png")
    for name in ("one", "two"):
        inputs("raw").prepare(Path("sets", name))
    stored = LatentSet(Path("sets"))
    assert [row.group.path.parent.name for row in with_repeats(stored.rows, stored, ["two=2"])] == ["one", "two", "two"]


@pytest.mark.parametrize(
    "clips, message",
    [
        ({"repeats": ["face=2"]}, r"names face, which holds no sample. The folders in the data are: \., faces$"),
        ({"repeats": ["faces=2", "faces/=3"]}, "names faces twice"),
        ({"repeats": ["faces"]}, "must be FOLDER=N"),
        ({"repeats": ["faces=0"]}, "must be FOLDER=N"),
        ({"resolutions": [3]}, "at least 4 for this model"),
        ({"resolutions": [10**6]}, "pixels in all"),
        ({"lengths": [4]}, "cannot take 4 as frames: try 3 or 5"),
        ({"trigger": " "}, "a word or a phrase"),
    ],
)
def test_bad_settings_are_named(clips, message):
    add("faces/a.png")
    with pytest.raises(UsageError, match=message):
        recipe(clips=clips)


@pytest.mark.parametrize("has_video", [False, True])
def test_a_model_is_sampled_at_the_videos_length(has_video):
    add("a.png")
    add("b.png")
    if has_video:
        add("c.mov", 4)
    one, size = recipe(clips={"lengths": [3]}, sample={"clips": 2}), (3 if has_video else 5, 16, 16)
    assert [one.sampling().size, *(request.sampling.size for request in one._requests)] == [size] * 3


def test_validation_clips_take_each_clip_once_and_videos_first():
    add("a.png", caption="still")
    add("b.mov", 12, caption="long")
    one = recipe(clips={"windows": 2, "resolutions": [12, 16]}, sample={"clips": 9})
    assert [(x.caption, x.sampling.size) for x in one._requests] == [("long", (5, 16, 16)), ("still", (5, 16, 16))]


def test_a_still_that_is_given_starts_a_video_of_its_own_sides():
    add("a.png", sides=(32, 16))
    given_always = {"model": {"expand_timesteps": True}, "flow": {"first_frame": 1.0}}
    one = recipe(clips={"resolutions": [16]}, sample={"steps": 1}, **given_always)
    one.build(Ops(), torch.device("cpu"), resuming=False)
    assert [preview.frames.shape for preview in one.previews(torch.no_grad)] == [(5, 20, 12, 3)]


@pytest.mark.slow
def test_train_takes_the_flags_and_resumes_on_the_same_batches(twinops):
    add("stills/a.png", caption=None)
    add("b.mov", 12, (16, 32))
    add("c.mov", 4)
    flags = "--resolutions", "12, 16", "--lengths", 3, "--windows", 2, "--trigger", "sks", "--repeats", "stills=3"
    words = "--steps", 6, "--batch-size", 2, "--checkpoint-every", 3, "--validate-every", 0, "--out", "run"
    assert "12 an epoch" in twinops("train", "wan-tiny", "--data", "raw", *flags, *words, *RUN).out
    wanted = metrics(Path("run"))
    shutil.rmtree("run/checkpoints/step-00000006")
    assert "resuming after step 3" in twinops("train", "--resume", "--out", "run").out
    assert metrics(Path("run")) == wanted
    assert "cannot change data.repeats" in twinops("train", "--resume", "--out", "run", "--repeats", "stills=2").err


@pytest.mark.slow
def test_the_first_clip_shows_the_start_and_changes_no_step(twinops):
    add("a.mov", 6)
    for out, more in {"with": [], "without": settings("sample.at_start=false"), "still": ["--lr", 0]}.items():
        assert twinops("train", "wan-tiny", "--data", "raw", "--steps", 2, "--out", out, *RUN, *more).status == 0
    assert metrics(Path("with")) == metrics(Path("without"))
    first, last = (Path(f"with/clips/step-0000000{step}-0.mp4").read_bytes() for step in (0, 2))
    assert Path("still/clips/step-00000002-0.mp4").read_bytes() == first != last
    assert [path.name for path in Path("without/clips").iterdir()] == ["step-00000002-0.mp4"]
    assert "step 0" not in twinops("train", "--resume", "--out", "with", "--steps", 3).out


@pytest.mark.slow
def test_a_start_that_fails_after_its_first_clips_leaves_the_folder_free(twinops, monkeypatch):
    def failing(*_, **__):
        raise UsageError("no step")

    words = "train", "wan-tiny", "--steps", 1, "--out", "run", *RUN
    with monkeypatch.context() as patch:
        patch.setattr("twinops.train.trainer.Trainer.step", failing)
        assert "no step" in twinops(*words, *settings("sample.clips=2")).err
    assert len(list(Path("run/clips").iterdir())) == 2 and twinops(*words).status == 0
    assert sorted(path.name for path in Path("run/clips").iterdir()) == ["step-00000000-0.mp4", "step-00000001-0.mp4"]


@pytest.mark.slow
def test_a_run_that_began_without_stills_resumes_without_them(twinops, monkeypatch):
    add("a.png")
    add("b.mov", 6)
    add("c.mov", 6, caption="c")
    words = "train", "wan-tiny", "--data", "raw", "--steps", 4, *RUN, *settings("checkpoint.every=2")
    with monkeypatch.context() as patch:
        patch.setattr(preparing.Preparer, "_takes_stills", property(lambda _: False, lambda *_: None), raising=False)
        assert "no size has one frame" in twinops(*words, "--out", "run").out
    wanted = metrics(Path("run"))
    shutil.rmtree("run/checkpoints/step-00000004")
    assert "goes on without them" in twinops("train", "--resume", "--out", "run").out
    assert metrics(Path("run")) == wanted


def test_a_stored_folder_of_windows_gives_the_same_samples_in_the_same_order():
    stored = opened(STORED / "v2" / "cut_clips", trigger="sks").data
    assert frame_numbers(stored)["a.mov@3x8x12+4"] == [4, 5, 6]
    assert [row.caption for row in stored.rows] == ["sks, a cat"] * 4 + ["sks"]
    order = BatchOrder(with_repeats(stored.rows, stored, ["stills=2"]), lambda _: 0, 1, seed=0)
    assert [stored.rows.index(order.row(sample)) for sample in range(12)] == [3, 4, 4, 2, 1, 0, 1, 4, 0, 3, 4, 2]
