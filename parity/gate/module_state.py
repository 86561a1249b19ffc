"""Change what a module and its arguments hold for a trial, and put it back."""

import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from twinops._compat import TorchDispatchMode, tensor_tables, tree_leaves, tree_map
from twinops.parity.judge.trial import Tensors

_aten = torch.ops.aten
_DRAWS = {
    _aten.native_dropout,
    _aten.bernoulli,
    _aten.bernoulli_,
    _aten.rand_like,
    _aten.randn_like,
    _aten.uniform_,
    _aten.normal_,
}


def _fields(leaf: Any) -> dict[str, Any]:
    names = [field.name for field in fields(leaf)] if is_dataclass(leaf) and not isinstance(leaf, type) else []
    return {name: getattr(leaf, name) for name in names if hasattr(leaf, name)}


def floats_in(value: Any) -> list[Tensor]:
    """Return the floating-point tensors in a nest of tuples, lists, dictionaries and dataclasses."""
    found = []
    for leaf in tree_leaves(value):
        found += [leaf] if isinstance(leaf, Tensor) and leaf.is_floating_point() else floats_in(_fields(leaf))
    return found


def map_floats(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Copy such a nest with `change` of each tensor. An object that holds none stays itself, for Dynamo's guards."""

    def one(leaf: Any) -> Any:
        if not floats_in(leaf):
            return leaf
        if isinstance(leaf, Tensor):
            return change(leaf)
        twin = copy.copy(leaf)
        for name, x in _fields(leaf).items():
            object.__setattr__(twin, name, map_floats(change, x))
        return twin

    return tree_map(one, value)


def _reachable(name: str, value: Any, seen: set[int], *, enters_objects: bool) -> Iterator[tuple[str, Any]]:
    """Return the tensors, lists and dictionaries in a value, by name. An object's attributes are a dictionary."""
    if id(value) in seen or isinstance(value, nn.Parameter):
        return
    if isinstance(value, Tensor | list | dict):
        seen.add(id(value))
        yield name, value
    if isinstance(value, list | tuple | dict):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            yield from _reachable(f"{name}.{key}".lstrip("."), item, seen, enters_objects=enters_objects)
    elif (
        enters_objects
        and hasattr(value, "__dict__")
        and not (callable(value) or isinstance(value, Tensor | ModuleType))
    ):
        yield from _reachable(name, vars(value), seen, enters_objects=True)


def _state(module: nn.Module, arguments: Any) -> list[tuple[str, Any]]:
    """Return a module's own state. Its other objects are left out, since they may lead to the whole trainer."""
    seen: set[int] = set()
    own = [
        item
        for name, layer in module.named_modules()
        for item in _reachable(name, vars(layer), seen, enters_objects=False)
    ]
    return [*own, *_reachable("arguments", arguments, seen, enters_objects=True)]


@contextmanager
def state_kept(module: nn.Module, arguments: Any) -> Iterator[Callable[[], Tensors]]:
    """Undo what a call does to a module's buffers and attributes, and to its arguments, such as a cache of keys.

    Yield a function that returns the call's other results: the buffers, and any tensor that it has stored.
    """
    state = [value for _, value in _state(module, arguments)]
    contents = [(nest, nest.copy()) for nest in state if not isinstance(nest, Tensor)]
    known, copies = {x for x in state if isinstance(x, Tensor)}, set(floats_in(arguments))
    values = {x: x.detach().clone() for x in known - copies}
    known -= set(module.buffers())

    def stored() -> Tensors:
        tensors = ((name, x) for name, x in _state(module, arguments) if isinstance(x, Tensor) and x not in known)
        return {f"the stored {name.replace('_buffers.', '')}": x for name, x in tensors if x.is_floating_point()}

    try:
        yield stored
    finally:
        for nest, content in contents:
            if len(nest) != len(content) or any(map(operator.is_not, _items(nest), _items(content))):
                nest.clear()
                (nest.extend if isinstance(nest, list) else nest.update)(content)
        for x, before in values.items():
            if not x.equal(before):
                x.data.copy_(before)


def _items(nest: list[Any] | dict[Any, Any]) -> list[Any]:
    return nest if isinstance(nest, list) else [*nest, *nest.values()]


@contextmanager
def weights_changed(weights: Sequence[Tensor], change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Change weights for a while: in place, to keep the compiled graph, and through `.data`, unseen by autograd."""

    def assign(values: Iterator[Tensor]) -> None:
        for x, value in zip(weights, values, strict=True):
            x.data.copy_(value)
        torch.clear_autocast_cache()

    before = [x.data.clone() for x in weights]
    try:
        assign(map(change, before))
        yield
    finally:
        assign(iter(before))


@contextmanager
def in_fp64(module: nn.Module) -> Iterator[None]:
    """Give a module fp64 copies of its parameters and buffers for a while. Those that are tied stay tied."""
    tables: list[Any] = [table for layer in module.modules() for table in tensor_tables(layer)]
    before, wide = [dict(table) for table in tables], dict[Tensor, Tensor]()
    try:
        for table in tables:
            for name, x in table.items():
                if x is not None and x.is_floating_point():
                    twin = x.detach().double()
                    table[name] = wide.setdefault(
                        x, nn.Parameter(twin, x.requires_grad) if isinstance(x, nn.Parameter) else twin
                    )
        yield
    finally:
        for table, kept in zip(tables, before, strict=True):
            table.update(kept)


@contextmanager
def children_checkpointed(module: nn.Module) -> Iterator[None]:
    """Checkpoint, in here, each child of a module that is made of several layers."""
    children = [one for one in module.children() if any(one.children()) and "forward" not in vars(one)]
    for one in children:
        one.forward = partial(checkpoint, one.forward, use_reentrant=False)
    try:
        yield
    finally:
        for one in children:
            del one.forward


class DrawsInOrder(TorchDispatchMode):
    """Make random ops fill a tensor by index, and not in memory order, which the compiler may change."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.overloadpacket not in _DRAWS or not isinstance(x := args[0], Tensor) or x.is_contiguous():
            return op(*args, **(kwargs or {}))
        drawn = op(x.contiguous(), *args[1:], **(kwargs or {}))
        if op.overloadpacket.__name__.endswith("_"):
            return x.copy_(drawn)
        return tree_map(lambda y: torch.empty_like(x, dtype=y.dtype).copy_(y), drawn)
