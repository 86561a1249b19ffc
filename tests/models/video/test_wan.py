import json
from types import MethodType

import diffusers
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from tests.train.video.helpers import assert_near, assert_same_model
from tests.train.video.pipelines import WAN, WAN_I2V, perturbed, wan_transformer
from twinops import fast, models, reference
from twinops.errors import UsageError
from twinops.models import VideoAttention
from twinops.models.groups import Group
from twinops.models.video.attention import VideoLayout
from twinops.models.video.wan import _Frames
from twinops.ops import Ops
from twinops.train.step.recomputing import keeping_inputs

FILE = "diffusion_pytorch_model.safetensors"


def inputs_for(settings, grid=(3, 6, 10)):
    generator = torch.Generator().manual_seed(3)
    inputs = {
        "hidden_states": torch.randn(2, settings["in_channels"], *grid, generator=generator),
        "timestep": torch.tensor([522.0, 999.0]),
        "encoder_hidden_states": torch.randn(2, 512 if "image_dim" in settings else 7, 16, generator=generator),
    }
    if "image_dim" in settings:
        inputs["encoder_hidden_states_image"] = torch.randn(2, 5, 8, generator=generator)
    return inputs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    wan_transformer().save_pretrained(folder := tmp_path_factory.mktemp("wan"))
    return folder


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("ops", ["reference", "fast"])
@pytest.mark.parametrize(
    "settings",
    [
        WAN,
        WAN_I2V,
        WAN_I2V | {"added_kv_proj_dim": None},
        WAN | {"cross_attn_norm": False, "patch_size": (3, 1, 2), "attention_head_dim": 14, "out_channels": 3},
    ],
    ids=["t2v", "i2v", "joint-image", "odd"],
)
def test_outputs_and_gradients_match_diffusers(settings, ops, tmp_path):
    theirs = wan_transformer(settings)
    theirs.save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    ours, inputs = models.load(tmp_path, Ops.parse(ops)), inputs_for(settings)
    got, wanted = ours(**inputs), theirs(**inputs).sample
    assert_same_model(ours, got, theirs, wanted)


def test_one_samples_gate_scales_the_last_weight_so_that_layer_is_not_recomputed(folder):
    inputs, matmuls = {name: x[:1] for name, x in inputs_for(WAN).items()}, []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            matmuls[-1] += op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
            return op(*args, **kwargs or {})

    ours, theirs = models.load(folder), wan_transformer()
    assert_same_model(ours, ours(**inputs), theirs, theirs(**inputs).sample)
    for block in ours.blocks:
        block.forward = MethodType(keeping_inputs, block)
    for _ in range(2):
        loss = ours(**inputs).sum()
        matmuls.append(0)
        with Counting():
            loss.backward()
        ours.blocks[0].ffn.net[2].register_forward_hook(lambda *_: None)  # so it must be called as a module
    assert matmuls[1] == matmuls[0] + 1


@pytest.mark.parametrize(("least", "parts"), [(5, 5), (15, 3), (16, 1)])
def test_cross_attention_splits_long_samples_into_a_batch(least, parts, tmp_path, monkeypatch):
    monkeypatch.setattr("twinops.models.video.wan._LEAST_QUERIES", least)
    theirs, inputs, seen = wan_transformer(WAN_I2V), inputs_for(WAN_I2V), set()
    theirs.save_pretrained(tmp_path)

    def recording(q, k, v):
        seen.add((*q.shape[:2], k.shape[1]))
        return reference.dense_attention(q, k, v)

    ours = models.load(tmp_path, Ops(dense_attention=recording))
    assert_same_model(ours, ours(**inputs), theirs, theirs(**inputs).sample)
    assert seen == {(2, 45, 45), (2 * parts, 45 // parts, 512), (2 * parts, 45 // parts, 5)}


def test_timesteps_by_frame_are_diffusers_timesteps_by_token(folder):
    ours, theirs, inputs = models.load(folder), wan_transformer(), inputs_for(WAN)
    by_frame = torch.tensor([[0.0, 522.0, 522.0], [999.0, 31.0, 757.0]])
    by_token = by_frame.repeat_interleave(15, 1)
    got, wanted = ours(**inputs | {"timestep": by_frame}), theirs(**inputs | {"timestep": by_token}).sample
    assert_same_model(ours, got, theirs, wanted)
    with pytest.raises(UsageError, match=r"or \[B, 3\] with one for each frame, not \[2, 45\]"):
        ours(**inputs | {"timestep": by_token})


@given(st.integers(1, 5), st.integers(1, 7), st.integers(1, 9))
def test_any_shard_of_the_tokens_gets_its_own_frames_modulation(frames, frame, ranks):
    x, (scale, shift, gate) = torch.randn(2, frames * frame, 3).double(), torch.randn(3, 2, frames, 3).double()
    shards = []
    for group in (Group(size=ranks, rank=rank) for rank in range(ranks)):
        layout = VideoLayout(grid=(frames, 1, frame), cos=x, sin=x, sparsity=0, sequence=group)
        runs = _Frames(own := group.shard(x, 1), frames, layout)
        shards.append(torch.stack([runs.add(own, own, gate), *runs.norm(Ops(), 1e-6, own, scale, shift, own, gate)]))
    scale, shift, gate = (one.repeat_interleave(frame, 1) for one in (scale, shift, gate))
    wanted = x + gate * x, torch.nn.functional.layer_norm(x + gate * x, (3,), eps=1e-6) * scale + shift, x + gate * x
    added, normed, total = torch.cat(shards, 2)[:, :, : frames * frame]
    assert torch.equal(added, wanted[0]) and torch.equal(total, wanted[2])
    torch.testing.assert_close(normed, wanted[1])


@given(st.tuples(st.integers(1, 6), st.integers(1, 6), st.integers(1, 9)))
def test_sparse_attention_that_leaves_nothing_out_is_dense(folder, grid):
    inputs = inputs_for(WAN, (grid[0], 2 * grid[1], 2 * grid[2]))
    with torch.no_grad():
        dense = models.load(folder)(**inputs)
        for attention in (VideoAttention(kind="vsa"), VideoAttention(kind="sliding", window=(5, 5, 5))):
            assert_near(models.load(folder, attention=attention)(**inputs), dense)


def test_a_sparsity_and_a_window_take_effect(folder):
    inputs = inputs_for(WAN, (5, 16, 16))
    dense, vsa = models.load(folder)(**inputs), models.load(folder, attention=VideoAttention(kind="vsa", sparsity=0.7))
    sliding = models.load(folder, attention=VideoAttention(kind="sliding", window=[[1, 1, 1], [3, 3, 3]]))
    for sparse in (vsa(**inputs), sliding(**inputs)):
        assert (sparse - dense).norm() > 1e-3 * dense.norm()
    assert_near(vsa(**inputs, sparsity=0.0), dense)


def test_fastwans_gates_are_loaded_and_read_the_modulated_input(tmp_path):
    theirs = wan_transformer()
    theirs.save_pretrained(tmp_path)
    weights = load_file(tmp_path / FILE)
    for number in range(2):
        weights[f"blocks.{number}.to_gate_compress.weight"] = torch.randn(32, 32)
        weights[f"blocks.{number}.to_gate_compress.bias"] = torch.randn(32)
    save_file(weights | {"blocks.0.attn2.norm_added_q.weight": torch.ones(16)}, tmp_path / FILE)
    gates, modulated, inputs = [], [], inputs_for(WAN)

    def recording(q, k, v, gate, **settings):
        gates.append(gate)
        return reference.video_sparse_attention(q, k, v, gate, **settings)

    models.load(tmp_path, Ops(video_sparse_attention=recording))(**inputs)
    theirs.blocks[0].attn1.register_forward_pre_hook(lambda _, arguments: modulated.append(arguments[0]))
    theirs(**inputs)
    wanted = modulated[0] @ weights["blocks.0.to_gate_compress.weight"].T + weights["blocks.0.to_gate_compress.bias"]
    assert_near(gates[0].flatten(2), wanted)


def test_diffusers_opens_what_is_saved_and_twinops_finds_its_attention(folder, tmp_path):
    attention, inputs = VideoAttention(kind="vsa", sparsity=0.5), inputs_for(WAN)
    ours = perturbed(models.load(folder, attention=attention), seed=5)
    models.save(ours, tmp_path)
    again = models.load(tmp_path)
    assert again.attention == attention and torch.equal(again(**inputs), ours(**inputs))
    dense = models.load(tmp_path, attention=VideoAttention())
    assert_near(dense(**inputs), diffusers.WanTransformer3DModel.from_pretrained(tmp_path)(**inputs).sample)


def test_timesteps_and_tables_stay_in_fp32(folder, tmp_path):
    diffusers.WanTransformer3DModel.from_pretrained(folder, torch_dtype=torch.bfloat16).save_pretrained(tmp_path)
    seen = []

    def recording(x, cos, sin, **settings):
        seen.append((x.dtype, cos.dtype, sin.dtype))
        return reference.rotary(x, cos, sin, **settings)

    ops = Ops(rotary=recording)
    for model in (models.load(tmp_path, ops), models.load(folder, ops).bfloat16()):
        times = []
        model.condition_embedder.time_proj.register_forward_hook(lambda *call, times=times: times.append(call[2]))
        for autocast in (False, True):
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                assert model(**inputs_for(WAN) | {"timestep": torch.tensor([522.0, 520.0])}).dtype == torch.bfloat16
        assert times[0].dtype == torch.float32 and torch.equal(*times) and not torch.equal(*times[0])
    assert set(seen) == {(torch.bfloat16, torch.float32, torch.float32)}


def test_a_hub_name_is_read_from_the_hubs_cache(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--wan", "0" * 40
    wan_transformer().save_pretrained(repository / "snapshots" / commit / "transformer")
    (repository / "snapshots" / commit / "model_index.json").write_text("{}")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert models.load("someone/wan").config.ffn_dim == 48
    with pytest.raises(UsageError, match="someone/other does not exist here, and could not be fetched"):
        models.load("someone/other")


@pytest.mark.parametrize(
    "change, message",
    [
        ({"_class_name": "FluxTransformer2DModel"}, "'FluxTransformer2DModel' is not supported"),
        ({"num_layers": 3}, "the weights lack blocks.2"),
        ({"ffn_dim": 64}, r"config.json calls for \[64"),
        ({"ffn_din": 64}, "did you mean ffn_dim"),
        ({"patch_size": 2}, "patch_size must be three"),
        ({"pos_embed_seq_len": 514}, "first-and-last-frame"),
        ({"_twinops": {"format": 3, "attention": {}}}, "format 3 is unknown"),
    ],
)
def test_a_bad_folder_is_refused_by_name(change, message, tmp_path):
    wan_transformer().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | change))
    with pytest.raises(UsageError, match=message):
        models.load(tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("padded", [False, True])
def test_dense_attention_is_right_under_upstream_gradients_of_two_layouts(padded):
    """torch 2.11's cuDNN attention gives a wrong dq on the second of these."""
    torch.manual_seed(0)
    q, k, v, upstream = torch.randn(4, 2, 1003, 4, 128, device="cuda", dtype=torch.bfloat16)
    mask = (torch.arange(1003) < torch.tensor([[700], [901]])).cuda()[:, None, None] if padded else None
    fp64, bf16 = (
        [x.double().requires_grad_() for x in (q, k, v)],
        [x.requires_grad_() for x in (q.clone(), k.clone(), v.clone())],
    )
    truth = torch.autograd.grad(reference.dense_attention(*fp64, mask), fp64, upstream.double())
    for layout in (upstream, upstream.transpose(1, 2).contiguous().transpose(1, 2)):
        found = torch.autograd.grad(fast.dense_attention(*bf16, mask), bf16, layout)
        for got, wanted in zip(found, truth, strict=True):
            assert_near(got.double(), wanted, bound=0.01)
