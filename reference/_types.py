"""Check the types of a call's arguments against the function's annotations, so that a wrong one is named."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, ParamSpec, TypeVar, Union, get_args, get_origin

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# For each annotation: its words in an error, and the classes that may stand for it. NumPy's scalars are `numbers`.
_ACCEPTED: dict[Any, tuple[str, tuple[type, ...]]] = {
    Tensor: ("a tensor", (Tensor,)),
    float: ("a number", (float, int, torch.SymFloat, torch.SymInt, Real)),
    int: ("a whole number", (int, torch.SymInt, Integral)),
    bool: ("True or False", (bool, int)),
    str: ("a string", (str,)),
    Sequence: ("a tuple or list of whole numbers", (tuple, list, range)),
    NoneType: ("None", (NoneType,)),
}


class ArgumentTypeError(TypeError, ValueError):
    """An argument of the wrong type. It is also a ValueError, as every other refusal of an op is."""


def _accepted(annotation: Any) -> tuple[str, tuple[type, ...]]:
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    rows = [_ACCEPTED.get(get_origin(member) or member, ("anything", (object,))) for member in members]
    return " or ".join(dict.fromkeys(words for words, _ in rows)), tuple(x for _, classes in rows for x in classes)


def _is_one_of(value: Any, classes: tuple[type, ...], *, differentiable: bool) -> bool:
    if type(value).__name__ in ("bool", "bool_"):  # Python's, which it counts as a number, or NumPy's
        return bool in classes
    if isinstance(value, classes):
        return True
    # A tensor of one value serves as a number, unless a kernel would drop its gradient.
    is_scalar = isinstance(value, Tensor) and value.ndim == 0 and (differentiable or not value.requires_grad)
    return is_scalar and (float if value.is_floating_point() else int) in classes


def type_check(function: Callable[..., Any]) -> Callable[[Sequence[Any], Mapping[str, Any]], None]:
    """Return a check of the `args` and `kwargs` of a call of `function`. Dynamo can trace it."""
    parameters = inspect.signature(function).parameters
    accepted = {name: _accepted(parameter.annotation) for name, parameter in parameters.items()}
    classes = {name: row[1] for name, row in accepted.items() if object not in row[1]}
    positional = tuple(name for name, one in parameters.items() if one.kind is one.POSITIONAL_OR_KEYWORD)
    differentiable = function.__module__.startswith("twinops.reference")

    def check(args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        for name, value in (*zip(positional, args), *kwargs.items()):  # noqa: B905
            if name not in classes or type(value) in classes[name]:
                continue
            if not _is_one_of(value, classes[name], differentiable=differentiable):
                got = "None" if value is None else type(value).__name__
                raise ArgumentTypeError(f"{name} must be {accepted[name][0]}, got {got}")

    return check


def type_checked(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make `function` refuse an argument of another type than its annotation."""
    check = type_check(function)

    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        check(args, kwargs)
        return function(*args, **kwargs)

    # Dynamo keeps graphs, and counts them towards its limit, by code object. So each function gets its own.
    checked.__code__ = checked.__code__.replace(co_name=function.__name__)
    return wraps(function)(checked)
