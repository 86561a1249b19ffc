"""The list of planted faults, and helpers to write them. Each is a small change to one of twinops' uncompiled ops."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from twinops import fast
from twinops.parity import FaultKind

Op = Callable[..., Any]
good = fast.uncompiled


class Planted(NamedTuple):
    """A faulty function, whose docstring says what is wrong with it."""

    kind: FaultKind
    op: str
    function: Op

    @property
    def description(self) -> str:
        return str(self.function.__doc__).rstrip(".")


PLANTED: list[Planted] = []


def planted(kind: FaultKind, op: str) -> Callable[[Op], Op]:
    """Return a decorator that lists a function as a fault of this kind in `op`."""

    def record(function: Op) -> Op:
        PLANTED.append(Planted(kind, op, function))
        return function

    return record


def gradient(x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Return x, with its incoming gradient passed through `change`."""
    x = x.view_as(x)
    if x.requires_grad:
        x.register_hook(change)
    return x


def straight_through(x: Tensor, value: Tensor) -> Tensor:
    """Return `value` in the forward pass, with the gradient going to x: a straight-through estimator."""
    return value.detach().to(x.dtype) + (x - x.detach())


def from_token(x: Tensor, first: int, factor: float) -> Tensor:
    """Return x with the tokens from `first` on scaled by `factor`."""
    return torch.cat([x[:, :first], x[:, first:] * factor], 1)


def elements_after(x: Tensor) -> int:
    """Return how many elements its storage holds after x, if x were contiguous."""
    return x.untyped_storage().nbytes() // x.element_size() - x.storage_offset() - x.numel()


def read_as_contiguous(x: Tensor) -> Tensor:
    """Return what a kernel that ignores the strides of x would read."""
    return x.as_strided(x.shape, torch.empty(x.shape, device="meta").stride()) if elements_after(x) >= 0 else x
