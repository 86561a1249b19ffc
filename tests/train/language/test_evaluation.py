import json
import math
import tempfile
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from tests.train.language.helpers import prepared, sentencepiece_like
from tests.train.video.helpers import metrics
from twinops import models
from twinops.train import load_trained
from twinops.train.language.evaluation import score

TEXTS = ["Grüße aus Köln, 世界 🙂", "ab ab ab", "  two spaces\nand a line", "\ufffd stays"]


@cache
def hybrid(vocabulary=257):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_heads": 2, "head_dim": 8, "vocab_size": vocabulary}
    attn = {"layers": [1], "num_heads": 2}
    return models.GatedDeltaNet(models.GatedDeltaNetConfig.from_dict(sizes | {"attn": attn, "initializer_range": 0.3}))


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


@torch.no_grad()
def one_by_one(model, documents, length):
    """Return (position, loss, token) for each token but a document's first. Each row runs alone, with no padding."""
    found = []
    for document in documents:
        for first in range(0, len(document) - 1, length):
            ids = torch.tensor(document[first : first + length + 1])
            losses = cross_entropy(model(ids[None, :-1])[0], ids[1:], reduction="none")
            found += zip(range(len(losses)), losses.tolist(), ids[1:].tolist(), strict=True)
    return found


@given(
    st.lists(st.text("abcé", min_size=1, max_size=30), min_size=1, max_size=5),
    st.sampled_from([1, 5, 16, 20, 64]),
    st.integers(1, 3),
    st.sampled_from([1, 30, 2**16]),
    st.sampled_from([2, 17, 10**6]),
)
def test_the_score_is_that_of_each_row_alone(texts, length, batch_size, read_at_once, most):
    with tempfile.TemporaryDirectory() as folder, patch("twinops.train.language.evaluation._READ_TOKENS", read_at_once):
        corpus = prepared(Path(folder), {"a.jsonl": jsonl(texts)})
        left = min(most, corpus.tokens)
        total = score(hybrid(), corpus, sequence_length=length, batch_size=batch_size, tokens=left)
    documents = []
    for text in texts:
        documents.append([*text.encode(), 256][:left])
        left -= len(documents[-1])
    wanted = one_by_one(hybrid(), documents, length)
    for position in range(length):
        there = [loss for at, loss, _ in wanted if at == position]
        assert total.counts[position] == len(there) and total.nats[position] == pytest.approx(sum(there), rel=1e-4)
    text = [loss for _, loss, token in wanted if token != 256]
    assert total.bytes == len(text) and total.text_nats == pytest.approx(sum(text), rel=1e-4)
    ranges = list(total.by_position())
    assert sum(one["tokens"] for one in ranges) == len(wanted)
    assert sum(one["tokens"] * one["loss"] for one in ranges) / len(wanted) == pytest.approx(total.loss)


def byte_level():
    """GPT-2's pipeline, with merges that end inside a character."""
    tokenizer, level = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers.ByteLevel
    tokenizer.pre_tokenizer, tokenizer.decoder = level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    options = {"vocab_size": 270, "initial_alphabet": level.alphabet(), "special_tokens": ["</s>", "<s>"]}
    tokenizer.train_from_iterator(["世 丗 丘 🙂 🙃 ab ab"] * 9, tokenizers.trainers.BpeTrainer(**options))
    return tokenizer


def byte_fallback():
    """Llama 2's pipeline, whose decoder drops the space that its normalizer put first."""
    vocabulary = {"▁": 0, "a": 1, "b": 2, "ab": 3, "▁ab": 4} | {f"<0x{n:02X}>": 5 + n for n in range(256)}
    model = tokenizers.models.BPE(vocabulary, [("a", "b"), ("▁", "ab")], byte_fallback=True)
    tokenizer, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    tokenizer.normalizer = sentencepiece_like().normalizer
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["</s>", "<s>"])
    return tokenizer


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
@pytest.mark.parametrize("length", [3, 64])
def test_after_a_start_token_every_byte_of_the_text_counts_once(make, length, tmp_path):
    tokenizer = make()
    start = ("<s>", tokenizer.token_to_id("<s>"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[start])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    corpus = prepared(tmp_path, {"a.jsonl": jsonl(TEXTS)}, str(tmp_path / "tokenizer.json"))
    total = score(hybrid(300), corpus, sequence_length=length, batch_size=2, tokens=corpus.tokens)
    assert (total.documents, total.bytes) == (len(TEXTS), len("".join(TEXTS).encode()))


@pytest.fixture
def trained(twinops, config_file):
    assert twinops("train", config_file, "--out", "run").status == 0
    Path("held.jsonl").write_text(jsonl(TEXTS))


def scores(twinops, *words):
    result = twinops("eval", *words, "--json", "scores.json")
    assert result.status == 0, result.err
    return json.loads(Path("scores.json").read_text())["results"]


@pytest.mark.usefixtures("trained")
def test_the_command_prints_what_it_stores(twinops):
    words = "eval", "--model", "run", "--data", "held.jsonl", "--sequence-length", 20, "--json", "scores.json"
    out, record = twinops(*words).out, json.loads(Path("scores.json").read_text())
    wanted = one_by_one(load_trained("run")[0], [[*text.encode(), 256] for text in TEXTS], 20)
    loss = sum(loss for _, loss, _ in wanted) / len(wanted)
    text = [loss for _, loss, token in wanted if token != 256]
    [result] = record["results"]
    assert (record["format"], record["version"], record["sequence_length"]) == ("twinops-eval", 1, 20)
    figures = result["loss"], result["perplexity"], result["bits_per_byte"]
    assert figures == pytest.approx((loss, math.exp(loss), sum(text) / len(text) / math.log(2)), rel=1e-5)
    assert "loss {:.4f}  perplexity {:,.2f}  bits per byte {:.4f}".format(*figures) in out
    assert [(one["first"], one["last"]) for one in result["by_position"]] == [(1, 16), (17, 20)]
    assert "17 to 20" in out and len(result["loss_at"]) == len(result["tokens_at"]) == 20


@pytest.mark.usefixtures("trained", "uncompiled")
def test_any_form_of_the_model_and_of_the_text_has_the_same_score(twinops):
    [wanted] = scores(twinops, "--model", "run", "--data", "held.jsonl")
    twinops("export", "--model", "run", "--out", "exported", "--dtype", "fp32")
    twinops("prepare", "--data", "held.jsonl", "--out", "prepared")
    Path("held.data").write_text(Path("held.jsonl").read_text().replace('"text"', '"content"'))
    for model, *words in [
        ("run/checkpoints/step-00000006", "--data", "prepared", "--data", "held.jsonl", "--batch-size", 1),
        ("exported", "--data", "held.data", "--format", "jsonl", "--text-column", "content"),
        ("run", "--data", "held.jsonl", "--ops", "fast"),
    ]:
        for found in scores(twinops, "--model", model, *words):
            assert found["loss_at"] == pytest.approx(wanted["loss_at"], rel=1e-5)
            assert found["fingerprint"] == wanted["fingerprint"]


def test_it_agrees_with_the_validation_loss_where_documents_fill_the_rows(twinops, config_file):
    Path("held.jsonl").write_text(jsonl(f"{n:015}" for n in range(4)))
    twinops("train", config_file, "--out", "run", "--validation-data", "held.jsonl")
    [result] = scores(twinops, "--model", "run", "--data", "held.jsonl")
    assert result["loss"] == pytest.approx(metrics(Path("run"))[-1]["validation_loss/held"], rel=1e-5)


@pytest.mark.usefixtures("trained")
def test_bad_input_is_refused_by_its_cause(twinops):
    byte_level().save("other.json")
    twinops("prepare", "--data", "held.jsonl", "--out", "other", "--tokenizer", "other.json")
    models.save(hybrid(), "bare")
    Path("empty.txt").touch()
    for words, message in [
        ("--model run --data other", "tokenizer"),
        ("--model run --data held.jsonl --tokenizer other.json", "another vocabulary or end token"),
        ("--model bare --data held.jsonl", "give the model's with --tokenizer"),
        ("--model bare --data held.jsonl --tokenizer other.json", "vocab"),
        ("--model run --data empty.txt", "empty.txt"),
        ("--model run --data held.jsonl --data gone.txt", "gone.txt"),
        ("--model run --data held.jsonl --json held.jsonl", "holds something else"),
        ("--model run --data held.jsonl --json run/run.json", "holds something else"),
        ("--model run --data held.jsonl --json run", "is a folder"),
    ]:
        result = twinops("eval", *words.split())
        assert result.status == 2 and message in result.err and "loss" not in result.out, (words, result)
