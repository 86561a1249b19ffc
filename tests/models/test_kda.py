import json
import os
import subprocess
import sys
from importlib.metadata import packages_distributions
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.api.language_models import require_model_type
from tests.models.conftest import SMALL
from twinops import models
from twinops.errors import UsageError
from twinops.models.language.mixers import TokenLayout
from twinops.ops import Ops
from twinops.train import resolve

IDS = torch.randint(50, (2, 20), generator=torch.Generator().manual_seed(0))
BOUNDED = {"safe_gate": True, "lower_bound": -5, "allow_neg_eigval": True}
gates = pytest.mark.parametrize("changes", [{}, BOUNDED | {"use_short_conv": False}], ids=["plain", "bounded"])
# What fla 0.6.2's KDAConfig() saves.
FLA_CONFIG = json.loads("""
    {"allow_neg_eigval": false, "attn": null, "attn_mode": "chunk", "attnres_block_size": null, "bos_token_id": 1,
    "conv_size": 4, "eos_token_id": 2, "expand_v": 1.0, "fuse_cross_entropy": true, "fuse_norm": true,
    "fuse_swiglu": true, "head_dim": 128, "hidden_act": "swish", "hidden_ratio": 4, "hidden_size": 2048,
    "initializer_range": 0.02, "intermediate_size": null, "lower_bound": null, "max_position_embeddings": 2048,
    "model_type": "kda", "norm_eps": 1e-06, "num_heads": 16, "num_hidden_layers": 24, "num_v_heads": null,
    "pad_token_id": null, "safe_gate": false, "tie_word_embeddings": false, "transformers_version": "5.27.1",
    "use_cache": true, "use_l2warp": false, "use_short_conv": true, "vocab_size": 32000}
""")


def build(ops="reference", **changes):
    torch.manual_seed(0)
    model = models.KDA(models.KDAConfig.from_dict(SMALL | changes), Ops.parse(ops))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name or name.endswith("1.bias"):
                parameter.uniform_(0.5, 1.5)
    return model


def test_the_layer_matches_transformers():
    require_model_type("kimi_linear")
    from transformers.models.kimi_linear import modeling_kimi_linear as kimi

    ours = build(num_v_heads=2, expand_v=1).blocks[0].attn
    ours.g_proj[1].bias.data.zero_()  # Kimi Linear has none
    config = kimi.KimiLinearConfig(hidden_size=32, linear_num_heads=2, linear_head_dim=8, rms_norm_eps=1e-6)
    theirs, state = kimi.KimiLinearDeltaAttention(config, 0), ours.state_dict()
    names = {"forget_gate.f_a_proj": "f_proj.0", "forget_gate.f_b_proj": "f_proj.1"}
    names |= {"g_a_proj": "g_proj.0", "g_b_proj": "g_proj.1"}
    names |= {name: name for name in ("q_proj", "k_proj", "v_proj", "b_proj", "o_norm", "o_proj")}
    theirs.load_state_dict(
        {f"{their}.weight": state[f"{our}.weight"] for their, our in names.items()}
        | {"forget_gate.A_log": state["A_log"].view(1, 1, -1, 1), "forget_gate.dt_bias": state["dt_bias"]}
        | {"conv1d.weight": torch.cat([state[f"{x}_conv1d.weight"] for x in "qkv"])}
    )
    x = torch.randn(2, 70, 32)
    assert_close(ours(x, TokenLayout()), theirs(x), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("gate", ["plain", "bounded"])
def test_flas_model_loads_ours_and_computes_the_same(gate):
    if "fla" not in packages_distributions():
        pytest.skip("needs the peers extra")
    environment = os.environ | ({} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"})
    words = [sys.executable, "-m", "tests.models.fla_kda", gate]
    done = subprocess.run(words, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_flas_defaults_are_ours():
    assert models.KDAConfig.from_dict(FLA_CONFIG) == models.KDAConfig()
    assert models.KDAConfig().to_dict().keys() <= {*FLA_CONFIG, "architectures"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"safe_gate": True}, "safe_gate needs a lower_bound"),
        ({"safe_gate": True, "lower_bound": -6}, "safe_gate needs a lower_bound of at least -5"),
        ({"lower_bound": 0}, "lower_bound must be a number below 0"),
        ({"num_v_heads": 3}, "must be a multiple of num_heads"),
        ({"use_gate": False}, "use_gate"),
        ({"attnres_block_size": 2}, "not implemented"),
    ],
)
def test_a_wrong_setting_is_named(changes, message):
    with pytest.raises(UsageError, match=message):
        build(**changes)


def test_the_gates_parameters_start_as_in_fla():
    plain, safe = (build(num_v_heads=64, **changes).blocks[0].attn for changes in ({}, BOUNDED))
    rates, steps = plain.A_log.exp(), torch.nn.functional.softplus(plain.dt_bias)
    assert 1 <= rates.min() < 3 and 14 < rates.max() <= 16 and not safe.A_log.any()
    assert 0.00099 < steps.min() < 0.0012 and 0.09 < steps.max() < 0.1001


@gates
@settings(max_examples=5)
@given(cuts=st.sets(st.integers(0, 40), max_size=4))
def test_no_layer_sees_across_a_document_boundary(changes, cuts):
    model, offsets = build(**changes).double(), sorted(cuts | {0, 20, 40})
    alone = [model(IDS.view(1, -1)[:, start:end]) for start, end in pairwise(offsets)]
    packed = model(IDS, cu_seqlens=torch.tensor([*offsets, 40, 40], dtype=torch.int32))
    assert_close(packed.flatten(0, 1), torch.cat(alone, 1)[0])


@pytest.mark.usefixtures("uncompiled")
@gates
def test_fast_ops_give_every_parameter_the_references_gradient(changes):
    gradients = []
    for ops in ("reference", "fast"):
        model = build(ops, **changes).double()
        model.loss(IDS, IDS.flip(1), cu_seqlens=torch.tensor([0, 5, 20, 40, 40])).backward()
        gradients.append({name: parameter.grad for name, parameter in model.named_parameters()})
    assert all(gradient.any() for gradient in gradients[0].values())
    assert_close(*gradients)


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("ops", ["reference", "fast"])
@gates
def test_a_saved_model_generates_what_whole_rows_give(changes, ops, tmp_path):
    model, ids = build(**changes).double(), [1, 2, 3]
    for _ in range(6):
        ids.append(int(model(torch.tensor([ids]))[0, -1].argmax()))
    models.save(model, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == ["KDAForCausalLM"]
    loaded = models.load(tmp_path, Ops.parse(ops))
    assert models.generate(loaded, ids[:3], max_new_tokens=6, temperature=0) == ids[3:]


@gates
def test_padding_stays_out_of_transformers_cache(changes, tmp_path):
    from twinops.integrations.transformers import KDAForCausalLM

    models.save(ours := build(**changes).double(), tmp_path)
    model, mask = (
        KDAForCausalLM.from_pretrained(tmp_path, ops="reference"),
        torch.arange(20) >= torch.tensor([[0], [7]]),
    )
    cache = model(IDS[:, :19], attention_mask=mask[:, :19], use_cache=True).past_key_values
    logits = model(IDS[:, 19:], attention_mask=mask, past_key_values=cache).logits[:, -1]
    assert_close(logits, torch.stack([ours(IDS[:1])[0, -1], ours(IDS[1:, 7:])[0, -1]]))


def test_kda_370m_has_as_many_parameters_as_flas():
    with torch.device("meta"):
        model = models.KDA(resolve("kda-370m").model)
    assert sum(parameter.numel() for parameter in model.parameters()) == 354_226_368
