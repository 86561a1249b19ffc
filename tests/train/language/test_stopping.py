"""A `prepare` that was stopped goes on to the bytes of an unbroken one, and keeps only the work that still holds."""

import gzip
import json
import os
import shlex
import shutil
import signal
import tempfile
from functools import partial
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from tests.train.language.helpers import documents, parquet, sentencepiece_like, write_files
from tests.train.parallel.ranks import command, succeed
from twinops.errors import UsageError
from twinops.train.language.data import Corpus, open_corpus, open_tokenizer, preparing, readers
from twinops.train.language.data import corpus as corpus_module
from twinops.train.language.data import prepare as prepare_text

BYTES = open_tokenizer()


def records(texts, **others):
    return "".join(json.dumps({"text": text, **others}) + "\n" for text in texts)


def numbered(name, count=8):
    return records((f"{name} number {n}" for n in range(count)), content="another column")


FILES = {f"{name}.jsonl": numbered(name) for name in "ace"}  # twelve batches


def make_small(set_value=setattr):
    set_value(preparing, "BATCH_PIECES", 2)
    set_value(corpus_module, "SHARD_TOKENS", 50)
    set_value(corpus_module, "BLOCK_BYTES", 16)
    set_value(readers, "PIECE_CHARS", 12)
    set_value(readers, "CONTEXT_CHARS", 4)


@pytest.fixture(autouse=True)
def small(monkeypatch):
    make_small(monkeypatch.setattr)


@pytest.fixture
def raw(tmp_path):
    return write_files(tmp_path / "raw", FILES)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def prepare(raw, out, tokenizer=BYTES, stop_after=None, **options):
    """Return the texts that were encoded. Ctrl-C comes once `stop_after` batches are written, if there are more."""
    encoded = []

    def encode_each(batches):
        for number, texts in enumerate(batches):
            if number == stop_after:
                raise KeyboardInterrupt
            encoded.extend(texts)
            yield tokenizer.encode_pieces(texts)

    try:
        prepare_text(raw, out, tokenizer, encode_each=encode_each, **options)
    except KeyboardInterrupt:
        assert stop_after is not None
    return encoded


def unbroken(raw, tokenizer=BYTES, **options):
    with tempfile.TemporaryDirectory() as folder:
        return contents(prepare_text(raw, Path(folder), tokenizer, **options).folder)


def with_a_start_token(folder, unknown):
    tokenizer = sentencepiece_like()
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.model.unk_token = unknown
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 6)])
    tokenizer.save(path := str(folder / "t.json"))
    return open_tokenizer(path)


TEXT = st.lists(st.sampled_from(["ab", " ", "a b", "é", "</s>", "ab ab ab ab "]), max_size=8).map("".join)
TEXTS = st.lists(st.none() | TEXT, max_size=6)


@given(st.tuples(TEXTS, TEXTS, TEXT), st.lists(st.integers(0, 4), min_size=1, max_size=4), st.sampled_from([None, "b"]))
def test_any_stops_give_the_same_bytes_and_repeat_no_work(texts, stops, unknown):
    files = {
        "a.jsonl.gz": gzip.compress(records(texts[0], id=1).encode()),
        "b.jsonl": "",
        "c.parquet": parquet(text=texts[1], id=texts[1], url=texts[1]),
        "d.txt": f"ab {texts[2]} " * 3,
        "e.txt": f"ab {texts[2]} " * 3,
        "f.txt": " ",
    }
    with tempfile.TemporaryDirectory() as name:
        raw, out = write_files(Path(name, "raw"), files), Path(name, "out")
        tokenizer, encoded = with_a_start_token(Path(name), unknown), []
        for stop in (*stops, None):
            if not (out / "corpus.json").exists():
                encoded += prepare(raw, out, tokenizer, stop)
        assert contents(out) == unbroken(raw, tokenizer)
        assert encoded == prepare(raw, Path(name, "again"), tokenizer)


@given(st.integers(0, 100), st.sampled_from(["cut", "zero", "lose", "grow"]), st.floats(0, 1))
def test_what_a_power_cut_leaves_is_kept_only_where_it_is_whole(which, damage, share):
    with tempfile.TemporaryDirectory() as name:
        raw, out = write_files(Path(name, "raw"), FILES), Path(name, "out")
        prepare(raw, out, stop_after=9)
        paths = [*sorted(out.glob("[0t]*")), *[out / "corpus.journal"] * 8]
        content = (path := paths[which % len(paths)]).read_bytes()
        first = content.index(b"\n") + 1 if path.suffix == ".journal" else 0
        at = first + int(share * (len(content) - first))
        if damage == "lose" and not first:
            path.unlink()
        elif damage == "grow" and path == max(out.glob(f"*{path.suffix}")):  # only the last shard is appended to
            path.write_bytes(content + b"more")
        else:
            path.write_bytes(content[:at] + (bytes(4) + content[at + 4 :] if damage == "zero" else b""))
        prepare(raw, out)
        assert contents(out) == unbroken(raw)


def edit_unseen(raw):
    before = (path := raw / "c.jsonl").stat()
    path.write_text(FILES["c.jsonl"].replace("number 0", "NUMBER 0"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "first_again"),
    [
        (edit_unseen, "c NUMBER 0"),
        (lambda raw: (raw / "c.jsonl").unlink(), "e number 0"),
        (lambda raw: (raw / "a.jsonl").rename(raw / "b.jsonl"), "a number 0"),
        (lambda raw: write_files(raw, {"b.jsonl": numbered("b")}), "b number 0"),
        (lambda raw: write_files(raw, {"e.jsonl": numbered("e", 9)}), "e number 0"),
        (lambda raw: write_files(raw, {"f.jsonl": numbered("f")}), "e number 2"),
        (lambda raw: os.utime(raw / "a.jsonl", (0, 0)), "e number 2"),
    ],
    ids=["edited", "removed", "renamed", "inserted", "grown", "added after", "touched"],
)
def test_work_is_kept_up_to_the_first_file_that_changed(raw, out, capsys, change, first_again):
    prepare(raw, out, stop_after=9)
    change(raw)
    assert prepare(raw, out)[0] == first_again
    assert ("the files have changed" in capsys.readouterr().out) == (first_again != "e number 2")
    assert contents(out) == unbroken(raw)


def test_another_format_keeps_nothing(raw, out):
    prepare(raw / "a.jsonl", out, stop_after=2)
    prepare(raw / "a.jsonl", out, format="text")
    assert documents(Corpus(out)) == [FILES["a.jsonl"]]


def test_nothing_is_kept_that_was_read_after_its_file_changed(tmp_path, out):
    text = numbered("a")
    path = write_files(tmp_path, {"a.jsonl": text}) / "a.jsonl"

    def encode_each(batches):
        for texts in batches:
            yield BYTES.encode_pieces(texts)
            if texts[0] == "a number 0":
                path.write_text(text.replace("number", "other"))

    with pytest.raises(UsageError, match="changed while it was read"):
        prepare_text(path, out, BYTES, encode_each=encode_each)
    path.write_text(text)
    assert prepare(path, out, stop_after=1) == ["a number 2", "a number 3"]


def test_a_bad_record_loses_none_of_the_files_before_it(raw, out):
    write_files(raw, {"e.jsonl": FILES["e.jsonl"] + "{"})
    with pytest.raises(UsageError, match=r"e\.jsonl, line 9"):
        prepare_text(raw, out, BYTES)
    write_files(raw, FILES)
    assert prepare(raw, out)[0] == "e number 0" and contents(out) == unbroken(raw)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--data", "raw", "--tokenizer", "t.json"], "with another tokenizer"),
        (["--data", "raw", "--text-column", "content"], "from another column"),
        (["--data", "raw/c.jsonl"], "from other text"),
    ],
)
def test_another_command_is_refused_and_told_how_to_finish(twinops, raw, out, words, cause):
    sentencepiece_like().save("t.json")
    prepare(raw, out, stop_after=5)
    before, refused = contents(out), twinops("prepare", *words, "--out", out)
    assert refused.status == 2 and f"is partly prepared, {cause}" in refused.err and contents(out) == before
    assert "going on after" in twinops(*shlex.split(refused.err.partition("finish it: twinops")[2])).out
    assert contents(out) == unbroken(raw)


def test_the_text_and_the_folder_may_move(raw, out):
    prepare(raw, out, stop_after=5)
    raw, out = raw.rename(raw.with_name("moved")), out.rename(raw.with_name("moved") / "out")
    assert prepare(raw, out)[0] == "c number 2"
    assert contents(out.rename(raw.with_name("out"))) == unbroken(raw)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"version": 2}, "another release"), ({"reading": 1}, "another release"), ({"format": "other"}, "is damaged")],
)
def test_a_journal_of_another_kind_is_left_alone(raw, out, changes, message):
    prepare(raw, out, stop_after=5)
    header, _, rest = (path := out / "corpus.journal").read_bytes().partition(b"\n")
    path.write_bytes(preparing._line(json.loads(header) | changes) + rest)
    before = contents(out)
    with pytest.raises(UsageError, match=message):
        prepare(raw, out)
    assert contents(out) == before


def test_unfinished_work_is_never_taken_for_a_corpus_or_for_text(raw, out):
    prepare(raw, out, stop_after=5)
    for attempt in (lambda: open_corpus(out), lambda: prepare(out, out.with_name("other"))):
        with pytest.raises(UsageError, match=r"only partly prepared.*run twinops prepare --data"):
            attempt()


def test_a_second_prepare_leaves_the_first_alone(raw, out):
    def encode_each(batches):
        for texts in batches:
            with pytest.raises(UsageError, match="in use by another twinops process"):
                prepare(raw, out)
            yield BYTES.encode_pieces(texts)

    assert contents(prepare_text(raw, out, BYTES, encode_each=encode_each).folder) == unbroken(raw)


def on_the_sixth_batch(act, set_value=setattr):
    """Act between a batch's ids and its line in the journal."""
    append, batches = preparing.Journal.append, iter(range(1, 100))

    def appending(self, batch):
        if next(batches) == 6:
            act()
        append(self, batch)

    set_value(preparing.Journal, "append", appending)


@pytest.mark.parametrize(("header", "said"), [(b"{", "going on after"), (b"?", "preparing the text again")])
def test_the_cache_goes_on_too(raw, tmp_path, monkeypatch, capsys, header, said):
    monkeypatch.setenv("TWINOPS_CACHE", str(tmp_path / "cache"))
    on_the_sixth_batch(partial(signal.default_int_handler, signal.SIGINT, None), monkeypatch.setattr)
    with pytest.raises(KeyboardInterrupt):
        open_corpus(raw)
    (path,) = tmp_path.glob("cache/corpora/*/corpus.journal")
    path.write_bytes(header + path.read_bytes()[1:])
    assert open_corpus(raw).fingerprint == json.loads(unbroken(raw)["corpus.json"])["fingerprint"]
    assert said in capsys.readouterr().out


def send(number):
    make_small()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # which a shell's background job starts without
    on_the_sixth_batch(partial(os.kill, os.getpid(), number))


@pytest.mark.parametrize(("name", "status"), [("SIGKILL", -9), ("SIGTERM", 143), ("SIGINT", 130)])
def test_a_signal_loses_only_the_batch_in_hand(twinops, raw, out, name, status):
    (end,) = command(1, "prepare", "--data", raw, "--out", out, plant=partial(send, getattr(signal, name)))
    assert end.status == status and "Traceback" not in end.err
    assert ("the same command goes on from there" in end.err) == (name != "SIGKILL")
    assert "going on after the 110 tokens" in twinops("prepare", "--data", raw, "--out", out).out
    assert contents(out) == unbroken(raw)


def fill_the_disk(room):
    """From the sixth batch on, let no file grow past `room` bytes, so that a write stops halfway."""
    import resource

    make_small()
    on_the_sixth_batch(partial(resource.setrlimit, resource.RLIMIT_FSIZE, (room, room)))


def test_a_full_disk_is_named_and_loses_nothing(twinops, raw, out):
    prepare(raw, out, stop_after=7)
    room = (out / "corpus.journal").stat().st_size + 10
    shutil.rmtree(out)
    (end,) = command(1, "prepare", "--data", raw, "--out", out, plant=partial(fill_the_disk, room))
    assert end.status == 1 and f"error: cannot write {out}: File too large" in end.err
    assert prepare(raw, out)[0] == "c number 6" and contents(out) == unbroken(raw)


def test_several_ranks_finish_what_one_process_began(twinops, raw, out):
    prepare(raw, out, stop_after=3)
    assert "going on after" in succeed(command(2, "prepare", "--data", raw, "--out", out, plant=make_small))
    assert contents(out) == unbroken(raw)
