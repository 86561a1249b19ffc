"""Shrink a failing call to a small part of it that fails in the same way."""

import time
from collections.abc import Callable, Iterator

from twinops.parity.judge.axes import Arguments, Axes, Cuts

# Below this, a failure says little, and a kernel may be right to refuse the call.
_MIN_SIZES = {"width": 8, "keys": 8, "values": 8}


def _smaller(start: int, stop: int, step: int, least: int) -> Iterator[tuple[int, int]]:
    """Yield smaller ranges to try: the halves first, then with less and less taken from either end."""
    taken = (stop - start) // 2
    while taken:
        if stop - start - taken >= least:
            yield start, stop - taken
            if moved := taken // step * step:
                yield start + moved, stop
        taken //= 2


def shrink(axes: Axes, arguments: Arguments, fails: Callable[[Cuts], bool], seconds: float) -> Cuts:
    """Return the smallest cuts found in about `seconds` that still fail. Only the shapes of `arguments` are read."""
    deadline, known = time.monotonic() + seconds, axes(arguments)
    cuts: dict[str, tuple[int, int]] = {}
    # Halving every axis comes before trimming any, since it makes the later tries quick.
    for tries in (2, 64):
        for name, axis in known.items():
            while True:
                parts = list(_smaller(*cuts.get(name, (0, axis.size)), axis.step, _MIN_SIZES.get(name, 1)))[:tries]
                found = next((one for one in parts if time.monotonic() < deadline and fails(cuts | {name: one})), None)
                if found is None:
                    break
                cuts[name] = found
    return cuts
