"""A patched MLP runs `swiglu_mlp` only where that is what it computes."""

import copy

import peft
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import twinops
from tests.api.language_models import IDS, assert_same_gradients, language_model, shaken
from twinops import fast
from twinops.parity import ParityFailure
from twinops.parity.gate.first_use import tapped_by
from twinops.parity.judge.trial import Trial

pytestmark = pytest.mark.usefixtures("uncompiled")


def calls_in_the_same_gradients(patched, own):
    """Return how often the op ran."""
    seen = []
    with tapped_by(lambda op, _, ops, args, more: seen.append(op) or getattr(ops, op)(*args, **more)):
        assert_same_gradients(patched, own, lambda model: model(IDS, use_cache=False).logits)
    return seen.count("swiglu_mlp")


def with_lora(model):
    torch.manual_seed(0)
    return shaken(peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["layers.0.mlp.up_proj"]), model))


CHANGES = {
    "an adapter": with_lora,
    "a hook": lambda model: model.model.layers[0].mlp.down_proj.register_forward_hook(lambda _, __, y: 3 * y),
    "a hook on the activation": lambda model: model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *x: -x[2]),
    "another activation": lambda model: setattr(model.model.layers[0].mlp, "act_fn", nn.GELU()),
    "a bias": lambda model: setattr(model.model.layers[0].mlp.gate_proj, "bias", nn.Parameter(torch.ones(48))),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("after_the_patch", [False, True])
def test_an_mlp_that_is_more_than_the_op_keeps_its_meaning(change, after_the_patch):
    own, patched = language_model("llama"), language_model("llama")
    done = twinops.patch(patched, ops="reference", log=None) if after_the_patch else None
    for model in (own, patched):
        CHANGES[change](model)
    done = done or twinops.patch(patched, ops="reference", log=None)
    assert list(done.left) == ["model.layers.0.mlp"] * (not after_the_patch)
    assert calls_in_the_same_gradients(patched, own) == 1


def test_an_mlp_with_a_clamp_is_left_and_named():
    done = twinops.patch(language_model("glm5_next_text"), ops="reference", log=None)
    assert "swiglu_mlp" not in done.replaced and "forward is not just" in done.left["model.language_model.layers.0.mlp"]


def test_a_shared_expert_is_served_and_a_routed_one_is_left():
    mlp = language_model("llama").model.layers[0].mlp
    layer = nn.Module()
    layer.shared, layer.experts = mlp, nn.ModuleList([copy.deepcopy(mlp)])
    done = twinops.patch(layer, ops="reference", log=None)
    assert done.replaced == {"swiglu_mlp": ["shared"]} and "routed expert" in done.left["experts.0"]


def test_it_follows_autocast():
    own = language_model("llama").model.layers[0].mlp
    twinops.patch(patched := copy.deepcopy(own), log=None)
    x = torch.randn(5, 32, generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(patched(x=x), own(x), atol=0.02, rtol=0.02)


def test_a_check_that_does_not_fit_leaves_the_mlp_and_a_wrong_kernel_stops_it(monkeypatch, tmp_path):
    def too_large(_):
        raise torch.OutOfMemoryError

    def patched():
        twinops.patch(model := language_model("llama"), ops="reference,swiglu_mlp=fast", log=None)
        return model

    monkeypatch.setenv("TWINOPS_CACHE", str(tmp_path))
    with monkeypatch.context() as small, pytest.warns(UserWarning, match="does not fit in memory"):
        small.setattr(Trial, "compute_truth", too_large)
        assert_same_gradients(patched(), language_model("llama"), lambda model: model(IDS).logits)
    sound = fast.swiglu_mlp
    monkeypatch.setattr(fast, "swiglu_mlp", lambda *args: 1.01 * sound(*args))
    with pytest.raises(ParityFailure, match="swiglu_mlp"):
        patched()(IDS)


def test_the_guard_audits_it(tmp_path):
    twinops.patch(model := language_model("llama"), log=None)

    def closure():
        (loss := model(IDS, labels=IDS).loss).backward()
        return loss

    assert twinops.Guard(model, tmp_path, audit_every=1, log=(said := []).append).run(closure).ok
    assert "swiglu_mlp" in said[-1], said
