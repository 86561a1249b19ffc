"""What one rank holds and sends in a step of Wan 14B, worked out from its shapes: `python -m benchmarks.ranks`.

Nothing here is timed. Traffic is the bytes that a rank sends, with ring collectives.
"""

from dataclasses import dataclass
from functools import cached_property
from math import prod

import torch

from twinops.models import VideoAttention, WanConfig, WanTransformer
from twinops.ops import Ops
from twinops.train.parallel.layout import Layout
from twinops.train.parallel.parallelize import is_narrow

GIB, FP32 = 2**30, 4


@dataclass(frozen=True)
class Budget:
    """Bytes, for all weights trained with VSA and activation checkpointing, at one sample for each data group."""

    config: WanConfig
    grid: tuple[int, int, int]
    layout: Layout
    narrow: int = 2  # bytes of a number in the compute dtype

    @cached_property
    def counts(self) -> tuple[int, int, int]:
        """Parameters in (the blocks' matrices, the other sharded tensors, the small ones that are left whole)."""
        with torch.device("meta"):
            model = WanTransformer(self.config, Ops(), VideoAttention(kind="vsa"))
        matrices = sum(layer.weight.numel() for layer in model.blocks.modules() if is_narrow(layer))
        edges = sum(x.numel() for name, x in model.named_parameters() if x.ndim > 1 and not name.startswith("blocks."))
        return matrices, edges, sum(x.numel() for x in model.parameters()) - matrices - edges

    @property
    def tokens(self) -> int:
        return -(-prod(self.grid) // self.layout.sequence)

    def state(self, copies_of_matrices: int) -> float:
        """Weights, gradients and the optimizer's: four copies under AdamW, and three of Muon's matrices."""
        matrices, edges, whole = self.counts
        return FP32 * ((copies_of_matrices * matrices + 4 * edges) / self.layout.shard + 4 * whole)

    @property
    def gathered(self) -> float:
        """Two blocks, one block's gradient as made and as it is reduced, and the same for the model's edges."""
        block, edges = self.counts[0] / self.config.num_layers, self.counts[1]
        return block * (3 * self.narrow + FP32) + 3 * FP32 * edges

    @property
    def block_inputs(self) -> float:
        return self.config.num_layers * self.tokens * self.config.width * self.narrow

    @property
    def in_shard_group(self) -> float:
        """Two all-gathers and a reduce-scatter."""
        matrices, edges, _ = self.counts
        return (1 - 1 / self.layout.shard) * (matrices * (2 * self.narrow + FP32) + 3 * FP32 * edges)

    @property
    def between_replicas(self) -> float:
        matrices, edges, whole = self.counts
        shards = 2 * (1 - 1 / self.layout.replicate) * (matrices + edges) / self.layout.shard
        return FP32 * (shards + 2 * (1 - 1 / self.layout.world) * whole)

    @property
    def in_sequence_group(self) -> float:
        """q, k, v, the gate and the output, in the forward pass, its recomputation and the backward pass."""
        size, config = self.layout.sequence, self.config
        width = -(-config.num_attention_heads // size) * size * config.attention_head_dim
        return 15 * config.num_layers * self.tokens * width * self.narrow * (1 - 1 / size)

    @property
    def for_muon(self) -> float:
        """A copy of each piece to its owner, and back to every replica, in bf16. The mean over the ranks."""
        return 2 * self.counts[0] * (1 + self.layout.replicate) / self.layout.world * (1 - 1 / self.layout.world)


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
