"""Prepared clips match their source and their encoders, and are whole."""

import hashlib
import json
import os
import re
import shlex
import shutil
import zlib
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

from tests.train.video.helpers import metrics, write_clips
from tests.train.video.pipelines import PIPELINES, wan_pipeline
from twinops.errors import UsageError
from twinops.train import resolve
from twinops.train.video import fingerprints, latents, preparing, provenance, table, version1
from twinops.train.video.encoders import TinyEncoders
from twinops.train.video.inputs import Inputs
from twinops.train.video.latents import LatentSet
from twinops.train.video.manifest import Chunk, read_manifest

STORED = Path(__file__).parents[2] / "stored"


@pytest.fixture(autouse=True)
def fresh_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TWINOPS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(preparing, "_CHUNK_ROWS", 2)


def inputs(data, encoders=None, preset="wan-tiny", **more):
    config = resolve(preset)
    clips = replace(config.data, path=Path(data).absolute(), frames=5, height=16, width=16, **more)
    return Inputs(replace(config, data=clips, encoders=encoders, device="cpu", ops="reference"))


def opened(*args, **more):
    (one := inputs(*args, **more)).require_readable(one.data, needs_latents=False)
    return one


def content(stored):
    return [(row.id, row.caption, {name: x.tolist() for name, x in stored.read(row).items()}) for row in stored.rows]


def follow(advice, twinops):
    """Run the last `twinops prepare` that a message advises, and return its --out."""
    words = shlex.split(re.findall(r"`twinops (prepare [^`]+)`", str(advice))[-1].replace("CLIPS", "raw"))
    assert (result := twinops(*words)).status == 0, result.err
    return Path(words[words.index("--out") + 1])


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
    monkeypatch.setattr(provenance, "COMPARED_BYTES", 0)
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


@pytest.mark.parametrize("cache", ["kept", "gone"])
def test_a_run_on_raw_clips_of_version_one_resumes(cache, twinops, tmp_path):
    shutil.copytree(STORED / "v1" / "raw_clips", tmp_path, dirs_exist_ok=True)
    wanted, (old,) = metrics(tmp_path / "run"), Path("cache/clips").iterdir()
    if cache == "gone":
        shutil.rmtree(old)
    result = twinops("train", "--out", "run", "--resume", "--data", "raw")
    assert result.status == 0 and "earlier twinops" in result.out, result.err
    for got, row in zip(metrics(tmp_path / "run"), wanted, strict=True):
        assert got == pytest.approx(row, rel=1e-2)
    assert not inputs("raw").data.version_1
    Path("raw/0.txt").write_text("another caption")
    assert "cannot change the data" in twinops("train", "--out", "run", "--resume", "--data", "raw").err


def test_a_run_on_raw_clips_of_version_one_starts_again_without_a_checkpoint(twinops, tmp_path):
    shutil.copytree(STORED / "v1" / "raw_clips", tmp_path, dirs_exist_ok=True)
    shutil.rmtree("run/checkpoints")
    (log := Path("run/metrics.jsonl")).write_text(log.read_text().splitlines(keepends=True)[0])
    words, caption = ["train", "--out", "run", "--resume", "--data", "raw"], Path("raw/0.txt").read_text()
    Path("raw/0.txt").write_text("another caption")
    assert "cannot change the data" in twinops(*words).err
    Path("raw/0.txt").write_text(caption)
    assert "no checkpoint yet" in (result := twinops(*words)).out and result.status == 0, result.err
    assert (result := twinops(*words)).status == 0 and "earlier twinops" not in result.out


def test_a_folder_of_version_one_is_finished_and_added_to_as_it_would_have_been(twinops, tmp_path):
    shutil.copytree(STORED / "v1" / "raw_clips", tmp_path, dirs_exist_ok=True)
    old = next(Path("cache/clips").iterdir()).rename(tmp_path / "old")
    before = LatentSet(old)
    words = ["prepare", "wan-tiny", "--data", "raw", "--out", old, "--frames", 5, "--height", 16, "--width", 16]
    assert "only a new folder takes): 1.ts" in (said := twinops(*words).out) and "B-frames" in said
    assert LatentSet(old).fingerprint == before.fingerprint and len(LatentSet(follow(said, twinops)).rows) == 2

    write_clips(Path("raw/more"), 1)
    (old / "negative_prompt.safetensors").unlink()
    (path := old / "prepared.json").write_text(path.read_text().replace('"complete": true', '"complete": false'))
    with pytest.raises(UsageError, match="is not finished") as refusal:
        LatentSet(old)
    assert follow(refusal.value, twinops) == old and "2 of them earlier" in twinops(*words).out
    assert content(after := LatentSet(old))[:1] == content(before) and after.rows[1].id == "more/0.mp4"
    assert read_manifest(old)["format_version"] == 1 and inputs(old).negative and not after.chunks
    Path("raw/more/0.txt").write_text("a dog")
    assert "more/0.mp4 or its caption has changed" in twinops(*words).err


@pytest.mark.slow
def test_a_hunyuan_run_of_the_first_release_is_told_once_of_its_new_guidance(twinops):
    quick = ["--ops", "reference", "--set", "sample.clips=0", "--set", "flow.embedded_guidance=6"]
    assert twinops("train", "hunyuan-tiny", "--steps", 1, "--out", "run", *quick).status == 0
    (checkpoint,) = Path("run/checkpoints").glob("step-*")
    config = json.loads((checkpoint / "config.json").read_text())
    assert config["_twinops"].pop("rounded_guidance") == 6016
    (checkpoint / "config.json").write_text(text := json.dumps(config))
    record = json.loads((checkpoint / "checkpoint.json").read_text())
    record["files"]["config.json"] = zlib.crc32(text.encode())
    (checkpoint / "checkpoint.json").write_text(json.dumps(record))
    for steps in (2, 3):
        result = twinops("train", "--resume", "--out", "run", "--steps", steps)
        assert result.status == 0 and ("6000. From here on it gets 6016" in result.out) == (steps == 2)


@pytest.mark.parametrize(
    "family, encoders, spoiled", [("hunyuan", "a/b", 1), ("hunyuan", "tiny", 0), ("wan", "a/b", 0)]
)
def test_the_notice_of_version_one_names_what_may_be_spoiled(family, encoders, spoiled):
    manifest = read_manifest(STORED / "v1" / "video" / "data") | {"encoders": encoders}
    manifest["settings"] |= {"family": family, "text_only": True}
    notice = version1.notice(Path("data"), manifest, encoders)
    assert notice.count("lost every space") == spoiled and "decoded" not in notice and "`twinops prepare " in notice


def test_a_folder_of_version_two_opens():
    one = opened(STORED / "v2" / "clips")
    (row,) = one.data.rows
    assert one.data.read(row)["text_embedding"].equal(TinyEncoders().encode_text(row.caption)["text_embedding"])
    assert one.fingerprint == "v2-c97574fa2b979d536c79dbf08f45616d5af6bc6bb91e7460e810736555b7a92d"
