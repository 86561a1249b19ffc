import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers

from twinops.train.language.data import open_tokenizer, prepare


def documents(corpus):
    ids, is_last = corpus.read(0, corpus.tokens)
    return [corpus.tokenizer.decode(piece.tolist()) for piece in np.split(ids, np.flatnonzero(is_last) + 1)[:-1]]


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def prepared(folder, files, tokenizer="bytes", **options):
    return prepare(write_files(folder / "raw", files), folder / "out", open_tokenizer(tokenizer), **options)


def parquet(options=None, /, **columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, **options or {})
    return sink.getvalue().to_pybytes()


def sentencepiece_like():
    """Llama 2's pipeline: no pre-tokenizer, and a normalizer that puts a space before any text."""
    model = tokenizers.models.BPE({"▁": 0, "a": 1, "b": 2, "ab": 3, "▁ab": 4}, [("a", "b"), ("▁", "ab")])
    tokenizer, normalizers = tokenizers.Tokenizer(model), tokenizers.normalizers
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens(["</s>"])
    return tokenizer
