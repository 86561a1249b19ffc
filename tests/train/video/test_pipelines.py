"""Small pipelines that diffusers saved go through the real encoder and VAE code."""

import diffusers
import pytest
import torch
from PIL import Image

from tests.train.video.helpers import assert_near, metrics, settings, write_clips
from tests.train.video.pipelines import PIPELINES
from twinops.train.video.config import Size
from twinops.train.video.latents import LatentSet
from twinops.train.video.media import read_clip, to_pixels

PROMPT = 'a red  circle &amp; "a square"'
SIZE = ["--frames", 5, "--height", 32, "--width", 32]


@pytest.fixture(scope="module", params=PIPELINES)
def saved(request, tmp_path_factory):
    pipeline = PIPELINES[request.param]()
    pipeline.save_pretrained(folder := tmp_path_factory.mktemp("pipeline"))
    pipeline.set_progress_bar_config(disable=True)
    return request.param, pipeline, folder


def their_frames(preset, pipeline, picture):
    arguments = {"height": 32, "width": 32} if preset != "hunyuan15-i2v-tiny" else {}
    arguments |= {"image": picture} if "i2v" in preset else {}
    # In fp32, diffusers does not round 6000 as its published bf16 runs do.
    arguments |= {"guidance_scale": 6.016} if preset == "hunyuan-tiny" else {"negative_prompt": "blur"}
    generator = torch.Generator().manual_seed(7)
    video = pipeline(
        prompt=PROMPT, num_frames=5, num_inference_steps=3, generator=generator, output_type="pt", **arguments
    )
    return video.frames[0].permute(0, 2, 3, 1) * 255


def our_frames(twinops, monkeypatch, preset, model, *more):
    written = []
    monkeypatch.setattr("twinops.train.reporting.clips.write_mp4", lambda path, frames, fps: written.append(frames))
    flags = ["--prompt", PROMPT, "--negative-prompt", "blur", "--steps", 3, "--seed", 7, *SIZE, *more]
    result = twinops("generate", "--model", model, *flags, *["--image", "first.png"] * ("i2v" in preset))
    assert result.status == 0, result.err
    return written[0].float()


@pytest.fixture
def picture(tmp_path):
    picture = Image.fromarray(
        torch.randint(256, (32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).numpy()
    )
    picture.save(tmp_path / "first.png")
    return picture


def test_the_sampler_matches_diffusers(saved, picture, twinops, monkeypatch):
    preset, pipeline, folder = saved
    ours = our_frames(twinops, monkeypatch, preset, folder, "--offload-text-encoder")
    assert ours.std() > 5 and (ours - their_frames(preset, pipeline, picture)).abs().max() < 0.6


def test_prepare_train_and_export_a_pipeline_that_diffusers_samples_alike(
    saved, picture, twinops, monkeypatch, tmp_path
):
    preset, pipeline, folder = saved
    common = [preset, "--model", folder, *SIZE, *settings("ops=reference")]
    assert twinops("prepare", *common, "--data", write_clips(tmp_path / "raw"), "--out", "data").status == 0
    data = LatentSet(tmp_path / "data")
    pixels = to_pixels(read_clip(tmp_path / "raw" / "0.mp4", [Size(5, 32, 32)], 8.0))
    with torch.no_grad():
        assert_near(data.read(data.rows[0])["vae_latent"], pipeline.vae.encode(pixels[None]).latent_dist.mode()[0])
    assert ("text_embedding_2" in data.widths) == ("hunyuan" in preset)

    more = settings(
        "sample.steps=1",
        "sample.guidance=2",
        "optimizer.final_lr_share=1",
        "flow.caption_dropout=0",
        "logging.tensorboard=false",
    )
    lora = ["--lora-rank", 2, "--attention", "dense"]
    result = twinops("train", *common, "--data", "data", "--out", "run", "--steps", 3, *lora, *more)
    assert result.status == 0 and "the gradient is" not in result.out, result.out + result.err
    assert all(row["grad_norm"] > 0 for row in metrics(tmp_path / "run"))
    assert (tmp_path / "run" / "clips" / "step-00000003-0.mp4").is_file()

    assert twinops("export", "--model", "run", "--out", "whole", "--pipeline").status == 0
    tuned = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "whole")
    guidance = {"wan": [5, 6], "hunyuan": [1, 6], "hunyuan15": [2, 6]}[preset.partition("-")[0]]
    flags = [word for pair in zip(("--guidance", "--embedded-guidance"), guidance, strict=True) for word in pair]
    ours = our_frames(twinops, monkeypatch, preset, "run", *flags)
    assert (ours - their_frames(preset, tuned, picture)).abs().max() < 0.6
    assert not torch.equal(
        *(
            next(x for n, x in one.transformer.named_parameters() if n.endswith("to_v.weight"))
            for one in (tuned, pipeline)
        )
    )
