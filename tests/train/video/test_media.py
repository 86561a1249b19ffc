"""A clip or picture is read as a player shows it."""

import io
import struct
from fractions import Fraction
from itertools import accumulate, product

import av
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, PngImagePlugin

from twinops.train.reporting.clips import write_mp4
from twinops.train.video.config import Size
from twinops.train.video.media import BadClip, read_clip, read_image

NOISE = np.random.default_rng(0).integers(256, size=(8, 16, 3), dtype=np.uint8)


def write(path, frames, codec="libx264", pixels="yuv420p", rate=25, first=0, options=None, muxer=None, **tags):
    frames = [av.VideoFrame.from_ndarray(x, "rgb24") if isinstance(x, np.ndarray) else x for x in frames]
    with av.open(str(path), "w", options=muxer) as file:
        stream = file.add_stream(codec, rate, options=options)
        stream.height, stream.width, stream.pix_fmt = frames[0].height, frames[0].width, pixels
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        for number, frame in enumerate(frames, first):
            frame.pts, frame.time_base = number, Fraction(1, rate)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def bars(numbers, side=64):
    """Return frames whose number is the place of a white bar."""
    columns = np.arange(side) * 32 // side
    return [np.tile(np.uint8(255 * (columns == number))[None, :, None], (side, 1, 3)) for number in numbers]


def numbers_in(path, fps=25):
    frames = read_clip(path, [Size(length, 32, 32) for length in range(1, 100)], fps)
    return frames.float().mean((1, 3)).argmax(1).tolist()


def flat(y, u, v, height=16, width=16):
    return av.VideoFrame.from_ndarray(np.tile(np.uint8([y, u, v])[:, None, None], (1, height, width)), "yuv444p")


def colour_of(path):
    return read_image(path, 2, 2)[0, 0].numpy().astype(int)


@pytest.mark.parametrize(
    "name, codec, rate",
    [
        *((f"a.{end}", "libx264", 25) for end in ("avi", "mp4", "mkv", "flv", "ts", "wmv")),
        ("a.h264", "libx264", 10),
        ("a.avi", "mpeg4", 25),
        ("a.mpg", "mpeg2video", 25),
        ("a.m2v", "mpeg2video", 30),
    ],
)
def test_b_frames_are_shown_once_each_and_in_order(name, codec, rate, tmp_path):
    options = {"bf": "3"} | ({"x264-params": "b-adapt=0:scenecut=0"} if codec == "libx264" else {})
    path = write(tmp_path / name, bars(range(30)), codec, rate=rate, options=options)
    assert numbers_in(path, rate) == list(range(30))


@pytest.mark.parametrize("second_start", [0, 100_000])
def test_joined_broadcasts_play_on_through_a_new_clock_and_size(second_start, tmp_path):
    first = write(tmp_path / "1.ts", bars(range(10)), first=5000)
    second = write(tmp_path / "2.ts", bars(range(10, 20), 128), first=second_start)
    (path := tmp_path / "a.ts").write_bytes(first.read_bytes() + second.read_bytes())
    assert numbers_in(path) == list(range(20))


def test_a_recording_starts_at_its_first_key_frame(tmp_path):
    path = write(tmp_path / "a.ts", bars(range(30)), options={"x264-params": "keyint=10:scenecut=0:bframes=0"})
    with av.open(str(path)) as file:
        cut = [packet.pos for packet in file.demux()][4]
    path.write_bytes(path.read_bytes()[: 3 * 188] + path.read_bytes()[cut:])
    assert numbers_in(path) == list(range(10, 30))


def test_frames_that_an_edit_list_cuts_are_left_out(tmp_path):
    assert numbers_in(write(tmp_path / "a.mp4", bars(range(20)), first=-5)) == list(range(5, 20))


@pytest.mark.parametrize("suffix", ["gif", "webp", "png"])
@settings(max_examples=10, deadline=None, derandomize=True)
@given(tenths=st.lists(st.integers(1, 6), min_size=2, max_size=6))
def test_each_frame_of_an_animation_stays_for_its_duration(suffix, tenths, tmp_path_factory):
    first, *others = map(Image.fromarray, bars(range(len(tenths))))
    path = tmp_path_factory.mktemp("animation") / f"a.{suffix}"
    first.save(path, save_all=True, append_images=others, duration=[100 * n for n in tenths], lossless=True)
    ends = list(accumulate(tenths))
    assert numbers_in(path, 10) == [sum(end <= tick for end in ends) for tick in range(ends[-1])]


def test_cover_art_is_not_the_clip(tmp_path):
    Image.fromarray(bars([31])[0]).save(cover := io.BytesIO(), "PNG")
    path = write(tmp_path / "a.mp4", bars(range(5)))

    def box(kind, content):
        return struct.pack(">I", 8 + len(content)) + kind + content

    art = box(b"covr", box(b"data", struct.pack(">II", 14, 0) + cover.getvalue()))
    tags = box(b"udta", box(b"meta", bytes(4) + box(b"hdlr", bytes(8) + b"mdirappl" + bytes(9)) + box(b"ilst", art)))
    before, _, tracks = path.read_bytes().rpartition(b"moov")
    path.write_bytes(before[:-4] + box(b"moov", tags + tracks))
    with av.open(str(path)) as file:
        assert [stream.codec_context.name for stream in file.streams.video] == ["png", "h264"]
    assert numbers_in(path) == list(range(5))


def with_display_matrix(path, a, b, c, d):
    data = bytearray(write(path, [NOISE], "png", "rgb24").read_bytes())
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, *(round(x * 2**16) for x in (a, b, 0, c, d)))
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("transposed, one, other", list(product([False, True], [1, -1], [1, -1])))
def test_each_pixel_goes_where_the_display_matrix_sends_it(transposed, one, other, tmp_path):
    a, b, c, d = (0, one, other, 0) if transposed else (one, 0, 0, other)
    shown = read_clip(with_display_matrix(tmp_path / "a.mov", a, b, c, d), [Size(1, 8, 16), Size(1, 16, 8)], 25)[0]
    y, x = np.indices((8, 16))
    rows, columns = b * x + d * y, a * x + c * y
    assert np.array_equal(shown.numpy()[rows - rows.min(), columns - columns.min()], NOISE)


def test_a_slanted_clip_is_refused(tmp_path):
    with pytest.raises(BadClip, match="not a right angle"):
        read_image(with_display_matrix(tmp_path / "a.mov", 0.8, 0.6, -0.6, 0.8), 8, 8)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_is_one_upright_frame(orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(NOISE).save(tmp_path / "a.png", exif=exif)
    turned = NOISE.transpose(1, 0, 2) if orientation > 4 else NOISE
    wanted = np.flip(turned, [(), (1,), (0, 1), (0,)][(orientation - 1) % 4])
    assert np.array_equal(read_clip(tmp_path / "a.png", [Size(9, 8, 16), Size(9, 16, 8)], 25), wanted[None])
    assert np.array_equal(read_image(tmp_path / "a.png", *wanted.shape[:2]), wanted)


def test_interlaced_frames_have_no_combs(tmp_path):
    woven = bars(range(0, 24, 4))
    for frame, later in zip(woven, bars(range(2, 26, 4)), strict=True):
        frame[::2] = later[::2]
    path = write(tmp_path / "a.ts", woven, options={"x264-params": "bff=1", "crf": "5"})
    frames = read_clip(path, [Size(6, 64, 64)], 25).float()
    assert (frames[1:, 8:56:2] - frames[1:, 9:56:2]).abs().max() < 32
    assert numbers_in(path) == list(range(0, 24, 4))


@pytest.mark.parametrize(
    "size, tags, red, blue",
    [
        ((480, 640), {}, 0.299, 0.114),
        ((720, 1280), {}, 0.2126, 0.0722),
        ((536, 1280), {}, 0.2126, 0.0722),
        ((720, 1280), {"colorspace": 6}, 0.299, 0.114),
        ((16, 16), {"colorspace": 1, "color_primaries": 1, "color_trc": 1}, 0.2126, 0.0722),
        ((16, 16), {"colorspace": 1, "color_range": 2}, 0.2126, 0.0722),
    ],
)
def test_colours_follow_the_tags_or_else_the_size(size, tags, red, blue, tmp_path):
    frame = flat(100, 100, 190, *size)
    frame.color_range = tags.get("color_range", 0)
    path = write(tmp_path / "a.mp4", [frame], pixels="yuv444p", options={"qp": "0"}, **tags)
    y, u, v = (100, -28, 62) if "color_range" in tags else (84 * 255 / 219, -28 * 255 / 224, 62 * 255 / 224)
    r, b = y + 2 * (1 - red) * v, y + 2 * (1 - blue) * u
    assert np.abs(colour_of(path) - [r, (y - red * r - blue * b) / (1 - red - blue), b]).max() <= 2


@pytest.mark.parametrize("transfer, paper_white", [(16, 0.58), (18, 0.75)], ids=["PQ", "HLG"])
def test_hdr_is_tone_mapped(transfer, paper_white, tmp_path):
    levels = [0, paper_white / 2, paper_white, 1]
    frames = [flat(round(16 + 219 * level), 128, 128) for level in levels]
    path = write(tmp_path / "a.mp4", frames, pixels="yuv420p10le", colorspace=9, color_primaries=9, color_trc=transfer)
    black, grey, white, peak = read_clip(path, [Size(4, 2, 2)], 25)[:, 0, 0].int()
    assert black.max() <= 8 and black.max() < grey.min() < 128 and 200 < white.min() < peak.min() and peak.min() > 245
    assert white.max() - white.min() <= 2


def test_an_hdr_picture_is_tone_mapped_as_a_clip_is(tmp_path):
    paper, tags = np.full((16, 16, 3), 148, np.uint8), PngImagePlugin.PngInfo()
    tags.add(b"cICP", bytes([9, 16, 0, 1]))
    Image.fromarray(paper).save(tmp_path / "a.png", pnginfo=tags)
    clip = write(tmp_path / "a.mp4", [paper], "libx264rgb", "rgb24", color_primaries=9, color_trc=16)
    shown = read_image(tmp_path / "a.png", 2, 2).int()
    assert shown.min() > 200 and (shown - read_image(clip, 2, 2).int()).abs().max() <= 3


def test_wide_primaries_are_converted(tmp_path):
    picture = np.full((16, 16, 3), (160, 110, 90), np.uint8)
    path = write(tmp_path / "a.mp4", [picture], "libx264rgb", "rgb24", color_primaries=9, color_trc=1)
    bt2020_to_bt709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])
    assert np.abs(colour_of(path) - 255 * (bt2020_to_bt709 @ (picture[0, 0] / 255) ** 2.4) ** (1 / 2.4)).max() <= 4


def test_a_written_clip_names_its_colours(tmp_path):
    write_mp4(tmp_path / "a.mp4", torch.zeros(1, 16, 16, 3, dtype=torch.uint8), 8)
    with av.open(str(tmp_path / "a.mp4")) as file:
        frame = next(file.decode())
    assert (frame.colorspace, frame.color_range, frame.color_primaries, frame.color_trc) == (6, 1, 1, 1)


def test_a_pictures_profile_is_applied_unless_it_is_damaged(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    for profile, wanted in ((swapped, [40, 90, 200]), (srgb[:50], [200, 90, 40])):
        Image.new("RGBA", (4, 4), (200, 90, 40, 255)).save(tmp_path / "a.png", icc_profile=profile)
        assert np.abs(colour_of(tmp_path / "a.png") - wanted).max() <= 1


@pytest.mark.parametrize(
    "name, mode, value, options, wanted",
    [
        ("a.jpg", "CMYK", (255, 0, 0, 0), {}, [0, 255, 255]),
        ("a.tif", "I;16B", 0x4040, {}, [64] * 3),
        ("a.pgm", "I", 0x4000, {}, [64] * 3),
        ("a.png", "I;16", 0x4000, {"transparency": 0x4000}, [255] * 3),
        ("a.png", "LA", (0, 51), {}, [204] * 3),
        ("a.png", "P", 0, {"transparency": 0}, [255] * 3),
        ("a.gif", "P", 0, {"transparency": 0}, [255] * 3),
        ("a.png", "RGB", (1, 2, 3), {"transparency": (1, 2, 3)}, [255] * 3),
        ("a.webp", "RGBA", (255, 0, 0, 51), {"lossless": True}, [255, 204, 204]),
    ],
)
def test_pictures_of_every_mode(name, mode, value, options, wanted, tmp_path):
    Image.new(mode, (8, 8), value).save(tmp_path / name, **options)
    assert np.abs(colour_of(tmp_path / name) - wanted).max() <= 1


@pytest.mark.parametrize(
    "name, codec, pixels",
    [("a.mov", "png", "rgba"), ("a.mov", "prores_ks", "yuva444p10le"), ("a.webm", "libvpx-vp9", "yuva420p")],
)
def test_a_transparent_clip_is_shown_over_white(name, codec, pixels, tmp_path):
    frames = [av.VideoFrame.from_ndarray(np.full((16, 16, 4), (0, 0, 0, a), np.uint8), "rgba") for a in (0, 51, 255)]
    shown = read_clip(write(tmp_path / name, frames, codec, pixels), [Size(3, 2, 2)], 25)
    assert (shown[:, 0, 0, 0].int() - torch.tensor([255, 204, 0])).abs().max() <= 3


def test_the_unused_byte_of_an_uncompressed_avi_is_not_alpha(tmp_path):
    frame = av.VideoFrame.from_ndarray(np.full((16, 16, 4), (10, 20, 30, 0), np.uint8), "bgra")
    assert colour_of(write(tmp_path / "a.avi", [frame], "rawvideo", "bgra")).tolist() == [30, 20, 10]


@pytest.mark.parametrize("name", ["a.png", "a.mp4", "a.tif"])
def test_an_unreadable_file_is_named(name, tmp_path):
    Image.new("F", (4, 4), 0.5).save(tmp_path / "a.tif")
    for other in ("a.png", "a.mp4"):
        (tmp_path / other).write_text("not found")
    with pytest.raises(BadClip, match=f"{name} cannot be read"):
        read_clip(tmp_path / name, [Size(1, 4, 4)], 8)


def test_a_crop_that_only_the_container_states_is_applied(tmp_path):
    frame = np.random.default_rng(0).integers(256, size=(16, 32, 3), dtype=np.uint8)
    path = write(tmp_path / "a.mov", [frame], "png", "rgb24")
    content = bytearray(path.read_bytes())
    entry = content.rindex(b"png ") - 4
    end = entry + struct.unpack_from(">I", content, entry)[0]
    # A clean aperture of 16x8, whose centre is 4 to the right of the frame's and 2 above it.
    content[end:end] = box = struct.pack(">I4s8i", 40, b"clap", 16, 1, 8, 1, 4, 1, -2, 1)
    for name in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"png "):
        at = content.rindex(name, 0, end) - 4
        struct.pack_into(">I", content, at, struct.unpack_from(">I", content, at)[0] + len(box))
    path.write_bytes(content)
    level = av.logging.get_level()
    assert np.array_equal(read_image(path, 8, 16), frame[2:10, 12:28]) and av.logging.get_level() == level
