"""`twinops generate` on a language model."""

import json

import pytest
import torch

from twinops import models
from twinops.train.language.data import open_tokenizer
from twinops.train.reporting.display import Display


@pytest.fixture
def generate(twinops, tmp_path):
    """Runs the command on a model that answers each byte with the next one."""
    sizes = {"hidden_size": 257, "num_hidden_layers": 1, "num_heads": 1, "head_dim": 4, "intermediate_size": 4}
    model = models.GatedDeltaNet(models.GatedDeltaNetConfig(**sizes, vocab_size=257, initializer_range=1e-4))
    model.model.embeddings.weight.data, model.lm_head.weight.data = torch.eye(257), torch.eye(257).roll(1, 0) / 4
    models.save(model, tmp_path / "model")
    open_tokenizer().save(tmp_path / "model")
    return lambda *words: twinops("generate", "--model", "model", "--device", "cpu", "--tokens", 4, *words)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "xa\r\n\r\né 0\r\nb \r\n".encode("utf-16")),
        ("p.jsonl", '{"Prompt": "xa", "id": 1}\n{"text": "é 0"}\n"b "\n'.encode("utf-8-sig")),
        ("p.csv", 'id,prompt\n1,xa\n2,é 0\n3,"b "\n'.encode()),
    ],
)
def test_a_file_of_prompts_is_printed_in_order(generate, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    result = generate("--prompts", name, "--temperature", 0, "--batch-size", 2, "--stop", "23", "--stop", "ef")
    assert (result.status, result.out) == (0, 'xabcde\n\né 01\n\nb !"#$\n')


def test_columns_that_are_not_read_are_named(generate, tmp_path):
    (tmp_path / "p.csv").write_text("System,Prompt,max_tokens\nBe brief,a,2\n")
    result = generate("--prompts", "p.csv", "--temperature", 0)
    assert result.out == "abcde\n" and "not used" in result.err and "system, max_tokens" in result.err


def test_json_lines_say_why_each_ended(generate, tmp_path):
    (tmp_path / "p.json").write_text(json.dumps(["a", "two\nlines 0"]))
    lines = generate("--prompts", "p.json", "--top-p", 0.1, "--stop", "3", "--json", "--dtype", "bf16").out.splitlines()
    assert list(map(json.loads, lines)) == [
        {"prompt": "a", "text": "bcde", "tokens": 4, "finish": "length"},
        {"prompt": "two\nlines 0", "text": "12", "tokens": 3, "finish": "stop"},
    ]


def test_text_is_printed_as_it_comes_and_controls_no_terminal(generate, monkeypatch):
    written, write = [], Display.write
    monkeypatch.setattr(Display, "write", lambda self, text: written.append(text) or write(self, text))
    assert generate("--prompt", "\x1a", "--top-k", 1).out == "\\x1a\\x1b\\x1c\\x1d\\x1e\n"
    assert written == ["\x1a\x1b", "\x1c", "\x1d", "\x1e\n"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "give --prompt"),
        (("--prompt", "a", "--prompts", "empty.txt"), "or else --prompts"),
        (("--prompts", "empty.txt"), "holds no prompts"),
        (("--prompts", "absent.txt"), "cannot read absent.txt"),
        (("--prompts", "other.jsonl"), "prompt 2 has no text"),
        (("--prompts", "other.csv"), "no header with a column named prompt"),
        (("--prompt", "a", "--stop", ""), "stop string must be some text"),
        (("--prompt", "a", "--top-p", 0), "top_p must be above 0"),
        (("--prompt", "a", "--dtype", "int8"), "int8"),
        (("--prompt", "a", "--guidance", 0), "--guidance is for a video model"),
        (("--prompt", "a", "--no-compile"), "--no-compile is for a video model"),
        (("--prompt", "a", "--no-tile-vae"), "--no-tile-vae is for a video model"),
        (("--prompt", "a", "--lora", "style"), "--lora is for a video model"),
        (("--prompt", "a", "--offload-expert"), "--offload-expert is for a video model"),
        (("--prompt", "a", "--sequence-parallel", 1), "--sequence-parallel is for a video model"),
    ],
)
def test_bad_input_gets_one_line(generate, tmp_path, words, message):
    (tmp_path / "empty.txt").write_text("\n")
    (tmp_path / "other.csv").write_text("question\na\n")
    (tmp_path / "other.jsonl").write_text('"a"\n{"question": "b"}\n')
    result = generate(*words)
    assert (result.status, result.out) == (2, "") and message in result.err
