"""Functions that run under torch.compile, or as they are, at the caller's choice."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Each width, dtype and option is a build of its own. Past its limit Dynamo would stop compiling.
_BUILDS = 4096


class _Choice(threading.local):
    compile = False


_choice = _Choice()


@contextmanager
def compiling_steps(enabled: bool) -> Iterator[None]:
    """Holds for the body of one op. The op's backward gets its backend as an argument, and enters this again."""
    before, _choice.compile = _choice.compile, enabled
    try:
        yield
    finally:
        _choice.compile = before


def _any_length(x: Any, axes: int) -> Any:
    if not isinstance(x, Tensor):
        return x
    x = x.detach().contiguous()
    for axis in range(min(axes, x.ndim)):
        torch._dynamo.maybe_mark_dynamic(x, axis)
    return x


def step(varying: int, axes: int = 1) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """One build serves every length of the first `axes` axes of the first `varying` arguments, and every layout."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @cache
        def compiled() -> Callable[..., Result]:
            # Inductor would otherwise drop a rounding that an op's definition asks for.
            return torch.compile(function, fullgraph=True, dynamic=False, options={"emulate_precision_casts": True})

        @wraps(function)
        def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            if not _choice.compile:
                return function(*args, **kwargs)
            limits = {"recompile_limit": _BUILDS, "accumulated_recompile_limit": _BUILDS}
            with torch.no_grad(), torch._dynamo.config.patch(limits):
                marked = (_any_length(x, axes if place < varying else 0) for place, x in enumerate(args))
                return compiled()(*marked, **kwargs)

        return run

    return decorate
