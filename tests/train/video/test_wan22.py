"""Wan 2.2's published configs and pipelines, against diffusers."""

import json
import shutil
from pathlib import Path

import diffusers
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from tests.models.hubs import Hub
from tests.train.video.helpers import assert_near, metrics, settings, write_clips
from tests.train.video.pipelines import I2V_A14B, T2V_A14B, TI2V_5B, wan22_pipeline, wan_pipeline
from twinops.models import VideoAttention, WanConfig
from twinops.models.video.folders import assemble
from twinops.ops import Ops
from twinops.train.video.encoders import EncoderOptions
from twinops.train.video.families import FAMILIES
from twinops.train.video.generating import encoders_for, sampling_for
from twinops.train.video.presets import PRESETS
from twinops.train.video.stored import StoredModel

CPU = EncoderOptions(torch.device("cpu"))
SIZE = ["--frames", 5, "--height", 32, "--width", 64]
CONSTANT = settings(
    "ops=reference", "logging.tensorboard=false", "optimizer.warmup_share=0", "optimizer.final_lr_share=1"
)
QUICK = [
    *SIZE,
    *CONSTANT,
    "--attention",
    "dense",
    *settings("sample.steps=3", "flow.shift=5", "flow.caption_dropout=0"),
]
FILE = "diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    root = tmp_path_factory.mktemp("wan22")
    for kind in ("ti2v", "t2v", "i2v"):
        wan22_pipeline(kind).save_pretrained(root / kind)
    return root


@pytest.fixture
def picture(tmp_path):
    pixels = torch.randint(256, (32, 64, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    (picture := Image.fromarray(pixels.numpy())).save(tmp_path / "first.png")
    return picture


@pytest.fixture
def ours(succeeds, monkeypatch):
    def frames(model, *more):
        written = []
        with monkeypatch.context() as patch:
            patch.setattr("twinops.train.reporting.clips.write_mp4", lambda path, frames, fps: written.append(frames))
            flags = ["--prompt", "a red circle", "--negative-prompt", "blur", "--steps", 5, "--seed", 7, *SIZE]
            succeeds("generate", "--model", model, *flags, *more)
        return written[0].float()

    return frames


def theirs(folder, image=None, **guidance):
    pipeline = (diffusers.WanImageToVideoPipeline if image else diffusers.WanPipeline).from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    size = {"height": 32, "width": 64, "num_frames": 5, "num_inference_steps": 5, "output_type": "pt"}
    given = {"prompt": "a red circle", "negative_prompt": "blur", **({"image": image} if image else {})}
    video = pipeline(generator=torch.Generator().manual_seed(7), **size, **given, **guidance)
    return video.frames[0].permute(0, 2, 3, 1) * 255


def assert_alike(ours, theirs):
    assert ours.std() > 5 and (ours - theirs).abs().max() < 0.6


@pytest.mark.parametrize(
    "preset, published", [("wan22-5b", TI2V_5B), ("wan22-a14b", T2V_A14B), ("wan22-i2v-a14b", I2V_A14B)]
)
def test_a_preset_has_the_published_config(preset, published):
    assert PRESETS[preset].model == WanConfig.from_dict(published | {"expand_timesteps": preset == "wan22-5b"})


@pytest.mark.slow
@pytest.mark.parametrize("config", [TI2V_5B, I2V_A14B], ids=["5b", "a14b"])
def test_a_layer_at_its_published_width_matches_diffusers(config):
    torch.manual_seed(0)
    theirs = diffusers.WanTransformer3DModel(**(config := config | {"num_layers": 1}))
    ours = assemble(WanConfig.from_dict(config), theirs.state_dict(), Ops(), VideoAttention())
    x, text = torch.randn(1, config["in_channels"], 2, 4, 6), torch.randn(1, 5, 4096)
    by_frame = torch.tensor([[0.0, 757.0]])
    wanted = theirs(x, by_frame.repeat_interleave(6, 1), text).sample
    assert_near(got := ours(x, by_frame, text), wanted)
    wanted.backward(upstream := torch.randn_like(wanted))
    truth = {name: x.grad for name, x in theirs.named_parameters()}
    floor = 1e-7 * max(x.norm() for x in truth.values())

    def check_and_free(name, x):  # two sets of gradients would take gigabytes more
        gradient = truth.pop(name)
        assert x.grad.sub_(gradient).norm() <= 1e-3 * gradient.norm() + floor, name
        x.grad = None

    for name, parameter in ours.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda x, name=name: check_and_free(name, x))
    got.backward(upstream)
    assert not truth


@pytest.mark.parametrize("kind, has_image", [("ti2v", False), ("ti2v", True), ("t2v", False), ("i2v", True)])
def test_the_sampler_matches_diffusers(kind, has_image, published, picture, ours):
    guidance = {"guidance_scale": 4.0} | ({} if kind == "ti2v" else {"guidance_scale_2": 1.5})
    flags = ["--guidance", 4, *["--guidance-2", 1.5] * (kind != "ti2v"), *["--image", "first.png"] * has_image]
    assert_alike(ours(published / kind, *flags), theirs(published / kind, picture if has_image else None, **guidance))


def test_the_authors_guidance_is_the_default_and_one_flag_replaces_both(published, ours):
    assert_alike(
        ours(published / "t2v", "--offload-expert"), theirs(published / "t2v", guidance_scale=4, guidance_scale_2=3)
    )
    stored = StoredModel.open(str(published / "t2v"))
    assert not sampling_for(stored, encoders_for(stored, None, CPU), {"guidance": 1.0}).guided


def test_the_5b_vae_compresses_by_16_also_in_tiles(published):
    encoders = FAMILIES["wan"].encoders(str(published / "ti2v"), EncoderOptions(torch.device("cpu"), tiled=True))
    latent = encoders.encode_video(torch.zeros(3, 1, 32, 288))  # wider than a tile
    assert latent.shape == (48, 1, 2, 18) and encoders.decode_video(latent).shape == (3, 1, 32, 288)
    space = FAMILIES["wan"].space_for((preset := PRESETS["wan22-5b"]).model)
    assert space.shape_of(preset.data.sizes[0], preset.model.patch) == (48, 31, 44, 80) and len(space.std) == 48


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind, preset, rank", [("ti2v", "wan22-ti2v-tiny", 2), ("t2v", "wan-tiny", 0), ("i2v", "wan-tiny", 2)]
)
def test_diffusers_samples_an_exported_run_alike(kind, preset, rank, published, picture, succeeds, ours, tmp_path):
    start = ["--model", published / kind, "--data", write_clips(tmp_path / "raw"), "--lora-rank", rank]
    said = succeeds("train", preset, *start, "--out", "run", "--steps", 5, *QUICK, "--set", "ema.decay=0.5")
    assert "the gradient is" not in said and Path("run/clips/step-00000005-0.mp4").is_file()
    succeeds("export", "--model", "run", "--out", "whole", "--pipeline", "--weights", "ema")
    flags = ["--guidance", 2, *["--image", "first.png"] * (kind != "t2v")]
    frames = ours("run", "--weights", "ema", *flags)
    assert_alike(frames, theirs("whole", None if kind == "t2v" else picture, guidance_scale=2))
    assert torch.equal(frames, ours("whole", *flags))
    for folder in Path("whole").glob("transformer*"):
        before, after = (
            load_file(one / FILE)["blocks.0.attn1.to_v.weight"] for one in (published / kind / folder.name, folder)
        )
        assert 0 < (before - after).abs().max() < 0.05


@pytest.mark.slow
def test_experts_that_are_trained_apart_are_sampled_together(published, succeeds, twinops, ours, tmp_path):
    base = shutil.copytree(published / "t2v", tmp_path / "base")
    train = ["train", "wan-tiny", "--data", write_clips(tmp_path / "raw", 1), "--lora-rank", 2, "--steps", 2, *QUICK]
    for expert in ("high", "low"):
        succeeds(*train, "--model", base, "--out", expert, "--set", f"experts.train={expert}")
        assert Path(expert, "clips/step-00000002-0.mp4").is_file()
        succeeds("export", "--model", expert, "--out", f"{expert}-alone")
    succeeds("export", "--model", "low", "--other-expert", "high", "--out", "pair")
    both = ours("high", "--other-expert", "low")
    assert torch.equal(both, ours("pair")) and not torch.equal(both, high_alone := ours("high"))
    assert "and so does" in twinops("generate", "--model", "high", "--other-expert", "high-alone", "--prompt", "a").err

    copied = shutil.copytree(base, tmp_path / "copied")
    for expert, name in (("high", "transformer"), ("low", "transformer_2")):
        shutil.copytree(f"{expert}-alone", copied / name, dirs_exist_ok=True)
    assert torch.equal(ours(copied), both)
    shutil.copytree("low-alone", copied / "transformer", dirs_exist_ok=True)
    assert "holds the expert for low noise" in twinops("generate", "--model", copied, "--prompt", "a").err

    moved = base.rename(tmp_path / "moved")
    assert "--other-expert" in twinops("export", "--model", "high", "--out", "lost", "--pipeline").err
    assert torch.equal(ours("high", "--base", moved, "--encoders", moved), high_alone)
    succeeds("train", "--out", "high", "--resume", "--steps", 3, "--model", moved)
    assert Path("high/clips/step-00000003-0.mp4").is_file()


@pytest.mark.slow
def test_a_run_of_one_expert_hands_both_to_the_next(published, succeeds, tmp_path, monkeypatch):
    Hub(tmp_path / "hub", monkeypatch).push("someone/a14b", published / "t2v")
    train = [
        "train",
        "wan-tiny",
        "--data",
        write_clips(tmp_path / "raw", 1),
        "--steps",
        1,
        *QUICK,
        "--set",
        "sample.clips=0",
    ]
    succeeds(*train, "--model", "someone/a14b", "--out", "high", "--set", "experts.train=high")
    succeeds(*train, "--model", "high", "--out", "low", "--set", "experts.train=low")
    succeeds("export", "--model", "low", "--out", "whole", "--pipeline")
    for run, name in (("high", "transformer"), ("low", "transformer_2")):
        exported, before = (
            load_file(one / name / FILE)["proj_out.weight"] for one in (Path("whole"), published / "t2v")
        )
        assert torch.equal(exported, StoredModel.open(run).weights()["proj_out.weight"])
        assert 0 < (exported - before).abs().max() < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    "start, more", [("t2v", ["recipe=dmd", "lora.rank=2"]), (None, ["recipe=dmd", "lora.rank=2"]), (None, [])]
)
def test_a_run_of_two_experts_resumes_into_the_same_steps(start, more, published, succeeds, ours, tmp_path):
    train = [
        "train",
        "wan22-experts-tiny",
        *QUICK,
        *settings(*more, "distill.student_every=1", "ema.decay=0.5", "validation.every=0"),
    ]
    train += (
        ["--model", published / start, "--data", write_clips(tmp_path / "raw", 1)]
        if start
        else ["--height", 8, "--width", 8]
    )
    succeeds(*train, "--steps", 5, "--out", "whole")
    succeeds(*train, "--steps", 2, "--out", "stopped")
    succeeds("train", "--out", "stopped", "--resume", "--steps", 5)
    assert metrics(tmp_path / "stopped") == metrics(tmp_path / "whole")
    assert torch.equal(*(ours(run, "--weights", "ema", "--height", 16, "--width", 16) for run in ("stopped", "whole")))


@pytest.mark.parametrize("flags", [["--guidance-2", 2], ["--offload-expert"], ["--other-expert", "wan"]])
def test_the_flags_for_experts_are_refused_for_one_transformer(flags, twinops):
    wan_pipeline().save_pretrained("wan")
    result = twinops("generate", "--model", "wan", "--prompt", "a", *SIZE, *flags)
    assert result.status == 2 and f"{flags[0]} is for a model with two experts" in result.err


@pytest.mark.parametrize(
    "file, change, message",
    [
        ("model_index.json", {"boundary_ratio": 875}, "boundary_ratio must be above 0 and at most 1"),
        ("transformer_2/config.json", {"eps": 1e-3}, "the two experts differ"),
        ("transformer/config.json", {"_twinops": {"format": 2, "attention": {}, "experts": {}}}, "experts is damaged"),
    ],
)
def test_experts_that_do_not_fit_are_refused(file, change, message, published, twinops, tmp_path):
    path = shutil.copytree(published / "t2v", tmp_path / "bad") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    result = twinops("generate", "--model", "bad", "--prompt", "a", *SIZE)
    assert result.status == 2 and message in result.err
