"""Somebody else's function: finding it by name, and calling it with what it takes of an op's arguments."""

import dis
import inspect
import re
import sys
from collections.abc import Callable
from functools import reduce
from importlib import import_module
from inspect import Parameter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from twinops.errors import UsageError
from twinops.parity.judge.cases import OpSpec, Template, TensorSpec
from twinops.parity.judge.verdicts import Unjudged

_BY_PLACE = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def load_function(source: str) -> Callable[..., Any]:
    """From "package.module:function" or "path/to/file.py:function". The working directory is searched too."""
    module, _, attribute = source.rpartition(":")
    if not module or not attribute:
        raise UsageError(f"--impl must be MODULE:FUNCTION or FILE.py:FUNCTION, got {source!r}")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    if module.endswith(".py"):
        if not (path := Path(module).expanduser().resolve()).is_file():
            raise UsageError(f"--impl: there is no file {module}")
        module = path.stem
        if module in sys.modules and getattr(sys.modules[module], "__file__", None) != str(path):
            raise UsageError(f"--impl: {path.name} has the name of a module that is already in use: rename it")
        sys.path.insert(0, str(path.parent))
    try:
        loaded = import_module(module)
    except (Exception, SystemExit) as error:
        raise UsageError(f"--impl: importing {module} raised {type(error).__name__}: {error}") from error
    try:
        function = reduce(getattr, attribute.split("."), loaded)
    except AttributeError:
        raise UsageError(f"--impl: {module} has no {attribute} ({getattr(loaded, '__file__', 'built in')})") from None
    if not callable(function):
        raise UsageError(f"--impl: {source} is a {type(function).__name__}, not a function")
    return function


def source_of(function: Callable[..., Any]) -> str | None:
    """The text that `load_function` would find it by, if there is one."""
    module, name = sys.modules.get(getattr(function, "__module__", "")), getattr(function, "__qualname__", "")
    if module is None or module.__name__ == "__main__" or getattr(module, name, None) is not function:
        return None
    return f"{module.__name__}:{name}"


def _never_read(function: Callable[..., Any], name: str) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or name not in code.co_varnames or name in code.co_cellvars or "locals" in code.co_names:
        return False
    loads = [one.argval for one in dis.get_instructions(code) if "LOAD_FAST" in one.opname]
    return not any(name in (names if isinstance(names, tuple) else (names,)) for names in loads)


def _differs(value: Any, default: Any) -> bool:
    return isinstance(value, TensorSpec | Tensor) or value != default


class Adapter:
    """Calls `function` with an op's arguments: by name where it has the name, and otherwise by place.

    An argument that it lacks is left out if it has its default value. A `**kwargs` takes nothing if it is never read,
    or if the function lists options both of the op's and of its own, and so serves some other interface.
    """

    def __init__(self, spec: OpSpec, function: Callable[..., Any]) -> None:
        self.function, self._ours = function, inspect.signature(spec.reference).parameters
        if isinstance(function, torch.nn.Module):
            function = function.forward
        try:
            theirs = dict(inspect.signature(function).parameters)
        except ValueError:  # a function written in C
            theirs = {"args": Parameter("args", Parameter.VAR_POSITIONAL), "_": Parameter("_", Parameter.VAR_KEYWORD)}
        places = [one for one in theirs.values() if one.kind in _BY_PLACE]
        has_args = any(one.kind is one.VAR_POSITIONAL for one in theirs.values())
        has_kwargs = any(one.kind is one.VAR_KEYWORD and not _never_read(function, one.name) for one in theirs.values())
        optional = {name for name, one in theirs.items() if one.default is not one.empty}
        has_kwargs &= not (optional & self._ours.keys() and optional - self._ours.keys())
        # For each argument of the op, the parameter that receives it.
        self._targets: dict[str, Parameter] = {}
        for place, (name, ours) in enumerate(self._ours.items()):
            if name in theirs:
                self._targets[name] = theirs[name]
            elif ours.kind in _BY_PLACE and place < len(places) and places[place].name not in self._ours:
                self._targets[name] = places[place]
            elif ours.kind in _BY_PLACE and has_args and (ours.default is ours.empty or not has_kwargs):
                self._targets[name] = Parameter(name, Parameter.POSITIONAL_ONLY, default=ours.default)
            elif has_kwargs:
                self._targets[name] = Parameter(name, Parameter.KEYWORD_ONLY, default=ours.default)

        served = {one.name for one in self._targets.values()}
        named = (one for one in theirs.values() if one.kind in (*_BY_PLACE, one.KEYWORD_ONLY))
        wanted = f"{spec.name}({', '.join(self._ours)})"
        if extra := [one.name for one in named if one.default is one.empty and one.name not in served]:
            raise UsageError(f"the function needs {extra[0]}, which is no argument of {wanted}")
        if lacking := [name for name, x in self._ours.items() if x.default is x.empty and name not in self._targets]:
            raise UsageError(f"the function takes no {lacking[0]}, which every call of {wanted} has")
        # Whatever comes before an argument that must go by place goes by place too.
        only = [n for n, one in enumerate(self._targets.values()) if one.kind is one.POSITIONAL_ONLY]
        self._by_place = list(self._targets)[: max(only, default=-1) + 1]

    def cannot_take(self, template: Template) -> str | None:
        for name, ours in self._ours.items():
            value, target = template.get(name, ours.default), self._targets.get(name)
            if target is None and _differs(value, ours.default):
                return f"the function takes no {name}"
            is_tensor = "Tensor" in str(ours.annotation) and "float" not in str(ours.annotation)
            if target is not None and value is None and target.default is target.empty and is_tensor:
                return f"the function needs a {name}"
        return None

    def __call__(self, **arguments: Any) -> Any:
        by_place, by_name = [], {}
        for name, target in self._targets.items():
            value = arguments.get(name, self._ours[name].default)
            if name in self._by_place:
                by_place.append(value)
            elif target.default is target.empty or (name in arguments and value is not None):
                by_name[target.name] = value
        try:
            return self.function(*by_place, **by_name)
        except NotImplementedError as error:
            if "not implemented for" in str(error):  # torch's own, for a dtype
                raise
            raise Unjudged(f"the function declines it: {error}") from error
        except TypeError as error:  # from whatever its **kwargs go to
            if (refused := re.search(r"unexpected keyword argument '(\w+)'", str(error))) and refused[1] in by_name:
                ours, rest = self._ours.get(refused[1]), {k: v for k, v in arguments.items() if k != refused[1]}
                if ours is not None and not _differs(arguments.get(refused[1]), ours.default):
                    return self(**rest)
                raise Unjudged(f"the function takes no {refused[1]}") from error
            raise
