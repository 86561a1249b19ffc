"""Text as it is published: zstd, Arrow, and a column of any name."""

import json
import shlex
import shutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.train.language.helpers import documents, parquet, prepared, write_files
from twinops.errors import UsageError
from twinops.train.language.data import Corpus, open_corpus, open_tokenizer, prepare, readers
from twinops.train.language.data.sources import find_sources
from twinops.train.reporting.account import Account

zstd = import_module(readers.ZSTD_MODULE)
TEXTS = ["Zoë wrote:\nhello \u2028 world", "a second document, longer than a view holds", "🙂"]


def records(texts, key="text"):
    return "".join(json.dumps({"id": 0, key: text}) + "\n" for text in texts).encode()


def frame(content, **options):
    """A frame as a pipe to the zstd program gives it: with a checksum, and with no size stated."""
    settings = {
        getattr(zstd.CompressionParameter, key): value for key, value in {"checksum_flag": 1, **options}.items()
    }
    compressor = zstd.ZstdCompressor(options=settings)
    return compressor.compress(content) + compressor.flush()


def arrow(form="stream", rows=2, options=None, /, **columns):
    table, sink = pa.table(columns), pa.BufferOutputStream()
    with getattr(pa.ipc, f"new_{form}")(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options or {})) as writer:
        writer.write_table(table, rows)
    return sink.getvalue().to_pybytes()


def read(name, content):
    with tempfile.TemporaryDirectory() as folder:
        (source,) = find_sources(write_files(Path(folder), {name: content}), None, Account())
        with source.path.open("rb") as file:
            return ["".join(one.blocks) for one in readers.DocumentReader(Account(), "text").read(source, file)]


WHOLE = records(TEXTS)
SKIPPABLE = b"\x50\x2a\x4d\x18\x04\0\0\0size"  # as pzstd puts before each frame


@pytest.mark.parametrize(
    "files",
    [
        *({name: frame(WHOLE)} for name in ("a.jsonl.zst", "a.json.zst", "a_processed.jsonl.zstd", "A.JSONL.ZST")),
        {"a.jsonl.zst": zstd.compress(WHOLE)},
        {"a.jsonl.zst": frame(WHOLE, window_log=31, enable_long_distance_matching=1)},
        {"a.jsonl.zst": SKIPPABLE + frame(WHOLE[:30]) + frame(b"") + SKIPPABLE + frame(WHOLE[30:]) + SKIPPABLE},
        {"a.jsonl.zst": frame(WHOLE.decode().replace("\n", "\r\n").encode("utf-16")), "b.jsonl.zst.part": b"\x28"},
        {f"{n}.txt.zst": frame(text.encode("utf-8-sig")) for n, text in enumerate(TEXTS)},
        {"a.arrow": arrow(text=TEXTS[:1]) + arrow(id=[1, 2], text=TEXTS[1:])},
        {"a.arrows": arrow("stream", 2, {"use_legacy_format": True}, text=TEXTS)},
        {"a.feather": arrow("file", 2, {"compression": "lz4"}, id=[1, 2, 3], text=TEXTS)},
        {"a.ipc": arrow("file", 2, {"compression": "zstd"}, TEXT=TEXTS), "b.arrow": arrow(text=pa.array([], "str"))},
    ],
    ids=range(13),
)
def test_published_forms_read_like_plain_ones(tmp_path, files):
    assert documents(prepared(tmp_path, files)) == TEXTS


@pytest.mark.parametrize("form", ["stream", "file"])
@pytest.mark.parametrize("kind", ["string", "large_string", "string_view", "binary", "dictionary"])
def test_every_kind_of_string_column(tmp_path, monkeypatch, form, kind):
    monkeypatch.setattr(readers, "_ROWS", 2)
    values = [*TEXTS, None, *TEXTS]
    column = pa.array(values).dictionary_encode() if kind == "dictionary" else pa.array(values, getattr(pa, kind)())
    corpus = prepared(tmp_path, {"a.arrow": arrow(form, 5, tag=pa.array(["x"] * 7).dictionary_encode(), text=column)})
    assert documents(corpus) == 2 * TEXTS
    assert "skipped 1 document (the text is null): a.arrow row 4" in corpus.manifest["account"]


@pytest.mark.parametrize(
    ("name", "content", "format"),
    [("part-0.zst", frame(WHOLE), "jsonl"), ("part-0", arrow(text=TEXTS), "arrow")],
    ids=["zstd", "arrow"],
)
def test_a_name_that_does_not_say_is_never_skipped(tmp_path, name, content, format):
    with pytest.raises(UsageError, match=f"does not say how to read it.*--format {format}"):
        prepared(tmp_path, {name: content})
    assert documents(prepared(tmp_path, {}, format=format)) == TEXTS


FRAMES = [frame(records([text])) for text in TEXTS]


@pytest.mark.parametrize(
    ("name", "content", "whole_at"),
    [
        ("a.jsonl.zst", b"".join(FRAMES[:2]), len(FRAMES[0])),  # which is a whole file of one frame
        ("a.txt.zst", frame(TEXTS[1].encode()), None),
        ("a.arrow", arrow("stream", 1, text=pa.array(TEXTS).dictionary_encode()), None),
        ("a.feather", arrow("file", text=TEXTS), None),
    ],
    ids=range(4),
)
def test_a_file_cut_anywhere_is_refused(name, content, whole_at):
    for size in set(range(0, len(content), 1 if name.endswith("zst") else 4)) - {whole_at}:
        with pytest.raises(UsageError, match=f"{name} is .*truncated"):
            read(name, content[:size])


@given(st.integers(0, 10**6), st.integers(1, 255))
def test_a_changed_byte_of_zstd_never_changes_the_text(place, flip):
    content = bytearray(b"".join(FRAMES))
    content[place % len(content)] ^= flip
    try:
        assert read("a.jsonl.zst", content) == TEXTS  # a header has bits to spare
    except UsageError as error:
        assert "a.jsonl.zst" in str(error)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl.zst", FRAMES[0] + b"\0" + FRAMES[1][1:], "truncated or damaged"),
        ("a.jsonl.zst", FRAMES[0] + bytes(100), "truncated or damaged"),
        ("a.jsonl.zst", WHOLE, "truncated or damaged"),
        ("a.tar.zst", FRAMES[0], "unpack it first"),
        ("a.arrow", arrow(text=TEXTS)[:-8] + bytes(100), "damaged, is truncated or is not Arrow"),
        ("a.arrow", WHOLE, "is not Arrow"),
        ("a.arrow", arrow(text=["abc", "d"]).replace(b"\3\0\0\0\4\0\0\0", b"\0\0\0\x70\4\0\0\0"), "is damaged"),
        ("a.arrow", arrow(text=[[1, 2]]), r"row 1: text must be a string, got \[1, 2\]"),
    ],
    ids=range(8),
)
def test_damage_is_named(name, content, message):
    with pytest.raises(UsageError, match=message):
        read(name, content)


def saved_to_disk(split, *shards):
    """What `datasets` writes for one split."""
    names = [f"data-{n:05d}-of-{len(shards):05d}.arrow" for n in range(len(shards))]
    state = {"_data_files": [{"filename": name} for name in names], "_fingerprint": "e377348e416f5092", "_split": None}
    files = {name: arrow(text=texts) for name, texts in zip(names, shards, strict=True)}
    files |= {"state.json": json.dumps(state, indent=2), "dataset_info.json": '{\n  "features": {}\n}'}
    return {f"{split}/{name}": content for name, content in files.items()}


def test_a_saved_data_set_is_the_shards_that_it_lists(tmp_path):
    files = saved_to_disk("train", TEXTS[:2], TEXTS[2:]) | {"dataset_dict.json": '{"splits": ["train"]}'}
    files["train/cache-adcf6715c8a37eea.arrow"] = arrow(indices=[2, 0, 1])
    files["train/data-00000-of-00001.arrow"] = arrow(text=["of an earlier save"])
    corpus = prepared(tmp_path, files)
    assert documents(corpus) == TEXTS
    assert any("skipped 2 files (beside a Hugging Face data set" in line for line in corpus.manifest["account"])
    (tmp_path / "raw/train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(UsageError, match=r"data-00001-of-00002\.arrow is missing, and state\.json lists it"):
        open_corpus(tmp_path / "raw")


def test_the_cache_of_datasets_is_read_without_the_results_of_map(tmp_path):
    files = {"json-train.arrow": arrow(text=TEXTS), "dataset_info.json": "{}"}
    files["cache-5af7ed97c3b8bf61_00000_of_00002.arrow"] = arrow(text=["MAPPED"])
    assert documents(prepared(tmp_path, files)) == TEXTS


def with_a_column(column):
    columns = {"text": ["other"] * 3, column: TEXTS}
    lines = "".join(json.dumps({"text": "other", column: text}) + "\n" for text in TEXTS).encode()
    return {"a.jsonl.zst": frame(lines), "b.parquet": parquet(**columns), "c.arrow": arrow(**columns)}


@pytest.mark.parametrize("column", ["content", "raw content", "doc.body"])
def test_a_named_column_is_read_recorded_and_in_the_command_that_mends(twinops, tmp_path, column):
    write_files(tmp_path / "raw", with_a_column(column))
    said = twinops("prepare", "--data", "raw", "--out", "out", "--text-column", column).out
    assert f"skipped 1 field (only {column} is read): text" in said
    corpus = Corpus(Path("out"))
    assert documents(corpus) == 3 * TEXTS and corpus.manifest["made_from"]["text_column"] == column
    Path("out/00000.ends").unlink()
    with pytest.raises(UsageError, match="--text-column") as refusal:
        Corpus(Path("out"))
    shutil.rmtree("out")
    assert twinops(*shlex.split(str(refusal.value).partition("again: twinops")[2])).status == 0
    assert Corpus(Path("out")).fingerprint == corpus.fingerprint


def test_the_cache_tells_columns_apart(tmp_path):
    raw = write_files(tmp_path, with_a_column("content"))
    assert documents(open_corpus(raw)) == ["other"] * 9
    assert documents(open_corpus(raw, text_column="content")) == 3 * TEXTS


@pytest.mark.parametrize("name", list(with_a_column("content")))
def test_a_missing_column_names_those_that_there_are(tmp_path, name):
    raw = write_files(tmp_path / "raw", with_a_column("content"))
    with pytest.raises(UsageError, match=r"called body, and has \['text', 'content'\]; --text-column"):
        prepare(raw / name, tmp_path / "out", open_tokenizer(), text_column="body")


def test_a_column_that_plays_no_part_is_noted(tmp_path, capsys):
    out = prepared(tmp_path, {"a.txt": "prose"}, text_column="content").folder
    assert "note: 1 file read whole, with no column content: a.txt" in capsys.readouterr().out
    open_corpus(out, text_column="body")
    assert "prepared from the column content, not body" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "library"), [("a.jsonl.zst", readers.ZSTD_MODULE), ("a.arrow", "pyarrow")])
def test_a_missing_library_names_its_install_command(monkeypatch, name, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(UsageError, match=rf'needs {library.partition(".")[0]}.*: run pip install "\.\[text\]"'):
        read(name, b"content")
