import json
from fractions import Fraction

import av
import numpy as np
import pyarrow.parquet as parquet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.train.video.helpers import settings, write_clips
from twinops.errors import UsageError
from twinops.train.reporting.clips import write_mp4
from twinops.train.video.clips import find_clips
from twinops.train.video.config import Size
from twinops.train.video.encoders import TinyEncoders
from twinops.train.video.latents import LatentSet
from twinops.train.video.media import read_clip, read_image, to_frames, to_pixels
from twinops.train.video.prompts import read_prompts


def prepare(twinops, *more, data="raw", preset="wan-tiny"):
    return twinops("prepare", preset, "--data", data, "--out", "data", *more)


def write_lossless(path, pictures, times, rotation=0, pixel_aspect=None):
    with av.open(str(path), "w") as file:
        stream = file.add_stream("png", 30)
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt = *pictures[0].shape[:2], "rgb24"
        stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        if pixel_aspect:
            stream.codec_context.sample_aspect_ratio = pixel_aspect
        for picture, time in zip(pictures, times, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
            frame.pts, frame.time_base = round(1000 * time), Fraction(1, 1000)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    "times, wanted",
    [
        ([n / 30 for n in range(20)], [0, 3, 6, 9, 12]),
        ([n / 5 for n in range(3)], [0, 0, 1, 1, 2]),
        ([7, 7.01, 7.25, 7.3, 7.32, 7.5], [0, 1, 1, 3, 4]),
    ],
    ids=["faster", "slower", "variable-and-late"],
)
def test_each_tick_takes_the_frame_on_screen(times, wanted, tmp_path):
    pictures = [np.full((4, 4, 3), number, np.uint8) for number in range(len(times))]
    frames = read_clip(write_lossless(tmp_path / "a.mov", pictures, times), [Size(5, 4, 4)], 10.0)
    assert frames[:, 0, 0, 0].tolist() == wanted


def test_a_clip_is_turned_upright_and_cropped_about_its_centre(tmp_path):
    picture = np.random.default_rng(0).integers(256, size=(8, 16, 3), dtype=np.uint8)
    assert np.array_equal(
        read_clip(write_lossless(tmp_path / "a.mov", [picture], [0]), [Size(1, 8, 8)], 8)[0], picture[:, 4:12]
    )
    turned = write_lossless(tmp_path / "b.mov", [picture], [0], rotation=90)
    assert np.array_equal(read_clip(turned, [Size(1, 8, 16), Size(1, 16, 8)], 8)[0], np.rot90(picture))
    narrow = write_lossless(tmp_path / "c.mov", [picture], [0], pixel_aspect=Fraction(1, 2))
    assert read_clip(narrow, [Size(1, 8, 16), Size(1, 8, 8)], 8).shape == (1, 8, 8, 3)


def test_a_photo_is_turned_upright_and_sixteen_bits_are_scaled(tmp_path):
    picture, exif = np.random.default_rng(0).integers(256, size=(8, 16, 3), dtype=np.uint8), Image.Exif()
    exif[0x0112] = 8
    Image.fromarray(picture).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(read_image(tmp_path / "a.png", 16, 8), np.rot90(picture))
    Image.fromarray(np.full((4, 4), 0x4000, np.uint16)).save(tmp_path / "b.png")
    assert (read_image(tmp_path / "b.png", 4, 4) == 64).all()


def test_a_title_in_a_legacy_encoding_does_no_harm(tmp_path):
    path = write_clips(tmp_path, 1) / "0.mp4"
    assert b"VideoHandler" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert len(read_clip(path, [Size(9, 32, 32)], 8)) == 9


def test_an_mp4_keeps_its_colours(tmp_path):
    frames = torch.tensor([200, 40, 90], dtype=torch.uint8).expand(3, 720, 1280, 3).contiguous()
    write_mp4(tmp_path / "a: b.mp4", frames, 23.976)
    assert (read_clip(tmp_path / "a: b.mp4", [Size(3, 18, 32)], 23.976).int() - frames[:, :18, :32]).abs().max() <= 3


@given(st.integers(0, 4), st.integers(1, 5), st.integers(1, 5))
def test_the_tiny_codec_loses_nothing(t, h, w):
    frames = torch.randint(
        256, (1 + 2 * t, 2 * h, 2 * w, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(t)
    )
    latent = TinyEncoders().encode_video(to_pixels(frames))
    assert latent.shape == (24, 1 + t, h, w) and torch.equal(to_frames(TinyEncoders().decode_video(latent)), frames)


def test_the_files_have_fastvideos_schema(twinops, tmp_path):
    write_clips(tmp_path / "raw", size=(9, 32, 48))
    assert prepare(twinops, "--width", 48, preset="wan-i2v-tiny").status == 0
    table = parquet.read_table(tmp_path / "data" / "data_chunk_0.parquet")
    tensors = ["vae_latent", "text_embedding", "clip_feature", "first_frame_latent", "pil_image"]
    facts = ["file_name", "caption", "media_type", "width", "height", "num_frames", "duration_sec", "fps"]
    assert table.column_names == [
        "id",
        *(f"{x}_{part}" for x in tensors for part in ("bytes", "shape", "dtype")),
        *facts,
    ]
    assert [str(kind) for kind in table.schema.types[1:4]] == ["binary", "list<element: int64>", "string"]
    row = table.to_pylist()[0]
    assert [row[name] for name in facts] == ["0.mp4", "a red circle moves right", "video", 48, 32, 5, 9 / 8, 8.0]
    assert (row["vae_latent_shape"], row["text_embedding_shape"], row["vae_latent_dtype"]) == (
        [24, 5, 16, 24],
        [5, 64],
        "float32",
    )
    latent = torch.tensor(np.frombuffer(row["vae_latent_bytes"], np.float32)).view(24, 5, 16, 24)
    assert torch.equal(
        to_frames(TinyEncoders().decode_video(latent)), read_clip(tmp_path / "raw/0.mp4", [Size(9, 32, 48)], 8)
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("given_as", ["", "videos2caption.json", "merge.txt"])
def test_a_catalogue_is_read_in_all_its_spellings(encoding, given_as, tmp_path):
    write_clips(tmp_path / "videos" / "é", 3, captions=False)
    records = [
        {"path": "é/0.mp4", "cap": "naïve"},
        {"name": "é\\1.mp4", "caption": ["", "second", "third"], "resolution": {"width": 1, "height": 1}},
        {"path": "videos/e\u0301/2.mp4", "cap": ["one"]},
        {"path": "é/0.mp4", "caption": "again"},
    ]
    (tmp_path / "videos2caption.json").write_text(json.dumps(records, ensure_ascii=False), encoding)
    (tmp_path / "merge.txt").write_text(
        f"videos, {tmp_path / 'videos2caption.json'}\r\n" if encoding != "utf-8" else ".,videos2caption.json", encoding
    )
    clips = find_clips(tmp_path / given_as)
    assert [clip.caption for clip in clips] == ["naïve", "second", "one", "again"]
    assert len({clip.name for clip in clips}) == 4 and [clip.problem for clip in clips] == [None] * 4


def test_bad_clips_are_named_and_the_rest_are_prepared(twinops, tmp_path):
    raw = write_clips(tmp_path / "raw", 4)
    write_clips(raw / "short", 1, (3, 32, 32))
    (raw / "1.mp4").write_bytes((raw / "1.mp4").read_bytes()[:900])
    (raw / "2.txt").unlink()
    (raw / "._0.mp4").write_bytes(b"litter")
    (raw / "list.mp4").write_text("#EXTM3U\n")
    (raw / "list.txt").write_text("[bold]a caption")
    result = prepare(twinops)
    assert result.status == 0 and "prepared 2 samples, in data; skipped 4" in result.out
    for words in (
        "1.mp4 cannot be read",
        "2.mp4 has no caption",
        "short/0.mp4 is too short: it has 3",
        "list.mp4 cannot",
    ):
        assert words in result.out
    assert [row.id for row in LatentSet(tmp_path / "data").rows] == ["0.mp4", "3.mp4"]


def test_an_interrupted_prepare_keeps_its_work_and_goes_on(twinops, tmp_path, monkeypatch):
    write_clips(tmp_path / "raw", 5)
    encode, calls = TinyEncoders.encode_video, []

    def interrupted_once(self, pixels):
        calls.append(None)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return encode(self, pixels)

    monkeypatch.setattr(TinyEncoders, "encode_video", interrupted_once)
    assert prepare(twinops).status != 0
    assert "is not finished" in twinops("train", "wan-tiny", "--data", "data").err
    assert "prepared 5 samples, 3 of them earlier" in prepare(twinops).out and len(calls) == 6
    assert [row.id for row in LatentSet(tmp_path / "data").rows] == [f"{n}.mp4" for n in range(5)]

    assert "was prepared with fps 8.0, not 4.0" in prepare(twinops, "--fps", 4).err
    assert "was prepared with tile_vae None, not True" in prepare(twinops, "--tile-vae").err
    (tmp_path / "raw" / "1.txt").write_text("another caption")
    assert "1.mp4 or its caption has changed" in prepare(twinops).err


def test_each_clip_goes_to_the_nearest_and_longest_bucket(twinops, tmp_path):
    for name, size in (("wide", (9, 32, 64)), ("tall", (9, 64, 32)), ("short", (6, 32, 32)), ("long", (12, 32, 32))):
        write_clips(tmp_path / "raw" / name, 1, size)
    assert prepare(twinops, *settings("data.buckets=[[9,16,28],[9,28,16],[5,32,32]]")).status == 0
    shapes = {row.id[:-6]: row.shape("vae_latent")[1:] for row in LatentSet(tmp_path / "data").rows}
    assert shapes == {"wide": (5, 8, 14), "tall": (5, 14, 8), "short": (3, 16, 16), "long": (5, 16, 16)}


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--frames", 8], "cannot take 8 as frames: try 7 or 9"),
        (["--height", 30], "cannot take 30 as height: try 28 or 32"),
        (["--frames", 99], "none of the 2 clips could be used"),
        (["--tokenizer", "bytes"], "data.tokenizer, which wan-tiny does not have"),
        (["--encoders", "raw"], "is not a pipeline"),
    ],
)
def test_bad_settings_are_refused_and_do_not_spoil_the_folder(flags, message, twinops, tmp_path):
    write_clips(tmp_path / "raw")
    result = prepare(twinops, *flags)
    assert result.status == 2 and message in result.err
    assert prepare(twinops).status == 0


def test_a_folder_of_other_files_is_left_alone(twinops, tmp_path):
    write_clips(tmp_path / "raw")
    write_clips(tmp_path / "data", 1)
    assert "never overwritten" in prepare(twinops).err
    assert sorted(path.name for path in (tmp_path / "data").iterdir()) == ["0.mp4", "0.txt"]


@pytest.mark.parametrize(
    "name, text",
    [
        ("p.txt", "a cat, asleep\r\n\r\na dog\r\n"),
        ("p.json", '{"data": [{"caption": "a cat, asleep", "image_path": null}, {"caption": "a dog"}]}'),
        ("p.jsonl", '{"prompt": "a cat, asleep"}\n\n{"caption": "a dog"}'),
        ("p.csv", '\ufeffCaption,height\r\n"a cat, asleep",\r\na dog,\r\n,\r\n'),
        ("p.csv", 'sep=,\nMy prompts\n\ncaption,height\n"a cat, asleep"\na dog'),
        ("p.csv", "height;caption\n;a cat, asleep\n;a dog"),
    ],
)
def test_prompt_files(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert [prompt.caption for prompt in read_prompts(tmp_path / name)] == ["a cat, asleep", "a dog"]


def test_a_prompts_own_settings(tmp_path):
    row = {"caption": "a", "video_path": "v/a.mp4", "height": 64, "num_frames": 5.0, "num_inference_steps": "3"}
    (path := tmp_path / "p.json").write_text(json.dumps([row]))
    (prompt,) = read_prompts(path)
    assert (prompt.image, prompt.settings) == (tmp_path / "v/a.mp4", {"height": 64, "frames": 5, "steps": 3})
    (tmp_path / "p.csv").write_text("Caption,Num Frames\na,9")
    assert read_prompts(tmp_path / "p.csv")[0].settings == {"frames": 9}
    path.write_text(json.dumps([row | {"height": "tall"}]))
    with pytest.raises(UsageError, match="prompt 1: height must be a whole number"):
        read_prompts(path)
