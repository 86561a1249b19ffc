import gzip
import json
import tempfile
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.train.language.helpers import documents, parquet, prepared, sentencepiece_like, write_files
from twinops.errors import UsageError
from twinops.train.language.data import Corpus, open_corpus, open_tokenizer, prepare, preparing, readers

TEXTS = ["Zoë wrote:\nhello \u2028 world", "<|endoftext|> is text 🙂"]
RECORDS = "".join(json.dumps({"id": n, "text": text}, ensure_ascii=False) + "\n" for n, text in enumerate(TEXTS))
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
CHECKED = {"write_page_checksum": True, "compression": "none"}


@pytest.mark.parametrize(
    "files",
    [
        {"a.jsonl": RECORDS},
        {"A.JSONL": ("\n" + RECORDS + "\n\n").replace("\n", "\r\n").encode("utf-8-sig")},
        {"a.jsonl": RECORDS.rstrip().encode("utf-16")},
        {"a.jsonl.gz": gzip.compress(RECORDS.encode(), mtime=0), "README.md": "about", ".DS_Store": b"\0"},
        {"a.jsonl": RECORDS + '{"text": null}\n{"text": " "}\n'},
        {"a.parquet": parquet(text=[TEXTS[0], None, TEXTS[1]], score=[1, 2, 3])},
        {"a.txt": TEXTS[0].replace("\n", "\r\n").encode("utf-8-sig"), "b/c.md": TEXTS[1].encode("utf-16")},
    ],
    ids=range(7),
)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, files):
    assert documents(prepared(tmp_path, files)) == TEXTS


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.jsonl": RECORDS + '{"text": "cut'}, "a.jsonl, line 3: not valid JSON"),
        ({"a.jsonl": '{"body": "x"}'}, r"needs one key called text, and has \['body'\]"),
        ({"a.jsonl": '{"text": 5}'}, "text must be a string"),
        ({"a.txt": "one\ncafé".encode("cp1252")}, "a.txt, line 2: bytes that are not UTF-8"),
        ({"a.parquet": parquet(content=["x"])}, "needs one column called text"),
        ({"a.parquet": parquet(text=TEXTS)[:-20]}, "truncated or is not parquet"),
        ({"a.csv": "text\nx"}, "convert it to JSON Lines"),
        ({"a.txt": " \n"}, "holds no text"),
        *[({name: LFS_POINTER}, "run git lfs pull") for name in ("a.txt", "a.json.gz", "a.parquet")],
        ({"a.parquet": parquet(CHECKED, text=["abcdef"]).replace(b"abcdef", b"abcdeg")}, "is damaged.*checksum"),
    ],
    ids=range(12),
)
def test_bad_files_name_the_cause_and_leave_nothing(tmp_path, files, message):
    with pytest.raises(UsageError, match=message):
        prepared(tmp_path, files)
    assert [path.name for path in tmp_path.iterdir()] == ["raw"]


@given(st.lists(st.text(st.characters(codec="utf-8"), min_size=1).filter(str.strip), min_size=1, max_size=5))
def test_any_text_survives_small_pieces_and_shards(texts):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr("twinops.train.language.data.corpus.SHARD_TOKENS", 7)
        patch.setattr(readers, "PIECE_CHARS", 3)
        patch.setattr(readers, "CONTEXT_CHARS", 2)
        records = "\n".join(json.dumps({"text": text}) for text in texts)
        assert documents(prepared(Path(folder), {"a.jsonl": records})) == texts


def digits_in_threes():
    vocab = {token: n for n, token in enumerate(["a", "b", " ", "\n", "1", "11", "111", "ab", "</s>"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("a", "b"), ("1", "1"), ("11", "1")]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\d{1,3}"), "isolated")
    return tokenizer


def unigram():
    pieces = [("<unk>", 0.0), ("</s>", 0.0), ("▁", -2.0), ("a", -3.0), ("b", -3.1), ("ab", -3.3), ("▁ab", -3.7)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.add_special_tokens(["<unk>", "</s>"])
    return tokenizer


@pytest.mark.parametrize("make", [sentencepiece_like, digits_in_threes, unigram])
@given(st.lists(st.sampled_from(["a", "ab", "ab ab", " ", "\n", "1" * 40, "ab" * 20]), min_size=20, max_size=60))
def test_a_long_document_has_the_ids_of_the_whole(make, words):
    text, whole = "b" + "".join(words), make()
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "PIECE_CHARS", 5)
        patch.setattr(readers, "CONTEXT_CHARS", 8)
        patch.setattr(preparing, "BATCH_PIECES", 2)
        whole.save(path := f"{name}/t.json")
        corpus = prepared(Path(name), {"a.txt": text, "b.jsonl": json.dumps({"text": text})}, path)
        assert corpus.read(0, corpus.tokens)[0].tolist() == 2 * [*whole.encode(text).ids, whole.token_to_id("</s>")]


def test_a_long_document_is_never_held_whole():
    for text in ("word " * 200_000, "字" * 1_000_000):
        pieces = list(readers.split_document(readers.Document("", readers.in_blocks(text)), open_tokenizer()))
        assert "".join(piece.text for piece in pieces) == text
        assert max(len(piece.text) for piece in pieces) <= 2 * readers.PIECE_CHARS


def test_dropout_truncation_and_padding_change_no_id(tmp_path):
    tokenizer, text = sentencepiece_like(), "ab ab ab ab ab ab ab ab"
    expected = [*tokenizer.encode(text).ids, 5]
    tokenizer.model.dropout = 0.9
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=50, pad_id=5, pad_token="</s>", direction="left")
    tokenizer.save(path := str(tmp_path / "t.json"))
    corpus = open_corpus(prepared(tmp_path, {"a.txt": text}, path).folder, path)
    assert corpus.read(0, corpus.tokens)[0].tolist() == expected
    stored = AutoTokenizer.from_pretrained(corpus.folder)
    assert (stored(text).input_ids, stored.pad_token, stored.padding_side) == (expected[:-1], "</s>", "left")


def test_a_data_set_as_it_was_downloaded(tmp_path, capsys):
    beside = ["md5.txt", "a.sha256.txt", "urls.txt", "croissant.json", "DATASHEET.md", "train-1.jsonl.part"]
    files = dict.fromkeys(beside, "{") | {"train-0.jsonl": RECORDS, "test/0.jsonl": '{"text": "held out"}'}
    assert documents(prepared(tmp_path, files | {"latest.jsonl": ""})) == ["held out", *TEXTS]
    assert {
        "skipped 2 files (checksums): a.sha256.txt, md5.txt",
        "skipped 1 file (an unfinished download): train-1.jsonl.part",
        "note: 1 file named as a test or validation split, and trained on like the rest: test/0.jsonl",
    } <= set(capsys.readouterr().out.splitlines())


def test_a_second_file_after_data_is_not_just_a_bad_config(twinops):
    write_files(Path(), {"a.jsonl": RECORDS, "b.jsonl": RECORDS})
    assert "b.jsonl was taken for the config" in twinops("prepare", "--data", "a.jsonl", "b.jsonl", "--out", "x").err


def test_the_account_says_what_became_of_each_input(tmp_path, capsys):
    files = {
        "a.jsonl": RECORDS + '{"text": null}\n\n{"text": " "}\n',
        "b.parquet": parquet(text=["x", None], url=["u", "v"]),
        "c.txt": "",
        "d.jsonl": "",
        "e.md": "same",
        "f.md": "same",
    }
    files |= dict.fromkeys(["SHA256SUMS", "md5sum.txt", "README.md", "load.py", ".env", ".git/x", "a.jsonl~"], "x")
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw/latest").symlink_to("gone")
    corpus = prepared(tmp_path, files | {"_SUCCESS": "", "index.bin": b"\0"})
    assert documents(corpus) == [*TEXTS, "x", "same", "same"]
    said = capsys.readouterr().out.splitlines()
    assert said == corpus.manifest["account"]
    assert set(said) == {
        "read 2 files as JSON Lines: a.jsonl, d.jsonl",
        "read 1 file as parquet: b.parquet",
        "read 3 files as text: c.txt, e.md, f.md",
        "skipped 1 folder (hidden): .git",
        "skipped 1 file (hidden): .env",
        "skipped 1 file (left by an editor or the system): a.jsonl~",
        "skipped 1 file (empty): _SUCCESS",
        "skipped 1 file (not text): index.bin",
        "skipped 1 file (a link that leads nowhere): latest",
        "skipped 2 files (a note or a script beside the data): load.py, README.md",
        "skipped 2 files (checksums): md5sum.txt, SHA256SUMS",
        "skipped 2 fields (only text is read): id, url",
        "skipped 2 documents (the text is null): a.jsonl line 3, b.parquet row 2",
        "skipped 2 documents (blank): a.jsonl line 5, c.txt",
        "note: 1 file with no records: d.jsonl",
        "note: 1 file with the same content as an earlier one: f.md",
        "note: 1 document with a written end mark or special token, which is read as plain text and ends no document: "
        "<|endoftext|> in a.jsonl line 2",
    }
    for _ in ("prepared", "from the cache"):
        open_corpus(tmp_path / "raw")
        assert set(capsys.readouterr().out.splitlines()) == set(said)


@pytest.mark.parametrize(
    ("make", "text", "note"),
    [
        (unigram, "a é b é", "2 unknown tokens for text that the tokenizer lacks: a.txt"),
        (unigram, "a</s>b", "is read as that token and ends no document: </s> in a.txt"),
        (sentencepiece_like, "aéb", r"1 document with characters that the tokenizer drops: '\xe9' in a.txt"),
    ],
)
def test_text_that_a_tokenizer_loses_or_takes_for_a_token_is_noted(tmp_path, capsys, make, text, note):
    make().save(path := str(tmp_path / "t.json"))
    prepared(tmp_path, {"a.txt": text, "b.txt": "ab ab"}, path)
    _, said = capsys.readouterr().out.splitlines()
    assert said.endswith(note)


@pytest.mark.parametrize(
    ("files", "format"),
    [
        ({"part-0.gz": gzip.compress(RECORDS.encode()), "README.md": "about", "load.py": "x"}, "jsonl"),
        ({"a.jsonl": RECORDS.split("\n")[0], "part-1": gzip.compress(RECORDS.split("\n")[1].encode())}, "jsonl"),
        ({"a.jsonl.1": RECORDS}, "jsonl"),
        ({"a.jsonl.txt": RECORDS}, "jsonl"),
        ({"part-0": parquet(text=TEXTS), "plot.png": b"\x89PNG\0"}, "parquet"),
        ({"main.py": TEXTS[0], "package.json": TEXTS[1], "a.zip": b"PK\0", "a.so": b"\0", "run": b"\0"}, "text"),
    ],
    ids=range(6),
)
def test_a_name_that_does_not_say_needs_a_format(tmp_path, files, format):
    with pytest.raises(UsageError, match=r"does not say how to read it.*--format jsonl|unpack it first"):
        prepared(tmp_path, files)
    assert documents(prepared(tmp_path, files, format=format)) == TEXTS


def test_format_is_a_flag_and_overrules_a_name_where_it_can_mean_nothing_else(twinops, tmp_path):
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw/a.txt").write_text(RECORDS)
    for number, data in enumerate(("raw", "raw/a.txt")):
        said = twinops("prepare", "--data", data, "--out", number, "--format", "jsonl").out
        assert "read 1 file as JSON Lines: a.txt" in said and "prepared 2 documents" in said
    assert "text, jsonl, parquet or arrow" in twinops("prepare", "--data", "raw", "--out", "x", "--format", "csv").err
    (tmp_path / "a.jsonl.xz").write_bytes(b"\xfd7zXZ")
    assert "unpack it" in twinops("prepare", "--data", "a.jsonl.xz", "--out", "x", "--format", "jsonl").err
    (tmp_path / "raw/b.parquet").symlink_to("gone")
    assert "b.parquet is a broken link" in twinops("prepare", "--data", "raw", "--out", "x").err


def test_a_file_that_grows_while_it_is_read_is_refused(tmp_path, monkeypatch):
    (path := tmp_path / "a.jsonl").write_text(RECORDS)
    monkeypatch.setattr(preparing, "BATCH_PIECES", 1)

    def encode_each(batches):
        for texts in batches:
            path.write_text(RECORDS + "\n")
            yield open_tokenizer().encode_pieces(texts)

    with pytest.raises(UsageError, match="changed while it was read"):
        prepare(path, tmp_path / "out", open_tokenizer(), encode_each=encode_each)


def test_a_hugging_face_tokenizer_with_ids_beyond_16_bits(tmp_path):
    words = {f"w{n}": n for n in range(70_000)} | {"</s>": 70_000}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "words.json"))
    prepared(tmp_path, {"a.txt": "w69999 w65536 w7"}, str(tmp_path / "words.json"))
    (tmp_path / "words.json").unlink()
    corpus = open_corpus(tmp_path / "out")
    assert corpus.read(0, 4)[0].tolist() == [69_999, 65_536, 7, 70_000]
    with pytest.raises(UsageError, match="token id 70000, beyond the model's vocabulary of 32000"):
        corpus.require_vocabulary(32_000)


def test_transformers_reads_the_byte_tokenizer(tmp_path):
    open_tokenizer("bytes").save(tmp_path)
    as_plain_text = AutoTokenizer.from_pretrained(tmp_path, split_special_tokens=True)
    assert as_plain_text(TEXTS).input_ids == [list(text.encode()) for text in TEXTS]


def test_raw_text_is_prepared_again_only_when_it_changes(tmp_path):
    (path := tmp_path / "a.txt").write_text("one")
    first = open_corpus(path)
    assert open_corpus(path).folder == first.folder
    path.write_text("two")
    assert documents(open_corpus(path)) == ["two"]


def test_a_prepared_folder_is_checked_and_never_overwritten(tmp_path):
    out = prepared(tmp_path, {"a.jsonl": RECORDS}).folder
    with pytest.raises(UsageError, match="never overwritten"):
        prepared(tmp_path, {})
    manifest = (out / "corpus.json").read_text()
    for old, new, message in (('"uint16"', '"uint32"', "bytes, but"), ('"version": 1', '"version": 2', "upgrade")):
        (out / "corpus.json").write_text(manifest.replace(old, new))
        with pytest.raises(UsageError, match=message):
            Corpus(out)


def test_a_tokenizers_release_with_another_interface_is_named(tmp_path, monkeypatch):
    (tmp_path / "tokenizer.json").write_text("{}")
    monkeypatch.setattr(tokenizers, "__version__", "1.0.0")
    with pytest.raises(UsageError, match=r'tokenizers 1\.0\.0 is not supported: run pip install "tokenizers<1"'):
        open_tokenizer(str(tmp_path / "tokenizer.json"))
