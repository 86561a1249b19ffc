"""Somebody else's function: import it by name, and call it with an op's arguments."""

import dis
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from importlib import import_module
from inspect import Parameter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from twinops.errors import UsageError
from twinops.fast.op import OPS
from twinops.reference._types import type_check

OUTSIDE = "outside"  # the backend of a function that no text names

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class Declined(UsageError):
    """The function cannot take this call. The message says why."""


def load_function(source: str, flag: str = "--impl") -> Callable[..., Any]:
    """Import "package.module:function" or "path/to/file.py:function". The working directory is searched too."""
    module, _, attribute = source.rpartition(":")
    if not module or not attribute:
        raise UsageError(f"{flag} must be MODULE:FUNCTION or FILE.py:FUNCTION, got {source!r}")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    if module.endswith(".py"):
        if not (path := Path(module).expanduser().resolve()).is_file():
            raise UsageError(f"{flag}: there is no file {module}")
        module = path.stem
        if module in sys.modules and getattr(sys.modules[module], "__file__", None) != str(path):
            raise UsageError(f"{flag}: {path.name} has the name of a module that is already in use: rename it")
        sys.path.insert(0, str(path.parent))
    try:
        loaded = import_module(module)
    except (Exception, SystemExit) as error:
        raise UsageError(f"{flag}: importing {module} raised {type(error).__name__}: {error}") from error
    try:
        function = reduce(getattr, attribute.split("."), loaded)
    except AttributeError:
        raise UsageError(f"{flag}: {module} has no {attribute} ({getattr(loaded, '__file__', 'built in')})") from None
    if not callable(function):
        raise UsageError(f"{flag}: {source} is a {type(function).__name__}, not a function")
    return function


def source_of(function: Callable[..., Any]) -> str | None:
    """Return the text that `load_function` would find it by, if there is one."""
    if inspect.isclass(bound := getattr(function, "__self__", None)):  # such as an autograd.Function's apply
        return (owner := source_of(bound)) and f"{owner}.{function.__name__}"
    module, name = sys.modules.get(getattr(function, "__module__", "")), getattr(function, "__qualname__", "")
    if module is None or module.__name__ == "__main__" or getattr(module, name, None) is not function:
        return None
    return f"{module.__name__}:{name}"


def is_outside(backend: str) -> bool:
    """Return whether a backend's name stands for a user's function."""
    return backend == OUTSIDE or ":" in backend


def _never_read(function: Callable[..., Any], name: str) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or name not in code.co_varnames or name in code.co_cellvars or "locals" in code.co_names:
        return False
    loads = [one.argval for one in dis.get_instructions(code) if "LOAD_FAST" in one.opname]
    return not any(name in (names if isinstance(names, tuple) else (names,)) for names in loads)


def _differs(value: Any, default: Any) -> bool:
    return isinstance(value, Tensor) or value != default


def match_parameters(ours: Mapping[str, Parameter], function: Callable[..., Any], op: str) -> dict[str, Parameter]:
    """Return the parameter of `function` that receives each of an op's arguments: by name, or else by position.

    A `**kwargs` takes nothing if it is never read, or if the function lists options both of the op's and of its own,
    and so serves some other interface.
    """
    if isinstance(function, torch.nn.Module):
        function = function.forward
    try:
        theirs = dict(inspect.signature(function).parameters)
    except ValueError:  # a function written in C
        theirs = {"args": Parameter("args", Parameter.VAR_POSITIONAL), "_": Parameter("_", Parameter.VAR_KEYWORD)}
    positional = [one for one in theirs.values() if one.kind in _POSITIONAL]
    has_args = any(one.kind is one.VAR_POSITIONAL for one in theirs.values())
    has_kwargs = any(one.kind is one.VAR_KEYWORD and not _never_read(function, one.name) for one in theirs.values())
    optional = {name for name, one in theirs.items() if one.default is not one.empty}
    has_kwargs &= not (optional & ours.keys() and optional - ours.keys())
    targets: dict[str, Parameter] = {}
    for index, (name, one) in enumerate(ours.items()):
        if name in theirs:
            targets[name] = theirs[name]
        elif one.kind in _POSITIONAL and index < len(positional) and positional[index].name not in ours:
            targets[name] = positional[index]
        elif one.kind in _POSITIONAL and has_args and (one.default is one.empty or not has_kwargs):
            targets[name] = Parameter(name, Parameter.POSITIONAL_ONLY, default=one.default)
        elif has_kwargs:
            targets[name] = Parameter(name, Parameter.KEYWORD_ONLY, default=one.default)

    served = {one.name for one in targets.values()}
    named = (one for one in theirs.values() if one.kind in (*_POSITIONAL, one.KEYWORD_ONLY))
    wanted = f"{op}({', '.join(ours)})"
    if extra := [one.name for one in named if one.default is one.empty and one.name not in served]:
        raise UsageError(f"the function needs {extra[0]}, which is no argument of {wanted}")
    if lacking := [name for name, one in ours.items() if one.default is one.empty and name not in targets]:
        raise UsageError(f"the function takes no {lacking[0]}, which every call of {wanted} has")
    return targets


class _Route(NamedTuple):
    """How one of an op's arguments reaches the function. It holds only plain values, which Dynamo can trace."""

    default: Any
    target: str | None  # the function's name for it
    is_positional: bool
    is_required: bool
    is_tensor: bool


class OutsideKernel:
    """`function` behind the signature of an op's `reference`, and outside autocast as every op is.

    An argument that it lacks is left out only if it has its default value. Any other call raises `Declined`.
    """

    def __init__(self, op: str, reference: Callable[..., Any], function: Callable[..., Any]) -> None:
        self._op, self.function, ours = op, function, inspect.signature(reference).parameters
        targets = match_parameters(ours, function, op)
        self._check_types = type_check(reference) if op in OPS else None
        # Whatever comes before a positional-only parameter goes by position too.
        only = [index for index, one in enumerate(targets.values()) if one.kind is one.POSITIONAL_ONLY]
        positional = list(targets)[: max(only, default=-1) + 1]
        self._routes = {
            name: _Route(
                default=None if one.default is one.empty else one.default,
                target=targets[name].name if name in targets else None,
                is_positional=name in positional,
                is_required=name in targets and targets[name].default is one.empty,
                is_tensor="Tensor" in str(one.annotation) and "float" not in str(one.annotation),
            )
            for name, one in ours.items()
        }

    def cannot_take(self, arguments: Mapping[str, Any]) -> str | None:
        """Return why the function cannot take this call, or None if it can."""
        for name, route in self._routes.items():
            value = arguments.get(name, route.default)
            if route.target is None and _differs(value, route.default):
                return f"the function takes no {name}"
            if value is None and route.is_required and route.is_tensor:
                return f"the function needs a {name}"
        return None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = {**dict(zip(self._routes, args)), **kwargs}  # noqa: B905
        if len(arguments) != len(args) + len(kwargs) or not all(name in self._routes for name in kwargs):
            given = f"{len(args)} by position and {', '.join(kwargs) or 'none'} by name"
            raise TypeError(f"{self._op} takes {', '.join(self._routes)}, and was given {given}")
        if self._check_types is not None:
            self._check_types(args, kwargs)
        if reason := self.cannot_take(arguments):
            raise Declined(f"{reason} for this call of {self._op}")
        with torch.autocast(device_of(arguments.values()).type, enabled=False):
            return self.call(arguments)

    def call(self, arguments: Mapping[str, Any]) -> Any:
        """Pass on what the function takes of `arguments`, in the caller's autocast state."""
        args, kwargs = [], {}
        for name, route in self._routes.items():
            value = arguments.get(name, route.default)
            if route.is_positional:
                args.append(value)
            elif route.target is not None and (route.is_required or (name in arguments and value is not None)):
                kwargs[route.target] = value
        try:
            return self.function(*args, **kwargs)
        except NotImplementedError as error:
            if "not implemented for" in str(error):  # torch's own, for a dtype
                raise
            raise Declined(f"the function declines it: {error}") from error
        except TypeError as error:  # from whatever its **kwargs go to
            if (
                not (refused := re.search(r"unexpected keyword argument '(\w+)'", str(error)))
                or refused[1] not in kwargs
            ):
                raise
            name = refused[1]
            if name in self._routes and name in arguments and not _differs(arguments[name], self._routes[name].default):
                return self.call({key: value for key, value in arguments.items() if key != name})
            raise Declined(f"the function takes no {name}") from error


def device_of(arguments: Iterable[Any]) -> torch.device:
    """Return the device of a call's first tensor."""
    for value in arguments:
        if isinstance(value, Tensor):
            return value.device
    raise TypeError("an op's call needs a tensor")
