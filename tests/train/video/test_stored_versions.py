"""Prepared clips and video runs that earlier format versions stored."""

import json
import shutil
import zlib
from pathlib import Path

import pytest

from tests.train.video.helpers import metrics, write_clips
from tests.train.video.prepared_sets import (
    content,
    follow,
    fresh_cache,  # noqa: F401
    inputs,
    opened,
)
from twinops.errors import UsageError
from twinops.train.video import version1
from twinops.train.video.encoders import TinyEncoders
from twinops.train.video.latents import LatentSet
from twinops.train.video.manifest import read_manifest

STORED = Path(__file__).parents[2] / "stored"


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
