"""The fast way to sample gives the plain way's clip: one batch for guidance, cached text, and compiled blocks."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from tests.train.video.helpers import assert_near
from twinops.models.video.folders import build
from twinops.parity import Gate, ParityFailure
from twinops.train.video.encoders import EncoderOptions
from twinops.train.video.families import family_of
from twinops.train.video.presets import PRESETS
from twinops.train.video.sampling import Request, Sampler, Sampling, sample_latent

CPU = torch.device("cpu")
SAMPLING = Sampling(frames=5, height=32, width=32, timesteps=(1000.0, 757.0, 522.0), guidance=3.0)


class Clip:
    def __init__(self, preset, ops="reference", compile=False, sampling=SAMPLING, device=CPU, **attention):
        config, self.said, self.gate = PRESETS[preset], [], Gate(ops, device)
        family = family_of(config.model)
        self.sampler = Sampler(self.gate, device, compile, self.said.append)
        torch.manual_seed(0)
        self.model = build(config.model, self.sampler.ops, replace(config.attention, **attention)).to(device)
        self.sampler.attach(self.model)
        self.encoders = encoders = family.encoders("tiny", EncoderOptions(CPU, ops))
        frame = torch.randint(256, (32, 32, 3), dtype=torch.uint8)
        tensors = family.encode_image(config.model, encoders, frame, 5) | encoders.encode_text("a red circle")
        self.arguments = encoders, Request("", tensors, sampling), encoders.encode_text("blur"), 7

    def fast(self):
        return self.sampler(*self.arguments)

    def plain(self):
        with self.gate.admitting():
            return sample_latent(self.model, *self.arguments)


@pytest.mark.parametrize("guidance", [1.0, 3.0])
@pytest.mark.parametrize("preset", ["wan-tiny", "wan-i2v-tiny", "hunyuan-tiny", "hunyuan15-i2v-tiny"])
def test_guidance_in_one_batch_gives_the_same_clip(preset, guidance):
    clip = Clip(preset, sampling=replace(SAMPLING, guidance=guidance))
    plain, batches = clip.plain(), []
    clip.model.layers[0].register_forward_pre_hook(lambda block, args: batches.append(len(args[0])))
    assert_near(clip.fast(), plain, bound=1e-5)
    assert batches == [1 if guidance == 1 else 2] * 3


def test_keys_and_values_are_computed_once_for_each_clip():
    clip, calls = Clip("wan-i2v-tiny"), Counter()
    names = "to_q", "to_k", "to_v", "add_k_proj", "add_v_proj"
    for name in names:
        getattr(clip.model.blocks[1].attn2, name).register_forward_hook(lambda *_, name=name: calls.update([name]))
    clip.fast(), clip.fast()
    assert calls == dict.fromkeys(names, 2) | {"to_q": 6}


def test_without_memory_for_both_halves_they_run_in_turn_and_the_user_is_told():
    def run_out(block, args):
        if len(args[0]) > 1:
            raise torch.OutOfMemoryError

    clip = Clip("wan-tiny")
    clip.model.layers[1].register_forward_pre_hook(run_out)
    assert clip.fast().equal(clip.plain()) and clip.fast().equal(clip.plain())
    assert len(clip.said) == 1 and "out of memory" in clip.said[0]


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "graphs"), [("wan-tiny", 1), ("hunyuan-tiny", 2)])
def test_compiled_blocks_are_checked_once_and_give_the_same_clip(preset, graphs):
    clip = Clip(preset, "fast", compile=True)
    first = clip.fast()
    assert first.equal(clip.fast()) and len(clip.sampler.compile_check.entries) == graphs
    assert_near(first, clip.plain())


@pytest.mark.slow
def test_a_wrongly_compiled_block_is_refused(monkeypatch):
    clip = Clip("wan-tiny", "fast", compile=True)
    forward = (layer := type(clip.model.blocks[0].attn2)).forward
    monkeypatch.setattr(layer, "forward", lambda *args: forward(*args) * (1 + 0.01 * torch.compiler.is_compiling()))
    with pytest.raises(ParityFailure, match="made a wrong Block"):
        clip.fast()
