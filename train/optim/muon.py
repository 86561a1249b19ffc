"""Muon: momentum, orthogonalised by Newton-Schulz iterations in bf16. On one rank it gives torch.optim.Muon's bits.

The iterations need whole matrices, so with several ranks each matrix has one owner, which runs them.
"""

import heapq
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from twinops._compat import foreach_copy_
from twinops.models.weights import Box
from twinops.train.config import OptimizerConfig
from twinops.train.parallel.layout import Mesh
from twinops.train.parallel.ranks import Ranks
from twinops.train.parallel.shards import box_of, local

MOMENTUM = "momentum_buffer"

_A, _B, _C = 3.4445, -4.775, 2.0315
_ITERATIONS, _EPS = 5, 1e-7

# What one owner puts into one collective, unless a single matrix is larger.
BUCKET_ELEMENTS = 2**24


def orthogonalize(matrix: Tensor) -> Tensor:
    """Bring all singular values near 1 by X <- (a + b G + c G^2) X, with G = X X^T on the shorter side."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x = x / x.norm().clamp(min=_EPS)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x.T if tall else x


class Muon:
    """The optimizer of `matrices`. If `overlap_blocks` hold them all, the all-gather overlaps the next forward pass."""

    def __init__(
        self,
        matrices: Mapping[str, Tensor],
        decayed: set[str],
        config: OptimizerConfig,
        mesh: Mesh,
        device: torch.device,
        overlap_blocks: Sequence[nn.Module] = (),
    ) -> None:
        self.matrices, self._decayed, self._config = matrices, decayed, config
        self.state: dict[str, dict[str, Tensor]] = {}
        replicated = mesh.ranks.size > 1 and not mesh.layout.shards_weights
        self._sharded = ShardAllToAll(matrices, mesh.ranks, device) if mesh.layout.shards_weights else None
        self._replicated = OwnerAllGather(matrices, mesh.ranks, overlap_blocks) if replicated else None
        self.owned = set(matrices) if self._replicated is None else self._replicated.own  # whose state is on this rank

    def state_of(self, name: str) -> dict[str, Tensor]:
        """Return a matrix's state, which is empty on a rank that does not own it."""
        if name in self.owned and name not in self.state:
            self.state[name] = {MOMENTUM: torch.zeros_like(self.matrices[name].detach())}
        return self.state.get(name, {})

    def step(self, lr: float, skip: Tensor) -> None:
        """Update the matrices. If `skip` is 1, weights and momentum keep their bits."""
        self.settle()
        config, skipped = self._config, skip.bool()

        def direction(name: str) -> Tensor:
            momentum, gradient = local(self.state_of(name)[MOMENTUM]), local(self.matrices[name].grad)  # type: ignore[arg-type]
            torch.where(skipped, momentum, momentum.lerp(gradient, 1 - config.momentum), out=momentum)
            return gradient.lerp(momentum, config.momentum).bfloat16()

        names = [name for name, x in self.matrices.items() if x.grad is not None and name in self.owned]
        updates: Iterator[tuple[str, Tensor]]
        if self._sharded is None:
            updates = ((name, orthogonalize(direction(name))) for name in names)
        else:
            updates = self._sharded.map(set(names), direction, orthogonalize)
        for name, update in updates:
            weight, decay = local(self.matrices[name]), config.weight_decay * (name in self._decayed)
            moved = (weight * (1 - lr * decay)).add_(update.to(weight.device), alpha=-lr * self._scale(name))
            torch.where(skipped, weight, moved, out=weight)
        if self._replicated is not None:
            self._replicated.start()

    def settle(self) -> None:
        if self._replicated is not None:
            self._replicated.settle()

    def _scale(self, name: str) -> float:
        rows, columns = self.matrices[name].shape
        if self._config.muon_scale == "original":
            return math.sqrt(max(1, rows / columns))
        return 0.2 * math.sqrt(max(rows, columns))


def newton_schulz_cost(shape: Sequence[int]) -> int:
    """Return the multiplications in one Newton-Schulz iteration."""
    short, long = sorted(shape)
    return short * short * (2 * long + short)


def assign_owners(shapes: Mapping[str, Sequence[int]], ranks: int) -> dict[str, int]:
    """Return each matrix's owner: the costliest goes first, each to the rank with the least work so far."""
    loads, owners = [(0, rank) for rank in range(ranks)], {}
    for name in sorted(shapes, key=lambda name: -newton_schulz_cost(shapes[name])):
        load, owners[name] = loads[0]
        heapq.heapreplace(loads, (load + newton_schulz_cost(shapes[name]), owners[name]))
    return owners


def plan_buckets(matrices: Mapping[str, Tensor], owners: Mapping[str, int], ranks: int) -> list[list[list[str]]]:
    """Group the matrices for the collectives. Return names by [bucket][owner], in the model's order."""
    buckets: list[list[list[str]]] = []
    filled = [0] * ranks
    for name, x in matrices.items():
        owner = owners[name]
        held = buckets[filled[owner]][owner] if filled[owner] < len(buckets) else []
        if held and sum(matrices[one].numel() for one in held) + x.numel() > BUCKET_ELEMENTS:
            filled[owner] += 1
        if filled[owner] == len(buckets):
            buckets.append([[] for _ in range(ranks)])
        buckets[filled[owner]][owner].append(name)
    return buckets


class ShardAllToAll:
    """For sharded weights: one all-to-all sends a bucket's shards to their owners, and another brings them back."""

    def __init__(self, matrices: Mapping[str, Tensor], ranks: Ranks, device: torch.device) -> None:
        self._matrices, self._rank, self._ranks, self._device = matrices, ranks.rank, range(ranks.size), device
        owners = assign_owners({name: x.shape for name, x in matrices.items()}, ranks.size)
        self._buckets = plan_buckets(matrices, owners, ranks.size)
        self._boxes = ranks.all_gather({name: box_of(x) for name, x in matrices.items()})
        self._senders: dict[str, set[int]] = {}
        for name, owner in owners.items():
            # Replicas hold the same shard, and the one nearest to the owner sends it.
            farthest_first = sorted(self._ranks, key=lambda rank: -abs(rank - owner))
            self._senders[name] = set({self._boxes[rank][name]: rank for rank in farthest_first}.values())

    def map(
        self, names: set[str], shard_of: Callable[[str], Tensor], function: Callable[[Tensor], Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        """Apply `function` to each named matrix on its owner, and yield this rank's shard of the result, in bf16."""
        me, boxes, senders = self._rank, self._boxes, self._senders
        for planned in self._buckets:
            bucket = [[name for name in held if name in names] for held in planned]
            shards = {name: shard_of(name) for held in bucket for name in held}
            full = {name: self._empty(*self._matrices[name].shape) for name in bucket[me]}
            arriving = [[name for name in full if rank in senders[name]] for rank in self._ranks]
            arrived = self._exchange(
                [[shards[name] for name in held if me in senders[name]] for held in bucket],
                [[boxes[rank][name] for name in arriving[rank]] for rank in self._ranks],
            )
            for rank in self._ranks:
                for name in arriving[rank]:
                    full[name][boxes[rank][name].slices] = next(arrived)
            full = {name: function(x) for name, x in full.items()}
            returned = self._exchange(
                [[x[boxes[rank][name].slices] for name, x in full.items()] for rank in self._ranks],
                [[boxes[me][name] for name in held] for held in bucket],
            )
            yield from zip(shards, returned, strict=True)

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=self._device)

    def _exchange(self, to_each: list[list[Tensor]], from_each: list[list[Box]]) -> Iterator[Tensor]:
        sent = torch.cat([self._empty(0), *(x.flatten().to(self._device) for shards in to_each for x in shards)])
        sizes = [sum(box.numel for box in boxes) for boxes in from_each]
        received = sent
        if len(to_each) > 1:
            received = self._empty(sum(sizes))
            dist.all_to_all_single(received, sent, sizes, [sum(x.numel() for x in shards) for shards in to_each])
        boxes = [box for boxes in from_each for box in boxes]
        return (x.view(box.sizes) for x, box in zip(received.split([box.numel for box in boxes]), boxes, strict=True))


class OwnerAllGather:
    """For replicated weights: owners update their matrices, and all-gathers bring the other ranks up to date.

    With overlap, a block waits for its weights only when it is next called. No buffer is reused.
    """

    def __init__(self, matrices: Mapping[str, Tensor], ranks: Ranks, overlap_blocks: Sequence[nn.Module]) -> None:
        self._matrices, self._rank, self._overlaps = matrices, ranks.rank, bool(overlap_blocks)
        owners = assign_owners({name: x.shape for name, x in matrices.items()}, ranks.size)
        self.own = {name for name, owner in owners.items() if owner == ranks.rank}
        self._buckets = plan_buckets(matrices, owners, ranks.size)
        self._in_flight: dict[int, tuple[Any, Tensor]] = {}
        bucket_of = {matrices[name]: n for n, bucket in enumerate(self._buckets) for held in bucket for name in held}
        for block in overlap_blocks:
            needed = sorted({bucket_of[x] for x in block.parameters() if x in bucket_of})
            block.register_forward_pre_hook(partial(self._wait_for, needed))
            block.register_state_dict_pre_hook(partial(self._wait_for, needed))

    def start(self) -> None:
        for number, bucket in enumerate(self._buckets):
            by_owner = [[self._matrices[name].detach() for name in held] for held in bucket]
            longest, like = max(sum(x.numel() for x in held) for held in by_owner), next(iter(self._matrices.values()))
            own = [x.flatten() for x in by_owner[self._rank]]
            sent = torch.cat([*own, like.new_zeros(longest - sum(x.numel() for x in own))])
            received = like.new_empty(len(bucket), longest)
            self._in_flight[number] = _all_gather(received.view(-1), sent, async_op=True), received
            if not self._overlaps:
                self.settle()

    def settle(self) -> None:
        self._wait_for(list(self._in_flight))

    def _wait_for(self, numbers: list[int], *_: Any) -> None:
        for number in numbers:
            if number in self._in_flight:
                work, received = self._in_flight.pop(number)
                work.wait()
                self._copy_out(self._buckets[number], received)

    def _copy_out(self, bucket: list[list[str]], received: Tensor) -> None:
        for owner, held in enumerate(bucket):
            if held and owner != self._rank:
                targets = [self._matrices[name].detach() for name in held]
                sizes = [x.numel() for x in targets]
                shards = received[owner, : sum(sizes)].split(sizes)
                foreach_copy_(targets, [shard.view_as(x) for shard, x in zip(shards, targets, strict=True)])


# torch 2.13 renames it.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
