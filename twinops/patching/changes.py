"""Change one module through attributes of the instance, which hide those of its class."""

import ast
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import cache, partial
from inspect import getclosurevars, getsource, signature, unwrap
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_NEED_CLASS = "super", "capture_outputs"  # they read the class of `self`, which `WithMembers` does not have


class Unpatchable(Exception):
    """A module looks patchable but is skipped. The message says why."""


class Change(NamedTuple):
    module: nn.Module
    ops: Sequence[str]
    attributes: Mapping[str, Any]


def with_forward(module: nn.Module, ops: Sequence[str], forward: Callable[..., Any]) -> Change:
    """Return a change of `forward`, bound as a method so that deep copies work, and behind any accelerate hook."""
    key = "_old_forward" if "_old_forward" in vars(module) else "forward"
    if (own := vars(module).get(key)) is not None and getattr(own, "__func__", None) is not type(module).forward:
        raise Unpatchable("something else has replaced its forward")
    return Change(module, ops, {key: MethodType(forward, module)})


def in_place_of(own: Any, forward: Any) -> Any:
    """Give a wrapper the signature of `own`. With `functools.wraps`, accelerate's `unwrap_model` would strip it."""
    forward.__signature__, forward.__name__, forward.__doc__ = signature(own), own.__name__, own.__doc__
    return forward


def ran_out_of_memory(error: Exception) -> bool:
    """Return whether an op or its check did. A check in fp64 can take more memory than training does."""
    return any(isinstance(one, torch.OutOfMemoryError) for one in (error, error.__context__))


class WithMembers:
    """A module as one call of its forward sees it: with these members in place of its own."""

    def __init__(self, module: nn.Module, **members: Any) -> None:
        object.__setattr__(self, "_module", module)
        object.__setattr__(self, "_members", members)

    def __getattr__(self, name: str) -> Any:
        return self._members[name] if name in self._members else getattr(self._module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._module, name, value)


@cache
def syntax_of(method: Any) -> ast.FunctionDef | None:
    """Return a method's syntax tree, or None if it has no source."""
    try:
        tree = ast.parse(f"if 1:\n{getsource(method)}")
    except (OSError, TypeError, SyntaxError):
        return None
    return next((node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)), None)


@cache
def receivers(forward: Any, member: str, *, in_slices: bool = False) -> list[ast.Call] | None:
    """Return the calls that a method passes the result of `self.<member>(x)` to, or None if it has any other use.

    With `in_slices`, the result may be indexed or split on the way.
    """
    if (function := syntax_of(forward)) is None:
        return None
    nodes = list(ast.walk(function))
    parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
    reads = [node for node in nodes if isinstance(node, ast.Attribute) and node.attr == member]
    named = [node for node in nodes if isinstance(node, ast.Name)]
    if len(reads) != 1 or ast.unparse(reads[0].value) != "self" or any(one.id in _NEED_CLASS for one in named):
        return None
    if not isinstance(first := parents[reads[0]], ast.Call) or len(first.args) != 1 or first.keywords:
        return None
    found, values = [], list[ast.AST]([first])
    while values:
        user = parents[value := values.pop()]
        user = parents[user] if isinstance(user, ast.keyword) else user
        if isinstance(user, ast.Assign):
            targets = [one for target in user.targets for one in getattr(target, "elts", [target])]
            uses = [one for one in named if one.id in map(ast.unparse, targets) and one not in targets]
            if not all(one in named for one in targets) or any(isinstance(one.ctx, ast.Store) for one in uses):
                return None
            values += uses
        elif in_slices and isinstance(user, ast.Subscript) and user.value is value:
            values.append(user)
        elif not isinstance(user, ast.Call):
            return None
        elif in_slices and ast.unparse(user.func) == "torch.tensor_split":
            values.append(user)
        else:
            found.append(user)
    return found


def seeded_noise() -> Callable[..., Tensor]:
    """Return a `torch.randn` for trials: on the CPU, in fp32, and with a generator of its own."""
    return partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")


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
        raise Unpatchable("its forward has a decorator of an unknown kind")
    if inner is not None:
        names, copied = function.__globals__, _copied(inner, names)
        cells = tuple(CellType(copied) if cell.cell_contents is inner else cell for cell in cells)
    # Dynamo keeps a graph on the code, and its name in the globals, so other globals need code of their own.
    copy = FunctionType(function.__code__.replace(), names, function.__name__, function.__defaults__, cells or None)
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(vars(function) | ({} if inner is None else {"__wrapped__": copied}))
    return copy
