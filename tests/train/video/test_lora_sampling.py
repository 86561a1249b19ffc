"""`generate` on LoRA files and single files; schedulers; a prompt's own seed and negative prompt."""

import json
from pathlib import Path

import diffusers
import pytest
import torch

from tests.train.video.lora_files import (
    QUICK,
    SIZE,
    write_lora,
    write_single_file,
)
from tests.train.video.pipelines import T2V_A14B, wan22_pipeline, wan_pipeline, wan_transformer
from tests.train.video.test_single_files import NARROW, SMALL
from twinops.errors import UsageError
from twinops.train.video.prompts import read_prompts

PROMPT = ["--prompt", "a red circle", "--negative-prompt", "blur", "--seed", 7]


@pytest.fixture
def ours(succeeds, monkeypatch):
    def clips(model, *more):
        written = []
        monkeypatch.setattr("twinops.train.reporting.clips.write_mp4", lambda path, frames, fps: written.append(frames))
        succeeds("generate", "--model", model, "--steps", 5, *SIZE, *more)
        return torch.stack(written).float()

    return clips


def theirs(pipeline, negative="blur", seed=7, **more):
    pipeline.set_progress_bar_config(disable=True)
    size = {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 5, "output_type": "pt"}
    video = pipeline("a red circle", negative, generator=torch.Generator().manual_seed(seed), **size, **more)
    return video.frames.permute(0, 1, 3, 4, 2) * 255


def assert_alike(ours, theirs, unlike):
    assert (ours - theirs).abs().max() < 0.6 < 3 < (ours - unlike).abs().max()


@pytest.mark.slow
def test_several_loras_on_a_single_file_sample_as_in_diffusers(ours):
    (pipeline := wan_pipeline()).save_pretrained("pipeline")
    pipeline.transformer = wan_transformer(SMALL)
    write_single_file(pipeline.transformer, "wan.safetensors")
    plain = theirs(pipeline)
    for seed, (style, alpha) in enumerate([("kohya", 1.0), ("comfyui", 2.0), ("diffusers", None)]):
        write_lora(style, pipeline.transformer, style, alpha, seed=seed)
    for style in ("kohya", "comfyui", "diffusers"):
        pipeline.load_lora_weights(".", weight_name=f"{style}.safetensors", adapter_name=style)
    pipeline.set_adapters(["kohya", "comfyui", "diffusers"], [1.0, -0.5, 0.25])
    loras = [
        x
        for name in ("kohya.safetensors", "comfyui.safetensors:-0.5", "diffusers.safetensors:.25")
        for x in ("--lora", name)
    ]
    assert_alike(ours("wan.safetensors", "--encoders", "pipeline", *PROMPT, *loras), theirs(pipeline), plain)


@pytest.mark.slow
def test_two_single_files_with_a_lora_each_sample_as_in_diffusers(ours, succeeds):
    (pipeline := wan22_pipeline("t2v")).save_pretrained("pipeline")
    pipeline.transformer, pipeline.transformer_2 = (wan_transformer(T2V_A14B | NARROW, seed) for seed in (0, 1))
    plain = theirs(pipeline, guidance_scale=4.0, guidance_scale_2=3.0)
    for seed, (name, model) in enumerate([("high", pipeline.transformer), ("low", pipeline.transformer_2)]):
        write_single_file(model, f"{name}.safetensors")
        write_lora(f"{name}-lora", model, "comfyui", seed=seed)
        pipeline.load_lora_weights(".", weight_name=f"{name}-lora.safetensors", load_into_transformer_2=name == "low")
    flags = ["--other-expert", "low.safetensors", "--encoders", "pipeline", *PROMPT, "--lora", "high-lora.safetensors"]
    got = ours("high.safetensors", *flags, "--lora-2", "low-lora.safetensors", "--offload-expert")
    assert_alike(got, theirs(pipeline, guidance_scale=4.0, guidance_scale_2=3.0), plain)
    assert "--lora-2 names one" in succeeds("generate", "--model", "high.safetensors", *flags, *SIZE, "--steps", 1)


@pytest.mark.slow
def test_a_run_with_gates_is_a_lora_for_its_base(ours, succeeds, twinops):
    wan_pipeline().save_pretrained("base")
    succeeds(
        "train", "wan-14b", "--model", "base", *QUICK, "--steps", 2, "--lr", 0.02, "--lora-rank", 2, "--out", "run"
    )
    flags = [*PROMPT, "--sparsity", 0.9]
    assert torch.equal(ours("base", *flags, "--lora", "run:0"), plain := ours("base", *flags))
    got = ours("base", *flags, "--lora", "run")
    assert (got - ours("run", *flags)).abs().max() <= 1 < 3 < (got - plain).abs().max()  # both are rounded to levels
    assert "--attention vsa" in twinops("generate", "--model", "base", *PROMPT, "--lora", "run").err


@pytest.mark.slow
def test_each_scheduler_samples_as_in_diffusers(ours, twinops):
    (pipeline := wan_pipeline()).save_pretrained("base")
    own = theirs(pipeline)
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
    for flags, pipeline.scheduler in [
        (["euler"], diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)),
        (["dpm++"], diffusers.DPMSolverMultistepScheduler(**flow, flow_shift=3.0)),
        (["unipc", "--shift", 8], diffusers.UniPCMultistepScheduler(**flow, flow_shift=8.0)),
    ]:
        assert_alike(ours("base", *PROMPT, "--scheduler", *flags), theirs(pipeline), own)
    for flags, error in (["heun"], "unipc"), (["euler", "--timesteps", "1000,500"], "--scheduler is for --steps"):
        assert error in twinops("generate", "--model", "base", *PROMPT, "--scheduler", *flags).err


@pytest.mark.slow
def test_a_prompt_has_its_own_seed_and_negative_prompt(ours):
    (pipeline := wan_pipeline()).save_pretrained("base")
    Path("p.csv").write_text(
        "prompt,Seed,Negative Prompt\na red circle,,\na red circle,0,\na red circle,,blue square left\n"
    )
    usual, seeded, negated = ours("base", "--prompts", "p.csv", *PROMPT[2:])
    assert_alike(usual, theirs(pipeline), seeded)
    assert_alike(seeded, theirs(pipeline, seed=0), usual)
    assert_alike(negated, theirs(pipeline, "blue square left"), usual)


@pytest.mark.parametrize(
    "given, seed",
    [(7, 7), (" 7 ", 7), (7.0, 7), (2**64 - 1, 2**64 - 1), (None, None), ("", None)]
    + [(bad, UsageError) for bad in (-1, 1.5, True, "x", 2**64, 1e19)],
)
def test_a_seed_is_read_exactly_or_refused(tmp_path, given, seed):
    (path := tmp_path / "p.jsonl").write_text(json.dumps({"prompt": "a", "seed": given}))
    if seed is UsageError:
        with pytest.raises(UsageError, match="prompt 1: seed"):
            read_prompts(path)
    else:
        assert read_prompts(path)[0].seed == seed


@pytest.mark.slow
def test_validation_clips_take_a_prompts_seed(succeeds):
    Path("p.csv").write_text("prompt,seed\na,1\na,2\na,1\n")
    succeeds("train", "wan-tiny", *QUICK, "--validate-every", 1, "--steps", 1, "--prompts", "p.csv", "--out", "run")
    first, other, again = (Path(f"run/clips/step-00000001-{n}.mp4").read_bytes() for n in range(3))
    assert first == again != other
