"""The block-causal Wan against diffusers' under a mask, and its cache and its VAE's decoder block by block."""

from functools import cache
from types import MethodType

import diffusers
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.fast.test_block_causal import rolling_mask
from tests.train.video.helpers import assert_near, assert_same_model
from tests.train.video.pipelines import HUNYUAN, WAN, perturbed, wan_transformer
from twinops import models
from twinops.errors import UsageError
from twinops.models import FrameCache, VideoAttention
from twinops.models.video.folders import assemble
from twinops.models.video.vae import StreamingDecoder
from twinops.ops import Ops
from twinops.parity import Gate
from twinops.train.step import recomputing

FRAME = 6  # tokens


@cache
def weights():
    return wan_transformer().state_dict()


def causal(block=2, window=5, sink=1, ops=None):
    attention = VideoAttention(kind="causal", block_frames=block, window_frames=window, sink_frames=sink)
    return assemble(models.WanConfig(**WAN), weights(), ops or Ops(), attention)


def masked(theirs, frames, attention):
    """Give diffusers' self-attention the mask of a rolling cache."""
    sizes = (FRAME * n for n in (attention.block_frames, attention.window_frames, attention.sink_frames))
    mask = rolling_mask(frames * FRAME, 0, *sizes)
    for block in theirs.blocks:
        block.attn1.register_forward_pre_hook(lambda _, given: (given[0], None, mask, given[3]))
    return theirs


def clip(frames):
    generator = torch.Generator().manual_seed(frames)
    x, text = (torch.randn(shape, generator=generator) for shape in ((2, 4, frames, 4, 6), (2, 7, 16)))
    return x, 1000 * torch.rand(2, frames, generator=generator), text


def rollout(model, x, times, text):
    """Return the velocity of each block from the cache. A call that is thrown away comes before each."""
    kept, block, velocities = FrameCache(), model.attention.block_frames, []
    for part, time in zip(x.split(block, 2), times.split(block, 1), strict=True):
        if velocities:
            kept.advance()
        model(-part, time, text, cache=kept)
        velocities.append(model(part, time, text, cache=kept))
    return torch.cat(velocities, 2)


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("ops", ["reference", "fast"])
@pytest.mark.parametrize("sizes", [(3, 21, 0), (2, 5, 1)], ids=["whole", "window-and-sink"])
def test_outputs_and_gradients_match_diffusers_under_a_mask(sizes, ops):
    ours, (x, times, text) = causal(*sizes, Ops.parse(ops)), clip(9)
    theirs = masked(wan_transformer(), 9, ours.attention)
    wanted = theirs(x, times.repeat_interleave(FRAME, 1), text).sample
    assert_same_model(ours, ours(x, times, text), theirs, wanted)
    assert (wan_transformer()(x, times.repeat_interleave(FRAME, 1), text).sample - wanted).norm() > 1e-3 * wanted.norm()


@settings(max_examples=20)
@given(st.integers(1, 12), st.integers(1, 4), st.integers(0, 5), st.integers(0, 5))
@example(frames=7, block=2, spare=0, sink=0)
@example(frames=12, block=2, spare=1, sink=3)
def test_a_rollout_from_the_cache_is_the_masked_pass(frames, block, spare, sink):
    model, inputs = causal(block, sink + block + spare, sink).double(), [x.double() for x in clip(frames)]
    with torch.no_grad():
        assert_near(rollout(model, *inputs), model(*inputs), bound=1e-12)


@pytest.mark.parametrize("forward", [recomputing.keeping_inputs, recomputing.keeping_attention])
def test_recomputed_blocks_give_the_gradients_of_kept_ones(forward):
    """The backward pass comes after the cache has dropped what the first blocks saw."""
    kept, recomputed = causal(), causal()
    for block in recomputed.layers:
        block.forward = MethodType(forward, block)
    for model in (kept, recomputed):
        rollout(model, *clip(11)).square().sum().backward()
    for one, other in zip(kept.parameters(), recomputed.parameters(), strict=True):
        assert one.grad.any() and torch.equal(one.grad, other.grad)


def test_no_gradient_crosses_blocks_through_the_cache():
    x, times, text = clip(4)
    rollout(causal(), x.requires_grad_(), times, text)[:, :, 2:].sum().backward()
    assert x.grad[:, :, 2:].all() and not x.grad[:, :, :2].any()


@torch.no_grad()
def test_the_cache_holds_the_window_but_for_a_block_and_no_more():
    model, kept, sizes = causal(2, 7, 1), FrameCache(), []
    for _ in range(8):
        model(*clip(2), cache=kept)
        kept.advance()
        layers = kept.read(model.attention, (2, 2, 3), 2)
        sizes.append(sum(x.untyped_storage().nbytes() for spans in layers for span in spans for x in span))
    frame = 2 * 2 * 2 * FRAME * 32 * 4  # layers, k and v, samples, tokens, width, bytes
    assert sizes == [frame * n for n in (2, 4, 5, 5, 5, 5, 5, 5)]


@torch.no_grad()
def test_a_cache_refuses_what_would_be_silently_wrong():
    model, kept, (x, times, text) = causal(), FrameCache(), clip(2)
    with pytest.raises(UsageError, match="advances after a call"):
        kept.advance()
    with pytest.raises(UsageError, match="at most 2 frames, not 3"):
        model(*clip(3), cache=kept)
    with pytest.raises(UsageError, match="for causal attention, not dense"):
        assemble(model.config, weights(), Ops(), VideoAttention())(x, times, text, cache=kept)
    model(*clip(1), cache=kept)
    with pytest.raises(UsageError, match="must be the last"):
        kept.advance()
    model(x, times, text, cache=kept)
    kept.advance()
    for other, latents in ((model, x.mT), (causal(sink=0), x)):
        with pytest.raises(UsageError, match="another size, or of other attention settings"):
            other(latents, times, text, cache=kept)


def test_settings_that_cannot_be_causal_are_refused():
    with pytest.raises(UsageError, match="window_frames must hold the sink and a block, 5, not 4"):
        VideoAttention(kind="causal", window_frames=4, sink_frames=2)
    with pytest.raises(UsageError, match="hunyuan has no causal attention"):
        models.HunyuanTransformer(models.HunyuanConfig(**HUNYUAN), Ops(), VideoAttention(kind="causal"))


WAN_22_VAE = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12, "decoder_base_dim": 8}


@pytest.mark.parametrize("more", [{}, WAN_22_VAE], ids=["2.1", "2.2"])
@torch.no_grad()
def test_decoding_in_parts_is_diffusers_decoding_of_the_whole(more):
    torch.manual_seed(0)
    vae, latent = perturbed(diffusers.AutoencoderKLWan(base_dim=4, z_dim=4, **more)), torch.randn(4, 6, 2, 3)
    wanted = vae.decode(latent[None]).sample[0]
    for lengths in ([3, 3], [1, 1, 4]):
        decoder = StreamingDecoder(vae, Ops(), torch.float32)
        assert_near(torch.cat([decoder(part) for part in latent.split(lengths, 1)], 1), wanted)
    assert_near(StreamingDecoder(vae, Ops(), torch.bfloat16)(latent).float(), wanted, bound=0.05)
    assert torch.equal(vae.decode(latent[None]).sample[0], wanted)  # it is left as it was


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@torch.no_grad()
def test_the_decoder_passes_the_gate_in_bf16(device, request):
    if device == "cpu":
        request.getfixturevalue("uncompiled")
    torch.manual_seed(0)
    vae = perturbed(diffusers.AutoencoderKLWan(base_dim=24, z_dim=16, dim_mult=[1] * 4, num_res_blocks=1)).to(device)
    gate, latent = Gate("fast", device), torch.randn(16, 3, 2, 3, device=device)
    with gate.admitting():
        pixels = StreamingDecoder(vae, gate.ops, torch.bfloat16)(latent)
    assert_near(pixels.float(), vae.decode(latent[None]).sample[0], bound=0.05)
    assert gate.certified_ops == ["rms_norm"]
