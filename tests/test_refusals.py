"""What any command says to input that is repeated, absurd, or meant for the terminal."""

import tomllib
import tracemalloc
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from twinops.cli.settings import settings_from
from twinops.errors import UsageError
from twinops.terminal import printable
from twinops.train.reporting.account import Account
from twinops.train.settings import to_toml

CODE = "\x1b]0;title\x07"


@pytest.mark.parametrize(
    "words",
    [
        "prepare --data a --data b --out c",
        "train --set data.path=a --set data.path=b",
        "train wan-tiny --prompts a --prompts b",
        "generate --model m --prompt a --prompt b",
    ],
)
def test_a_second_input_is_refused_and_not_dropped(twinops, words):
    done = twinops(*words.split())
    assert done.status == 2 and "is given 2 times, and takes one value" in done.err and not list(Path().iterdir())


def test_a_second_folder_of_clips_is_refused_and_not_dropped(twinops):
    done = twinops("train", "wan-tiny", "--data=a", "--data", "b")
    assert done.status == 2 and "--data is given 2 times, which is for a mixture of texts" in done.err
    assert not list(Path().iterdir())


def test_a_later_setting_overrides_with_a_note(twinops, capsys):
    Path("a.txt").write_text("a")
    done = twinops("prepare", "--data", "a.txt", "--out", "b", "--out", "c")
    assert done.status == 0 and "--out is given 2 times, and the last one holds" in done.err and Path("c").is_dir()
    assert settings_from(None, {}, ["steps=3", "steps=4"], None).steps == 4
    assert "steps is given 2 times" in capsys.readouterr().err


@pytest.mark.parametrize("order", [1, -1])
def test_a_table_and_a_key_in_it_are_refused_in_either_order(order):
    with pytest.raises(UsageError, match="but so is the whole of attn"):
        settings_from(None, {}, ["model.attn.num_heads=2", "model.attn={layers=[0]}"][::order], None)


DEEP, LARGE = "more than 16", "more than 64 bits"
ABSURD = {
    "a long key": ("a." * 12000 + "a = 1", [], DEEP),
    "quoted parts": ('"a\\"" . ' * 12000 + "a = 1", [], DEEP),
    "a long header": ("[[" + "'a'." * 12000 + "a]]", [], DEEP),
    "a key in an inline table": ("model = {x = 1, " + "a." * 12000 + "a = 1}", [], DEEP),
    "short keys in inline tables": ("model.attn = " + "{a.a.a = " * 100 + "1" + "}" * 100, [], DEEP),
    "lists": ("model.attn = " + "[" * 5000, [], DEEP),
    "many keys": ("\n".join(f"k{n}.a.a.a.a.a.a.a.a = 1" for n in range(9000)), [], "thousands of keys"),
    "many tables": ("\n".join(f"[k{n}]" for n in range(200_000)), [], "thousands of keys"),
    "many inline tables": ("a = [" + "{}," * 10**6 + "]", [], "thousands of keys"),
    "many numbers": ("a = [" + "-1," * 2**20 + "]", [], "thousands of keys"),
    "digits": ("steps = " + "9" * 5000, [], LARGE),
    "fewer digits": ("optimizer.lr = " + "9" * 400, [], LARGE),
    "hexadecimal digits": ("steps = 0x" + "f" * 5000, [], LARGE),
    "a key by --set": ("", ["model.attn." + "a." * 5000 + "a=1"], DEEP),
    "lists by --set": ("", ["seed=" + "[" * 5000], "seed must be a whole number"),
    "digits by --set": ("", ["steps=0x" + "f" * 5000], "steps must be a whole number"),
    "a second line by --set": ("", ["steps=1\nseed=2"], "steps must be a whole number"),
}


@pytest.mark.parametrize("case", ABSURD)
def test_absurd_settings_are_refused_briefly_and_in_little_memory(tmp_path, case):
    text, assignments, cause = ABSURD[case]
    (path := tmp_path / "c.toml").write_text(text or "steps = 1")
    settings_from(None, {}, [], None)  # imports
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match=cause) as refusal:
            settings_from(str(path), {}, assignments, None)
        assert tracemalloc.get_traced_memory()[1] < 2**25 and len(str(refusal.value)) < 400
    finally:
        tracemalloc.stop()


def test_a_prompt_may_look_like_deep_settings():
    for prompt in ("[" * 5000, "{" + "a." * 99, "9" * 30 + " bottles"):
        assert settings_from(None, {}, [f"sample.prompt={prompt}"], None).sample.prompt == prompt


@pytest.mark.parametrize("allocate", [torch.empty, np.empty, bytearray])
def test_running_out_of_host_memory_is_a_plain_error(twinops, monkeypatch, allocate):
    monkeypatch.setattr("twinops.train.launch.train", lambda *_, **__: allocate(2**55))
    done = twinops("train")
    assert done.status == 1 and done.err.startswith("error: the host ran out of memory")


@given(st.text(st.characters(categories=["Cc", "Cs", "L", "Zs"])))
def test_printable_text_has_no_control_character_and_keeps_the_rest(text):
    obeyed = [c for c in text if unicodedata.category(c) in ("Cc", "Cs") and c not in "\n\t"]
    assert not set(obeyed) & set(printable(text)) and (printable(text) == text) == (not obeyed)


@pytest.mark.parametrize(
    "words",
    [
        ["train", f"{CODE}.toml"],
        ["train", "--steps", CODE],
        ["train", "lm-tiny", CODE],
        ["train", f"--{CODE}"],
        ["prepare", "--data", CODE, "--out", "a"],
        ["export", "--model", CODE, "--out", "a"],
        ["replay", CODE],
        ["import-flags", CODE],
    ],
)
def test_no_refusal_passes_an_escape_code_to_the_terminal(twinops, words):
    done = twinops(*words)
    assert done.status == 2 and done.err and "\x1b]" not in done.out + done.err


@pytest.mark.parametrize("words", ["train", "replay", "generate --model"])
def test_a_name_that_no_file_can_have_is_refused_briefly(twinops, words):
    done = twinops(*words.split(), "x" * 10_000)
    assert done.status == 2 and done.err.startswith("error: ") and len(done.err) < 2000


@given(st.text(st.characters(categories=["Cc", "Cf", "L", "Po"])))
def test_written_settings_are_printable_and_read_back(text):
    written = to_toml({"prompt": text})
    assert printable(written) == written and tomllib.loads(written) == {"prompt": text}


def test_an_account_counts_each_fate_and_keeps_three_examples():
    account = Account()
    account.noticed("document", "with an end mark", "a.txt")
    for number in range(1200):
        account.skipped("clip", "no caption", f"{number}.mp4")
    account.read("row", "text", "a.parquet", 7)
    account.read("row", "text", "b.parquet", 0)
    assert list(account.lines()) == [
        "read 7 rows as text: a.parquet",
        "skipped 1,200 clips (no caption): 0.mp4, 1.mp4, 2.mp4, ...",
        "note: 1 document with an end mark: a.txt",
    ]
