"""Cut a clip into samples: windows in time, each at the sizes that the pixel budgets give."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice, product
from pathlib import Path

import torch
from torch import Tensor

from twinops.train.config import require
from twinops.train.video.clips import Clip
from twinops.train.video.config import ClipConfig, Size
from twinops.train.video.media import BadClip, filled_length, fit, is_picture, nearest_sides, read_frames

# Few, since each size that occurs is certified and compiled.
_PROPORTIONS = (1, 4 / 3, 3 / 2, 16 / 9, 7 / 3)
_MOST_ENLARGED = 2  # in pixels, for any size but a clip's smallest
_CUT = re.compile(r"@\d+x\d+x\d+\+\d+\Z")


def clip_of(sample: str) -> str:
    """Return the name of the clip that a sample was cut from."""
    return _CUT.sub("", sample)


def sides_within(resolution: int, multiple: int) -> list[tuple[int, int]]:
    """Return a height and a width for each of the usual proportions, of at most `resolution` squared pixels."""
    require(resolution >= multiple, "data.resolutions", f"at least {multiple} for this model", resolution)
    budget, found = (resolution / multiple) ** 2, []
    for ratio in _PROPORTIONS:
        exact = math.sqrt(budget / ratio), math.sqrt(budget * ratio)
        around = product(*((math.floor(side), math.ceil(side)) for side in exact))
        # The best shows the largest picture of these proportions, with the least around it.
        ranked = [(-round(min(h * ratio, w), 6), h * w, h, w) for h, w in around if 0 < h * w <= budget and h <= w]
        if ranked:
            height, width = (multiple * side for side in min(ranked)[2:])
            found += [(height, width), (width, height)]
    return list(dict.fromkeys(found))


def window_starts(total: int, length: int, most: int) -> list[int]:
    """Return the first frames of up to `most` windows that do not overlap, spread from a clip's start to its end."""
    count = min(most, total // length)
    return [number * (total - length) // max(1, count - 1) for number in range(count)]


class Cutter:
    """Makes the samples of a clip. `multiple` divides the sides that the model takes."""

    def __init__(self, data: ClipConfig, multiple: int) -> None:
        self._data, lengths = data, sorted({size.frames for size in data.sizes})
        # A clip takes one size from each group. The largest budget comes first.
        self._groups = [
            [Size(length, *sides) for sides in sides_within(resolution, multiple) for length in lengths]
            for resolution in sorted(set(data.resolutions), reverse=True)
        ] or [data.sizes]

    def samples(self, clip: Clip) -> Iterator[tuple[str, Tensor]]:
        """Yield each sample's name and frames."""
        assert clip.read is not None
        if not self._data.resolutions and self._data.windows == 1:
            yield clip.name, clip.read(self._data.sizes, self._data.fps)
            return
        if clip.path is None:
            drawn = (clip.read(group, self._data.fps) for group in self._groups)
            windows = iter({frames.shape: (0, frames) for frames in drawn}.values())
        else:
            windows = self._windows(clip.path)
        for start, frames in windows:
            yield f"{clip.name}@{Size(*frames.shape[:3])}+{start}", frames

    def _windows(self, path: Path) -> Iterator[tuple[int, Tensor]]:
        """Yield each window's first frame number and frames. The clip is decoded twice, as headers lie about length."""
        fps, most = self._data.fps, self._data.windows
        with closing(read_frames(path, fps, wanted={0})) as stream:
            if (first := next(stream, None)) is None:
                raise BadClip(f"{path} has no frames")
            longest = max(size.frames for size in self._data.sizes)
            total = 1 + sum(1 for _ in islice(stream, None if most > 1 else longest))
        is_still = total == 1 and is_picture(path)
        sides = self._sides(first.frame.shape[0], first.frame.shape[1] * first.pixel_aspect, is_still=is_still)
        length = 1 if is_still else filled_length(path, total, self._groups[-1], sides[-1], fps)
        starts = {start + step: start for start in window_starts(total, length, most) for step in range(length)}

        frames: defaultdict[tuple[int, int], list[Tensor]] = defaultdict(list)
        with closing(read_frames(path, fps, wanted=starts)) as stream:
            for number, (frame, pixel_aspect) in enumerate(islice(stream, max(starts) + 1)):
                if number in starts:
                    for one in sides:
                        frames[one].append(fit(frame, *one, pixel_aspect))
                    if number == starts[number] + length - 1:
                        yield from ((starts[number], torch.stack(frames.pop(one))) for one in sides)
        if number < max(starts):
            raise BadClip(f"{path} became shorter while it was read")

    def _sides(self, rows: int, columns: float, *, is_still: bool) -> list[tuple[int, int]]:
        """Return the height and width in each group, the smallest last."""

        def choices(group: Sequence[Size]) -> Sequence[Size]:
            return [size for size in group if is_still and size.frames == 1] or group

        *larger, smallest = dict.fromkeys(nearest_sides(choices(group), rows, columns) for group in self._groups)
        return [*(sides for sides in larger if math.prod(sides) <= _MOST_ENLARGED * rows * columns), smallest]
