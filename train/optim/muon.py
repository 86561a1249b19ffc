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
from twinops.train.parallel.mesh import Mesh
from twinops.train.parallel.ranks import Ranks
from twinops.train.parallel.shards import box_of, local

MOMENTUM = "momentum_buffer"

_A, _B, _C = 3.4445, -4.775, 2.0315
_ITERATIONS, _EPS = 5, 1e-7

# What one owner puts into one exchange, unless a single matrix is larger.
BUCKET_ELEMENTS = 2**24


def orthogonalised(matrix: Tensor) -> Tensor:
    """X <- (a + b G + c G^2) X, where G = X X^T, takes all singular values near 1. G is on the shorter side."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x = x / x.norm().clamp(min=_EPS)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x.T if tall else x


class Muon:
    """`waiting_blocks` hold all the matrices, and may each wait for theirs while the next pass begins."""

    def __init__(
        self,
        matrices: Mapping[str, Tensor],
        decayed: set[str],
        config: OptimizerConfig,
        mesh: Mesh,
        device: torch.device,
        waiting_blocks: Sequence[nn.Module] = (),
    ) -> None:
        self.matrices, self._decayed, self._config = matrices, decayed, config
        self.state: dict[str, dict[str, Tensor]] = {}
        replicated = mesh.ranks.size > 1 and not mesh.layout.shards_weights
        self._assembly = Assembly(matrices, mesh.ranks, device) if mesh.layout.shards_weights else None
        self._gathering = Gathering(matrices, mesh.ranks, waiting_blocks) if replicated else None
        self.kept = set(matrices) if self._gathering is None else self._gathering.own  # whose state is on this rank

    def state_of(self, name: str) -> dict[str, Tensor]:
        if name not in self.state:
            self.state[name] = {MOMENTUM: torch.zeros_like(self.matrices[name].detach())}
        return self.state[name]

    def step(self, lr: float, skip: Tensor) -> None:
        """Where `skip` is 1, weights and momentum keep their bits."""
        self.settle()
        config, skipped = self._config, skip.bool()

        def direction(name: str) -> Tensor:
            momentum, gradient = local(self.state_of(name)[MOMENTUM]), local(self.matrices[name].grad)  # type: ignore[arg-type]
            torch.where(skipped, momentum, momentum.lerp(gradient, 1 - config.momentum), out=momentum)
            return gradient.lerp(momentum, config.momentum).bfloat16()

        names = [name for name, x in self.matrices.items() if x.grad is not None and name in self.kept]
        updates: Iterator[tuple[str, Tensor]]
        if self._assembly is None:
            updates = ((name, orthogonalised(direction(name))) for name in names)
        else:
            updates = self._assembly.each(set(names), direction, orthogonalised)
        for name, update in updates:
            weight, decay = local(self.matrices[name]), config.weight_decay * (name in self._decayed)
            moved = (weight * (1 - lr * decay)).add_(update.to(weight.device), alpha=-lr * self._scale(name))
            torch.where(skipped, weight, moved, out=weight)
        if self._gathering is not None:
            self._gathering.start()

    def settle(self) -> None:
        if self._gathering is not None:
            self._gathering.settle()

    def _scale(self, name: str) -> float:
        rows, columns = self.matrices[name].shape
        if self._config.muon_scale == "original":
            return math.sqrt(max(1, rows / columns))
        return 0.2 * math.sqrt(max(rows, columns))


def cost_of(shape: Sequence[int]) -> int:
    """Multiplications in one Newton-Schulz iteration."""
    short, long = sorted(shape)
    return short * short * (2 * long + short)


def deal(shapes: Mapping[str, Sequence[int]], ranks: int) -> dict[str, int]:
    """The costliest first, each to the rank with the least work so far."""
    loads, owners = [(0, rank) for rank in range(ranks)], {}
    for name in sorted(shapes, key=lambda name: -cost_of(shapes[name])):
        load, owners[name] = loads[0]
        heapq.heapreplace(loads, (load + cost_of(shapes[name]), owners[name]))
    return owners


def buckets_of(matrices: Mapping[str, Tensor], owners: Mapping[str, int], ranks: int) -> list[list[list[str]]]:
    """[bucket][owner] -> names, in the model's order."""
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


class Assembly:
    """For weights that are cut: a bucket's pieces go to their owners in one all-to-all, and come back in another."""

    def __init__(self, matrices: Mapping[str, Tensor], ranks: Ranks, device: torch.device) -> None:
        self._matrices, self._rank, self._everyone, self._device = matrices, ranks.rank, range(ranks.size), device
        owners = deal({name: x.shape for name, x in matrices.items()}, ranks.size)
        self._buckets = buckets_of(matrices, owners, ranks.size)
        self._boxes = ranks.all_gather({name: box_of(x) for name, x in matrices.items()})
        self._senders: dict[str, set[int]] = {}
        for name, owner in owners.items():
            # Replicas hold the same piece, and the one nearest to the owner sends it.
            farthest_first = sorted(self._everyone, key=lambda rank: -abs(rank - owner))
            self._senders[name] = set({self._boxes[rank][name]: rank for rank in farthest_first}.values())

    def each(
        self, names: set[str], piece_of: Callable[[str], Tensor], on_whole: Callable[[Tensor], Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        """This rank's piece of `on_whole` of each named matrix. Pieces are bf16."""
        me, boxes, senders = self._rank, self._boxes, self._senders
        for planned in self._buckets:
            bucket = [[name for name in held if name in names] for held in planned]
            pieces = {name: piece_of(name) for held in bucket for name in held}
            wholes = {name: self._empty(*self._matrices[name].shape) for name in bucket[me]}
            arriving = [[name for name in wholes if rank in senders[name]] for rank in self._everyone]
            arrived = self._exchange(
                [[pieces[name] for name in held if me in senders[name]] for held in bucket],
                [[boxes[rank][name] for name in arriving[rank]] for rank in self._everyone],
            )
            for rank in self._everyone:
                for name in arriving[rank]:
                    wholes[name][boxes[rank][name].slices] = next(arrived)
            wholes = {name: on_whole(x) for name, x in wholes.items()}
            returned = self._exchange(
                [[x[boxes[rank][name].slices] for name, x in wholes.items()] for rank in self._everyone],
                [[boxes[me][name] for name in held] for held in bucket],
            )
            yield from zip(pieces, returned, strict=True)

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=self._device)

    def _exchange(self, to_each: list[list[Tensor]], from_each: list[list[Box]]) -> Iterator[Tensor]:
        sent = torch.cat([self._empty(0), *(x.flatten().to(self._device) for pieces in to_each for x in pieces)])
        sizes = [sum(box.numel for box in boxes) for boxes in from_each]
        received = sent
        if len(to_each) > 1:
            received = self._empty(sum(sizes))
            dist.all_to_all_single(received, sent, sizes, [sum(x.numel() for x in pieces) for pieces in to_each])
        boxes = [box for boxes in from_each for box in boxes]
        return (x.view(box.sizes) for x, box in zip(received.split([box.numel for box in boxes]), boxes, strict=True))


class Gathering:
    """For replicated weights: owners update theirs, and all-gathers bring the others up to date.

    With overlap, a block waits for its weights only when it is next called. No buffer serves anything else.
    """

    def __init__(self, matrices: Mapping[str, Tensor], ranks: Ranks, waiting_blocks: Sequence[nn.Module]) -> None:
        self._matrices, self._rank, self._overlaps = matrices, ranks.rank, bool(waiting_blocks)
        owners = deal({name: x.shape for name, x in matrices.items()}, ranks.size)
        self.own = {name for name, owner in owners.items() if owner == ranks.rank}
        self._buckets = buckets_of(matrices, owners, ranks.size)
        self._in_flight: dict[int, tuple[Any, Tensor]] = {}
        bucket_of = {matrices[name]: n for n, bucket in enumerate(self._buckets) for held in bucket for name in held}
        for block in waiting_blocks:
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
                pieces = received[owner, : sum(sizes)].split(sizes)
                foreach_copy_(targets, [piece.view_as(x) for piece, x in zip(pieces, targets, strict=True)])


# torch 2.13 renames it.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
