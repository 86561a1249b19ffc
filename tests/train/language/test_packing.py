import tempfile
from itertools import pairwise
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from twinops.train.language.data import PackedText, open_tokenizer
from twinops.train.language.data.packing import shuffled
from twinops.train.language.data.preparing import RawText, write_corpus
from twinops.train.language.data.readers import Document

EOS = 256


@given(st.lists(st.text("abc", min_size=1, max_size=30), min_size=1, max_size=8), st.integers(2, 16))
def test_an_epoch_predicts_each_token_once_and_never_across_documents(texts, length):
    with tempfile.TemporaryDirectory() as folder:
        raw = RawText([], {"data": "test"}, built_in=[Document("", [one]) for one in texts])
        corpus = write_corpus(raw, Path(folder), open_tokenizer())
        text = PackedText(corpus, sequence_length=length, seed=3, validation_share=0.3)
        held_out = text.validation_batch(range(text.validation_rows), text.validation_rows + 1)
        batches = text.batch(range(text.training_rows)), held_out
    pairs = []
    for batch in batches:
        ids, labels, offsets = (x.flatten().tolist() for x in (batch.input_ids, batch.labels, batch.cu_seqlens))
        pairs += [pair for pair in zip(ids, labels, strict=True) if pair[1] != -100]
        assert offsets == sorted(offsets) and set(range(0, len(ids) + 1, length)) <= set(offsets)
        for start, end in pairwise(offsets):
            assert all(label == -100 for label in labels[start:end][[*ids[start:end], EOS].index(EOS) :])
    assert sorted(pairs) == sorted(pair for one in texts for pair in pairwise([*one.encode(), EOS]))
    assert sum(batch.tokens for batch in batches) == len(pairs)


@given(st.integers(1, 300), st.text(max_size=3))
def test_the_shuffle_is_a_permutation(size, key):
    assert sorted(shuffled(index, size, key) for index in range(size)) == list(range(size))
