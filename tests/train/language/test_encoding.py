"""`prepare` keeps every core busy, in order, with a bounded amount of text in hand."""

import json
import threading
import tracemalloc
from itertools import count, islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.train.language.helpers import prepared, sentencepiece_like, write_files
from twinops.errors import UsageError
from twinops.train.language.data import encoding, open_tokenizer, prepare, preparing, readers
from twinops.train.language.data.encoding import encode_on_all_cores, read_ahead

CORES = 4


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(encoding, "usable_cores", lambda: CORES)


class Own:
    """A user's tokenizer, with the protocol's members alone."""

    def __init__(self, encode_pieces):
        stored = open_tokenizer()
        self.vocab_size, self.eos_id, self.bos_id, self.fingerprint = 257, 256, None, "own"
        self.encode, self.decode, self.save = stored.encode, stored.decode, stored.save
        self.encode_pieces = encode_pieces


def test_each_core_has_a_batch_and_the_order_is_kept(monkeypatch):
    together, finished = threading.Barrier(CORES, timeout=60), [threading.Event() for _ in range(CORES + 1)]
    finished[CORES].set()

    def last_first(tokenizer, texts):
        together.wait()
        assert finished[texts[0] + 1].wait(60)
        finished[texts[0]].set()
        return texts[0]

    monkeypatch.setattr(encoding, "encode", last_first)
    assert list(encode_on_all_cores(open_tokenizer(), ([n] for n in range(CORES)))) == list(range(CORES))


@pytest.mark.parametrize(
    "ahead", [lambda batches: encode_on_all_cores(open_tokenizer(), batches), lambda batches: read_ahead(batches, 3)]
)
def test_reading_stays_a_few_batches_ahead_and_leaves_no_thread(ahead):
    threads, taken = set(threading.enumerate()), count()
    results = ahead([str(number)] for number in taken)
    assert len(list(islice(results, 50))) == 50
    results.close()
    assert next(taken) <= 50 + 2 * (CORES + 1) and set(threading.enumerate()) <= threads


@given(st.lists(st.text("ab é", max_size=20), max_size=5))
def test_arrays_hold_the_ids_that_lists_do(tmp_path_factory, texts):
    sentencepiece_like().save(path := str(tmp_path_factory.getbasetemp() / "sentencepiece.json"))
    for tokenizer in (open_tokenizer(), open_tokenizer(path)):
        (ids, lengths), expected = encoding.encode(tokenizer, texts), tokenizer.encode_pieces(texts)
        assert (ids.tolist(), lengths.tolist()) == ([n for one in expected for n in one], list(map(len, expected)))


def test_a_tokenizer_of_the_users_own_has_one_batch_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(preparing, "BATCH_PIECES", 1)
    files, threads = {f"{n}.txt": f"text {n}" for n in range(20)}, set()

    def encode_pieces(texts):
        threads.add(threading.get_ident())
        return [tuple(text.encode()) for text in texts]

    corpus = prepare(write_files(tmp_path / "raw", files), tmp_path / "own", Own(encode_pieces))
    assert corpus.fingerprint == prepared(tmp_path, {}).fingerprint and len(threads) == 1


@pytest.mark.parametrize(
    ("ids", "message"), [([[-1]], "outside its own"), ([[257]], "outside its own"), ([], "0 lists of ids for 1 texts")]
)
def test_wrong_ids_are_refused(tmp_path, ids, message):
    with pytest.raises(UsageError, match=message):
        prepare(write_files(tmp_path / "raw", {"a.txt": "text"}), tmp_path / "out", Own(lambda texts: ids))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_a_large_file_is_never_held_whole(tmp_path, monkeypatch, name):
    monkeypatch.setattr(preparing, "BATCH_CHARS", 2**14)
    monkeypatch.setattr(readers, "PIECE_CHARS", 2**14)
    raw = write_files(tmp_path / "raw", {name: (json.dumps({"text": "word " * 1600}) + "\n") * 1500})
    tracemalloc.start()
    try:
        prepare(raw, tmp_path / "out", open_tokenizer())
        assert tracemalloc.get_traced_memory()[1] < (raw / name).stat().st_size / 3
    finally:
        tracemalloc.stop()
