"""Sequence- and tensor-parallel groups, and their differentiable collectives.

A group of one returns what it is given. Every rank of a larger one must make the same calls in the same order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from twinops._compat import functional_collectives as _collectives


@dataclass(frozen=True)
class Group:
    name: str = ""  # of its process group, since a compiled graph can hold a name
    size: int = 1
    rank: int = 0

    def shard_length(self, length: int) -> int:
        """Return how many of `length` tokens or heads each rank holds, padding included."""
        return -(-length // self.size)

    def shard(self, x: Tensor, dim: int, padding: float = 0) -> Tensor:
        """Return this rank's shard of a replicated tensor."""
        if self.size == 1:
            return x
        share = self.shard_length(x.shape[dim])
        return self._padded(x, dim, padding).narrow(dim, self.rank * share, share).contiguous()

    def all_gather(self, x: Tensor, dim: int, length: int | None = None) -> Tensor:
        """Concatenate the shards, for work that every rank repeats. The backward pass slices, and does not sum."""
        if self.size == 1:
            return x
        return _AllGather.apply(x, self, dim).narrow(dim, 0, length or self.size * x.shape[dim])

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum over the ranks, for work that every rank repeats. The backward pass is the identity."""
        return x if self.size == 1 else _AllReduce.apply(x, self)

    def all_reduce_gradient(self, x: Tensor) -> Tensor:
        """Return the replicated `x`, for work that differs by rank. The backward pass all-reduces its gradient."""
        return x if self.size == 1 else _AllReduceGradient.apply(x, self)

    def to_heads(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        """All-to-all from [B, local tokens, H, ...] to [B, all tokens, local heads, ...]. Heads beyond H are zeros.

        The tokens are streams of these `lengths`, one after the other, and a rank holds a shard of each.
        """
        if self.size == 1:
            return x
        by_source = _AllToAll.apply(self._padded(x, 2).unflatten(2, (self.size, -1)).movedim(2, 0), self)
        streams = by_source.movedim(0, 1).split([self.shard_length(length) for length in lengths], 2)
        whole = [stream.flatten(1, 2)[:, :length] for stream, length in zip(streams, lengths, strict=True)]
        return torch.cat(whole, 1) if len(whole) > 1 else whole[0]

    def to_tokens(self, x: Tensor, lengths: Sequence[int], heads: int) -> Tensor:
        """All-to-all from [B, all tokens, local heads, ...] back to [B, local tokens, H, ...]."""
        if self.size == 1:
            return x
        streams = [self._padded(stream, 1).unflatten(1, (self.size, -1)) for stream in x.split(list(lengths), 1)]
        by_target = torch.cat([stream.movedim(1, 0) for stream in streams], 2)
        return _AllToAll.apply(by_target, self).movedim(0, 2).flatten(2, 3)[:, :, :heads]

    def _padded(self, x: Tensor, dim: int, padding: float = 0) -> Tensor:
        missing = -x.shape[dim] % self.size
        return pad(x, (0, 0) * (x.ndim - 1 - dim % x.ndim) + (0, missing), value=padding) if missing else x


ALONE = Group()


def _all_reduce(x: Tensor, group: Group) -> Tensor:
    return _collectives.wait_tensor(_collectives.all_reduce(x.contiguous(), "sum", group.name))


def _all_to_all(x: Tensor, group: Group) -> Tensor:
    """Send row r to rank r. Row r of the result came from rank r."""
    rows = [1] * group.size
    return _collectives.wait_tensor(_collectives.all_to_all_single(x.contiguous(), rows, rows, group.name))


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return _all_to_all(x, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_to_all(gradient, ctx.group), None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, dim: int) -> Tensor:
        ctx.group, ctx.dim = group, dim
        shards = _collectives.all_gather_into_tensor(x.contiguous(), group.size, group.name)
        return torch.cat(_collectives.wait_tensor(shards).chunk(group.size), dim)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.group.shard(gradient, ctx.dim), None, None


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        return _all_reduce(x, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _AllReduceGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_reduce(gradient, ctx.group), None
