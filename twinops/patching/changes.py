"""Change one module through attributes of the instance, which hide those of its class."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from inspect import getclosurevars, unwrap
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import nn


class Declined(Exception):
    """A module looks patchable but is skipped. The message says why."""


class Change(NamedTuple):
    module: nn.Module
    ops: Sequence[str]
    attributes: Mapping[str, Any]


def with_forward(module: nn.Module, ops: Sequence[str], forward: Callable[..., Any]) -> Change:
    """Return a change of `forward`, bound as a method so that deep copies work, and behind any accelerate hook."""
    key = "_old_forward" if "_old_forward" in vars(module) else "forward"
    if (own := vars(module).get(key)) is not None and getattr(own, "__func__", None) is not type(module).forward:
        raise Declined("something else has replaced its forward")
    return Change(module, ops, {key: MethodType(forward, module)})


def computes_the_same(own: Callable[..., Any], ours: Callable[..., Any], *args: Any, **kwargs: Any) -> bool:
    """Return whether two functions agree on these fp32 inputs, in their results and in what they write to them."""
    try:
        theirs, mine = deepcopy(args), deepcopy(args)
        torch.testing.assert_close(
            (ours(*mine, **kwargs), mine), (own(*theirs, **kwargs), theirs), rtol=1e-4, atol=1e-5
        )
    except Exception:  # a function for other shapes, or for a GPU, fails in its own way
        return False
    return True


def globals_read(function: Any) -> dict[str, Any]:
    """Return the globals that a function reads, by itself or through its module's other functions."""
    found: dict[str, Any] = {}
    waiting = [unwrap(function)]
    while waiting:
        if isinstance(current := waiting.pop(), FunctionType):
            for name in (_names(current.__code__) & current.__globals__.keys()) - found.keys():
                found[name] = value = _unwrap_kernel(current.__globals__[name])
                if (
                    isinstance(value, FunctionType)
                    and getattr(unwrap(value), "__globals__", None) is current.__globals__
                ):
                    waiting.append(unwrap(value))
    return found


def _unwrap_kernel(value: Any) -> Any:
    """Return the function inside a module that the `kernels` library made of it, or else `value` itself."""
    if isinstance(value, nn.Module) and hasattr(value, "kernel_layer_name"):
        return getclosurevars(type(value).forward).nonlocals.get("func", value)
    return value


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def rebound(function: Any, replacements: Mapping[str, Any]) -> Any:
    """Return a copy of a function, decorators included, that sees `replacements` in place of those globals.

    transformers' layers call their kernels through such names. So the layer's own code runs, with whatever its version
    does about caches, and the module stays as it is for every other instance.
    """
    # Without a name, torch.compile reads this copy, and does not look the module up.
    names = {name: value for name, value in unwrap(function).__globals__.items() if name != "__name__"} | dict(
        replacements
    )
    for name, value in globals_read(function).items():
        if name not in replacements and isinstance(value, FunctionType) and replacements.keys() & globals_read(value):
            names[name] = _copied(value, names)
    return _copied(function, names)


def _copied(function: Any, names: dict[str, Any]) -> FunctionType:
    inner, cells = getattr(function, "__wrapped__", None), getattr(function, "__closure__", None) or ()
    if not isinstance(function, FunctionType) or (
        inner is not None and not any(cell.cell_contents is inner for cell in cells)
    ):
        raise Declined("its forward has a decorator of an unknown kind")
    if inner is not None:
        names, copied = function.__globals__, _copied(inner, names)
        cells = tuple(CellType(copied) if cell.cell_contents is inner else cell for cell in cells)
    # Dynamo keeps a graph on the code, and its name in the globals, so other globals need code of their own.
    copy = FunctionType(function.__code__.replace(), names, function.__name__, function.__defaults__, cells or None)
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(vars(function) | ({} if inner is None else {"__wrapped__": copied}))
    return copy
