"""Prepare, open and read small sets of clips."""

import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from twinops.train import resolve
from twinops.train.video import chunk_files
from twinops.train.video.inputs import Inputs


@pytest.fixture(autouse=True)
def fresh_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TWINOPS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(chunk_files, "_CHUNK_ROWS", 2)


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
