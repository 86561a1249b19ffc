"""Change what a module holds for a trial, and put it back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from twinops.parity.trial import Tensors


def floats_in(value: Any) -> list[Tensor]:
    """The floating-point tensors in any nest of tuples, lists, dictionaries and dataclasses."""
    found = []
    for leaf in tree_leaves(value):
        if is_dataclass(leaf) and not isinstance(leaf, type):
            found += floats_in([getattr(leaf, field.name, None) for field in fields(leaf)])
        elif isinstance(leaf, Tensor) and leaf.is_floating_point():
            found.append(leaf)
    return found


def _attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Its buffers and its plain attributes, and those of its submodules, by their full names."""
    for prefix, layer in module.named_modules():
        own = {name: x for name, x in vars(layer).items() if name not in ("_parameters", "_buffers", "_modules")}
        for name, value in (own | layer._buffers).items():
            yield f"{prefix}.{name}".lstrip("."), value


@contextmanager
def state_kept(module: nn.Module) -> Iterator[Callable[[], Tensors]]:
    """Undo what a call does to a module's buffers and attributes, and to the lists and dictionaries among them.

    Yield a function that returns the call's other results: the buffers, and any tensor that it has stored.
    """
    tables = [vars(layer) for layer in module.modules()]
    nests: list[Any] = [*tables, *(x for table in tables for x in table.values() if isinstance(x, list | dict))]
    contents = [(nest, list(nest) if isinstance(nest, list) else dict(nest)) for nest in nests]
    values = {x: x.detach().clone() for _, x in _attributes(module) if isinstance(x, Tensor)}
    known = {x for _, value in _attributes(module) for x in floats_in(value)} - set(module.buffers())

    def stored() -> Tensors:
        new = ((name, [x for x in floats_in(value) if x not in known]) for name, value in _attributes(module))
        return {f"the stored {name}" + f" {at}" * (at > 0): x for name, xs in new for at, x in enumerate(xs)}

    try:
        yield stored
    finally:
        for nest, content in contents:
            nest.clear()
            (nest.extend if isinstance(nest, list) else nest.update)(content)
        for x, before in values.items():
            if not x.equal(before):
                x.data.copy_(before)


@contextmanager
def weights_changed(weights: Sequence[Tensor], change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """In place, or the compiler would make another graph, and through `.data`, which autograd does not count."""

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
    """With copies of its parameters and buffers. Those that are tied stay tied."""
    tables: list[Any] = [table for layer in module.modules() for table in (layer._parameters, layer._buffers)]
    before, wide = [dict(table) for table in tables], dict[Tensor, Tensor]()
    try:
        for table in tables:
            for name, x in table.items():
                if x is not None and x.is_floating_point():
                    table[name] = wide.setdefault(x, x.detach().double().requires_grad_(x.requires_grad))
        yield
    finally:
        for table, kept in zip(tables, before, strict=True):
            table.update(kept)
