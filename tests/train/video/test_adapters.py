"""LoRA files, out and in, against diffusers' loader."""

import json
from pathlib import Path

import diffusers
import peft
import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from tests.train.video.helpers import assert_near, settings
from tests.train.video.lora_files import (
    QUICK,
    STYLES,
    block_layers,
    in_style,
    original,
    output,
    random_factors,
)
from tests.train.video.pipelines import WAN, WAN_I2V, hunyuan_pipeline, wan22_pipeline, wan_pipeline, wan_transformer
from twinops.errors import UsageError
from twinops.models import VideoAttention, WanConfig
from twinops.models.video.single_file import original_layers
from twinops.train.video.adapters import (
    FORMATS,
    LoraAdapter,
    adapters_for,
    merge,
    open_adapters,
    parse_scaled,
    write_adapter,
)
from twinops.train.video.stored import StoredModel

CONFIG, DENSE = WanConfig.from_dict(WAN), VideoAttention()
STORED = Path(__file__).parents[2] / "stored"
TRAIN = [*QUICK, "--steps", 2, "--lr", 0.02, "--lora-rank", 4, *settings("lora.alpha=6")]


def merged(model, *paths, config=CONFIG):
    weights = model.state_dict()
    adapters = [one for path in paths for one in open_adapters(str(path), config, DENSE)]
    merge(weights, adapters, dict.fromkeys(weights, torch.float32))
    return weights


def with_weights(weights):
    (model := wan_transformer()).load_state_dict(weights)
    return model


def loaded_by_diffusers(pipeline, path, **options):
    pipeline.load_lora_weights(str(Path(path).parent), weight_name=Path(path).name, **options)
    return pipeline


@pytest.mark.slow
@pytest.mark.parametrize("image", [False, True], ids=["t2v", "i2v"])
def test_diffusers_loads_each_format_to_the_merged_model(succeeds, image):
    wan_pipeline(image).save_pretrained("base")
    preset = "wan-i2v-14b-lora" if image else "wan-14b-lora"
    succeeds("train", preset, "--model", "base", *TRAIN, *settings("ema.decay=0.5"), "--out", "run")
    for weights, names in [*(("plain", names) for names in FORMATS), ("ema", "comfyui")]:
        if not Path(weights).exists():
            succeeds("export", "--model", "run", "--weights", weights, "--out", weights)
        wanted = output(diffusers.WanTransformer3DModel.from_pretrained(weights))
        file = f"{weights}-{names}.safetensors"
        said = succeeds("export", "--model", "run", "--weights", weights, "--adapter", "--format", names, "--out", file)
        assert "warning" not in said and "kohya's" not in said
        pipeline = wan_pipeline(image)
        assert not torch.allclose(output(pipeline.transformer), wanted, atol=0.01)
        assert_near(output(loaded_by_diffusers(pipeline, file).transformer), wanted, bound=1e-5)
    # A run, and the files in its checkpoint, whose alpha is in the config beside them.
    model, config = wan_pipeline(image).transformer, WanConfig.from_dict(WAN_I2V if image else WAN)
    (checkpoint,) = Path("run/checkpoints").iterdir()
    for place, weights in (
        ("run", "plain"),
        (checkpoint / "lora.safetensors", "plain"),
        (checkpoint / "ema.safetensors", "ema"),
    ):
        wanted = load_file(f"{weights}/diffusion_pytorch_model.safetensors")
        torch.testing.assert_close(dict(merged(model, place, config=config)), wanted)


@pytest.mark.slow
def test_each_expert_gets_its_file(succeeds):
    (pipeline := wan22_pipeline("t2v")).save_pretrained("base")
    succeeds("train", "wan22-a14b-lora", "--model", "base", *TRAIN, "--steps", 6, "--out", "run")
    succeeds("export", "--model", "run", "--out", "whole")
    assert "load_into_transformer_2" in succeeds("export", "--model", "run", "--adapter", "--out", "a.safetensors")
    for name, file in ("transformer", "a_high_noise.safetensors"), ("transformer_2", "a_low_noise.safetensors"):
        wanted = output(diffusers.WanTransformer3DModel.from_pretrained(f"whole/{name}"))
        assert not torch.allclose(output(getattr(pipeline, name)), wanted, atol=0.01)
        loaded_by_diffusers(pipeline, file, load_into_transformer_2=name.endswith("2"))
        assert_near(output(getattr(pipeline, name)), wanted, bound=1e-5)


@pytest.mark.slow
def test_diffusers_loads_a_hunyuan_adapter(succeeds, twinops):
    (pipeline := hunyuan_pipeline()).save_pretrained("base")
    succeeds("train", "hunyuan", "--model", "base", *TRAIN, "--attention", "dense", "--out", "run")
    succeeds("export", "--model", "run", "--out", "whole")
    succeeds("export", "--model", "run", "--adapter", "--out", "folder")
    loaded_by_diffusers(pipeline, "folder/pytorch_lora_weights.safetensors").fuse_lora()
    pipeline.unload_lora_weights()
    torch.testing.assert_close(
        dict(pipeline.transformer.state_dict()), load_file("whole/diffusion_pytorch_model.safetensors")
    )
    assert "is for Wan" in twinops("export", "--model", "run", "--adapter", "--format", "kohya", "--out", "k").err


def test_export_warns_of_what_other_tools_lack_and_overwrites_nothing(succeeds, twinops):
    succeeds("train", "wan-tiny", *TRAIN, "--out", "run")
    words = "export", "--model", "run", "--adapter", "--format", "kohya", "--dtype", "bf16", "--out", "a.safetensors"
    said = " ".join(succeeds(*words).split())
    assert all(
        part in said for part in ("trained with vsa", "3 gates are left out", "which is random", "kohya's names")
    )
    assert {x.dtype for x in load_file("a.safetensors").values() if x.ndim} == {torch.bfloat16}
    assert "never overwritten" in twinops(*words).err
    for flags, error in [
        (["--format", "kohya"], "--format is for --adapter"),
        (["--adapter", "--pipeline"], "--pipeline is for a whole model"),
        (["--adapter", "--format", "comfy"], "comfyui"),
        (["--adapter", "--weights", "ema"], "no EMA"),
    ]:
        assert error in twinops("export", "--model", "run", "--out", "b", *flags).err
    succeeds("export", "--model", "run", "--out", "whole")
    assert "no LoRA" in twinops("export", "--model", "whole", "--adapter", "--out", "b").err
    assert not Path("b").exists()


def test_every_layer_has_its_original_name():
    layers = {name.removesuffix(".weight").removesuffix(".bias") for name in wan_transformer(WAN_I2V).state_dict()}
    assert original_layers(WanConfig.from_dict(WAN_I2V)) == {layer: original(layer) for layer in layers}


@pytest.mark.parametrize(
    "style, alpha", [("diffusers", None), ("diffusion-pipe", None), ("comfyui", 1.5), ("kohya", 1)]
)
def test_a_file_means_what_it_does_to_diffusers(tmp_path, style, alpha):
    pipeline, path = wan_pipeline(), tmp_path / "a.safetensors"
    save_file(in_style(random_factors(pipeline.transformer), style, alpha), path)
    ours = with_weights(merged(pipeline.transformer, path))
    assert_near(output(ours), output(loaded_by_diffusers(pipeline, path).transformer), bound=1e-5)


@pytest.mark.parametrize("rslora", [False, True])
def test_pefts_alpha_is_read_from_the_header_or_from_beside_the_file(tmp_path, rslora):
    options = {"alpha_pattern": {"attn2.to_q": 11}, "rank_pattern": {"to_v": 2}, "use_rslora": rslora}
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=["to_q", "to_v"], init_lora_weights=False, **options)
    wrapped = peft.get_peft_model(wan_transformer(), config)
    wrapped.save_pretrained(tmp_path)
    tensors = peft.get_peft_model_state_dict(wrapped.base_model.model)
    diffusers.WanPipeline.save_lora_weights(tmp_path, tensors, transformer_lora_adapter_metadata=config.to_dict())
    for name in ("adapter_model", "pytorch_lora_weights"):
        ours = with_weights(merged(wan_transformer(), tmp_path / f"{name}.safetensors"))
        assert_near(output(ours), output(wrapped.base_model.model), bound=1e-5)


@hypothesis_settings(max_examples=12, deadline=None, derandomize=True)
@given(data=st.data(), style=st.sampled_from(list(STYLES)), alpha=st.none() | st.floats(0.5, 8, width=32))
def test_any_layers_and_ranks_are_read_and_survive_each_format(tmp_path_factory, data, style, alpha):
    model, folder = wan_transformer(), tmp_path_factory.mktemp("lora")
    linear = [name for name, x in model.named_modules() if isinstance(x, torch.nn.Linear)]
    ranks = data.draw(st.dictionaries(st.sampled_from(linear), st.integers(1, 5), min_size=1))
    factors, wanted = random_factors(model, list(ranks), ranks.get), model.state_dict()
    for layer, (up, down) in factors.items():
        wanted[f"{layer}.weight"] = wanted[f"{layer}.weight"] + (alpha or len(down)) / len(down) * up @ down
    save_file(in_style(factors, style, alpha), path := folder / "a.safetensors")
    torch.testing.assert_close(merged(model, path), wanted)
    (adapter,) = open_adapters(str(path), CONFIG, DENSE)
    write_adapter(adapter, CONFIG, path, data.draw(st.sampled_from(FORMATS)), None)
    torch.testing.assert_close(merged(model, path), wanted)


def test_a_distilled_loras_differences_are_all_added(tmp_path):
    model, generator = wan_transformer(), torch.Generator().manual_seed(0)
    added = {name: torch.randn(x.shape, generator=generator) for name, x in model.state_dict().items()}
    ends = {".weight": ".diff", ".bias": ".diff_b", ".modulation": ".modulation.diff"}
    tensors = {
        "diffusion_model." + original(name).removesuffix(end) + new: x
        for name, x in added.items()
        for end, new in ends.items()
        if original(name).endswith(end)
    }
    up, down = torch.randn(32, 2, 1, 1, 1), torch.randn(2, 4, 1, 2, 2)
    save_file(tensors | in_style({"patch_embedding": (up, down)}, "comfyui"), tmp_path / "a.safetensors")
    added["patch_embedding.weight"] = added["patch_embedding.weight"] + torch.tensordot(up[:, :, 0, 0, 0], down, 1)
    weights = model.state_dict()
    ((adapter,),) = adapters_for([None], CONFIG, DENSE, [(str(tmp_path / "a.safetensors"), 0.5)])
    merge(weights, [adapter], dict.fromkeys(weights, torch.float32))
    torch.testing.assert_close(dict(weights), {name: x + added[name] / 2 for name, x in model.state_dict().items()})


Q = "diffusion_model.blocks.0.self_attn.q"


@pytest.mark.parametrize(
    "changes, header, error",
    [
        ({f"{Q}.dora_scale": torch.ones(32)}, {}, "no place for .*dora_scale"),
        ({"lora_te_layer.lora_up.weight": torch.ones(2, 2)}, {}, "no place for lora_te"),
        ({"diffusion_model.blocks.2.ffn.0.diff_b": torch.ones(48)}, {}, "no place for .*blocks.2"),
        ({"diffusion_model.blocks.0.cross_attn.k_img.diff_b": torch.ones(32)}, {}, "no place for .*k_img"),
        ({"diffusion_model.blocks.0.self_attn.norm_q.diff_b": torch.ones(32)}, {}, "no place in .*norm_q.bias"),
        ({"transformer.blocks.0.to_gate_compress.lora_A.weight": torch.ones(3, 32)}, {}, "--attention vsa"),
        ({f"{Q}.diff_b": torch.ones(1)}, {}, "no place in"),
        ({f"{Q}.lora_up.weight": None}, {}, "lacks one of its two factors"),
        ({f"{Q}.lora_up.weight": torch.ones(64, 3)}, {}, "another size"),
        ({f"{Q}.lora_up.weight": torch.ones(32)}, {}, "another size"),
        ({f"{Q}.lora_B.weight": torch.ones(32, 3)}, {}, "twice"),
        ({f"{Q}.lora_up.weight": torch.full((32, 3), torch.nan)}, {}, "finite"),
        ({f"{Q}.alpha": torch.ones(2)}, {}, "not one number"),
        ({}, {"lora_adapter_metadata": "{"}, "damaged"),
        ({}, {"lora_adapter_metadata": json.dumps({"transformer.lora_alpha": "x"})}, "damaged"),
        ({}, {"twinops.adapter": json.dumps({"format": 2})}, "upgrade"),
    ],
)
def test_a_tensor_without_a_place_is_an_error(tmp_path, changes, header, error):
    tensors = in_style(random_factors(wan_transformer()), "comfyui") | changes
    save_file({name: x for name, x in tensors.items() if x is not None}, path := tmp_path / "a.safetensors", header)
    with pytest.raises(UsageError, match=f"a.safetensors: .*{error}"):
        open_adapters(str(path), CONFIG, DENSE)


@pytest.mark.parametrize("name, error", [("a.safetensors", "truncated"), ("a.pt", "pickle")])
def test_what_is_no_lora_file_is_refused(tmp_path, name, error):
    (tmp_path / name).write_bytes(b"not tensors")
    with pytest.raises(UsageError, match=error):
        open_adapters(str(tmp_path / name), CONFIG, DENSE)


def test_a_scale_follows_the_last_colon(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("at 12:30").mkdir()
    texts = "a.safetensors", "a.safetensors:-0.5", "at 12:30", "at 12:30:2"
    assert list(map(parse_scaled, texts)) == [(texts[0], 1), (texts[0], -0.5), (texts[2], 1), (texts[2], 2)]
    for text in ("a:0,8", "a:nan", "a:", ":1"):
        with pytest.raises(UsageError, match="FILE:SCALE"):
            parse_scaled(text)


def test_an_adapter_goes_to_its_expert(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = wan_transformer()
    for expert in ("high", "low", None):
        adapter = LoraAdapter("", random_factors(model, block_layers(model)[:1]), expert=expert)
        write_adapter(adapter, CONFIG, Path(f"{expert}.safetensors"), "comfyui", None)

    def placed(experts, *names):
        found = adapters_for(experts, CONFIG, DENSE, *([(f"{x}.safetensors", 1.0) for x in some] for some in names))
        return [[one.expert for one in some] for some in found]

    assert placed(["high", "low"], ["low", None, "high"], [None]) == [[None, "high"], ["low", None]]
    assert placed(["low"], [None, "low"]) == [[None, "low"]] and placed([None], ["low"]) == [["low"]]
    for arguments in (["high", "low"], [], ["high"]), (["low"], ["high"]), ([None], [], [None]):
        with pytest.raises(UsageError, match="-noise"):
            placed(*arguments)


def test_a_stored_adapter_still_opens():
    """v1/adapter.safetensors is the low-noise expert's of v2/experts, under kohya's names."""
    run = StoredModel.open(str(STORED / "v2" / "experts"), expert="low")
    (adapter,) = open_adapters(str(STORED / "v1" / "adapter.safetensors"), run.description.config, DENSE)
    assert adapter.expert == "low"
    torch.testing.assert_close(adapter.factors, {k: x for k, x in run.lora_factors().items() if "gate" not in k})
