import copy
from dataclasses import replace

import diffusers
import pytest
import torch

from tests.train.video.helpers import assert_near, assert_same_model, metrics, settings, write_clips
from tests.train.video.pipelines import hunyuan_vae, wan_pipeline
from twinops import models
from twinops.models.video import vae as vaes
from twinops.ops import Ops
from twinops.parity import Gate, ParityFailure
from twinops.train import Trainer, VaeRecipe, resolve

pytestmark = pytest.mark.usefixtures("uncompiled")


@pytest.fixture(scope="module", params=[False, True], ids=["hunyuan", "hunyuan15"])
def saved(request, tmp_path_factory):
    vae = hunyuan_vae(request.param)
    vae.save_pretrained(folder := tmp_path_factory.mktemp("vae"))
    return vae, folder


def clips(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 2 - 1


def test_a_batch_of_two_matches_diffusers_sample_by_sample_with_no_mask(saved, monkeypatch):
    theirs, ours, x = copy.deepcopy(saved[0]), models.load(saved[1], Ops.parse("fast")), clips(2, 3, 9, 16, 24)
    wanted = torch.cat([theirs(one).sample for one in x.split(1)])
    monkeypatch.delattr("torch.nn.functional.scaled_dot_product_attention")
    monkeypatch.delattr("diffusers.models.autoencoders.autoencoder_kl_hunyuan_video.prepare_causal_attention_mask")
    assert_same_model(ours, ours(x).sample, theirs, wanted)


def test_attention_goes_through_the_gate(saved):
    gate = Gate("fast", "cpu")
    vae = models.load(saved[1], gate.ops)
    with pytest.raises(ParityFailure, match=r"frame_causal_attention.* has no certificate"):
        vae.encode(clips(1, 3, 5, 16, 16))
    with gate.admitting():
        vae.encode(clips(1, 3, 5, 16, 16))
    assert gate.certified_ops == ["frame_causal_attention"]


@pytest.mark.parametrize("elements", [1, 2 * 8 * 16 * 16, 3 * 8 * 16 * 16])
@torch.no_grad()
def test_the_paths_for_large_clips_change_nothing(saved, elements, monkeypatch):
    monkeypatch.setattr(vaes, "_CHUNK_ELEMENTS", elements)
    monkeypatch.setattr(vaes, "_LARGE_GROUP", 1)
    x = clips(2, 3, 13, 16, 16)
    assert_near(models.load(saved[1])(x).sample, torch.cat([saved[0](one).sample for one in x.split(1)]))


@pytest.mark.parametrize("ramp, bound", [(0.0, 0.1), (0.8, 0.2)], ids=["noise", "dark-to-bright"])
@torch.no_grad()
def test_tiled_encoding_stays_close_to_untiled(saved, ramp, bound):
    """With each tile's own group statistics, HunyuanVideo's second case would be 87% off."""
    vae = models.load(saved[1])
    x = (1 - ramp) * clips(1, 3, 5, 64, 640) + ramp * torch.linspace(-1, 1, 640)
    whole = vae.encode(x).latent_dist.mode()
    vae.enable_tiling()
    tiled = vae.encode(x).latent_dist.mode()
    assert not torch.equal(tiled, whole)
    assert_near(tiled, whole, bound=bound)
    vae.disable_tiling()
    assert torch.equal(vae.encode(x).latent_dist.mode(), whole)


def test_wans_vae_keeps_its_attention_within_each_frame(tmp_path):
    theirs = wan_pipeline().vae
    theirs.save_pretrained(tmp_path)
    ours = models.load(tmp_path, Ops(frame_causal_attention=None))
    assert torch.equal(ours(clips(1, 3, 5, 16, 16)).sample, theirs(clips(1, 3, 5, 16, 16)).sample)


def test_the_loss_is_reconstruction_plus_divergence(tmp_path):
    config = replace(resolve("vae-tiny"), kl_weight=0.5, ops="reference")
    recipe = VaeRecipe(config)
    tensors = Trainer(config, recipe).batches(1)[0].tensors
    posterior = recipe.model.encode(tensors["pixels"]).latent_dist
    again = recipe.model.decode(posterior.mean + posterior.std * tensors["noise"]).sample
    divergence = torch.distributions.kl_divergence(
        *(torch.distributions.Normal(*x) for x in ((posterior.mean, posterior.std), (0, 1)))
    )
    wanted = ((again - tensors["pixels"]).abs().sum() + 0.5 * divergence.sum()) / tensors["pixels"][0].numel()
    assert_near(recipe.loss("model", tensors), wanted)


def test_fine_tuning_on_clips_without_captions_resumes_and_exports(saved, twinops, tmp_path):
    write_clips(tmp_path / "raw", 3, captions=False)
    flags = [
        "--model",
        saved[1],
        "--set",
        "optimizer.lr=3e-4",
        "--height",
        16,
        "--width",
        16,
        *settings("data.validation_share=0.4", "logging.tensorboard=false"),
    ]
    assert twinops("prepare", "vae-tiny", *flags, "--data", "raw", "--out", "data").status == 0
    result = twinops("train", "vae-tiny", *flags, "--data", "data", "--out", "run", "--steps", 3)
    assert result.status == 0 and "the gradient is" not in result.out, result.out + result.err
    assert "frame_causal_attention" in (tmp_path / "run" / "certificate.json").read_text().partition('"calls"')[2]
    assert twinops("train", "--out", "run", "--resume", "--steps", 8).status == 0
    rows = metrics(tmp_path / "run")
    assert rows[-1]["validation_loss"] < rows[2]["validation_loss"]
    assert twinops("export", "--model", "run", "--out", "tuned").status == 0
    tuned = getattr(diffusers, type(saved[0]).__name__).from_pretrained(tmp_path / "tuned")
    assert not torch.equal(*(one.encoder.mid_block.attentions[0].to_q.weight for one in (tuned, saved[0])))
    assert "this is a VAE" in twinops("generate", "--model", "run", "--prompt", "a").err
