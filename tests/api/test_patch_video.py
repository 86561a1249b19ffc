import copy

import diffusers
import peft
import pytest
import torch

import twinops
from tests.api.language_models import assert_same_gradients, shaken
from twinops import models
from twinops.ops import Ops

pytestmark = pytest.mark.usefixtures("uncompiled")
WAN = {"num_attention_heads": 2, "attention_head_dim": 12, "in_channels": 4, "out_channels": 4, "text_dim": 8}
WAN |= {"freq_dim": 8, "ffn_dim": 16, "num_layers": 2}


def run_wan(model):
    """Two grids before one backward pass, so that a recomputed block must find its own."""
    draw = torch.Generator().manual_seed(0)
    text, time, outputs = torch.randn(2, 5, 8, generator=draw), torch.tensor([3.0, 700.0]), []
    for size in ((3, 6, 10), (5, 6, 6)):
        out = model(torch.randn(2, 4, *size, generator=draw), time, text)
        outputs.append(getattr(out, "sample", out).flatten(1))
    return torch.cat(outputs, 1)


@pytest.mark.parametrize(("ops", "sparsity"), [("fast", None), ("reference", 0.0)])
def test_wan_matches_itself(ops, sparsity):
    torch.manual_seed(0)
    own = shaken(diffusers.WanTransformer3DModel(**WAN))
    done = twinops.patch(patched := copy.deepcopy(own), ops=ops, sparsity=sparsity, tile=(2, 2, 2))
    assert done.replaced["rotary"] == ["blocks.0.attn1", "blocks.1.attn1"] and len(done.replaced["rms_norm"]) == 8
    assert list(patched.state_dict()) == list(own.state_dict())
    patched.enable_gradient_checkpointing()
    assert_same_gradients(patched, own, run_wan)
    done.undo()
    assert run_wan(patched).equal(run_wan(own))


def test_sparse_wan_matches_our_own_model():
    torch.manual_seed(0)
    patched = shaken(diffusers.WanTransformer3DModel(**WAN))
    dense = run_wan(patched)
    attention = models.VideoAttention(kind="vsa", sparsity=0.5, tile=(2, 2, 2))
    ours = models.WanTransformer(models.WanConfig(**WAN), Ops(), attention)
    ours.load_state_dict(patched.state_dict(), strict=False)
    for block in ours.blocks:
        block.to_gate_compress.requires_grad_(False)
    twinops.patch(patched, sparsity=0.5, tile=(2, 2, 2), ops="reference")
    patched.enable_gradient_checkpointing()
    assert_same_gradients(patched, ours, run_wan)
    assert not torch.allclose(run_wan(patched), dense, atol=1e-3)


@pytest.mark.parametrize("name", ["AutoencoderKLHunyuanVideo", "AutoencoderKLHunyuanVideo15"])
def test_a_vae_matches_itself_under_lora(name):
    torch.manual_seed(0)
    sizes = {"latent_channels": 4, "layers_per_block": 1, "spatial_compression_ratio": 8}
    sizes |= {"block_out_channels": (8, 8, 8, 8)} | ({} if name.endswith("15") else {"norm_num_groups": 2})
    own = getattr(diffusers, name)(**sizes)
    shaken(peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["to_q", "to_v"]), own)).requires_grad_()
    done = twinops.patch(patched := copy.deepcopy(own))
    assert done.replaced == {
        "frame_causal_attention": [f"{half}.mid_block.attentions.0" for half in ("encoder", "decoder")]
    }
    patched.enable_gradient_checkpointing()
    clip = torch.randn(1, 3, 9, 16, 16)
    assert_same_gradients(patched, own, lambda vae: vae.decode(vae.encode(clip).latent_dist.mode()).sample)
