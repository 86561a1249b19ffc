"""Named axes, along which a failing call can be cut down to a smaller one."""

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
    """One axis of a call. `cut(arguments, start, stop)` returns the call with only that range of it."""

    size: int
    cut: Callable[[Arguments, int, int], Arguments]
    step: int = 1  # a cut starts on a multiple of this


Axes = Callable[[Arguments], dict[str, Axis]]


def no_axes(arguments: Arguments) -> dict[str, Axis]:
    return {}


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
