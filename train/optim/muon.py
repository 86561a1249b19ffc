"""Muon: momentum, orthogonalised by Newton-Schulz iterations in bf16. On one rank it gives torch.optim.Muon's bits."""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from twinops.train.config import OptimizerConfig
from twinops.train.parallel.mesh import Mesh
from twinops.train.parallel.owners import Assembly, Gathering
from twinops.train.parallel.shards import local

MOMENTUM = "momentum_buffer"

_A, _B, _C = 3.4445, -4.775, 2.0315
_ITERATIONS, _EPS = 5, 1e-7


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
