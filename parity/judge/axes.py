"""Named axes along which a call can be cut to a smaller one."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from twinops.errors import UsageError

# A call's tensors and options by name, with each output's upstream gradient as "d" + its name.
Arguments = dict[str, Any]
# The part of each axis that is kept, as (start, stop).
Cuts = Mapping[str, tuple[int, int]]


class Axis(NamedTuple):
    size: int
    cut: Callable[[Arguments, int, int], Arguments]
    step: int = 1  # a cut starts on a multiple of this


Axes = Callable[[Arguments], dict[str, Axis]]


def no_axes(arguments: Arguments) -> dict[str, Axis]:
    return {}


def narrowed(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    """A contiguous tensor stays so, or the cut could bring out another fault than the one that it is to keep."""
    part = x.narrow(axis, start, stop - start)
    return part.clone().contiguous() if x.is_contiguous() else part


def along(
    arguments: Arguments,
    places: Mapping[str, int],
    then: Callable[[Arguments, int, int], Arguments] | None = None,
    step: int = 1,
) -> Axis:
    """`places` gives the axis in each tensor, and its first entry the size. `then` gives other changed arguments.

    A tensor whose axis is a multiple of the size, as with grouped heads, is cut in proportion. One of 1 broadcasts.
    """
    size = next(arguments[name].shape[axis] for name, axis in places.items())

    def cut(arguments: Arguments, start: int, stop: int) -> Arguments:
        changed = dict(arguments)
        for name, axis in places.items():
            if isinstance(x := arguments.get(name), Tensor) and (times := x.shape[axis] // size):
                changed[name] = narrowed(x, axis, start * times, stop * times)
        return changed | (then(changed, start, stop) if then else {})

    return Axis(size, cut, step)


def leading(arguments: Arguments, *names: str) -> dict[str, Axis]:
    """Every axis of the first tensor but its last."""
    count = arguments[names[0]].ndim - 1
    labels = ["rows"] if count == 1 else ["batch", "tokens", "heads", *(f"axis{n}" for n in range(3, count))][:count]
    return {label: along(arguments, dict.fromkeys(names, axis)) for axis, label in enumerate(labels)}


def apply_cuts(axes: Axes, arguments: Arguments, cuts: Cuts) -> Arguments:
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
    matches = [re.fullmatch(r"\s*(\w+)=([0-9]{1,18}):([0-9]{1,18})\s*", part) for part in text.split(",")]
    if not all(matches):
        raise UsageError(f"--cut must look like tokens=64:75,heads=0:1, got {text!r}")
    return {match[1]: (int(match[2]), int(match[3])) for match in matches if match}
