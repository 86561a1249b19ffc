"""A prepared corpus is whole and matches its source, or says how it does not."""

import json
import os
import shlex
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.train.language.helpers import documents, prepared, sentencepiece_like, write_files
from twinops.errors import UsageError
from twinops.train.language.data import Corpus, first_release, open_corpus, opening, preparing
from twinops.train.language.data import corpus as corpus_module

TEXTS = [f"document {n:02d}" for n in range(40)]
FILES = {"a.jsonl": "".join(json.dumps({"text": text}) + "\n" for text in TEXTS)}
RELEASED = Path(__file__).parents[2] / "stored/v1/corpus"


def as_a_large_corpus(patch):
    """Make two shards of equal size and of many blocks, too large to be checked on opening."""
    patch.setattr(corpus_module, "SHARD_TOKENS", 240)
    patch.setattr(corpus_module, "BLOCK_BYTES", 16)
    patch.setattr(preparing, "BATCH_PIECES", 3)
    patch.setattr(corpus_module, "VERIFIED_BYTES", 0)


def zero(path):
    with path.open("r+b") as file:
        file.seek(8)
        file.write(bytes(8))


def swap_shards(path):
    for suffix in (".tokens", ".ends", ".crc"):
        first, second = (path.with_name(f"0000{n}{suffix}") for n in (0, 1))
        contents = first.read_bytes(), second.read_bytes()
        second.write_bytes(contents[0])
        first.write_bytes(contents[1])


def truncate(path):
    os.truncate(path, path.stat().st_size - 8)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *(
            (name, damage)
            for name in ("00001.tokens", "00001.ends", "00001.crc", "tokenizer.json", "tokenizer_config.json")
            for damage in (zero, truncate, Path.unlink)
        ),
        ("00000.crc", swap_shards),
    ],
)
def test_damage_is_refused_by_name_with_a_command_that_mends_it(twinops, tmp_path, monkeypatch, name, damage):
    as_a_large_corpus(monkeypatch)
    before = prepared(tmp_path / "my data", {"part-0": FILES["a.jsonl"]}, format="jsonl")
    damage(before.folder / name)
    with pytest.raises(UsageError, match=name) as refusal:
        documents(Corpus(before.folder))
    shutil.rmtree(before.folder)
    assert twinops(*shlex.split(str(refusal.value).partition("again: twinops")[2])).status == 0
    assert Corpus(before.folder).fingerprint == before.fingerprint


@given(st.sampled_from(["00000.tokens", "00000.ends", "00001.ends"]), st.integers(0, 479), st.integers(1, 255))
def test_a_read_is_right_or_refused_whichever_byte_changes(name, place, flip):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        as_a_large_corpus(patch)
        corpus = prepared(Path(folder), FILES)
        expected = {at: [x.tolist() for x in corpus.read(at, at + 5)] for at in range(0, corpus.tokens, 5)}
        content = bytearray((corpus.folder / name).read_bytes())
        content[place % len(content)] ^= flip
        (corpus.folder / name).write_bytes(content)
        corpus, refused = Corpus(corpus.folder), []
        for at, right in expected.items():
            try:
                assert [x.tolist() for x in corpus.read(at, at + 5)] == right
            except UsageError as error:
                refused.append(str(error))
        assert 0 < len(refused) < len(expected) / 2 and all(f"{name} is damaged" in one for one in refused)


def test_a_small_corpus_is_checked_on_opening_and_any_while_in_use(tmp_path):
    corpus = prepared(tmp_path, FILES)
    zero(corpus.folder / "00000.tokens")
    for attempt in (lambda: Corpus(corpus.folder), lambda: corpus.read(0, 1)):
        with pytest.raises(UsageError, match=r"00000\.tokens is damaged: bytes 0 to 960"):
            attempt()
    os.truncate(corpus.folder / "00000.tokens", 0)
    with pytest.raises(UsageError, match="cut short while it was in use"):
        corpus.read(0, 1)


def test_a_manifest_that_has_lost_a_shard_is_refused(tmp_path, monkeypatch):
    as_a_large_corpus(monkeypatch)
    path = prepared(tmp_path, FILES).folder / "corpus.json"
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest | {"shards": manifest["shards"][:1]}))
    with pytest.raises(UsageError, match=r"corpus\.json is damaged.*twinops prepare"):
        Corpus(path.parent)


def test_a_damaged_cache_is_rebuilt(tmp_path, monkeypatch, capsys):
    as_a_large_corpus(monkeypatch)
    monkeypatch.setenv("TWINOPS_CACHE", str(tmp_path / "cache"))
    raw = write_files(tmp_path / "raw", FILES)
    zero(open_corpus(raw).folder / "00001.tokens")
    assert documents(open_corpus(raw)) == TEXTS
    assert "preparing the text again" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["00000.tokens", "00000.ends"])
def test_a_corpus_without_checksums_is_checked_by_its_fingerprint(tmp_path, monkeypatch, capsys, name):
    folder = shutil.copytree(RELEASED, tmp_path / "corpus")
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(bytes([content[0] ^ 1]) + content[1:])
    with pytest.raises(UsageError, match=r"does not match its fingerprint.*twinops prepare"):
        open_corpus(folder)
    monkeypatch.setattr(corpus_module, "VERIFIED_BYTES_WITHOUT_CHECKSUMS", 0)
    open_corpus(folder)
    assert "has no checksums" in capsys.readouterr().out


def test_a_raw_folder_that_has_changed_is_noticed(tmp_path, monkeypatch, capsys):
    out, raw = prepared(tmp_path, dict.fromkeys(["a.txt", "b.txt", "c.txt"], "one")).folder, tmp_path / "raw"

    def said():
        capsys.readouterr()
        open_corpus(out)
        return capsys.readouterr().out

    os.utime(raw / "c.txt", (0, 0))
    assert said() == ""
    before = (raw / "a.txt").stat()
    write_files(raw, {"a.txt": "two", "d.txt": "new"})
    os.utime(raw / "a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    (raw / "b.txt").unlink()
    for line in ("changed since: a.txt", "removed since: b.txt", "added since: d.txt", "twinops prepare"):
        assert line in said()
    monkeypatch.setattr("twinops.train.language.data.sources.COMPARED_BYTES", 0)
    assert "too much to compare: c.txt" in said()
    shutil.rmtree(raw)
    assert said() == ""


def test_the_first_releases_reading_of_raw_text_is_there_for_its_runs_alone(tmp_path, capsys):
    """The fingerprints and the cache key are those that the first release gave."""
    files = {"a.py": "import os\n" * 9, "b.jsonl": '{"text": "one"}\n', "README": "about", "c.bin": b"\0"}
    raw = write_files(tmp_path / "mixed", files | {"SHA256SUMS": "abc  b.jsonl\n"})
    then = "72858d63f4534f1b4f253d16c88f19aee86347b8ec7d8d4f8904144c420c8604"
    corpus = open_corpus(raw, trained_on=then)
    assert (corpus.fingerprint, corpus.folder.name) == (then, "516107963c5a640d0cf5120cd5190f8f")
    assert "as an earlier release read it" in capsys.readouterr().out
    assert documents(open_corpus(raw)) == documents(open_corpus(raw, trained_on="other")) == ["one"]

    sentencepiece_like().save(tokenizer := str(tmp_path / "t.json"))
    raw = write_files(tmp_path / "long", {"a.txt": "ab " * 90_000})
    then = "a6cc29cf9340b788c9d4474dbf8ba1e22d6f50f8b363a94f870d3c6e72fa4e06"
    assert open_corpus(raw, tokenizer, trained_on=then).fingerprint == then
    assert open_corpus(raw, tokenizer).tokens == 90_002


def test_a_run_on_source_code_resumes_with_no_format(twinops, config_file, tmp_path, monkeypatch):
    raw = write_files(tmp_path / "code", {"a.py": "import os\n" * 30})
    with monkeypatch.context() as released:
        released.setattr(opening, "find_sources", lambda data, *_: first_release.find_sources(data))
        assert twinops("train", config_file, "--data", raw, "--out", "run", "--steps", 1).status == 0
    assert twinops("train", "--out", "run", "--resume", "--steps", 2).status == 0
    (raw / "a.py").write_text("import sys\n" * 30)
    assert twinops("train", "--out", "run", "--resume", "--steps", 3).status == 2
    flags = "--data", raw, "--out", "new", "--steps", 1
    assert "--format text" in twinops("train", config_file, *flags).err
    assert "read 1 file as text: a.py" in twinops("train", config_file, *flags, "--format", "text").out


def test_a_released_run_with_no_checkpoint_starts_again_on_its_own_text(twinops, config_file, tmp_path, monkeypatch):
    raw = write_files(tmp_path / "raw", FILES | {"SHA256SUMS": "abc  a.jsonl\n"})
    with monkeypatch.context() as released:
        released.setattr(opening, "find_sources", lambda data, *_: first_release.find_sources(data))
        assert twinops("train", config_file, "--data", raw, "--out", "run").status == 0
    shutil.rmtree("run/checkpoints")
    Path("run/metrics.jsonl").write_text('{"step": 1}\n')
    assert "cannot change the data" in twinops("train", "--out", "run", "--resume", "--data", "text.jsonl").err
    assert "starting at step 1" in twinops("train", "--out", "run", "--resume").out
    done = twinops("train", "--out", "run", "--resume", "--steps", 7)
    assert done.status == 0 and "earlier release" not in done.out
