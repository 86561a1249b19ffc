"""Wan in one file, under its original names."""

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.train.video.lora_files import in_style, output, random_factors, write_single_file
from tests.train.video.pipelines import I2V_A14B, T2V_A14B, TI2V_5B, wan_transformer
from twinops.errors import UsageError
from twinops.models import WanConfig
from twinops.train.video.stored import StoredModel

NARROW = {"num_attention_heads": 1, "ffn_dim": 48, "num_layers": 2, "text_dim": 16, "freq_dim": 16}
SMALL = T2V_A14B | NARROW | {"in_channels": 4, "out_channels": 4}
KINDS = {
    "t2v": T2V_A14B | NARROW | {"num_attention_heads": 2},
    "i2v": I2V_A14B | NARROW | {"image_dim": 8, "added_kv_proj_dim": 128},
    "i2v-a14b": I2V_A14B | NARROW,
    "ti2v": TI2V_5B | NARROW,
}


@pytest.mark.parametrize(
    "kind, prefix", list(zip(KINDS, ["", "model.diffusion_model.", "diffusion_model.", ""], strict=True))
)
def test_the_config_comes_from_the_shapes(tmp_path, kind, prefix):
    model = wan_transformer(KINDS[kind])
    stored = StoredModel.open(str(write_single_file(model, tmp_path / "wan.safetensors", prefix)))
    assert stored.description.config == WanConfig.from_dict(KINDS[kind] | {"expand_timesteps": kind == "ti2v"})
    torch.testing.assert_close(stored.weights(), dict(model.state_dict()), rtol=0, atol=0)


def test_an_export_is_what_diffusers_reads_from_the_file(twinops):
    write_single_file(wan_transformer(SMALL), "wan.safetensors")
    assert twinops("export", "--model", "wan.safetensors", "--out", "folder").status == 0
    theirs = diffusers.WanTransformer3DModel.from_single_file("wan.safetensors", config="folder", local_files_only=True)
    assert torch.equal(output(diffusers.WanTransformer3DModel.from_pretrained("folder")), output(theirs))


@pytest.mark.parametrize("ending", [None, "scale_weight", "weight_scale"])
def test_fp8_weights_are_read_with_their_scales(tmp_path, ending):
    model = wan_transformer(SMALL)
    tensors = load_file(path := write_single_file(model, tmp_path / "wan.safetensors"))
    for name, x in list(tensors.items()):
        if x.ndim == 2:
            scale = x.abs().max() / 448 if ending else 1
            tensors[name] = (x / scale).to(torch.float8_e4m3fn)
            tensors |= {name.removesuffix("weight") + ending: scale} if ending else {}
    tensors |= {"scaled_fp8": torch.zeros(2).to(torch.float8_e4m3fn)} if ending else {}
    save_file(tensors, path := path.with_stem("fp8"))
    weights = {name: x.float() for name, x in StoredModel.open(str(path)).each_weight()}
    torch.testing.assert_close(weights, dict(model.state_dict()), rtol=0.07, atol=1e-3)


@pytest.mark.parametrize(
    "changes, error",
    [
        ({"vae.conv.weight": torch.ones(1)}, "hold vae.conv.weight"),
        ({"vace_blocks.0.before_proj.bias": torch.ones(1)}, "VACE"),
        ({"blocks.0.to_gate_compress.bias": torch.ones(128)}, "no place"),
        ({"blocks.1.ffn.2.bias": None}, "lack blocks.1.ffn.net.2.bias"),
        ({"patch_embedding.weight": None}, "not a whole Wan"),
        ({"head.modulation": None}, "not a whole Wan"),
        ({"blocks.0.ffn.0.scale_weight": torch.ones(48, 1)}, "quantisation"),
        ({"blocks.0.ffn.0.weight": torch.ones(48, 128, dtype=torch.int8)}, "quantised"),
        (in_style(random_factors(wan_transformer(SMALL)), "kohya"), "give it as --lora"),
    ],
)
def test_a_tensor_without_a_place_is_an_error(tmp_path, changes, error):
    tensors = load_file(write_single_file(wan_transformer(SMALL), tmp_path / "wan.safetensors")) | changes
    save_file({name: x for name, x in tensors.items() if x is not None}, path := tmp_path / "changed.safetensors")
    with pytest.raises(UsageError, match=error):
        StoredModel.open(str(path))
