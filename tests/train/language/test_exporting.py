"""A checkpoint and an export tell transformers what the model was trained with."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import tokenizers
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from tests.models.hubs import Hub
from tests.train.language.helpers import write_files
from twinops import models
from twinops.train import load_trained
from twinops.train.language.data import open_corpus, open_tokenizer

V1 = Path(__file__).parents[2] / "stored/v1"
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }} é<|im_end|>{% endfor %}"
CHAT = [{"role": "user", "content": "hi"}]
SMALL = "--steps", 1, "--set", "model.vocab_size=264"


def byte_level(*special):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({one: n for n, one in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.add_special_tokens(list(special))
    return inner


def chat_tokenizer(folder, template=TEMPLATE, **options):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=byte_level("<|im_start|>", "<|im_end|>", "<pad>", "<tool>"),
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        pad_token="<pad>",
        extra_special_tokens=["<tool>"],
        padding_side="left",
        model_max_length=99,
        chat_template=template,
    )
    tokenizer.save_pretrained(folder, **options)
    return str(folder)


def seen_by_transformers(folder):
    one = AutoTokenizer.from_pretrained(folder)
    settings = one.chat_template, one.special_tokens_map, one.all_special_ids, one.padding_side, one.model_max_length
    return settings, one.apply_chat_template(CHAT)["input_ids"], one(["<tool>", "abc"], padding=True).input_ids


def token_ids(path):
    return [json.loads(Path(path).read_text())[f"{role}_token_id"] for role in ("bos", "eos", "pad")]


@pytest.mark.parametrize("as_files", [True, False])
@pytest.mark.parametrize("template", [TEMPLATE, {"default": TEMPLATE, "tool_use": "<tool>"}], ids=["one", "two"])
def test_a_stored_tokenizer_is_the_one_that_was_given(tmp_path, template, as_files):
    given = chat_tokenizer(tmp_path / "given", template, save_jinja_files=as_files)
    open_tokenizer(given).save(tmp_path / "kept")
    assert seen_by_transformers(tmp_path / "kept") == seen_by_transformers(given)


def test_special_tokens_from_the_older_file_and_from_a_models_class_are_kept(tmp_path):
    pad = {"content": "<|pad|>", "lstrip": False, "normalized": False, "rstrip": False, "single_word": False}
    files = {"tokenizer_config.json": '{"model_max_length": 1024}', "config.json": '{"model_type": "gpt2"}'}
    write_files(tmp_path, files | {"special_tokens_map.json": json.dumps({"pad_token": pad})})
    byte_level("<|endoftext|>", "<|pad|>").save(str(tmp_path / "tokenizer.json"))
    open_tokenizer(str(tmp_path)).save(tmp_path / "kept")
    given, kept = (AutoTokenizer.from_pretrained(one).special_tokens_map for one in (tmp_path, tmp_path / "kept"))
    assert kept == given and len(kept) == 4


def test_an_ordinary_word_is_not_taken_for_the_end_token(tmp_path):
    (inner := byte_level("</s>")).add_tokens(["<|endoftext|>"])
    inner.save(path := str(tmp_path / "t.json"))
    assert open_tokenizer(path).eos_id == inner.token_to_id("</s>")


def test_the_byte_tokenizer_keeps_what_transformers_adds_to_it(tmp_path):
    open_tokenizer().save(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path, chat_template=TEMPLATE)
    for pad, pad_id in (("<|endoftext|>", 256), ("<pad>", 257)):
        tokenizer.add_special_tokens({"pad_token": pad})
        tokenizer.save_pretrained(tmp_path)
        (opened := open_tokenizer(str(tmp_path))).save(tmp_path / "kept")
        assert seen_by_transformers(tmp_path / "kept") == seen_by_transformers(tmp_path)
        assert (opened.token_id("pad_token"), opened.fingerprint == "bytes") == (pad_id, pad_id == 256)


def test_the_cache_does_not_lend_one_tokenizers_template_to_another(tmp_path):
    raw = write_files(tmp_path / "raw", {"a.txt": "hello"})
    for number, template in enumerate((TEMPLATE, None)):
        corpus = open_corpus(raw, chat_tokenizer(tmp_path / str(number), template))
        assert corpus.tokenizer.settings.get("chat_template") == template


def test_a_tokenizer_comes_from_the_hub_at_a_revision(tmp_path, monkeypatch):
    hub = Hub(tmp_path / "hub", monkeypatch)
    hub.push("owner/name", chat_tokenizer(tmp_path / "main", "other"))
    commit = hub.push("owner/name", chat_tokenizer(tmp_path / "branch"), "refs/pr/1")
    tokenizer = open_tokenizer("owner/name@refs/pr/1")
    assert (tokenizer.settings["chat_template"], tokenizer.name) == (TEMPLATE, f"owner/name@{commit}")


def test_through_prepare_training_resuming_and_export(twinops, config_file, tmp_path):
    expected = seen_by_transformers(chat_tokenizer(tmp_path / "tok"))
    assert twinops("prepare", "--data", "text.jsonl", "--tokenizer", "tok", "--out", "corpus").status == 0
    shutil.rmtree("tok")
    short = "--set", "model.max_position_embeddings=8"
    assert twinops("train", config_file, "--data", "corpus", "--out", "first", *SMALL, *short).status == 0
    assert "note" not in twinops("export", "--model", "first", "--out", "base").out
    assert models.load("base").config.max_position_embeddings == 16

    GenerationConfig(eos_token_id=[259, 257], bos_token_id=1, do_sample=True, top_p=0.5).save_pretrained("base")
    assert twinops("train", config_file, "--model", "base", "--out", "run", "--steps", 1).status == 0
    shutil.rmtree("base")
    assert twinops("train", "--out", "run", "--resume", "--steps", 2).status == 0
    assert twinops("export", "--model", "run", "--out", "export").status == 0
    for folder in ("run/checkpoints/step-00000002", "export"):
        assert seen_by_transformers(folder) == expected
        assert token_ids(f"{folder}/config.json") == [256, 257, 258]
        assert token_ids(f"{folder}/generation_config.json") == [256, [259, 257], 258]
        assert GenerationConfig.from_pretrained(folder).top_p == 0.5


def test_what_the_first_release_stored_gets_the_true_ids(twinops, tmp_path):
    assert token_ids(V1 / "model/config.json") == [1, 2, None]
    model = shutil.copytree(V1 / "model", tmp_path / "model")
    (model / "generation_config.json").write_text('{"eos_token_id": 2}')
    assert (
        "eos_token_id was 2, and is now the tokenizer's: 256" in twinops("export", "--model", model, "--out", "a").out
    )
    shutil.copytree(V1 / "run", "run")
    assert twinops("train", "--out", "run", "--resume", "--data", V1 / "corpus", "--ops", "reference").status == 0
    models.save(load_trained(V1 / "run")[0], model)
    for path in ("a/config", "a/generation_config", "run/checkpoints/step-00000004/config", "model/config"):
        assert token_ids(f"{path}.json") == [None, 256, None]


def test_export_restores_a_template_that_the_first_release_dropped(twinops, tmp_path):
    given = chat_tokenizer(tmp_path / "tok")
    models.save(models.GatedDeltaNet(replace(models.load(V1 / "model").config, vocab_size=264)), "old")
    assert "the export has no tokenizer" in twinops("export", "--model", "old", "--out", "bare").out
    shutil.copy("tok/tokenizer.json", "old")
    settings = json.loads((V1 / "model/tokenizer_config.json").read_text())
    settings |= {"twinops_kind": "tokenizers", "eos_token": "<|im_end|>"}
    Path("old/tokenizer_config.json").write_text(json.dumps(settings))
    assert "again with --tokenizer" in twinops("export", "--model", "old", "--out", "lacking").out
    assert "another vocabulary" in twinops("export", "--model", "old", "--out", "x", "--tokenizer", "bytes").err
    assert "earlier release" not in twinops("export", "--model", "old", "--out", "whole", "--tokenizer", "tok").out
    assert seen_by_transformers("whole") == seen_by_transformers(given)


def test_export_says_where_the_tokenizer_has_more_than_the_model(twinops, tmp_path):
    for size in (257, 258):
        models.save(models.GatedDeltaNet(replace(models.load(V1 / "model").config, vocab_size=size)), str(size))
    settings = Path(chat_tokenizer(tmp_path / "tok"), "tokenizer_config.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"pad_token": "[PAD]"}))
    assert "beyond the model's vocabulary" in twinops("export", "--model", 257, "--tokenizer", "tok", "--out", "a").err
    said = twinops("export", "--model", 258, "--tokenizer", "tok", "--out", "a").out
    assert "has 260 ids, and the model takes only the first 258" in said and "lacks, such as [PAD]" in said
    assert AutoTokenizer.from_pretrained("a").pad_token_id == 260


def test_export_names_the_settings_that_fla_ignores(twinops):
    config = models.load(V1 / "model").config
    attn = replace(config.attn[0], rotary_dim=2, o_bias=True)
    models.save(models.GatedDeltaNet(replace(config, output_gate_activation="sigmoid", attn=attn)), "model")
    said = twinops("export", "--model", "model", "--out", "export").out
    assert "fla ignores attn.rotary_dim, attn.o_bias, output_gate_activation" in said


def test_training_a_model_on_another_tokenizer_gets_a_note(twinops, config_file, tmp_path):
    models.save(models.GatedDeltaNet(replace(models.load(V1 / "model").config, vocab_size=264)), "base")
    chat_tokenizer(tmp_path / "base")
    for name in ("base", "bytes"):
        done = twinops("train", config_file, "--model", "base", "--tokenizer", name, "--steps", 1)
        assert (done.status, "is not that of" in done.out) == (0, name == "bytes")


def test_a_model_whose_tokenizer_cannot_be_read_is_not_fed_bytes(twinops, config_file):
    models.save(models.load(V1 / "model"), "base")
    Path("base/tokenizer.model").write_bytes(b"\0")
    assert "only a tokenizer.json is read" in twinops("train", config_file, "--model", "base", "--out", "run").err
