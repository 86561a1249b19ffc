"""Read clips and pictures as a player shows them.

Frames are uint8 [T, H, W, 3] in sRGB, and pixels are fp32 [3, T, H, W] from -1 to 1.
"""

import heapq
import io
import math
import re
from collections import deque
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from twinops.errors import UsageError
from twinops.extras import import_extra
from twinops.train.video.config import Size

_VIDEO = "mp4 m4v mov mkv webm avi gif mpg mpeg ts mts m2ts vob wmv asf flv ogv 3gp mxf dv y4m h264 264 h265 hevc m2v"
_IMAGE = "png apng jpg jpeg jfif webp avif bmp tif tiff"
VIDEO_SUFFIXES, IMAGE_SUFFIXES = (tuple(f".{end}" for end in ends.split()) for ends in (_VIDEO, _IMAGE))

# Raised whenever a file comes to give other frames, so that prepared data can tell.
DECODING_VERSION = 2

_BACKGROUND = "white"  # behind whatever is transparent

# Colour tags, as ITU-T H.273 numbers them.
_BT709, _BT601, _UNTAGGED_MATRICES = 1, 6, (0, 2, 3)
# BT.2100's PQ and HLG, as FFmpeg expressions from a signal V to light, of which 1 is 1,000 nits.
_HDR_TO_LIGHT = {
    16: "10*pow(max(pow(V,1/78.84375)-0.8359375,0)/(18.8515625-18.6875*pow(V,1/78.84375)),1/0.1593017578125)",
    18: "pow(if(lte(V,0.5),V*V/3,(exp((V-0.55991073)/0.17883277)+0.28466892)/12),1.2)",
}
_HDR_PEAK = 1000 / 203  # times the light of white paper, by BT.2408
# From light in the primaries of BT.2020 and of Display P3 to light in those of BT.709.
_WIDE_TO_BT709 = {
    9: "rr=1.6605:rg=-0.5876:rb=-0.0728:gr=-0.1246:gg=1.1329:gb=-0.0083:br=-0.0182:bg=-0.1006:bb=1.1187",
    12: "rr=1.2249:rg=-0.2249:gr=-0.0421:gg=1.0421:br=-0.0196:bg=-0.0786:bb=1.0983",
}
_SIDE_DATA = ("DISPLAYMATRIX", "ICC_PROFILE", "DOVI_RPU_BUFFER")

_MOST_REORDERED = 16  # frames, in H.264 and HEVC
_LONGEST_GAP = 10.0  # seconds; in a broadcast stream, FFmpeg takes a longer one for a reset of the clock


class BadClip(UsageError):
    """One file cannot be used, and may be skipped. Skipped files are counted by `reason`."""

    def __init__(self, message: str, reason: str = "unreadable") -> None:
        super().__init__(message)
        self.reason = reason


class _Shown(NamedTuple):
    frame: Tensor
    pixel_aspect: float = 1.0


_PASSED_OVER = _Shown(torch.empty(0))


def to_pixels(frames: Tensor) -> Tensor:
    return frames.permute(3, 0, 1, 2).float() / 127.5 - 1


def to_frames(pixels: Tensor) -> Tensor:
    return (
        ((pixels.float().nan_to_num().clamp(-1, 1) + 1) * 127.5).round().byte().permute(1, 2, 3, 0).contiguous().cpu()
    )


def fit(frame: Tensor, height: int, width: int, pixel_aspect: float = 1.0) -> Tensor:
    """Centre-crop `frame` to the wanted proportions, and resize it."""
    rows, columns, _ = frame.shape
    kept_rows = max(1, min(rows, round(columns * pixel_aspect * height / width)))
    kept_columns = max(1, min(columns, round(rows * width / height / pixel_aspect)))
    part = frame.narrow(0, (rows - kept_rows) // 2, kept_rows).narrow(1, (columns - kept_columns) // 2, kept_columns)
    resized = interpolate(part.permute(2, 0, 1)[None].float(), (height, width), mode="bilinear", antialias=True)
    return resized[0].permute(1, 2, 0).round().byte()


def read_clip(path: Path, sizes: Sequence[Size], fps: float) -> Tensor:
    """Read the clip's start at `fps`, in the size nearest to its proportions and the longest that it fills.

    A still picture gives one frame, whatever the lengths of `sizes`.
    """
    with closing(read_frames(path, fps)) as stream:
        if (first := next(stream, None)) is None:
            raise BadClip(f"{path} has no frames")
        height, width = nearest_sides(sizes, first.frame.shape[0], first.frame.shape[1] * first.pixel_aspect)
        lengths = [size.frames for size in sizes if (size.height, size.width) == (height, width)]
        frames = [fit(x, height, width, aspect) for x, aspect in islice(chain([first], stream), max(lengths))]
    if is_picture(path) and len(frames) == 1:
        return frames[0][None]
    return torch.stack(frames[: filled_length(path, len(frames), sizes, (height, width), fps)])


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def read_frames(path: Path, fps: float, wanted: Container[int] | None = None) -> Generator[_Shown, None, None]:
    """Yield a clip's frames at `fps`, or a still picture once. Those whose numbers are not `wanted` are empty."""
    return (_picture_frames if is_picture(path) else _video_frames)(path, fps, wanted)


def filled_length(path: Path, frames: int, sizes: Sequence[Size], sides: tuple[int, int], fps: float) -> int:
    """Return the length of the longest size with these sides that a clip of so many frames fills."""
    lengths = [size.frames for size in sizes if size[1:] == sides]
    if frames < min(lengths):
        problem = f"{path} is too short: it has {frames} frames at {fps:g} fps, and {min(lengths)} are needed"
        raise BadClip(f"{problem}. --lengths adds shorter sizes", "too short")
    return max(length for length in lengths if length <= frames)


def read_image(path: Path, height: int, width: int) -> Tensor:
    """Read a picture, or the first frame of a clip, as uint8 [H, W, 3]."""
    if path.suffix.lower() in VIDEO_SUFFIXES:
        return read_clip(path, [Size(1, height, width)], 1.0)[0]
    with closing(_picture_frames(path, 1.0)) as stream:
        return fit(next(stream).frame, height, width)


def nearest_sides(sizes: Sequence[Size], rows: int, columns: float) -> tuple[int, int]:
    def distance(size: Size) -> tuple[float, float]:
        proportions, area = size.width / size.height * rows / columns, size.width * size.height / rows / columns
        return round(abs(math.log(proportions)), 6), abs(math.log(area))

    return min(sizes, key=distance)[1:]


def _resampled(
    timed: Iterable[tuple[Any, float]], fps: float, show: Callable[[Any], _Shown], wanted: Container[int] | None
) -> Iterator[_Shown]:
    """Yield what is on screen at each tick of `fps`, given each frame with the seconds for which it stays."""
    tick, end = 0, 0.0
    for frame, seconds in timed:
        end, shown = end + seconds, None
        slack = min(seconds, 1 / fps) / 10  # containers round their timestamps
        while tick / fps + slack < end:
            yield (shown := shown or show(frame)) if wanted is None or tick in wanted else _PASSED_OVER
            tick += 1


def _picture_frames(path: Path, fps: float, wanted: Container[int] | None = None) -> Generator[_Shown, None, None]:
    """Yield a still picture once, or an animated one at `fps`."""
    pillow, operations = (import_extra(f"PIL.{name}", "reading an image", "video") for name in ("Image", "ImageOps"))

    def show(picture: Any) -> _Shown:
        return _Shown(_in_srgb(operations.exif_transpose(picture), picture.info.get("icc_profile")))

    def timed(picture: Any) -> Iterator[tuple[Any, float]]:
        # An APNG's default image is for viewers that cannot play it.
        for number in range(int(picture.info.get("default_image", 0)), picture.n_frames):
            picture.seek(number)
            picture.load()
            milliseconds = picture.info.get("duration", 0)
            yield picture, milliseconds / 1000 if milliseconds > 10 else 0.1  # as in browsers

    try:
        with pillow.open(path) as picture:
            # The further frames of other formats are pages, thumbnails or depth maps.
            if picture.format in ("PNG", "WEBP", "GIF", "AVIF") and picture.n_frames > 1:
                yield from _resampled(timed(picture), fps, show, wanted)
            elif picture.format in ("PNG", "AVIF") and _is_hdr(path):
                with closing(_video_frames(path, fps)) as frames:
                    yield from islice(frames, 1)
            else:
                yield show(picture)
    except (OSError, ValueError, SyntaxError, EOFError, pillow.DecompressionBombError) as error:
        raise BadClip(f"{path} cannot be read as an image: {getattr(error, 'strerror', None) or error}") from error


def _is_hdr(path: Path) -> bool:
    """Return whether a picture is tagged as PQ or HLG, which Pillow does not read."""
    av = import_extra("av", "reading an image", "video")
    with suppress(av.FFmpegError), av.open(str(path.absolute())) as file:  # Pillow names any damage
        return any(
            stream.codec_context and stream.codec_context.color_trc in _HDR_TO_LIGHT for stream in file.streams.video
        )
    return False


def _in_srgb(picture: Any, profile: bytes | None) -> Tensor:
    """Return a Pillow image as 8-bit sRGB, over the background."""
    pillow, cms = (import_extra(f"PIL.{name}", "reading an image", "video") for name in ("Image", "ImageCms"))
    if picture.mode.startswith(("I", "F")):  # converting would clip it to white
        values = np.array(picture)
        if picture.mode == "F" or values.min() < 0 or values.max() >= 2**16:
            raise ValueError("its 32-bit values have no set range: save it with 8 or 16 bits")
        values = values.astype(np.int32)  # numpy 2.0 can crash when it compares big-endian uint16 with -1
        opaque = values != picture.info.get("transparency", -1)
        picture = pillow.fromarray(np.dstack([values >> 8, 255 * opaque]).astype(np.uint8))
    alpha = None
    if picture.has_transparency_data:
        picture = picture.convert("LA" if picture.mode in ("L", "LA") else "RGBA")
        alpha = picture.getchannel("A")
    picture = picture.convert({"L": "L", "LA": "L", "CMYK": "CMYK"}.get(picture.mode, "RGB"))
    if profile:
        with suppress(cms.PyCMSError):  # viewers ignore a profile that is damaged, or is for another colour model
            picture = cms.profileToProfile(picture, io.BytesIO(profile), cms.createProfile("sRGB"), outputMode="RGB")
    picture = picture.convert("RGB")
    if alpha is not None:
        picture = pillow.composite(picture, pillow.new("RGB", picture.size, _BACKGROUND), alpha)
    return torch.from_numpy(np.array(picture))


def _video_frames(path: Path, fps: float, wanted: Container[int] | None = None) -> Generator[_Shown, None, None]:
    av = import_extra("av", "reading video", "video")
    # Before version 19, a title in a legacy encoding would make a clip unreadable.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        # A playlist under a video's name must not make FFmpeg fetch anything.
        with av.open(str(path.absolute()), options={"protocol_whitelist": "file"}, **lenient) as file:
            streams = [one for one in file.streams.video if not one.disposition & av.stream.Disposition.attached_pic]
            if not streams:
                raise BadClip(f"{path} has no video stream")
            stream = best if (best := file.streams.best("video")) in streams else streams[0]
            if stream.codec_context is None:
                raise BadClip(f"{path} cannot be read as video: FFmpeg has no decoder for it")
            period = 1 / float(stream.guessed_rate or stream.average_rate or fps)
            may_jump = bool(file.format.flags & av.format.Flags.ts_discont.value)
            timed = _timed(_decoded(av, file, stream), float(stream.time_base), period, may_jump=may_jump)
            yield from _resampled(_deinterlaced(av, timed), fps, _Screen(av, path, stream).show, wanted)
    except (av.FFmpegError, OSError) as error:
        raise BadClip(f"{path} cannot be read as video: {error.strerror}") from error


def _decoded(av: Any, file: Any, stream: Any) -> Iterator[Any]:
    """Yield the stream's frames, in the order in which they are shown."""
    decoder, started = stream.codec_context, False
    if decoder.name in ("vp8", "vp9") and "alpha_mode" in map(str.lower, stream.metadata):
        # FFmpeg's own decoders drop WebM's transparency.
        decoder = av.CodecContext.create("libvpx" if decoder.name == "vp8" else "libvpx-vp9", "r")
        for tag in ("colorspace", "color_range", "color_primaries", "color_trc"):
            setattr(decoder, tag, getattr(stream.codec_context, tag))
    decoder.thread_type = "AUTO"
    for packet in file.demux(stream):
        started |= packet.is_keyframe
        # A recording of a broadcast begins with packets that depend on earlier ones.
        with suppress(*[av.InvalidDataError] * (not started)):
            yield from decoder.decode(packet)


def _timed(frames: Iterator[Any], unit: float, period: float, *, may_jump: bool) -> Iterator[tuple[Any, float]]:
    """Yield each frame with the seconds for which it stays. Timestamps decide, so the file's rate may vary."""

    def own_length(frame: Any) -> float:
        return frame.duration * unit if frame.duration > 1 else period  # muxers write 0 or 1 for an unknown one

    shown, since = None, 0.0
    for frame, stamp in _with_sorted_stamps(frames, 0 if may_jump else _MOST_REORDERED):
        expected = since if shown is None else since + own_length(shown)
        time = expected if stamp is None else stamp * unit
        if shown is not None:
            is_sound = 0 < time - since < (_LONGEST_GAP if may_jump else math.inf)
            yield shown, (time if is_sound else expected) - since
        shown, since = frame, time
    if shown is not None:
        yield shown, own_length(shown)


def _with_sorted_stamps(frames: Iterator[Any], window: int) -> Iterator[tuple[Any, int | None]]:
    """Pair frames with their timestamps, sorted within `window`, since AVI's come in the order of decoding."""
    waiting: deque[Any] = deque()
    stamps: list[int] = []
    for frame in chain(frames, [None]):
        if frame is not None:
            waiting.append(frame)
            if frame.pts is not None:
                heapq.heappush(stamps, frame.pts)
        while len(waiting) > (0 if frame is None else window):
            first = waiting.popleft()
            yield first, None if first.pts is None else heapq.heappop(stamps)


def _layout(frame: Any) -> tuple[Any, ...]:
    """Return the frame properties that a filter graph is built for. A stream may change any of them."""
    colour = frame.colorspace, frame.color_range, frame.color_trc, frame.color_primaries
    return frame.width, frame.height, frame.format.name, *colour


def _graph(av: Any, like: Any, *filters: tuple[str, str]) -> Any:
    graph = av.filter.Graph()
    size, colour = f"{like.width}x{like.height}", f"colorspace={like.colorspace}:range={like.color_range}"
    source = graph.add("buffer", f"video_size={size}:pix_fmt={like.format.name}:time_base=1/1000:{colour}")
    graph.link_nodes(source, *(graph.add(*one) for one in filters), graph.add("buffersink")).configure()
    return graph


def _deinterlaced(av: Any, timed: Iterator[tuple[Any, float]]) -> Iterator[tuple[Any, float]]:
    for interlaced_layout, run in groupby(timed, lambda pair: pair[0].interlaced_frame and _layout(pair[0])):
        if not interlaced_layout:
            yield from run
            continue
        frame, seconds = next(run)
        graph = _graph(av, frame, ("bwdif", "mode=send_frame"))
        graph.push(frame)
        for following, its_seconds in chain(run, [(None, 0.0)]):  # the filter lags by a frame, and None flushes it
            graph.push(following)
            yield graph.pull(), seconds
            seconds = its_seconds


def _colour_filters(like: Any, *, has_alpha: bool, has_profile: bool) -> list[tuple[str, str]]:
    """Return the filters that make 8-bit RGB or RGBA of such frames.

    `scale` can map tones and primaries itself, but spends seconds on a table for each clip, and leaves HDR dim.
    """

    def curve(expression: str) -> tuple[str, str]:
        scaled = f"0.5+maxval*{expression.replace('V', '(val/maxval)')}"
        return "lutrgb", f"r={scaled}:g={scaled}:b={scaled}"

    planes, is_hdr = "gbrap" if has_alpha else "gbrp", like.color_trc in _HDR_TO_LIGHT
    filters = [("setparams", "color_primaries=unknown:color_trc=unknown"), ("scale", "flags=bilinear")]
    if (is_hdr or like.color_primaries in _WIDE_TO_BT709) and not has_profile:
        filters += [("format", f"{planes}16le"), curve(_HDR_TO_LIGHT.get(like.color_trc, "pow(V,2.4)"))]
        if like.color_primaries in _WIDE_TO_BT709:
            filters += [("colorchannelmixer", _WIDE_TO_BT709[like.color_primaries])]
        if is_hdr:
            filters += [("exposure", f"{math.log2(_HDR_PEAK)}"), ("tonemap", f"mobius:peak={_HDR_PEAK}:desat=0")]
        filters += [("format", f"{planes}16le"), curve("pow(V,1/2.4)")]
    return [*filters, ("format", "rgba" if has_alpha else "rgb24")]


def _container_crop(av: Any, stream: Any) -> list[int]:
    """Return the pixels that MP4's clean aperture or Matroska's crop hides at the left, right, top and bottom.

    No decoder applies it, and PyAV gives it only in FFmpeg's description of the file, which is a log.
    """
    level = av.logging.get_level()
    av.logging.set_level(av.logging.INFO)
    try:
        described = stream.container.dumps_format()
    finally:
        av.logging.set_level(level)
    own = next((part for part in described.split("Stream #0:") if re.match(rf"{stream.index}\b", part)), "")
    found = re.search(r"^ +frame cropping: (\d+)/(\d+)/(\d+)/(\d+)$", own, re.IGNORECASE | re.MULTILINE)
    return list(map(int, found.groups())) if found else [0] * 4


class _Screen:
    """Turns a stream's decoded frames into upright sRGB."""

    def __init__(self, av: Any, path: Path, stream: Any) -> None:
        self._av, self._path, self._pixel_aspect = av, path, float(stream.sample_aspect_ratio or 1)
        # FFmpeg calls the unused fourth byte of an uncompressed AVI's pixels alpha, and screen recorders leave it 0.
        self._is_padded = (stream.container.format.name, stream.codec_context.name) == ("avi", "rawvideo")
        self._crop = _container_crop(av, stream)
        self._converters: dict[tuple[Any, ...], Callable[[Any], _Shown]] = {}

    def show(self, frame: Any) -> _Shown:
        if not frame.format.is_rgb and not frame.format.has_palette and frame.colorspace in _UNTAGGED_MATRICES:
            frame.colorspace = _BT709 if frame.width >= 1280 or frame.height > 576 else _BT601  # as players guess
        if (layout := _layout(frame)) not in self._converters:
            self._converters[layout] = self._converter(frame)
        return self._converters[layout](frame)

    def _converter(self, like: Any) -> Callable[[Any], _Shown]:
        side_data = {name: bytes(one) for name in _SIDE_DATA if (one := like.side_data.get(name)) is not None}
        if "DOVI_RPU_BUFFER" in side_data and like.color_trc not in (_BT709, *_HDR_TO_LIGHT):
            raise BadClip(f"{self._path} is Dolby Vision HDR with no HDR10 or HLG layer: convert it to SDR")
        matrix = np.frombuffer(side_data["DISPLAYMATRIX"], np.int32) if "DISPLAYMATRIX" in side_data else np.eye(3)
        (a, b), (c, d) = matrix.reshape(3, 3)[:2, :2].tolist()  # x, y is shown at ax + cy, bx + dy
        if min(abs(a), abs(b)) > max(abs(a), abs(b)) / 50:
            raise BadClip(f"{self._path} is shown turned by {like.rotation} degrees, which is not a right angle")
        transposed = abs(b) > abs(a)
        flips = [axis for axis, sign in enumerate((b, c) if transposed else (d, a)) if sign < 0]

        has_alpha = like.format.has_palette or any(part.is_alpha for part in like.format.components)
        filters = _colour_filters(
            like, has_alpha=has_alpha and not self._is_padded, has_profile="ICC_PROFILE" in side_data
        )
        left, right, top, bottom = self._crop
        if any(self._crop) and left + right < like.width and top + bottom < like.height:
            filters.append(("crop", f"iw-{left + right}:ih-{top + bottom}:{left}:{top}"))
        graph = _graph(self._av, like, *filters)
        pillow = import_extra("PIL.Image", "reading video", "video")

        def convert(frame: Any) -> _Shown:
            graph.push(frame)
            x = _in_srgb(pillow.fromarray(graph.pull().to_ndarray()), side_data.get("ICC_PROFILE"))
            if transposed:  # phones store upright clips on their side
                return _Shown(x.transpose(0, 1).flip(flips), 1 / self._pixel_aspect)
            return _Shown(x.flip(flips), self._pixel_aspect)

        return convert
