import gzip
import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from twinops.errors import UsageError
from twinops.train.language.data import Corpus, open_corpus, open_tokenizer, prepare, preparing, readers

TEXTS = ["Zoë wrote:\nhello \u2028 world", "<|endoftext|> is text 🙂"]
RECORDS = "".join(json.dumps({"id": n, "text": text}, ensure_ascii=False) + "\n" for n, text in enumerate(TEXTS))


def documents(corpus):
    ids, is_last = corpus.read(0, corpus.tokens)
    return [corpus.tokenizer.decode(piece.tolist()) for piece in np.split(ids, np.flatnonzero(is_last) + 1)[:-1]]


def prepared(folder, files, tokenizer="bytes"):
    for name, content in files.items():
        (folder / "raw" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "raw" / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return prepare(folder / "raw", folder / "out", open_tokenizer(tokenizer))


def parquet(**columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink)
    return sink.getvalue().to_pybytes()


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
    ],
    ids=range(8),
)
def test_bad_files_name_the_cause_and_leave_nothing(tmp_path, files, message):
    with pytest.raises(UsageError, match=message):
        prepared(tmp_path, files)
    assert [path.name for path in tmp_path.iterdir()] == ["raw"]


@given(st.lists(st.text(st.characters(codec="utf-8"), min_size=1).filter(str.strip), min_size=1, max_size=5))
def test_any_text_survives_small_pieces_and_shards(texts):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(preparing, "SHARD_TOKENS", 7)
        patch.setattr(readers, "PIECE_CHARS", 3)
        records = "\n".join(json.dumps({"text": text}) for text in texts)
        assert documents(prepared(Path(folder), {"a.jsonl": records})) == texts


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
    assert AutoTokenizer.from_pretrained(tmp_path)(TEXTS).input_ids == [list(text.encode()) for text in TEXTS]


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
