"""Each delta-rule layer is patched and computes what it did, or is named in `.left`."""

import copy
import sys

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import twinops
from tests.api.language_models import (
    IDS,
    KIMI,
    OTHER_HYBRIDS,
    assert_same_gradients,
    language_model,
    require_model_type,
)
from twinops import reference
from twinops.errors import UsageError

pytestmark = pytest.mark.usefixtures("uncompiled")


@pytest.mark.parametrize("name", OTHER_HYBRIDS | KIMI)
def test_transformers_hybrids_are_served_or_named(name):
    own = language_model(name)
    done = twinops.patch(patched := copy.deepcopy(own), ops="reference", log=None)
    (mixer,) = [path for path, module in own.named_modules() if "Delta" in type(module).__name__]
    if name in KIMI:
        assert "gated_delta_rule" not in done.replaced and "does not compute gated_delta_rule" in done.left[mixer]
    else:
        assert done.replaced["gated_delta_rule"] == [mixer] and mixer not in done.left
    assert_same_gradients(patched, own, lambda model: model(IDS, use_cache=False).logits)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    mask = (torch.arange(11) >= torch.tensor([[0], [3]])).long()
    ours, theirs = (model.eval().generate(IDS, attention_mask=mask, **options) for model in (patched, own))
    assert_close(ours.logits, theirs.logits, atol=2e-5, rtol=1e-4)


@pytest.mark.skipif(not hasattr(transformers.Cache, "get_recurrent_states_to_keep"), reason="this cache cannot go back")
def test_decoding_from_guessed_tokens_matches():
    twinops.patch(patched := copy.deepcopy(own := language_model("qwen3_5_text").eval()), ops="reference", log=None)
    prompt = IDS[:1, :4].repeat(1, 3)
    wanted = own.generate(prompt, max_new_tokens=8)
    assert patched.generate(prompt, max_new_tokens=8, prompt_lookup_num_tokens=3).equal(wanted)


def test_a_layer_that_is_not_named_for_its_rule_is_named_in_left():
    require_model_type("glm5_next_text")
    config = transformers.AutoConfig.for_model("glm5_next_text", hidden_size=16, linear_num_heads=2, linear_head_dim=8)
    layer = transformers.models.glm5_next.modeling_glm5_next.Glm5NextTextLinearAttention(config, 0)
    assert "kimi_delta_attention does not compute" in twinops.patch(nn.Sequential(layer), log=None).left["0"]


def recur(query, key, value, g, beta, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=True, **_):
    options = {"output_final_state": output_final_state, "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
    return reference.gated_delta_rule(query, key, value, g, beta, initial_state=initial_state, **options)


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(8, 1e-6)

    def forward(self, x, **options):
        x = self.norm(x)
        return recur(x, x.flip(-1), x, -x[..., 0].abs(), x[..., 1].sigmoid(), x.new_ones(2, 3, 8, 8), **options)[0]


class Wrapped(Memory):
    def forward(self, x):
        return 2 * super().forward(x)


X = torch.randn(2, 9, 3, 8, generator=torch.Generator().manual_seed(0))


def test_a_scan_of_any_name_is_served_with_its_own_defaults_and_positions():
    done = twinops.patch(patched := Memory(), ops="reference", log=None)
    assert done.replaced["gated_delta_rule"] == [""]
    assert_close(patched(X), Memory()(X))
    with pytest.raises(UsageError, match="passes use_gate_in_kernel"):
        patched(X, use_gate_in_kernel=True)


@pytest.mark.parametrize("variant", [{"g": (-5, 0)}, {"beta": (0, 1)}])
def test_a_scan_that_computes_something_else_is_left(monkeypatch, variant):
    sound = recur

    def clamped(q, k, v, g, beta, initial_state=None, **options):
        g, beta = (x.clamp(*variant.get(name, (-1e9, 1e9))) for name, x in (("g", g), ("beta", beta)))
        return sound(q, k, v, g, beta, initial_state, **options)

    monkeypatch.setattr(sys.modules[__name__], "recur", clamped)
    done = twinops.patch(Memory(), ops="reference", log=None)
    assert "gated_delta_rule" not in done.replaced and "recur does not compute" in done.left["Memory"]


def test_a_scan_that_cannot_be_reached_is_left_and_named():
    assert "calls no scan by name" in twinops.patch(Wrapped(), ops="reference", log=None).left["Wrapped"]
