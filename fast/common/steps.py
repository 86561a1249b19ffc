"""The steps of the torch backends: functions that run under torch.compile or eagerly, as the caller chooses."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from twinops._compat import DispatchKey, ExcludeDispatchKeyGuard, dynamo_config, maybe_mark_dynamic
from twinops.fast.builds import Graph, build_name, inductor_backend, report_build

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Each width, dtype and option is a build of its own. Past its limit Dynamo would stop compiling.
_BUILDS = 4096
_LIMITS = {"recompile_limit": _BUILDS, "accumulated_recompile_limit": _BUILDS}
# Inductor would otherwise drop a rounding that an op's definition asks for.
_OPTIONS = {"emulate_precision_casts": True}


class _Choice(threading.local):
    compile = False


_choice = _Choice()


@contextmanager
def compiling_steps(enabled: bool) -> Iterator[None]:
    """Choose whether steps are compiled, for the body of one op. Its backward enters this again."""
    before, _choice.compile = _choice.compile, enabled
    try:
        yield
    finally:
        _choice.compile = before


@contextmanager
def _usual_modes() -> Iterator[None]:
    """Set fixed modes. Dynamo keys its graphs on them, so with the caller's, an unchecked graph could run."""
    with (
        torch.compiler.set_stance("default"),  # a model that runs eagerly still gets the backend that it asked for
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", torch.bfloat16, enabled=False, cache_enabled=True),
        ExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
        dynamo_config.patch(_LIMITS),
    ):
        yield


def _any_length(x: Any, axes: int) -> Any:
    """Return x in the one layout that the builds know, with its first `axes` axes marked dynamic."""
    if not isinstance(x, Tensor):
        return x
    if x.storage_offset() or x.is_inference():
        x = x.clone(memory_format=torch.contiguous_format)
    x = x.contiguous().flatten().view(x.shape).detach()  # an axis of 1 could still have any stride
    for axis in range(min(axes, x.ndim)):
        maybe_mark_dynamic(x, axis)
    return x


def _reporting(label: str, keys: list[str], graph: Graph) -> Graph:
    def run(*args: Any) -> Any:
        report_build(build_name(label, keys[0]))
        return graph(*args)

    return run


def sum_rows(x: Tensor, axis: int = 0) -> Tensor:
    """Sum over tokens. Compiled for a CPU, a sum adds term by term, so padding's equal rows would add equal errors."""
    return x.sum(axis, dtype=torch.float64 if x.is_cpu else None).to(x.dtype)


def step(varying: int, axes: int = 1) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Return a decorator that makes a function a step.

    One build serves every layout, and every length of the first `axes` axes of the first `varying` arguments.
    """

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @cache
        def compiled() -> Callable[..., Result]:
            label = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
            backend = inductor_backend(_OPTIONS, partial(_reporting, label))
            return torch.compile(function, fullgraph=True, dynamic=False, backend=backend)

        @wraps(function)
        def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            if not _choice.compile:
                return function(*args, **kwargs)
            with _usual_modes():
                marked = (_any_length(x, axes if index < varying else 0) for index, x in enumerate(args))
                return compiled()(*marked, **kwargs)

        return run

    return decorate
