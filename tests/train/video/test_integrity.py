"""Prepared clips match their source and their encoders, and are whole."""

import hashlib
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pyarrow
import pyarrow.parquet as parquet
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from tests.train.video.helpers import write_clips
from tests.train.video.pipelines import PIPELINES, wan_pipeline
from tests.train.video.prepared_sets import (
    content,
    follow,
    fresh_cache,  # noqa: F401
    inputs,
    opened,
)
from twinops.errors import UsageError
from twinops.train import resolve
from twinops.train.video import fingerprints, latents, table, version1
from twinops.train.video.encoders import TinyEncoders
from twinops.train.video.inputs import Inputs
from twinops.train.video.latents import LatentSet
from twinops.train.video.manifest import Chunk, read_manifest


@pytest.fixture
def data(tmp_path):
    write_clips(tmp_path / "raw", 5, (5, 16, 16))
    inputs("raw").prepare(tmp_path / "data")
    return tmp_path / "data"


def rewrite(path, change):
    stored = parquet.read_table(path)
    parquet.write_table(pyarrow.Table.from_pylist(change(stored.to_pylist()), stored.schema), path, row_group_size=1)


def zeroed(rows):
    return [rows[0] | {"vae_latent_bytes": bytes(len(rows[0]["vae_latent_bytes"]))}, *rows[1:]]


def from_another_set(path):
    (write_clips(Path("other"), 4, (5, 16, 16)) / "2.txt").write_text("another caption")
    inputs("other").prepare(Path("second"))
    shutil.copy(Path("second", path.name), path)


DAMAGE = {
    "deleted": Path.unlink,
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "zeroed": lambda path: rewrite(path, zeroed),
    "recaptioned": lambda path: rewrite(path, lambda rows: [rows[0] | {"caption": "a dog"}, rows[1]]),
    "row removed": lambda path: rewrite(path, lambda rows: rows[:1]),
    "overwritten": lambda path: shutil.copy(path.with_name("data_chunk_0.parquet"), path),
    "added": lambda path: shutil.copy(path, path.with_name("data_chunk_11.parquet")),
    "swapped": from_another_set,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_chunk_is_refused_by_name_and_prepare_mends_it(damage, data, twinops):
    before = opened(data)
    wanted, fingerprint = content(before.data), before.fingerprint
    DAMAGE[damage](data / "data_chunk_1.parquet")
    with pytest.raises(UsageError, match=r"data_chunk_1+\.parquet") as refusal:
        opened(data)
    untouched = (data / "data_chunk_0.parquet").stat().st_ino
    assert follow(refusal.value, twinops) == data and (data / "data_chunk_0.parquet").stat().st_ino == untouched
    after = opened(data)
    assert content(after.data) == wanted and after.fingerprint == fingerprint
    assert len(list(data.glob("*.unused"))) == (damage != "deleted")


@pytest.mark.parametrize(
    "preset, pretrained",
    [
        ("vae-tiny", False),
        ("hunyuan15-i2v-tiny", False),
        *(pytest.param(name, True, marks=pytest.mark.slow) for name in PIPELINES),
    ],
)
def test_the_advised_command_has_the_folders_own_settings(preset, pretrained, twinops):
    write_clips(Path("my clips"), 1, (5, 16, 16), captions=preset != "vae-tiny")
    flags = ["--frames", 5, "--height", 16, "--width", 16, "--fps", 7.5, "--format", "txt"]
    if pretrained:
        PIPELINES[preset]().save_pretrained("base")
        flags += ["--model", "base", "--tile-vae", "--set", "ops=reference"]
    twinops("prepare", preset, "--data", "my clips", "--out", "data", *flags, "--set", "data.buckets=[[1,16,32]]")
    before = read_manifest(Path("data"))
    Path("data/data_chunk_0.parquet").unlink()
    with pytest.raises(UsageError, match="is missing") as refusal:
        LatentSet(Path("data"))
    follow(str(refusal.value).removesuffix("`") + " --set ops=reference`", twinops)
    assert read_manifest(Path("data")) | {"negative": 0} == before | {"negative": 0}


@pytest.mark.parametrize("text", ["{", "[1]", "[" * 10**5], ids=len)
def test_a_damaged_footer_is_named(text):
    table.write_rows(path := Path("a.parquet"), [{"id": "a"}], {"twinops.chunk": text, "twinops.sources": text})
    for read in (version1.read_chunk, lambda path: Chunk.from_footer(path, table.read_footer(path))):
        with pytest.raises(UsageError, match=r"a\.parquet has a damaged footer"):
            read(path)


def test_a_lost_manifest_is_written_again(data):
    before = read_manifest(data)
    (data / "prepared.json").write_text("{")
    with pytest.raises(UsageError, match=r"is damaged.*delete it"):
        opened(data)
    (data / "prepared.json").unlink()
    table.write_rows(data / "theirs.parquet", [{"id": "a"}], {})
    with pytest.raises(UsageError, match="is not empty"):
        inputs("raw").prepare(data)
    (data / "theirs.parquet").unlink()
    assert inputs("raw").prepare(data).added == 0 and read_manifest(data) == before


@pytest.mark.parametrize(
    "change, notice",
    [
        (lambda raw: (raw / "2.mp4").unlink(), "1 sample whose clip or caption is gone: 2.mp4"),
        (lambda raw: (raw / "2.txt").write_text("a dog"), "1 caption changed since: 2.mp4"),
        (lambda raw: shutil.copy(raw / "0.mp4", raw / "2.mp4"), "1 clip changed since: 2.mp4"),
        (lambda raw: write_clips(raw / "more", 1, (5, 16, 16)), "1 sample added since: more/0.mp4"),
    ],
)
def test_a_run_says_that_the_source_has_changed(change, notice, data, twinops, capsys):
    write_clips(Path("raw/short"), 1, (1, 16, 16))
    inputs("raw").prepare(data)
    Path("raw/1.mp4").touch()
    capsys.readouterr()
    opened(data)
    assert capsys.readouterr().out == ""
    change(Path("raw"))
    opened(data)
    said = capsys.readouterr().out
    assert notice in said and said.count("note:") == 3
    mended = follow(said, twinops)
    assert (mended == data) == ("added" in notice)
    now = content(opened(mended).data)
    assert capsys.readouterr().out == "" and now == content(inputs("raw").data)


def test_a_large_source_is_compared_by_its_dates(data, monkeypatch, capsys):
    monkeypatch.setattr("twinops.train.video.inputs.COMPARED_BYTES", 0)
    capsys.readouterr()
    opened(data)
    assert capsys.readouterr().out == ""
    os.utime(data / "prepared.json", (0, 0))
    opened(data)
    assert "5 clips with a new date" in capsys.readouterr().out


@pytest.mark.parametrize("given_as", [".", "data/data_chunk_1.parquet"])
def test_a_large_set_is_checked_as_it_is_read_however_it_is_named(given_as, data, monkeypatch):
    monkeypatch.setattr(latents, "_READ_AT_ONCE_BYTES", 0)
    rewrite(data / "data_chunk_1.parquet", zeroed)
    stored = LatentSet(Path(given_as))
    with pytest.raises(UsageError, match=r"row '2\.mp4': its content does not match its checksum"):
        content(stored)


def test_no_flipped_bit_gives_other_samples(data):
    path = data / "data_chunk_1.parquet"
    whole, wanted = path.read_bytes(), content(LatentSet(data))

    @settings(max_examples=60)
    @given(st.floats(0, 1, exclude_max=True), st.integers(0, 7))
    def flip(share, bit):
        damaged = bytearray(whole)
        damaged[int(share * len(whole))] ^= 1 << bit
        path.write_bytes(damaged)
        try:
            assert content(LatentSet(data)) == wanted
        except UsageError as error:
            assert path.name in str(error)

    flip()


def test_a_changed_negative_prompt_is_refused_and_mended(data):
    path = data / "negative_prompt.safetensors"
    save_file({"text_embedding": torch.ones(1, 64)}, path, {"prompt": json.dumps(resolve("wan-tiny").negative_prompt)})
    with pytest.raises(UsageError, match=r"negative_prompt\.safetensors does not match its checksum"):
        assert inputs(data).negative
    inputs("raw").prepare(data)
    wanted = TinyEncoders().encode_text(resolve("wan-tiny").negative_prompt)
    torch.testing.assert_close(inputs(data).negative, wanted)


def test_a_damaged_cache_is_mended(data):
    stored = inputs("raw").data
    wanted = content(stored)
    rewrite(stored.files[0], zeroed)
    stored.files[1].unlink()
    assert content(inputs("raw").data) == wanted


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda raw: (raw / "2.mp4").unlink(), "2.mp4 has been removed"),
        (lambda raw: (raw / "2.txt").unlink(), "2.mp4 or its caption has changed"),
        (lambda raw: shutil.copy(raw / "0.mp4", raw / "2.mp4"), "2.mp4 or its caption has changed"),
    ],
)
def test_a_folder_that_no_longer_matches_its_source_is_refused(change, message, data):
    change(Path("raw"))
    with pytest.raises(UsageError, match=f"{message}.*or delete data_chunk_1.parquet"):
        inputs("raw").prepare(data)
    (data / "data_chunk_1.parquet").unlink()
    inputs("raw").prepare(data)
    assert content(LatentSet(data)) == content(inputs("raw").data)


def test_any_edit_changes_a_checksum_though_the_size_and_the_date_stay(monkeypatch):
    monkeypatch.setattr(fingerprints, "_CLOCK_NS", -(10**10))
    (path := Path("a.mp4")).write_bytes(whole := bytes(2**21))
    assert fingerprints.checksums([path]) == [hashlib.sha256(whole).hexdigest()]
    with monkeypatch.context() as patch:
        patch.delattr(fingerprints, "_sha256")  # the memo answers
        assert fingerprints.checksums([path]) == [hashlib.sha256(whole).hexdigest()]
    before, edited = path.stat(), whole[:50_000] + b"x" + whole[50_001:]
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(edited)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert fingerprints.checksums([path]) == [hashlib.sha256(edited).hexdigest()]


def test_a_stop_while_clips_are_added_leaves_the_folder_unfinished(data, monkeypatch):
    write_clips(Path("raw/more"), 1, (5, 16, 16))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(TinyEncoders, "encode_video", lambda *_: 1 / 0)
        inputs("raw").prepare(data)
    for path in (data, data.parent):
        with pytest.raises(UsageError, match="is not finished"):
            LatentSet(path)
    assert inputs("raw").prepare(data).added == 1


def test_a_clip_that_becomes_readable_is_added_in_its_place_and_changes_the_fingerprint(data, monkeypatch):
    encode, calls = TinyEncoders.encode_video, iter([torch.nan])
    monkeypatch.setattr(TinyEncoders, "encode_video", lambda self, x: encode(self, x) * next(calls, 1))
    lacking = inputs("raw")
    assert len(lacking.data.rows) == 4 and lacking.fingerprint != inputs("raw").fingerprint == inputs(data).fingerprint
    assert content(inputs("raw").data) == content(LatentSet(data))


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    wan_pipeline().save_pretrained(folder := tmp_path_factory.mktemp("pipeline"))
    return folder


def retrain(folder):
    (path,) = folder.glob("*.safetensors")
    save_file({name: x + 0.1 for name, x in load_file(path).items()}, path, {"format": "pt"})


def retokenise(folder):
    (path := folder / "tokenizer.json").write_text(path.read_text().replace('"red"', '"rose"'))


@pytest.mark.parametrize(
    "part, change",
    [
        ("vae", retrain),
        pytest.param("text_encoder", retrain, marks=pytest.mark.slow),
        pytest.param("tokenizer", retokenise, marks=pytest.mark.slow),
    ],
)
def test_nothing_is_reused_after_an_encoder_has_changed(part, change, pipeline, capsys):
    write_clips(Path("raw"), 1, (5, 16, 16))
    shutil.copytree(pipeline, "base")
    inputs("raw", "base").prepare(Path("data"))
    before = content(inputs("raw", "base").data)
    change(Path("base", part))
    assert content(inputs("raw", "base").data) != before
    message = f"was prepared with other encoders: its {part}"
    for attempt in (lambda: opened("data"), lambda: inputs("raw", "base").prepare(Path("data"))):
        with pytest.raises(UsageError, match=message):
            attempt()
    assert content(opened("data", check_encoders=False).data) == before and message in capsys.readouterr().out

    Path("base/vae/README.md").write_text("The same encoders, in another place")
    opened("data", str(pipeline))
    assert inputs("raw", str(pipeline)).prepare(Path("data")).found == 1 and "tell" not in capsys.readouterr().out


@pytest.mark.slow
def test_sampling_and_export_say_that_the_runs_encoders_have_changed(pipeline, twinops):
    write_clips(Path("raw"), 1, (5, 16, 16))
    shutil.copytree(pipeline, "base")
    size = ["--frames", 5, "--height", 16, "--width", 16, "--set", "sample.clips=0", "--ops", "reference"]
    assert (
        twinops("train", "wan-tiny", "--model", "base", "--data", "raw", "--steps", 1, "--out", "run", *size).status
        == 0
    )
    generate = ["generate", "--model", "run", "--prompt", "a", "--steps", 1]
    assert "has changed" not in twinops(*generate).out
    retrain(Path("base/vae"))
    for words in (generate, ["export", "--model", "run", "--out", "out", "--pipeline"]):
        assert "was trained with it, in its vae" in twinops(*words).out


def test_a_pipeline_on_the_hub_is_compared_without_its_weights(pipeline, tmp_path, monkeypatch, capsys):
    write_clips(Path("raw"), 1, (5, 16, 16))
    inputs("raw", str(pipeline)).prepare(Path("data"))
    remote, snapshot = shutil.copytree(pipeline, tmp_path / "remote"), tmp_path / "snapshots" / ("a" * 40)

    def download(repository, allow_patterns, **_):
        for path in (path for pattern in allow_patterns for path in remote.glob(pattern)):
            (copy := snapshot / path.relative_to(remote)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
        return snapshot

    def listing(repository, recursive, revision):
        assert (repository, revision) == ("owner/name", snapshot.name)
        for path in remote.glob("*/*"):
            lfs = SimpleNamespace(sha256=hashlib.sha256(path.read_bytes()).hexdigest())
            yield SimpleNamespace(path=path.relative_to(remote).as_posix(), lfs=lfs)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_tree", listing)
    opened("data", "owner/name")
    assert "cannot tell" not in capsys.readouterr().out
    retrain(remote / "vae")
    with pytest.raises(UsageError, match="other encoders: its vae"):
        opened("data", "owner/name")
    monkeypatch.setattr(huggingface_hub, "list_repo_tree", lambda *_, **__: open("offline"))  # noqa: SIM115
    opened("data", "owner/name")
    assert "cannot tell whether" in capsys.readouterr().out and not list(snapshot.rglob("*.safetensors"))


@pytest.mark.parametrize("packed", [True, False])
def test_fastvideos_pooled_row_is_split_off(packed, capsys):
    pooled, tokens = torch.randn(1, 768), torch.randn(5, 4096)
    text = torch.cat([torch.nn.functional.pad(pooled, (0, 4096 - 768)), tokens]) if packed else tokens
    table.write_rows(Path("prompts.parquet"), [{"id": "a", **table.encode({"text_embedding": text})}], {})
    config = resolve("hunyuan")
    one = Inputs(
        replace(config, start_from=None, device="cpu", data=replace(config.data, path=Path("prompts.parquet")))
    )
    one.require_readable(one.data, needs_latents=False)
    got = one.read(one.data, one.data.rows[0])
    assert got["text_embedding"].equal(tokens) and got["text_embedding_2"].equal(pooled if packed else pooled[:0])
    assert ("split off" in capsys.readouterr().out) == packed
