"""Models that start from a config.json with no weights."""

import json
from pathlib import Path

import pytest

from tests.train.language.helpers import sentencepiece_like
from tests.train.video.helpers import metrics, settings
from twinops.train import load_trained, resolve

# Every key of flame's gated_deltanet_340M.json, at smaller sizes.
FLAME = {
    "attn_mode": "chunk",
    "bos_token_id": 1,
    "conv_size": 4,
    "eos_token_id": 2,
    "expand_v": 2,
    "fuse_cross_entropy": True,
    "head_dim": 8,
    "hidden_act": "swish",
    "hidden_ratio": 4,
    "hidden_size": 12,
    "initializer_range": 0.02,
    "intermediate_size": None,
    "model_type": "gated_deltanet",
    "norm_eps": 1e-06,
    "num_heads": 1,
    "num_hidden_layers": 1,
    "tie_word_embeddings": False,
    "use_cache": True,
    "use_gate": True,
    "use_short_conv": True,
}


@pytest.fixture
def train(twinops, config_file):
    config_file.write_text(config_file.read_text().partition("model =")[0])
    Path("fla").mkdir()
    Path("fla/config.json").write_text(json.dumps(FLAME))
    return lambda out, *words: twinops("train", config_file, "--out", out, "--steps", 2, *words)


def test_a_file_a_folder_and_a_training_config_give_the_same_model(train, config_file):
    Path("fla/README.md").write_text("A model card.")
    Path("saved.JSON").write_text(json.dumps(FLAME, indent=2), "utf-8-sig", newline="\r\n")
    for out, model in (("folder", "fla"), ("file", "saved.JSON")):
        assert "with random weights" in train(out, "--model", model).out
    table = FLAME | {"vocab_size": 32000, "max_position_embeddings": 2048, "attn": None}  # fla's, over the preset's
    lines = [f"{key} = {json.dumps('none' if value is None else value)}\n" for key, value in table.items()]
    config_file.write_text(config_file.read_text() + "[model]\n" + "".join(lines))
    assert train("table").status == 0
    assert metrics(Path("folder")) == metrics(Path("file")) == metrics(Path("table"))
    config = load_trained("file")[0].config
    assert (config.hidden_size, config.vocab_size, config.tie_word_embeddings) == (12, 32000, False)


def test_its_settings_can_be_changed_and_the_run_outlives_the_file(train, twinops):
    assert train("run", "--model", "fla/config.json", *settings("model.vocab_size=300")).status == 0
    Path("fla/config.json").unlink()
    assert "leave out --model" in train("run", "--model", "fla/config.json", "--resume").err
    assert "resuming after step 2" in twinops("train", "--out", "run", "--resume", "--steps", 3).out
    model = resolve("run/config.toml").model
    assert (model.vocab_size, model.hidden_size) == (300, 12)


def test_the_tokenizer_beside_it_is_used(train):
    sentencepiece_like().save("fla/tokenizer.json")
    assert "from a vocabulary of 6," in train("run", "--model", "fla").out


@pytest.mark.parametrize("sign", ["pytorch_model.bin", "model.safetensors.index.json", "model.safetensors.part"])
def test_a_folder_whose_weights_cannot_be_read_is_no_new_model(sign, train):
    Path("fla", sign).write_text("{}")
    result = train("run", "--model", "fla")
    assert result.status == 2 and "random weights" not in result.out
    assert "with random weights, and not those beside it" in train("run", "--model", "fla/config.json").out


def test_an_export_that_lost_its_weights_is_no_new_model(train, twinops):
    train("run", "--model", "fla")
    twinops("export", "--model", "run", "--out", "exported")
    Path("exported/model.safetensors").unlink()
    result = train("again", "--model", "exported")
    assert result.status == 2 and "safetensors" in result.err


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [("model_type", "gla", "gla"), ("use_l2warp", True, "not implemented"), ("hiden_size", 4, "hidden_size")],
)
def test_what_is_not_implemented_is_refused_in_either_place(key, value, message, train):
    Path("other.json").write_text(json.dumps(FLAME | {key: value}))
    for words in (["--model", "other.json"], settings(f"model.{key}={value}")):
        result = train("run", *words)
        assert result.status == 2 and message in result.err
