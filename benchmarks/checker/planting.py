"""What the planted faults share. Each is a small change to one of twinops' own uncompiled ops."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from twinops import fast

Op = Callable[..., Any]
good = fast.uncompiled


class Planted(NamedTuple):
    kind: str
    op: str
    function: Op

    @property
    def description(self) -> str:
        return str(self.function.__doc__).rstrip(".")


PLANTED: list[Planted] = []


def planted(kind: str, op: str) -> Callable[[Op], Op]:
    def record(function: Op) -> Op:
        PLANTED.append(Planted(kind, op, function))
        return function

    return record


def gradient(x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """x, with the gradient that comes back to it passed through `change`."""
    x = x.view_as(x)
    if x.requires_grad:
        x.register_hook(change)
    return x


def as_if(x: Tensor, value: Tensor) -> Tensor:
    """`value`, with the gradient of x."""
    return value.detach().to(x.dtype) + (x - x.detach())


def from_token(x: Tensor, first: int, factor: float) -> Tensor:
    return torch.cat([x[:, :first], x[:, first:] * factor], 1)


def elements_behind(x: Tensor) -> int:
    """How many more its storage holds, were x contiguous."""
    return x.untyped_storage().nbytes() // x.element_size() - x.storage_offset() - x.numel()


def read_as_contiguous(x: Tensor) -> Tensor:
    return x.as_strided(x.shape, torch.empty(x.shape, device="meta").stride()) if elements_behind(x) >= 0 else x
