from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from twinops.models import GatedDeltaNet, generate
from twinops.models.language.mixers import TokenLayout
from twinops.train import resolve

IDS = torch.randint(50, (2, 20), generator=torch.Generator().manual_seed(0))
VARIANTS = [
    {},
    {"attn": None, "use_gate": False, "use_short_conv": False, "tie_word_embeddings": True},
    {"attn": {"layers": [0, 2], "num_heads": 2, "window_size": 4, "rotary_dim": 8}, "allow_neg_eigval": True},
]


def test_the_delta_rule_layer_matches_transformers(build):
    ours = build().blocks[0].attn
    sizes = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    sizes |= {"linear_key_head_dim": 8, "linear_value_head_dim": 12, "hidden_size": 32}
    theirs, state = qwen.Qwen3_5GatedDeltaNet(qwen.Qwen3_5TextConfig(**sizes), 0), ours.state_dict()
    names = {
        "in_proj_z": "g_proj",
        "in_proj_a": "a_proj",
        "in_proj_b": "b_proj",
        "norm": "o_norm",
        "out_proj": "o_proj",
    }
    theirs.load_state_dict(
        {f"{their}.weight": state[f"{our}.weight"] for their, our in names.items()}
        | {name: state[name] for name in ("A_log", "dt_bias")}
        | {"in_proj_qkv.weight": torch.cat([state[f"{x}_proj.weight"] for x in "qkv"])}
        | {"conv1d.weight": torch.cat([state[f"{x}_conv1d.weight"] for x in "qkv"])}
    )
    x = torch.randn(2, 70, 32)
    assert_close(ours(x, TokenLayout()), theirs(x), atol=1e-4, rtol=1e-4)


def test_a_model_of_softmax_layers_is_llama(build):
    ours = build(attn={"layers": [0, 1, 2], "num_heads": 4, "num_kv_heads": 2})
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
    theirs, state = (
        llama.LlamaForCausalLM(llama.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)),
        ours.state_dict(),
    )
    names = {".attn.": ".self_attn.", "attn_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
    for our, their in (names | {"embeddings": "embed_tokens"}).items():
        state = {name.replace(our, their): tensor for name, tensor in state.items()}
    theirs.load_state_dict(state)
    expected = theirs(IDS, labels=IDS)
    assert_close(ours(IDS), expected.logits, atol=1e-4, rtol=1e-4)
    assert_close(ours.loss(IDS[:, :-1], IDS[:, 1:]) / 38, expected.loss)


@pytest.mark.parametrize("changes", VARIANTS)
@given(cuts=st.sets(st.integers(0, 40), max_size=4))
def test_no_layer_sees_across_a_document_boundary(build, changes, cuts):
    model, offsets = build(**changes).double(), sorted(cuts | {0, 20, 40})
    alone = [model(IDS.view(1, -1)[:, start:end]) for start, end in pairwise(offsets)]
    packed = model(IDS, cu_seqlens=torch.tensor([*offsets, 40, 40], dtype=torch.int32))
    assert_close(packed.flatten(0, 1), torch.cat(alone, 1)[0])


@pytest.mark.parametrize("changes", VARIANTS)
def test_decoding_with_a_cache_equals_the_whole_sequence(build, changes):
    model = build(**changes).double()
    whole, cache = model(IDS), model.new_cache()
    for start, end in pairwise([0, 7, 8, 9, 15, 16, 20]):
        assert_close(model.next_logits(IDS[:, start:end], cache), whole[:, end - 1])


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("changes", VARIANTS)
def test_fast_ops_give_every_parameter_the_references_gradient(build, changes):
    gradients = []
    for ops in ("reference", "fast"):
        model = build(ops, **changes).double()
        model.loss(IDS, IDS.flip(1), cu_seqlens=torch.tensor([0, 5, 20, 40, 40])).backward()
        gradients.append({name: parameter.grad for name, parameter in model.named_parameters()})
    assert all(gradient.any() for gradient in gradients[0].values())
    assert_close(*gradients)


def test_gdn_370m_has_as_many_parameters_as_flas():
    with torch.device("meta"):
        model = GatedDeltaNet(resolve("gdn-370m").model)
    assert sum(parameter.numel() for parameter in model.parameters()) == 366_956_928


def test_generation(build):
    model, ids = build().double(), [1, 2, 3]
    for _ in range(6):
        ids.append(int(model(torch.tensor([ids]))[0, -1].argmax()))
    assert generate(model, ids[:3], max_new_tokens=6, temperature=0) == ids[3:]
    assert generate(model, ids[:3], max_new_tokens=6, top_k=1) == ids[3:]
    assert generate(model, ids[:3], max_new_tokens=6, temperature=0, eos_id=ids[3]) == []
    first, again, other = (generate(model, [1], max_new_tokens=9, seed=seed, vocab_size=20) for seed in (0, 0, 1))
    assert first == again != other and max(first + other) < 20
