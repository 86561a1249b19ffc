"""Write a clip of uint8 frames [T, H, W, 3] as an MP4 file or a GIF."""

import io
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

from torch import Tensor

from twinops.errors import RunError
from twinops.extras import import_extra
from twinops.files import replacing

# What a file does not name, players guess by its size. PyAV converts with BT.601's matrix, to limited range.
_COLOUR = {"colorspace": 6, "color_range": 1, "color_primaries": 1, "color_trc": 1}  # the last two are BT.709's
_LARGEST_GIF = 512


def write_mp4(path: Path, frames: Tensor | Iterable[Tensor], fps: float) -> None:
    """Write a clip, or its parts as they come, as H.264 that any player opens. It appears whole or not at all."""
    av = import_extra("av", "writing video", "video")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial, av.open(str(partial.absolute()), "w", format="mp4") as file:
            stream = file.add_stream("libx264", Fraction(fps).limit_denominator(1001), options={"crf": "12"})
            codec = stream.codec_context
            codec.pix_fmt = "yuv420p"
            for tag, value in _COLOUR.items():
                setattr(codec, tag, value)
            for part in [frames] if isinstance(frames, Tensor) else frames:
                if not codec.is_open:
                    codec.height, codec.width = part.shape[1:3]
                for frame in part.numpy():
                    file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
            file.mux(stream.encode())
    except (av.FFmpegError, OSError) as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from error


def as_gif(frames: Tensor, fps: float) -> bytes:
    pictures = [import_extra("PIL.Image", "a clip in TensorBoard", "video").fromarray(x) for x in frames.numpy()]
    for picture in pictures:
        picture.thumbnail((_LARGEST_GIF, _LARGEST_GIF))
    buffer = io.BytesIO()
    pictures[0].save(buffer, "GIF", save_all=True, append_images=pictures[1:], duration=round(1000 / fps), loop=0)
    return buffer.getvalue()
