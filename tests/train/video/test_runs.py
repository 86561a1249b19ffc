"""Video runs through the commands."""

import io
import json
import shutil
from pathlib import Path

import diffusers
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.train.video.helpers import assert_near, metrics, settings, write_clips
from tests.train.video.pipelines import perturbed
from twinops import models
from twinops.ops import Ops
from twinops.train import Trainer, resolve
from twinops.train.checkpoint.checkpoints import Checkpoint
from twinops.train.launch import plan, stored_config
from twinops.train.presets import PRESETS
from twinops.train.settings import to_table, to_toml
from twinops.train.video.config import Size
from twinops.train.video.media import read_clip

QUICK = [
    "--frames",
    3,
    "--height",
    20,
    "--width",
    8,
    *settings("ops=reference", "sample.steps=2", "optimizer.final_lr_share=1"),
]
STORED = Path(__file__).parents[2] / "stored" / "v1" / "video"


def succeeds(result):
    assert result.status == 0, result.out + result.err
    return result


@pytest.fixture
def base(tmp_path):
    torch.manual_seed(0)
    config = resolve("wan-tiny").model
    config = config.from_dict(config.to_dict() | {"num_layers": 1, "attention_head_dim": 16})
    models.save(perturbed(models.WanTransformer(config, Ops())), tmp_path / "base")
    return tmp_path / "base"


def weights_of(run):
    return {path.name: load_file(path) for path in sorted((run / "checkpoints").iterdir())[-1].glob("*.safetensors")}


@pytest.mark.parametrize(
    "preset, more",
    [
        ("wan-i2v-tiny", ["ema.decay=0.5", "data.buckets=[[5,8,8]]", "batch_size=5", "data.validation_share=0.4"]),
        ("wan-tiny", ["lora.rank=2", "ema.decay=0.5", "sample.ema=true"]),
        ("wan-dmd-tiny", ["start_from=base", "distill.guidance=2"]),
        ("wan-dmd-tiny", ["start_from=base", "lora.rank=2"]),
        ("wan-dmd-tiny", []),
    ],
    ids=["buckets", "lora-on-random", "dmd", "dmd-lora", "dmd-on-random"],
)
def test_a_resumed_run_takes_the_steps_of_an_unbroken_one(preset, more, base, twinops, tmp_path):
    flags = [*QUICK, *settings(*more, "logging.tensorboard=false"), "--validate-every", 2, "--checkpoint-every", 3]
    succeeds(twinops("train", preset, "--out", "whole", "--steps", 6, *flags))
    shutil.copytree(tmp_path / "whole", tmp_path / "broken")
    shutil.rmtree(tmp_path / "broken/checkpoints/step-00000006")
    assert "resuming after step 3" in succeeds(twinops("train", "--out", "broken", "--resume")).out
    assert metrics(tmp_path / "broken") == metrics(tmp_path / "whole")
    files = weights_of(tmp_path / "whole")
    torch.testing.assert_close(weights_of(tmp_path / "broken"), files, rtol=0, atol=0)
    assert ("dmd" in preset) == ({"optimizer-student.safetensors", "optimizer-critic.safetensors"} < files.keys())


@pytest.mark.parametrize("lora", [0, 2])
def test_exports_are_the_trained_and_the_averaged_model(lora, base, twinops, tmp_path):
    flags = [
        *QUICK,
        *settings("ema.decay=0.5", "lora.alpha=6", "validation.every=0", "ramp.rate=0"),
        "--snapshot-every",
        2,
    ]
    succeeds(twinops("train", "wan-tiny", "--model", base, "--out", "run", "--steps", 4, "--lora-rank", lora, *flags))
    config, open_recipe = plan(stored_config(tmp_path / "run"), tmp_path / "run")
    trainer = Trainer(config, recipe := open_recipe(), resuming=True)
    Checkpoint.open(tmp_path / "run/checkpoints/step-00000004").restore(trainer)
    inputs = torch.randn(1, 24, 2, 10, 4), torch.tensor([500.0]), torch.randn(1, 16, 64)
    plain = recipe.model(*inputs)
    with recipe.average.in_use():
        averaged = recipe.model(*inputs)
    assert (plain - averaged).norm() > 1e-3 * plain.norm()

    snapshot = tmp_path / "run/snapshots/step-00000004"
    assert len(list(snapshot.parent.iterdir())) == 2 and not list(snapshot.glob("optimizer*"))
    for weights, source, wanted in (("plain", "run", plain), ("ema", snapshot, averaged)):
        succeeds(twinops("export", "--model", source, "--out", weights, "--weights", weights))
        assert_near(models.load(tmp_path / weights)(*inputs), wanted)
    succeeds(twinops("export", "--model", "run", "--out", "half", "--dtype", "bf16"))
    theirs = diffusers.WanTransformer3DModel.from_pretrained(tmp_path / "half")
    assert torch.equal(
        theirs.blocks[0].attn1.to_v.weight, models.load("plain").blocks[0].attn1.to_v.weight.bfloat16().float()
    )
    for name, source in (("a.mp4", "run"), ("b.mp4", "plain")):
        succeeds(twinops("generate", "--model", source, "--prompt", "a red circle", "--out", name))
    assert (tmp_path / "a.mp4").read_bytes() == (tmp_path / "b.mp4").read_bytes()


def test_a_base_may_move_but_not_change(base, twinops, tmp_path):
    succeeds(twinops("train", "wan-tiny", "--model", base, "--out", "run", "--steps", 1, "--lora-rank", 2, *QUICK))
    base.rename("moved")
    models.save(perturbed(models.load("moved")), "other")
    assert "needs its base" in twinops("export", "--model", "run", "--out", "out").err
    assert "holds other weights" in twinops("export", "--model", "run", "--out", "out", "--base", "other").err
    succeeds(twinops("export", "--model", "run", "--out", "out", "--base", "moved"))
    assert (
        "cannot change the model" in twinops("train", "--out", "run", "--resume", "--steps", 2, "--model", "other").err
    )
    succeeds(twinops("train", "--out", "run", "--resume", "--steps", 2, "--model", "moved"))


@pytest.mark.parametrize("teacher", [[], ["lora.rank=2", "lora.targets=to_v"]], ids=["whole", "lora-without-gates"])
def test_a_run_that_started_from_a_run_outlives_it(teacher, twinops, tmp_path):
    succeeds(twinops("train", "wan-tiny", "--out", "teacher", "--steps", 1, *QUICK, *settings(*teacher)))
    (tmp_path / "prompts.txt").write_text("a red circle\na blue square\n")
    succeeds(twinops("prepare", "wan-dmd-tiny", "--data", "prompts.txt", "--out", "text"))
    flags = ["--model", "teacher", "--data", "text", "--lora-rank", 2, *QUICK, *settings("distill.timesteps=1000")]
    succeeds(twinops("train", "wan-dmd-tiny", "--out", "student", "--steps", 2, *flags))
    shutil.rmtree(tmp_path / "teacher")
    succeeds(twinops("train", "--out", "student", "--resume", "--steps", 4))
    assert "clip-1.mp4" in succeeds(twinops("generate", "--model", "student", "--prompts", "prompts.txt")).out
    assert "clip-2.mp4" in succeeds(twinops("generate", "--model", "student", "--prompt", "a", "--steps", 2)).out


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("prompts", ["prompts.json", "data"])
def test_validation_clips_are_mp4_files_and_in_tensorboard(prompts, twinops, tmp_path):
    write_clips(tmp_path / "raw")
    rows = [{"caption": "a", "video_path": "raw/0.mp4"}, {"caption": "b", "video_path": "raw/1.mp4", "num_frames": 3}]
    (tmp_path / "prompts.json").write_text(json.dumps({"data": rows}))
    size = ["--frames", 5, "--height", 20, "--width", 8]
    succeeds(twinops("prepare", "wan-i2v-tiny", "--data", "raw", "--out", "data", *size))
    flags = ["--prompts", prompts, "--audit-every", 2, *settings("sample.steps=2", "sample.guidance=2", "ramp.rate=0")]
    out = succeeds(twinops("train", "wan-i2v-tiny", "--data", "data", "--out", "run", "--steps", 2, *flags)).out
    lengths = [
        len(read_clip(path, [Size(n, 20, 8) for n in range(1, 9)], 8)) for path in sorted(tmp_path.glob("run/clips/*"))
    ]
    assert lengths == [5, 3 if prompts == "prompts.json" else 5] * 2
    first, event = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Images("clips/0")
    assert first.step == 0
    assert (event.step, Image.open(io.BytesIO(event.encoded_image_string)).n_frames) == (2, 5)
    certified = {call["op"] for call in json.loads((tmp_path / "run/certificate.json").read_text())["calls"]}
    assert certified == {
        "rms_norm",
        "rms_norm_rotary",
        "modulated_layer_norm",
        "gelu_mlp",
        "video_sparse_attention",
        "dense_attention",
    }
    assert [op for op in certified if f" {op} " not in out.partition("step 2 audited")[2]] == []


@pytest.mark.usefixtures("uncompiled")
def test_compare_takes_a_video_preset(twinops):
    small = settings("data.frames=3", "data.height=20", "data.width=8", "model.num_layers=1", "attention.kind=sliding")
    assert "they agree within rounding" in succeeds(twinops("compare", "wan-tiny", "--steps", 1, *small)).out


@pytest.mark.parametrize("preset", PRESETS)
def test_a_runs_config_is_valid_input(preset, tmp_path):
    (tmp_path / "config.toml").write_text(to_toml(to_table(resolve(preset))))
    assert resolve(str(tmp_path / "config.toml")) == resolve(preset)


@pytest.mark.parametrize(
    "words, message",
    [
        ("train lm-tiny --frames 9", "data.frames, which lm-tiny does not have"),
        ("train hunyuan-tiny --model base", "is a wan model, and the preset is for hunyuan"),
        ("train lm-tiny --model base", "holds a video model"),
        ("train wan-tiny --attention dense --sparsity 0.5", "--sparsity is for VSA"),
        ("train wan-tiny --lora-rank 2 --set lora.targets=to_z", "no linear layer's name ends so"),
        ("train wan-dmd-tiny --set distill.timesteps=[500,900]", "a falling list"),
        ("train wan-tiny --prompts nothing.txt", "cannot read"),
        ("train wan-tiny --data nowhere", "does not exist"),
        ("generate --model base --prompt a", "name its pipeline with --encoders"),
        ("generate --model base --encoders tiny --prompt a --tokens 5", "--tokens is for a language model"),
        ("generate --model base --encoders tiny --prompt a --image a.png", "this one is text-to-video"),
        ("generate --model base --encoders tiny --prompt a --out a.avi", "must end in .mp4"),
        ("generate --model base --encoders tiny --prompt a --frames 4", "cannot take 4 as frames"),
        ("generate --model base --encoders tiny --prompt a --weights ema", "has no EMA weights"),
        ("export --model base --out out --pipeline", "needs pretrained encoders"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(words, message, base, twinops, tmp_path):
    result = twinops(*words.split())
    assert result.status == 2 and message in result.err, result.err
    assert [path.name for path in tmp_path.iterdir()] == ["base"]


def test_a_run_and_its_data_from_format_one_go_on(twinops, tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    wanted = metrics(tmp_path / "run")
    succeeds(
        twinops("generate", "--model", "run", "--prompt", "a red circle", "--weights", "ema", "--out", "again.mp4")
    )
    before, now = (read_clip(tmp_path / name, [Size(3, 8, 8)], 8).float() for name in ("sample.mp4", "again.mp4"))
    assert (before - now).abs().mean() < 2
    succeeds(twinops("train", "--out", "run", "--resume", "--data", "data"))
    for got, row in zip(metrics(tmp_path / "run"), wanted, strict=True):
        assert got == pytest.approx(row, rel=1e-3)


def test_random_weights_that_the_host_cannot_hold_are_refused(twinops):
    huge = settings("model.ffn_dim=16000000", "model.num_attention_heads=4096")
    result = twinops("train", "wan-tiny", "--device", "cpu", "--out", "run", *huge)
    assert result.status != 0 and "the host would run out of memory: drawing" in result.err
