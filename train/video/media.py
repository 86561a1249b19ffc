"""Read video and image files. Frames are uint8 [T, H, W, 3], and pixels are fp32 [3, T, H, W] from -1 to 1."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from twinops.errors import UsageError
from twinops.extras import import_extra
from twinops.train.video.config import Size

VIDEO_SUFFIXES = tuple(f".{end}" for end in "mp4 m4v mov mkv webm avi gif mpg mpeg mts wmv flv ogv".split())  # noqa: SIM905


class BadClip(UsageError):
    """One file cannot be used, and may be skipped."""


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
    """Read the clip's start at `fps`, in the size nearest to its proportions and the longest that it fills."""
    av = import_extra("av", "reading video", "video")
    try:
        with closing(_resampled(av, path, fps)) as stream:  # type: ignore[type-var]
            if (first := next(stream, None)) is None:
                raise BadClip(f"{path} has no frames")
            height, width = _nearest(sizes, first[0].shape[0], first[0].shape[1] * first[1])
            lengths = [size.frames for size in sizes if (size.height, size.width) == (height, width)]
            frames = [fit(x, height, width, aspect) for x, aspect in islice(chain([first], stream), max(lengths))]
    except (av.FFmpegError, OSError) as error:
        raise BadClip(f"{path} cannot be read as video: {error.strerror}") from error
    if len(frames) < min(lengths):
        raise BadClip(f"{path} is too short: it has {len(frames)} frames at {fps:g} fps, and {min(lengths)} are needed")
    return torch.stack(frames[: max(length for length in lengths if length <= len(frames))])


def _nearest(sizes: Sequence[Size], rows: int, columns: float) -> tuple[int, int]:
    def distance(size: Size) -> tuple[float, float]:
        proportions, area = size.width / size.height * rows / columns, size.width * size.height / rows / columns
        return round(abs(math.log(proportions)), 6), abs(math.log(area))

    return min(sizes, key=distance)[1:]


def _resampled(av: Any, path: Path, fps: float) -> Iterator[tuple[Tensor, float]]:
    """Yield the frame on screen at each tick, and its pixel aspect. Timestamps decide, so the file's rate may vary."""
    # Before version 19, a title in a legacy encoding would make a clip unreadable.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    # A playlist under a video's name must not make FFmpeg fetch anything.
    with av.open(str(path.absolute()), options={"protocol_whitelist": "file"}, **lenient) as file:
        if not file.streams.video:
            raise BadClip(f"{path} has no video stream")
        stream = file.streams.video[0]
        stream.codec_context.thread_type = "AUTO"
        period, aspect = (
            1 / float(stream.average_rate or stream.guessed_rate or fps),
            float(stream.sample_aspect_ratio or 1),
        )
        slack = min(period, 1 / fps) / 10  # containers round their timestamps
        tick, start, shown, time = 0, None, None, -period
        for frame in chain(file.decode(stream), [None]):
            time = time + period if frame is None or frame.time is None else frame.time
            start = time if start is None else start
            while shown is not None and tick / fps + slack < time - start:
                turns = round(shown.rotation / 90)  # phones store upright clips on their side
                picture = torch.from_numpy(shown.to_ndarray(format="rgb24")).rot90(turns)
                yield picture, 1 / aspect if turns % 2 else aspect
                tick += 1
            shown = frame


def read_image(path: Path, height: int, width: int) -> Tensor:
    """Read a picture, or the first frame of a clip, as uint8 [H, W, 3]."""
    if path.suffix.lower() in VIDEO_SUFFIXES:
        return read_clip(path, [Size(1, height, width)], 1.0)[0]
    pictures, operations = (import_extra(f"PIL.{name}", "reading an image", "video") for name in ("Image", "ImageOps"))
    try:
        with pictures.open(path) as picture:
            upright = operations.exif_transpose(picture)
            if upright.mode.startswith("I;16"):  # converting would clip it to white
                upright = pictures.fromarray((np.array(upright) >> 8).astype(np.uint8))
            return fit(torch.from_numpy(np.array(upright.convert("RGB"))), height, width)
    except (OSError, pictures.DecompressionBombError) as error:
        raise BadClip(f"{path} cannot be read as an image: {getattr(error, 'strerror', None) or error}") from error
