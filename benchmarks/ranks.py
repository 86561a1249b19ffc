"""What one rank holds and sends in a step of Wan 14B, worked out from its shapes: `python -m benchmarks.ranks`.

Nothing here is timed. Traffic is the bytes that a rank sends, with ring collectives.
"""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import torch

from twinops.models import VideoAttention, WanConfig, WanTransformer
from twinops.models.video import fp32_layers
from twinops.ops import Ops
from twinops.train.parallel.layout import Layout
from twinops.train.parallel.parallelize import autocast_weights

GIB, FP32 = 2**30, 4


class Counts(NamedTuple):
    """Numbers of parameters."""

    matrices: int  # the blocks' sharded ones
    edges: int  # the sharded ones outside the blocks
    replicated: int


@dataclass(frozen=True)
class Budget:
    """Bytes, for all weights trained with VSA and activation checkpointing, at one sample for each data group."""

    config: WanConfig
    grid: tuple[int, int, int]
    layout: Layout
    compute_bytes: int = 2  # bytes of a number in the compute dtype

    @cached_property
    def counts(self) -> Counts:
        with torch.device("meta"):
            model = WanTransformer(self.config, Ops(), VideoAttention(kind="vsa"))
        matrices = sum(x.numel() for x in autocast_weights(model.layers, fp32_layers(model)))
        edges = sum(x.numel() for name, x in model.named_parameters() if x.ndim > 1 and not name.startswith("blocks."))
        return Counts(matrices, edges, sum(x.numel() for x in model.parameters()) - matrices - edges)

    @property
    def tokens(self) -> int:
        return -(-prod(self.grid) // self.layout.sequence)

    def state(self, copies_of_matrices: int) -> float:
        """Return the bytes of weights, gradients and optimizer state: four copies, or three of Muon's matrices."""
        matrices, edges, replicated = self.counts
        return FP32 * ((copies_of_matrices * matrices + 4 * edges) / self.layout.shard + 4 * replicated)

    @property
    def gathered(self) -> float:
        """Bytes of two gathered blocks, one block's gradient as made and as reduced, and the same for the edges."""
        block, edges = self.counts.matrices / self.config.num_layers, self.counts.edges
        return block * (3 * self.compute_bytes + FP32) + 3 * FP32 * edges

    @property
    def block_inputs(self) -> float:
        return self.config.num_layers * self.tokens * self.config.width * self.compute_bytes

    @property
    def in_shard_group(self) -> float:
        """Bytes sent in two all-gathers and a reduce-scatter."""
        matrices, edges, _ = self.counts
        return (1 - 1 / self.layout.shard) * (matrices * (2 * self.compute_bytes + FP32) + 3 * FP32 * edges)

    @property
    def between_replicas(self) -> float:
        matrices, edges, replicated = self.counts
        shards = 2 * (1 - 1 / self.layout.replicate) * (matrices + edges) / self.layout.shard
        return FP32 * (shards + 2 * (1 - 1 / self.layout.world) * replicated)

    @property
    def in_sequence_group(self) -> float:
        """Bytes sent of q, k, v, the gate and the output, in the forward, recomputed and backward passes."""
        size, config = self.layout.sequence, self.config
        width = -(-config.num_attention_heads // size) * size * config.attention_head_dim
        return 15 * config.num_layers * self.tokens * width * self.compute_bytes * (1 - 1 / size)

    @property
    def for_muon(self) -> float:
        """Mean bytes sent to get each shard to its owner, and back to every replica, in bf16."""
        return 2 * self.counts.matrices * (1 + self.layout.replicate) / self.layout.world * (1 - 1 / self.layout.world)


def main() -> None:
    layouts = [Layout(1, 8), Layout(1, 8, 8), Layout(8, 8, 8), Layout(1, 64, 8)]
    budgets = [Budget(WanConfig(), (20, 28, 52), layout) for layout in layouts]
    print(
        f"{sum(budgets[0].counts):,} parameters; GiB for", [(one.replicate, one.shard, one.sequence) for one in layouts]
    )
    rows = {"state, AdamW": lambda one: one.state(4), "state, Muon": lambda one: one.state(3)}
    for name in ("gathered", "block_inputs", "in_shard_group", "between_replicas", "in_sequence_group", "for_muon"):
        rows[name] = lambda one, name=name: getattr(one, name)
    for name, row in rows.items():
        print(f"| {name} | " + " | ".join(f"{row(one) / GIB:.1f}" for one in budgets) + " |")


if __name__ == "__main__":
    main()
