"""Named axes, and the search along them for a small part of a failing call that fails in the same way."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from twinops.errors import UsageError

# A call's tensors and options by name, with each output's upstream gradient as "d" + its name.
Arguments = dict[str, Any]
# The part of each axis that is kept, as (start, stop).
Cuts = Mapping[str, tuple[int, int]]
# Below this, a failure says little, and a kernel may be right to refuse the call.
_MIN_SIZES = {"width": 8, "keys": 8, "values": 8}


class Axis(NamedTuple):
    """One axis of a call. `cut(arguments, start, stop)` returns the call with only that range of it."""

    size: int
    cut: Callable[[Arguments, int, int], Arguments]
    step: int = 1  # a cut starts on a multiple of this


Axes = Callable[[Arguments], dict[str, Axis]]


def narrowed(x: Tensor, dim: int, start: int, stop: int) -> Tensor:
    """Return `x.narrow`, contiguous if `x` is: other strides could expose another fault than the one being shrunk."""
    part = x.narrow(dim, start, stop - start)
    return part.clone().contiguous() if x.is_contiguous() else part


def along(
    arguments: Arguments,
    dims: Mapping[str, int],
    then: Callable[[Arguments, int, int], Arguments] | None = None,
    step: int = 1,
) -> Axis:
    """Return the axis that runs along `dims[name]` of each named tensor. The first entry gives its size.

    `then` returns the other arguments that a cut changes. A tensor whose dim is a multiple of the size, as with
    grouped heads, is cut in proportion. A dim of 1 broadcasts, and is left alone.
    """
    size = next(arguments[name].shape[dim] for name, dim in dims.items())

    def cut(arguments: Arguments, start: int, stop: int) -> Arguments:
        changed = dict(arguments)
        for name, dim in dims.items():
            if isinstance(x := arguments.get(name), Tensor) and (group := x.shape[dim] // size):
                changed[name] = narrowed(x, dim, start * group, stop * group)
        return changed | (then(changed, start, stop) if then else {})

    return Axis(size, cut, step)


def leading(arguments: Arguments, *names: str) -> dict[str, Axis]:
    """Return an axis for every dim of the first named tensor but its last."""
    count = arguments[names[0]].ndim - 1
    labels = ["rows"] if count == 1 else ["batch", "tokens", "heads", *(f"axis{n}" for n in range(3, count))][:count]
    return {label: along(arguments, dict.fromkeys(names, dim)) for dim, label in enumerate(labels)}


def apply_cuts(axes: Axes, arguments: Arguments, cuts: Cuts) -> Arguments:
    """Return the arguments with every cut applied. Raise UsageError for a cut that does not fit."""
    for name, (start, stop) in cuts.items():
        known = axes(arguments)
        if name not in known:
            raise UsageError(f"--cut: this call has no axis {name!r}; it has {', '.join(known) or 'none'}")
        axis = known[name]
        if not 0 <= start < stop <= axis.size or start % axis.step:
            aligned = f", from a multiple of {axis.step}" if axis.step > 1 else ""
            raise UsageError(f"--cut: {name} must be a part of 0:{axis.size}{aligned}, got {start}:{stop}")
        arguments = axis.cut(arguments, start, stop)
    return arguments


def format_cuts(cuts: Cuts) -> str:
    return ",".join(f"{name}={start}:{stop}" for name, (start, stop) in cuts.items())


def parse_cuts(text: str) -> Cuts:
    """Parse the text of `--cut`, such as "tokens=64:75,heads=0:1"."""
    matches = [re.fullmatch(r"\s*(\w+)=([0-9]{1,18}):([0-9]{1,18})\s*", part) for part in text.split(",")]
    if not all(matches):
        raise UsageError(f"--cut must look like tokens=64:75,heads=0:1, got {text!r}")
    return {match[1]: (int(match[2]), int(match[3])) for match in matches if match}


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

    def still_fails(smaller: Cuts) -> bool:
        try:
            return time.monotonic() < deadline and fails({**cuts, **smaller})
        except ValueError:  # the cut call is not a valid one
            return False

    # Halving every axis comes before trimming any, since it makes the later tries quick.
    for tries in (2, 64):
        for name, axis in known.items():
            while True:
                parts = list(_smaller(*cuts.get(name, (0, axis.size)), axis.step, _MIN_SIZES.get(name, 1)))[:tries]
                found = next((one for one in parts if still_fails({name: one})), None)
                if found is None:
                    break
                cuts[name] = found
    return cuts
