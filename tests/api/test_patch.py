"""`twinops.patch` against the same model unpatched."""

import copy
import inspect
import json

import pytest
import torch
from torch.testing import assert_close
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import twinops
from tests.api.language_models import IDS, MODELS, assert_same_gradients, language_model
from twinops import fast
from twinops.errors import UsageError
from twinops.ops import rotary_tables
from twinops.parity import ParityFailure

pytestmark = pytest.mark.usefixtures("uncompiled")


@pytest.mark.parametrize("name", MODELS)
def test_logits_gradients_and_cached_generation_match(name):
    own = language_model(name)
    patched, mask = copy.deepcopy(own), torch.arange(11) >= torch.tensor([[0], [3]])
    done = twinops.patch(patched, ops="fast" if name in ("qwen3_next", "llama") else "reference")
    hybrid = {"gated_delta_rule", "causal_conv1d", "causal_conv1d_step", "gated_rms_norm"} if MODELS[name] else set()
    loss, left = (set(), {"Gemma2ForCausalLM"}) if name == "gemma2" else ({"linear_cross_entropy"}, set())
    mlp, left = (set(), left | {"model.layers.0.mlp", "model.layers.1.mlp"}) if left else ({"swiglu_mlp"}, left)
    assert done.replaced.keys() == {"rms_norm", "rotary"} | hybrid | loss | mlp and done.left.keys() == left
    assert list(patched.state_dict()) == list(own.state_dict())
    patched.gradient_checkpointing_enable()
    assert_same_gradients(patched.train(), own.train(), lambda model: model(IDS, use_cache=False).logits)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    with torch.inference_mode():
        ours, theirs = (model.eval().generate(IDS, attention_mask=mask.long(), **options) for model in (patched, own))
    assert_close(ours.logits, theirs.logits, atol=2e-5, rtol=1e-4)


def test_packing_after_a_cached_start_is_refused():
    twinops.patch(model := language_model("qwen3_5_text"), ops="reference")
    cache = model(IDS[:1], use_cache=True).past_key_values
    for offsets in ([0, 11], [0, 4, 11]):
        with pytest.raises(UsageError, match="a cache would join them"):
            model(IDS[:1], past_key_values=cache, cu_seq_lens_q=torch.tensor(offsets, dtype=torch.int32))


def test_it_reports_certifies_once_leaves_others_alone_and_is_undone(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("TWINOPS_CACHE", str(tmp_path))
    calls, sound = [], fast.rms_norm
    monkeypatch.setattr(fast, "rms_norm", lambda *args, **options: calls.append(None) or sound(*args, **options))
    model, other = language_model("llama"), language_model("llama")
    before, attributes = model(IDS).logits, [set(vars(module)) for module in model.modules()]
    state = torch.get_rng_state()
    with twinops.patch(model, leave=["rotary", "linear_cross_entropy", "swiglu_mlp"]) as done:
        assert capsys.readouterr().out == "twinops patched LlamaForCausalLM, by modules: rms_norm in 5\n"
        assert other(IDS).logits.equal(before) and not calls
        model(IDS)
        assert capsys.readouterr().out.count("certified rms_norm") == 1 and torch.get_rng_state().equal(state)
        calls.clear()
        twin = copy.deepcopy(model)
        twin.model.norm.weight.data.zero_()
        assert not twin(IDS).logits.any() and model(IDS).logits.any() and len(calls) == 10
        with pytest.raises(UsageError, match="patched already"):
            twinops.patch(model)
        done.write_certificate(tmp_path / "certificate.json")
    assert [one["op"] for one in json.loads((tmp_path / "certificate.json").read_text())["calls"]] == ["rms_norm"]
    assert model(IDS).logits.equal(before) and [set(vars(module)) for module in model.modules()] == attributes


def test_a_wrong_kernel_is_refused_on_first_use(monkeypatch, tmp_path):
    monkeypatch.setenv("TWINOPS_CACHE", str(tmp_path))
    sound = fast.rms_norm
    monkeypatch.setattr(fast, "rms_norm", lambda x, weight, *rest, **more: sound(x, weight.detach(), *rest, **more))
    twinops.patch(model := language_model("llama"))
    with pytest.raises(ParityFailure, match=r'(?s)rms_norm.*failed.*ops="fast,rms_norm=reference"'):
        model(IDS)


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2"])
def test_a_norm_rounds_as_its_class_does(name):
    own = language_model(name).model.norm.bfloat16()
    twinops.patch(patched := copy.deepcopy(own), ops="reference")
    x = torch.randn(64, 32).bfloat16()
    assert patched(**dict.fromkeys(inspect.signature(own.forward).parameters, x)).equal(own(x))
    assert patched(x).equal(own(x)) and patched.float()(x).dtype == own.float()(x).dtype


def test_a_norm_keeps_only_what_it_reads():
    twinops.patch(norm := language_model("qwen3_5_text").model.norm)
    q, _ = torch.randn(5, 2 * 32, requires_grad=True).chunk(2, -1)
    norm(q)  # which is checked
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.untyped_storage().nbytes()), lambda _: None):
        norm(q)
    assert max(sizes) == q.nbytes


@pytest.mark.parametrize("heads", [0, 1, -2])
def test_rotary_takes_tensors_with_no_batch_axis(heads):
    class Indexer(torch.nn.Module):
        def forward(self, q, cos, sin):
            return apply_rotary_pos_emb(q, 2 * q, cos, sin, unsqueeze_dim=heads)

    cos, sin = (table.repeat(1, 2) for table in rotary_tables(torch.arange(5), 8))
    q = torch.randn(5, 3, 8).movedim(1, heads)
    done = twinops.patch(patched := Indexer(), ops="reference")
    assert done.replaced == {"rotary": [""]}
    assert_close(patched(q, cos, sin), Indexer()(q, cos, sin))


def test_what_computes_something_else_is_left_and_named():
    own = language_model("glm")
    done = twinops.patch(patched := copy.deepcopy(own), ops="reference")
    assert "rotary" not in done.replaced and "self_attn and 1 more: its rotary embedding is not Llama's" in str(done)
    assert_close(patched(IDS).logits, own(IDS).logits)

    class OddRMSNorm(torch.nn.RMSNorm):
        def forward(self, x):
            return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.eps)

    with pytest.raises(UsageError, match=r"(?s)nothing to replace.*left 0: it does not compute"):
        twinops.patch(torch.nn.Sequential(OddRMSNorm(8, 1e-6)))
    with pytest.raises(UsageError, match="sparsity is for diffusers' Wan"):
        twinops.patch(own, sparsity=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5_text", "kimi_linear"])
def test_a_patched_model_compiles_whole_once_its_calls_are_certified(name):
    own = language_model(name)
    twinops.patch(patched := copy.deepcopy(own))
    for whole in (False, True):
        torch.compiler.reset()
        compiled = torch.compile(patched, backend="eager", fullgraph=whole)
        ours, theirs = (model(IDS, labels=IDS, use_cache=False) for model in (compiled, own))
        assert_close((ours.logits, ours.loss), (theirs.logits, theirs.loss))


def test_it_works_under_accelerates_hooks():
    from accelerate.hooks import ModelHook, add_hook_to_module

    model = language_model("llama")
    before = model(IDS).logits
    add_hook_to_module(model.model.norm, ModelHook())
    with twinops.patch(model, ops="reference") as done:
        add_hook_to_module(model.model.layers[0].input_layernorm, ModelHook())
        assert len(done.replaced["rms_norm"]) == 5
        assert_close(model(IDS).logits, before)
    assert model.model.layers[0].input_layernorm._old_forward.__func__ is type(model.model.norm).forward
    assert model(IDS).logits.equal(before)


@pytest.mark.parametrize("autocast", [False, True])
def test_in_bf16_it_is_as_near_to_fp32_as_the_unpatched_model(autocast):
    exact = language_model("qwen3_5_text")
    own = copy.deepcopy(exact) if autocast else copy.deepcopy(exact).bfloat16()
    twinops.patch(patched := copy.deepcopy(own))
    with torch.autocast("cpu", enabled=autocast):
        ours, theirs = (model(IDS).logits for model in (patched, own))
        assert patched.generate(IDS, max_new_tokens=3, min_new_tokens=3).shape == (2, 14)
    ours.sum().backward()
    truth = exact(IDS).logits
    assert ours.dtype == theirs.dtype and (ours - truth).norm() < 1.5 * (theirs - truth).norm()


def test_undo_follows_a_hook_that_was_removed_and_keeps_one_that_was_added():
    hooks = pytest.importorskip("accelerate.hooks")
    model = torch.nn.Sequential(torch.nn.RMSNorm(8, 1e-6), torch.nn.RMSNorm(8, 1e-6))
    hooks.add_hook_to_module(model[0], hooks.ModelHook())
    done = twinops.patch(model, ops="reference", log=None)
    hooks.remove_hook_from_module(model[0])
    inner = model[1].forward
    model[1].forward = wrapper = lambda x: 2 * inner(x)
    with pytest.warns(UserWarning, match="left 1: something else has wrapped its forward"):
        done.undo()
    assert model[0].forward.__func__ is torch.nn.RMSNorm.forward and model[1].forward is wrapper


@pytest.mark.parametrize("wrong", [{"log": False}, {"leave": None}, {"leave": [twinops.patch]}, {"skip_logits": "no"}])
def test_a_wrong_argument_is_named_before_anything_changes(wrong):
    norm = torch.nn.RMSNorm(8, 1e-6)
    with pytest.raises(UsageError, match=f"{min(wrong)} must be"):
        twinops.patch(norm, **wrong)
    assert "forward" not in vars(norm)


def test_layers_that_are_compiled_one_by_one_do_not_share_a_graph():
    own = language_model("llama")
    twinops.patch(patched := copy.deepcopy(own), ops="reference", leave="rms_norm")
    x, tables = torch.randn(1, 5, 32), own.model.rotary_emb(torch.zeros(1), torch.arange(5)[None])
    torch.compiler.reset()
    wanted = [layer.self_attn(x, tables, None)[0] for layer in own.model.layers]
    for model in (patched, own):
        got = [torch.compile(layer.self_attn, backend="eager")(x, tables, None)[0] for layer in model.model.layers]
        assert_close(got, wanted)
