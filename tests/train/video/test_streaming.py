"""Sampling a causal model: block by block, in flat memory, and never with full attention."""

import gc
import json
import shutil
from dataclasses import replace
from unittest.mock import patch

import av
import diffusers
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from benchmarks.video import stream as benchmark
from tests.train.video.helpers import assert_near, write_clips
from tests.train.video.pipelines import wan22_pipeline, wan_pipeline
from tests.train.video.test_sampling import CPU, Clip
from tests.train.video.test_self_forcing import SIGMAS, Oracle
from twinops import models
from twinops.errors import RunError, UsageError
from twinops.parity import Gate
from twinops.train.reporting.clips import write_mp4
from twinops.train.video import rollout
from twinops.train.video.encoders import EncoderOptions
from twinops.train.video.generating import encoders_for, generate_clips, sampling_for
from twinops.train.video.media import to_frames
from twinops.train.video.prompts import Prompt
from twinops.train.video.sampling import Sampler, Sampling, decode, decode_blocks
from twinops.train.video.stored import StoredModel

SAMPLING = Sampling(frames=21, height=8, width=8, timesteps=(1000.0, 500.0), guidance=1.0)
SIZE = "--frames", 21, "--height", 16, "--width", 16, "--prompt", "a red circle"


def stream(clip, **changes):
    encoders, request, _, seed = clip.arguments
    return clip.sampler.stream(encoders, replace(request, sampling=replace(request.sampling, **changes)), seed)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A pipeline as FastVideo publishes Self-Forcing's: only its class says that it is causal."""
    wan_pipeline().save_pretrained(folder := tmp_path_factory.mktemp("causal"))
    edit(folder / "model_index.json", _class_name="WanCausalDMDPipeline")
    return folder


@torch.no_grad()
def test_a_published_pipeline_streams_what_diffusers_parts_make_under_a_mask(published):
    stored = StoredModel.open(str(published))
    encoders, window = encoders_for(stored, None, EncoderOptions(CPU)), {"window_frames": 7, "sink_frames": 2}
    sampling = sampling_for(stored, encoders, {"frames": 41, "height": 16, "width": 32})
    prompts, gate = [Prompt("a red circle")], Gate("reference", CPU)
    parts = list(next(generate_clips(stored, encoders, prompts, sampling, gate, CPU, seed=5, attention=window)))
    assert [len(part) for part in parts] == [9, 12, 12, 8]

    pipeline, generator = wan_pipeline(), torch.Generator().manual_seed(5)
    text = pipeline.encode_prompt("a red circle", do_classifier_free_guidance=False, max_sequence_length=512)[0]
    oracle = Oracle(models.load(published, attention=models.VideoAttention(kind="causal", **window)), text)
    latent, config = torch.zeros(1, 4, 0, 2, 4), pipeline.vae.config
    for frames in (3, 3, 3, 2):
        noises = torch.randn(5, 1, 4, frames, 2, 4, generator=generator)
        latent = torch.cat([latent, oracle.next_block(latent, 0.0, noises[:4], SIGMAS)], 2)
    mean, std = (torch.tensor(one).view(4, 1, 1, 1) for one in (config.latents_mean, config.latents_std))
    wanted = to_frames(pipeline.vae.decode(latent * std + mean).sample[0])
    assert wanted.float().std() > 5 and (torch.cat(parts).int() - wanted.int()).abs().max() <= 1


def test_a_stream_is_the_validation_clip_and_the_start_of_a_longer_one():
    clip = Clip("wan-self-forcing-tiny", sampling=replace(SAMPLING, frames=19, context_noise=200.0))
    plain, encoders = clip.plain(), clip.arguments[0]
    assert_near(torch.cat(list(stream(clip, frames=31)), 1)[:, :10], plain, bound=1e-5)
    assert torch.equal(torch.cat(list(decode_blocks(encoders, plain.split(2, 1)))), decode(encoders, plain))
    clean = torch.cat(list(stream(clip, context_noise=None)), 1)
    assert torch.allclose(clean[:, :2], plain[:, :2], atol=1e-5) and (clean - plain)[:, 2:].abs().max() > 1e-3


def traced(work):
    """Stand in for a CUDA graph: Python's values are frozen, and tensors are read and written at fixed addresses."""
    graph, result = make_fx(lambda: tree_leaves(work()))(), work()
    for x in tree_leaves(result):
        x.fill_(torch.nan)  # capturing runs nothing
    return lambda: [x.copy_(new) for x, new in zip(tree_leaves(result), graph(), strict=True)], result


@pytest.mark.slow
@settings(max_examples=3)
@given(st.integers(1, 3), st.integers(0, 4), st.integers(0, 2))
@example(3, 5, 1)
def test_a_replayed_call_gives_the_bits_of_a_plain_one(block, spare, sink):
    window = block + spare + sink
    sampling = replace(SAMPLING, frames=2 * (window + 3 * block) + 1, context_noise=200.0)
    clip = Clip("wan-self-forcing-tiny", sampling=sampling, block_frames=block, window_frames=window, sink_frames=sink)
    del clip.model.blocks[1:]
    plain = list(stream(clip))
    with patch.object(Sampler, "_graphs", True), patch.object(rollout, "_recorded", side_effect=traced) as recorded:
        assert all(torch.equal(*pair) for pair in zip(stream(clip), plain, strict=True))
    assert recorded.call_count == 1


@pytest.mark.gpu
def test_a_cuda_graph_streams_the_bits_of_plain_calls():
    sampling, device = replace(SAMPLING, frames=41, height=32, width=32), torch.device("cuda", 0)
    clip = Clip("wan-self-forcing-tiny", "fast", True, sampling, device, window_frames=7, sink_frames=1)
    with patch.object(rollout, "_recorded", side_effect=rollout._recorded) as recorded:
        replayed = list(stream(clip))
        with patch.object(Sampler, "_graphs", False):
            assert all(torch.equal(*pair) for pair in zip(stream(clip), replayed, strict=True))
    assert recorded.call_count == 1


def test_memory_is_flat_once_the_window_is_full():
    def held():
        storages = (
            x.untyped_storage() for x in gc.get_objects() if type(x) is torch.Tensor and x.layout == torch.strided
        )
        return sum({one.data_ptr(): one.nbytes() for one in storages}.values())

    clip = Clip("wan-self-forcing-tiny", sampling=replace(SAMPLING, frames=81, timesteps=(1000.0,)))
    gc.collect()
    gc.freeze()  # so that only new objects are listed
    try:
        sizes = [held() for _ in decode_blocks(clip.arguments[0], stream(clip))]
    finally:
        gc.unfreeze()
    assert len(sizes) == 21 and sizes[0] < sizes[1] and len(set(sizes[2:-1])) == 1 and sizes[-1] < sizes[0]


@pytest.mark.slow
def test_blocks_past_the_window_share_one_checked_graph():
    clip = Clip("wan-self-forcing-tiny", "fast", compile=True, sampling=replace(SAMPLING, frames=25))
    assert_near(torch.cat(list(stream(clip)), 1), clip.plain())
    assert len(clip.sampler.compile_check.entries) == 1 and "block_causal_attention" in clip.gate.certified_ops


@pytest.mark.parametrize("flags", [("--attention", "dense"), ("--attention", "sliding"), ("--sparsity", 0.5)])
def test_a_causal_model_is_never_sampled_with_full_attention(twinops, published, flags):
    for place in (published, published / "transformer"):
        assert "would show each frame the later ones" in twinops("generate", "--model", place, *SIZE, *flags).err
        assert models.load(place).attention.is_causal
        with pytest.raises(UsageError, match="this model is causal"):
            models.load(place, attention=models.VideoAttention())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--steps", 5), "leave out --steps and --guidance"),
        (("--guidance", 3), "leave out --steps and --guidance"),
        (("--tile-vae",), "leave out --tile-vae"),
        (("--window-frames", 4, "--sink-frames", 2), "must hold the sink and a block"),
    ],
)
def test_flags_that_a_causal_model_cannot_honour_are_refused(twinops, published, flags, message, tmp_path):
    assert message in twinops("generate", "--model", published, *SIZE, *flags).err
    assert not list(tmp_path.iterdir())


def test_a_window_is_refused_for_a_model_that_is_not_causal(twinops, published, tmp_path):
    edit(shutil.copytree(published, tmp_path / "plain") / "model_index.json", _class_name="WanPipeline")
    assert "are for a causal model" in twinops("generate", "--model", "plain", *SIZE, "--sink-frames", 1).err


@pytest.mark.parametrize(("kind", "message"), [("t2v", "has two experts"), ("ti2v", "leave out the image")])
def test_causal_pipelines_that_are_run_in_another_way_are_refused(twinops, kind, message, tmp_path):
    wan22_pipeline(kind).save_pretrained(tmp_path / "pipeline")
    edit(tmp_path / "pipeline/model_index.json", _class_name="WanCausalDMDPipeline")
    image = ["--image", write_clips(tmp_path, 1) / "0.mp4"] * (kind == "ti2v")
    words = "--prompt", "red", "--frames", 5, "--height", 32, "--width", 32
    assert message in twinops("generate", "--model", "pipeline", *words, *image).err


def test_an_export_stays_causal_and_diffusers_cannot_sample_it(twinops, published, tmp_path):
    keys = {"num_frames_per_block": 2, "local_attn_size": -1, "sink_size": 1}
    edit(shutil.copytree(published, tmp_path / "source") / "transformer/config.json", **keys)
    assert twinops("export", "--model", "source", "--out", "export", "--pipeline").status == 0
    alone = shutil.copytree(tmp_path / "export/transformer", tmp_path / "alone")
    assert models.load(alone).attention == models.VideoAttention(kind="causal", block_frames=2, sink_frames=1)
    for pipeline in (diffusers.DiffusionPipeline, diffusers.WanPipeline):
        with pytest.raises((AttributeError, ValueError), match="Causal"):
            pipeline.from_pretrained(tmp_path / "export")
    assert twinops("generate", "--model", "export", *SIZE, "--out", "clip.mp4").status == 0
    with av.open(tmp_path / "clip.mp4") as file:
        assert [(frame.height, frame.width) for frame in file.decode(video=0)] == [(16, 16)] * 21


def test_a_stream_that_goes_bad_leaves_the_earlier_file(tmp_path):
    clip, path = Clip("wan-self-forcing-tiny", sampling=SAMPLING), tmp_path / "clip.mp4"
    path.write_bytes(b"earlier")

    def spoiled():
        for block in stream(clip):
            clip.model.proj_out.bias.data.fill_(torch.nan)
            yield block

    with pytest.raises(RunError, match="is not finite"):
        write_mp4(path, decode_blocks(clip.arguments[0], spoiled()), 8.0)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"earlier"


@pytest.mark.slow
def test_the_benchmark_streams_past_the_window(capsys):
    benchmark.main("wan-self-forcing-tiny", 53, 4, ["ops=reference", "device=cpu"])
    assert "a block of 8 frames" in (out := capsys.readouterr().out) and "at frame 37" in out


@pytest.mark.slow
def test_a_causal_models_lora_is_never_run_with_full_attention(twinops, published):
    wan_pipeline().save_pretrained("plain")
    quick = "--lora-rank", 2, "--steps", 1, "--ops", "reference", *SIZE[:6], "--validate-every", 0
    assert twinops("train", "wan-ode-tiny", "--model", "plain", *quick, "--out", "run").status == 0
    assert "is for a causal model" in twinops("export", "--model", "run", "--adapter", "--out", "own.safetensors").out
    for lora in ("run", "run/checkpoints/step-00000001/lora.safetensors", "own.safetensors"):
        for command in (("generate", *SIZE), ("train", "wan-1.3b-lora", "--out", "more")):
            assert "is a causal model's LoRA" in twinops(*command, "--model", "plain", "--lora", lora).err
    assert twinops("generate", "--model", published, *SIZE, "--lora", "own.safetensors").status == 0
