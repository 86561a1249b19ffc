"""Each delta-rule layer is patched and computes what it did, or is named in `.left`."""

import copy
import sys

import numpy as np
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
)
from twinops import reference
from twinops.errors import UsageError
from twinops.parity.gate.first_use import tapped_by
from twinops.patching.changes import receivers
from twinops.patching.savings import sliced_for_free

pytestmark = pytest.mark.usefixtures("uncompiled")


@pytest.mark.parametrize("name", OTHER_HYBRIDS | KIMI)
def test_transformers_hybrids_are_served(name):
    own = language_model(name)
    done = twinops.patch(patched := copy.deepcopy(own), ops="reference", log=None)
    (mixer,) = [path for path, module in own.named_modules() if {"conv_kernel_size", "layer_idx"} <= {*vars(module)}]
    assert done.replaced["kimi_delta_attention" if name in KIMI else "gated_delta_rule"] == [mixer]
    assert done.replaced.keys() >= {"gated_rms_norm", "linear_cross_entropy"}
    assert "causal_conv1d" in done.replaced or not hasattr(own.get_submodule(mixer), "conv1d")  # OLMo once had three
    assert not [path for path in done.left if path.startswith(mixer)]
    assert_same_gradients(patched, own, lambda model: model(IDS, use_cache=False).logits)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    mask = (torch.arange(11) >= torch.tensor([[0], [3]])).long()
    ours, theirs = (model.eval().generate(IDS, attention_mask=mask, **options) for model in (patched, own))
    assert_close(ours.logits, theirs.logits, atol=2e-5, rtol=1e-4)


@pytest.mark.skipif(not hasattr(transformers.Cache, "get_recurrent_states_to_keep"), reason="this cache cannot go back")
@pytest.mark.parametrize("name", ["qwen3_5_text", "kimi_linear"])
def test_decoding_from_guessed_tokens_matches(name):
    twinops.patch(patched := copy.deepcopy(own := language_model(name).eval()), ops="reference", log=None)
    prompt = IDS[:1, :4].repeat(1, 3)
    wanted = own.generate(prompt, max_new_tokens=8)
    assert patched.generate(prompt, max_new_tokens=8, prompt_lookup_num_tokens=3).equal(wanted)


@pytest.mark.parametrize(
    ("name", "changes", "bound"),
    [
        ("kimi_linear", {}, None),
        ("glm5_next_text", {"linear_lower_bound": -3.0}, -3.0),
        ("glm5_next_text", {"linear_lower_bound": None}, None),
        ("bailing_hybrid", {}, -5.0),
        ("bailing_hybrid", {"kda_safe_gate": False}, None),
    ],
)
def test_the_scan_computes_the_forget_gate(name, changes, bound):
    own, seen = language_model(name, **changes), []
    twinops.patch(patched := copy.deepcopy(own), ops="reference", log=None)
    patched = copy.deepcopy(patched)  # whose gate must be its own
    with tapped_by(lambda op, _, ops, args, more: seen.append(more) or getattr(ops, op)(*args, **more)):
        assert_same_gradients(patched, own, lambda model: model(IDS, use_cache=False).logits)
    assert [call["lower_bound"] for call in seen if "A_log" in call] == [bound]


def test_a_forget_gate_with_a_hook_or_an_adapter_keeps_them():
    twinops.patch(patched := copy.deepcopy(own := language_model("kimi_linear")), ops="reference", log=None)
    for part in ("forget_gate.f_a_proj", "forget_gate"):
        for model in (patched, own):
            model.model.layers[0].self_attn.get_submodule(part).register_forward_hook(lambda _, __, y: 3 * y)
        assert_close(patched(IDS).logits, own(IDS).logits, atol=2e-5, rtol=1e-4)


class Uses:
    def whole(self, x):
        g = self.gate(x)
        return recur(g=g)

    def split(self, x):
        head, tail = torch.tensor_split(self.gate(x), 2)
        return recur(head), recur(g=tail[:1])

    def scaled(self, x):
        g = self.gate(x)
        return recur(g=g), 2 * g

    def changed(self, x):
        g = self.gate(x)
        g *= 2
        return recur(g=g)

    def overwritten(self, x):
        g = self.gate(x)
        g[0] = 0
        return recur(g=g)

    def kept(self, x):
        self.g = self.gate(x)
        return recur(g=self.g)


def test_a_result_is_private_only_if_nothing_but_calls_get_it():
    found = {name: receivers(one, "gate", in_slices=True) for name, one in vars(Uses).items() if name[0] != "_"}
    assert {name: len(calls) for name, calls in found.items() if calls} == {"whole": 1, "split": 2}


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


class Repeats(nn.Module):
    """It repeats q and k for each value head, as Qwen's layers do in transformers 5.17."""

    num_k_heads, num_v_heads = 2, 4

    def forward(self, query, key, value):
        if self.num_v_heads // self.num_k_heads > 1:
            query = query.repeat_interleave(self.num_v_heads // self.num_k_heads, dim=2)
            key = key.repeat_interleave(self.num_v_heads // self.num_k_heads, dim=2)
        return recur(query, key, value, -value[..., 0].abs(), value[..., 1].sigmoid())[0]


class ReadsTheRepeats(Repeats):
    def forward(self, query, key, value):
        if self.num_v_heads // self.num_k_heads > 1:
            query = query.repeat_interleave(self.num_v_heads // self.num_k_heads, dim=2)
            key = key.repeat_interleave(self.num_v_heads // self.num_k_heads, dim=2)
        return recur(query, key, value, -value[..., 0].abs(), value[..., 1].sigmoid())[0] + key


class CountsTheHeads(Repeats):
    def forward(self, query, key, value):
        if self.num_v_heads // self.num_k_heads > 1:
            query = query.repeat_interleave(self.num_v_heads // self.num_k_heads, dim=2)
            key = key.repeat_interleave(self.num_v_heads // self.num_k_heads, dim=2)
        return recur(query, key, value, -value[..., 0].abs(), value[..., 1].sigmoid())[0] / self.num_k_heads


@pytest.mark.parametrize(("kind", "heads"), [(Repeats, 2), (ReadsTheRepeats, 4), (CountsTheHeads, 4)])
def test_key_heads_are_not_repeated_for_the_scan_alone(kind, heads):
    twinops.patch(patched := kind(), ops="reference", log=None)
    inputs, seen = (*torch.randn(2, 1, 9, 2, 8), torch.randn(1, 9, 4, 8)), []
    with tapped_by(lambda op, _, ops, args, more: seen.append(args[0]) or getattr(ops, op)(*args, **more)):
        assert_close(patched(*inputs), kind()(*inputs))
    assert [q.shape[2] for q in seen] == [heads]


def test_only_the_slice_of_all_tokens_is_skipped():
    plain = torch.randn(2, 5, 3, requires_grad=True).mT
    y = sliced_for_free(plain)
    assert y[:, :, -5:] is y and type(y.mT) is torch.Tensor and y.requires_grad
    for index in (np.s_[:, :, -4:], np.s_[:, -5:], np.s_[:, :, torch.tensor([0, 2])], torch.tensor([1, 0]), 1):
        assert y[index].equal(plain[index])


def test_a_scan_that_cannot_be_reached_is_left_and_named():
    assert "calls no scan by name" in twinops.patch(Wrapped(), ops="reference", log=None).left["Wrapped"]
