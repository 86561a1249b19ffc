"""Output appears whole or not at all, and a stopped writer leaves nothing for good."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from twinops.errors import RunError
from twinops.files import replacing, staged_folder, write_atomically

STOPPED = """
import os, pathlib, sys
from twinops.files import replacing, staged_folder
kind, out, number = sys.argv[1], pathlib.Path(sys.argv[2]), int(sys.argv[3])
with replacing(out) if kind == "file" else staged_folder(out, last="a") as partial:
    (partial.with_name(".tmp-of-a-library") if kind == "file" else partial / "a").write_text("half")
    os.kill(os.getpid(), number)
"""
KINDS = pytest.mark.parametrize("kind", ["file", "new folder", "empty folder"])


def everything(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


def stop(kind, out, number):
    if kind == "empty folder":
        out.mkdir()
    words = [sys.executable, "-c", STOPPED, kind, out, str(int(number))]
    return subprocess.run(words, cwd=Path(__file__).parents[2]).returncode


def write(kind, out):
    if kind == "file":
        write_atomically(out, "whole")
    else:
        with staged_folder(out, last="a") as stage:
            (stage / "a").write_text("whole")


@KINDS
def test_a_signal_leaves_nothing(tmp_path, kind):
    assert stop(kind, tmp_path / "out", signal.SIGTERM) == 128 + signal.SIGTERM
    assert everything(tmp_path) == ["out"] * (kind == "empty folder")


@KINDS
def test_the_next_attempt_removes_what_a_kill_left(tmp_path, kind):
    assert stop(kind, tmp_path / "out [1]", signal.SIGKILL) == -signal.SIGKILL
    assert any(name.endswith(".partial") for name in everything(tmp_path))
    write(kind, tmp_path / "out [1]")
    assert everything(tmp_path) == ["out [1]"] + ["out [1]/a"] * (kind != "file")


def test_what_an_earlier_release_left_is_removed_and_other_files_are_not(tmp_path):
    (tmp_path / ".out.0badf00d.partial").mkdir()
    others = [".other.0badf00d.partial", ".out.notes.partial"]
    for name in [*others, ".out.4711.partial"]:
        (tmp_path / name).touch()
    write("file", tmp_path / "out")
    assert everything(tmp_path) == [*others, "out"]


def test_a_live_writer_keeps_its_files(tmp_path):
    with replacing(tmp_path / "file") as partial, staged_folder(tmp_path / "folder", last="a") as stage:
        for path in (partial, stage / "a"):
            path.write_text("first")
        write("file", tmp_path / "file")
        with pytest.raises(KeyboardInterrupt), staged_folder(tmp_path / "folder", last="a"):
            raise KeyboardInterrupt
    assert (tmp_path / "file").read_text() == (tmp_path / "folder/a").read_text() == "first"
    assert everything(tmp_path) == ["file", "folder", "folder/a"]


def test_a_failed_move_into_an_existing_folder_leaves_it_empty(tmp_path, monkeypatch):
    rename = Path.rename
    monkeypatch.setattr(Path, "rename", lambda old, new: os.rmdir(new) if old.name == "b" else rename(old, new))
    with pytest.raises(RunError, match="cannot write"), staged_folder(tmp_path, last="b") as stage:
        for name in "ab":
            (stage / name).touch()
    assert everything(tmp_path) == []
