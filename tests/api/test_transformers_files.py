"""Folders that pass between twinops and transformers."""

import json
import os
import pickle
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

from tests.api.exports import KINDS, SIZES, documents, own_model, pair, wrapped_model, write_export
from tests.stored.test_stored_formats import V1, V2
from tests.test_layout import ROOT
from twinops import models
from twinops.errors import UsageError
from twinops.integrations import transformers as integration
from twinops.models.language import LANGUAGE_MODELS
from twinops.models.weights import read_weights, write_weights

kinds = pytest.mark.parametrize("kind", KINDS)
IDS = torch.stack(documents([7, 7]))


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, ops="reference", **options)


@pytest.mark.slow
def test_trust_remote_code_needs_no_import_and_saves_no_source(twinops, tmp_path):
    write_export("hybrid", tmp_path / "model")
    assert twinops("export", "--model", "model", "--out", "exported").status == 0
    script = (
        "import sys; sys.modules['fla'] = None\n"
        "from transformers import AutoModelForCausalLM, AutoTokenizer\n"
        "model = AutoModelForCausalLM.from_pretrained('exported', trust_remote_code=True, ops='reference')\n"
        "model.save_pretrained('again')\n"
        "prompt = AutoTokenizer.from_pretrained('exported')('ab', return_tensors='pt')\n"
        "print(model.generate(**prompt, max_new_tokens=5)[0, 2:].tolist())"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    expected = models.generate(own_model("hybrid"), list(b"ab"), max_new_tokens=5, temperature=0)
    assert result.stdout.strip() == str(expected), result.stderr
    code = [{x.name: x.read_text() for x in (tmp_path / name).glob("*.py")} for name in ("exported", "again")]
    maps = [json.loads((tmp_path / name / "config.json").read_text())["auto_map"] for name in ("exported", "again")]
    assert code[0] == code[1] and maps[0] == maps[1]


@kinds
@pytest.mark.parametrize("shard_size", ["5GB", "20KB"])
def test_save_pretrained_loads_in_both(kind, shard_size, tmp_path):
    own, model = pair(kind)
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard_size == "20KB")
    assert models.load(tmp_path).config == own.config
    assert_close(read_weights(tmp_path), own.state_dict(), rtol=0, atol=0)
    again, report = load(tmp_path, output_loading_info=True)
    assert not any(report.values()), report
    assert_close(again(IDS).logits, own(IDS))
    assert (again.lm_head.weight is again.model.embeddings.weight) == own.config.tie_word_embeddings
    assert_close(AutoModel.from_pretrained(tmp_path, ops="reference")(IDS).last_hidden_state, own.model(IDS))


@pytest.mark.parametrize("folder", [V1 / "model", V1 / "run/checkpoints/step-00000002", V2 / "model"])
def test_what_earlier_releases_wrote_loads(folder):
    assert_close(load(folder)(IDS).logits, models.load(folder)(IDS))


def test_stored_remote_code_still_finds_its_classes():
    names = {}
    exec((V2 / "model/modeling_twinops.py").read_text(), names)
    for place in json.loads((V2 / "model/config.json").read_text())["auto_map"].values():
        name = place.removeprefix("modeling_twinops.")
        assert names[name] is getattr(integration, name)


def test_a_sharded_checkpoint_loads_once_it_is_exported(twinops):
    checkpoint = V2 / "run/checkpoints/step-00000002"
    with pytest.raises(UsageError, match="join them with twinops export"):
        load(checkpoint)
    assert twinops("export", "--model", checkpoint, "--out", "exported").status == 0
    assert_close(load("exported")(IDS).logits, models.load(checkpoint)(IDS))


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"conv_bias": True}, "not implemented"), ({"num_head": 3}, "num_heads"), ({"twinops_format": 2}, "upgrade")],
)
def test_a_config_that_twinops_refuses_is_refused(change, cause, tmp_path):
    path = write_export("pure", tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UsageError, match=cause):
        load(tmp_path)


def test_a_new_model_starts_as_twinops_own_would():
    config = AutoConfig.for_model("gated_deltanet", **SIZES | KINDS["hybrid"] | {"initializer_range": 0.1})
    assert pickle.loads(pickle.dumps(config)) == config != AutoConfig.for_model("gated_deltanet")
    torch.manual_seed(0)
    for name, x in AutoModelForCausalLM.from_config(config, ops="reference").named_parameters():
        if "norm" in name:
            assert (x == 1).all(), name
        elif name.endswith("dt_bias"):
            assert ((x.exp().log1p() > 0.001) & (x.exp().log1p() < 0.1)).all()
        elif name.endswith("A_log"):
            assert ((x.exp() > 0) & (x.exp() < 16)).all()
        else:
            assert 0.07 < x.std() < 0.13, name


def test_a_missing_weight_is_drawn_and_its_neighbours_stay(tmp_path):
    stored = own_model("pure").state_dict()
    del stored[missing := "model.layers.0.attn.dt_bias"]
    write_weights(stored, write_export("pure", tmp_path))
    model, report = load(tmp_path, output_loading_info=True)
    assert set(report["missing_keys"]) == {missing} and (model.state_dict()[missing] < -2).all()
    assert_close({name: model.state_dict()[name] for name in stored}, stored, rtol=0, atol=0)


@kinds
@pytest.mark.parametrize("mean_resizing", [False, True])
def test_new_tokens_and_a_chat_template(kind, mean_resizing, twinops, tmp_path):
    model = wrapped_model(kind)
    tokenizer = AutoTokenizer.from_pretrained(write_export(kind, tmp_path / "base"))
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|user|>", "<|bot|>"]})
    tokenizer.chat_template = "{% for m in messages %}<|user|>{{ m.content }}{% endfor %}<|bot|>"
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8, mean_resizing=mean_resizing)
    assert_close(model(IDS).logits[..., :257], pair(kind)[0](IDS))
    model.save_pretrained("chat")
    tokenizer.save_pretrained("chat")
    assert twinops("export", "--model", "chat", "--out", "exported").status == 0

    chat = [{"role": "user", "content": "hi"}]
    ids = AutoTokenizer.from_pretrained("exported").apply_chat_template(chat, return_tensors="pt")["input_ids"]
    assert ids.tolist() == [[257, *b"hi", 258]]
    own = models.load("exported")
    assert own.config.vocab_size == 264
    assert_close(own(ids), model(ids).logits)
    assert_close(model(ids, labels=ids, skip_logits=True).loss, own.loss(ids[:, :-1], ids[:, 1:]) / 3)


@kinds
def test_weights_offloaded_to_disk(kind, tmp_path):
    own, folder = own_model(kind), write_export(kind, tmp_path / "model")
    places = {"model.embeddings": "cpu", "model.layers": "disk", "model.norm": "disk", "lm_head": "cpu"}
    model = load(folder, device_map=places, offload_folder=tmp_path / "offloaded")
    assert model.model.layers[1].attn.A_log.is_meta
    expected = models.generate(own, IDS[0].tolist(), max_new_tokens=4, temperature=0)
    assert model.generate(IDS[:1], max_new_tokens=4)[0, 7:].tolist() == expected


def test_register_takes_the_name_back(tmp_path):
    class Rival(integration.GatedDeltaNetConfig):
        pass

    AutoConfig.register("gated_deltanet", Rival, exist_ok=True)
    integration.register()
    assert type(load(write_export("pure", tmp_path))) is integration.GatedDeltaNetForCausalLM


def test_any_row_of_the_table_is_a_transformers_model(monkeypatch, tmp_path):
    class OtherConfig(models.GatedDeltaNetConfig):
        model_type = "other_delta"

    class Other(models.GatedDeltaNet):
        config_type = OtherConfig

    monkeypatch.setitem(LANGUAGE_MODELS, "other_delta", Other)
    integration.register()
    models.save(own := Other(OtherConfig(**SIZES, num_hidden_layers=1)), tmp_path)
    model = load(tmp_path)
    assert type(model) is integration.OtherForCausalLM
    assert_close(model(IDS).logits, own(IDS))


def test_the_end_token_that_a_template_writes_is_one_token(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(write_export("pure", tmp_path / "exported"))
    assert tokenizer("é" + tokenizer.eos_token).input_ids == [*"é".encode(), 256]


@pytest.mark.parametrize("is_untied", [False, True])
def test_a_saved_config_says_whether_the_head_is_still_tied(is_untied, tmp_path):
    model = load(write_export("pure", tmp_path / "exported"))
    if is_untied:
        model.lm_head.weight = torch.nn.Parameter(2 * model.lm_head.weight.detach())
    model.save_pretrained(tmp_path / "saved")
    own = models.load(tmp_path / "saved")
    assert own.config.tie_word_embeddings != is_untied
    assert_close(own(IDS), model(IDS).logits)
