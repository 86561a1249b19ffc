"""Every file and every row that `prepare` is given is read as what it is, or named."""

import csv
import json
import re
import shutil
from pathlib import Path

import pyarrow
import pyarrow.parquet as parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.train.video.helpers import settings, write_clips
from twinops.errors import UsageError
from twinops.train.reporting.account import Account
from twinops.train.video.clips import find_clips
from twinops.train.video.inputs import is_prepared
from twinops.train.video.latents import LatentSet
from twinops.train.video.prompts import read_prompts


def found(path, kind=None):
    clips = find_clips(path, kind=kind, account=(account := Account()))
    return [(clip.path and clip.path.name, clip.caption) for clip in clips], "\n".join(account.lines())


@pytest.mark.parametrize("stills", [False, True])
def test_prepare_accounts_for_every_file(stills, twinops, tmp_path):
    raw = write_clips(tmp_path / "raw", 2)
    (raw / "1.txt").write_text("word " * 17)
    for name in ("copy.ts", "rare.nut"):
        shutil.copy(raw / "0.mp4", raw / name)
    for name in ("still.png", "thumbnail.jpg"):
        Image.new("RGB", (32, 32), "red").save(raw / name)
    for name in ("copy.txt", "rare.txt", "still.txt", "orphan.txt", "0.srt", ".DS_Store", "\x1b[2J.json"):
        (raw / name).write_text("a caption")
    more = settings("data.buckets=[[1,16,32]]") * stills
    for _ in range(2):
        out = twinops("prepare", "wan-tiny", "--data", "raw", "--out", "data", *more).out
        for line in (
            "read 4 clips as 9x32x32: 0.mp4, 1.mp4, copy.ts, ...",
            f"read 1 picture as 1x{16 if stills else 32}x32: still.png",
            "read 5 files as captions",
            "skipped 1 picture (no caption): thumbnail.jpg",
            "skipped 1 file (a caption with no clip): orphan.txt",
            "skipped 2 files (not a clip, a picture or a caption)",
            "skipped 1 file (hidden): .DS_Store",
            "1 caption at the text encoder's limit, where the rest is cut: 1.mp4",
            "2 clips the same as an earlier one: copy.ts, rare.nut",
        ):
            assert line in out and "\x1b" not in out
    assert [row.shape("vae_latent")[1] for row in LatentSet(Path("data")).rows] == [5] * 4 + [1]


@pytest.mark.parametrize("given_as", ["file", "folder", "parent"])
@pytest.mark.parametrize(
    "name, text",
    [
        ("metadata.csv", "file_name,text,score\n0.mp4,a cat,1\n"),
        ("Metadata.CSV", "\ufeffVideo;Prompt;Score\r\n0.mp4;a cat;1\r\n"),
        ("metadata.csv", "video_path,caption,score\n0.mp4,a cat,1\n"),
        ("metadata.jsonl", '{"file_name": "0.mp4", "caption": "a cat", "score": 1}'),
        ("metadata.parquet", None),
    ],
)
def test_a_metadata_file_is_a_catalogue(name, text, given_as, tmp_path):
    (folder := tmp_path / "train").mkdir()
    for clip in ("0.mp4", "1.mp4"):
        (folder / clip).touch()
    if text:
        (folder / name).write_bytes(text.encode())
    else:
        parquet.write_table(pyarrow.table({"file_name": ["0.mp4"], "text": ["a cat"], "score": [1]}), folder / name)
    clips, said = found(path := {"file": folder / name, "folder": folder, "parent": tmp_path}[given_as])
    assert clips == [("0.mp4", "a cat")] and not is_prepared(path)
    assert re.search(r"1 clip \(not in the catalogue\): \S*1\.mp4", said) and "not used: score" in said


@pytest.mark.parametrize("header", ["file_name,seconds", "id,seconds"])
def test_a_metadata_file_without_captions_leaves_the_txt_files_in_use(header, tmp_path):
    for name, text in {"0.mp4": "", "0.txt": "a cat", "metadata.csv": f"{header}\n0.mp4,3"}.items():
        (tmp_path / name).write_text(text)
    clips, said = found(tmp_path)
    assert clips == [("0.mp4", "a cat")] and "not read as a catalogue" in said
    (tmp_path / "metadata.csv").write_text("file_name,text\n0.mp4,a dog")
    assert (found(tmp_path)[0], found(tmp_path, "txt")[0]) == ([("0.mp4", "a dog")], [("0.mp4", "a cat")])


@pytest.mark.parametrize(
    "name, text, kind, wanted, words",
    [
        ("merge.txt", "# mine\n.,list.json # new\n#.,old.json", None, [("0.mp4", "a")], "of which the first is used"),
        ("merge.txt", ".,list.json\nvideos", None, None, "'videos' names none"),
        ("videos.txt", "0.mp4\n", None, None, "lists clips, and no captions"),
        ("videos.txt", "0.mp4\n", "prompts", [(None, "0.mp4")], "as prompts, with no clips"),
        ("p.txt", '{"prompt": "a"}', None, None, "add --format jsonl"),
        ("p.txt", '{"prompt": "a"}', "jsonl", [(None, "a")], "as prompts"),
        ("p.txt", "# cats\na", None, [(None, "# cats"), (None, "a")], "beginning with #"),
        ("p.dat", "a", None, None, "add --format txt|json"),
        ("p.dat", "video,prompt\n0.mp4,a", "csv", [("0.mp4", "a")], "as a catalogue"),
        ("0.dat", "", "video", [("0.dat", "")], ""),
        ("p.csv", "caption,video_path\na,0.mp4", None, [(None, "a")], "only --format catalogue reads as clips"),
        ("p.csv", "caption,video_path\na,0.mp4", "catalogue", [("0.mp4", "a")], "as a catalogue"),
        ("p.csv", "name,caption,prompt\ncat,a,b", None, [(None, "a")], "not used: name, prompt"),
    ],
)
def test_a_file_is_read_by_its_name_or_its_format(name, text, kind, wanted, words, tmp_path):
    (tmp_path / "0.mp4").touch()
    (tmp_path / "list.json").write_text(json.dumps([{"path": "0.mp4", "cap": ["a", "b"]}]))
    (tmp_path / name).write_text(text)
    if wanted is None:
        with pytest.raises(UsageError) as refusal:
            found(tmp_path / name, kind)
        assert words in str(refusal.value)
    else:
        clips, said = found(tmp_path / name, kind)
        assert clips == wanted and words in said


@pytest.mark.parametrize(
    "text, message",
    [
        ('caption,height\n"a cat,480\na dog,480\n', "line 2 has a quote that is not closed"),
        ('Title\ncaption\n\na cat\n"a dog\n"a bird"\n', "line 5 has a quote that is not closed"),
        ('caption\n"Open" on a sign\n', "line 2 has a quote"),
        ('caption\n"a\ncat"\na dog, asleep\n', "line 4 has more cells"),
        ("caption,Caption\na,b\n", "two columns named caption"),
    ],
)
def test_a_table_that_could_be_misread_is_refused_with_its_line(text, message, tmp_path):
    (tmp_path / "p.csv").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_prompts(tmp_path / "p.csv")


def test_sampling_says_which_columns_it_leaves_unused(tmp_path, capsys):
    (tmp_path / "p.csv").write_text('caption,height,Camera Angle,rating\n"a 12"" disc" ,,low,\n')
    assert read_prompts(tmp_path / "p.csv")[0].caption == 'a 12" disc'
    assert capsys.readouterr().out == f"note: 1 column of {tmp_path / 'p.csv'} not used: camera_angle\n"


@given(st.lists(st.text('a ,;"\n\t', min_size=1).filter(str.strip), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_whatever_a_csv_writer_quotes_is_read_back(tmp_path_factory, captions, delimiter):
    with (path := tmp_path_factory.getbasetemp() / "written.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("caption", "height"), *((one, 8) for one in captions)])
    assert [prompt.caption for prompt in read_prompts(path)] == [one.strip() for one in captions]


@pytest.mark.parametrize("column", ["clip", "image"])
def test_a_column_that_may_name_clips_is_read_as_such_in_a_catalogue(column, tmp_path):
    (tmp_path / "a.mp4").touch()
    for name in ("metadata.csv", "list.csv"):
        (tmp_path / name).write_text(f"{column},prompt\na.mp4,a cat\n")
    for data, kind in ((tmp_path, None), (tmp_path / "list.csv", "catalogue")):
        assert [(clip.path, clip.caption) for clip in find_clips(data, kind=kind)] == [(tmp_path / "a.mp4", "a cat")]
    account = Account()
    (prompt,) = find_clips(tmp_path / "list.csv", account=account)
    assert prompt.path is None and "only --format catalogue reads" in " ".join(account.lines())
