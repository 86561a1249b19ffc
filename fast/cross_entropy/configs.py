"""The loss kernels' launch table."""

from typing import NamedTuple

from twinops.fast.common.configs import CONSERVATIVE, HOPPER, Tile


class LossConfig(NamedTuple):
    softmax: Tile  # its columns are the logits that it reads in one step
    matmul: Tile | None = None  # the fused matmul of bf16 calls, which needs TMA
    group: int = 16  # tiles of rows that share a pass over the weight, and stay in the L2 cache


TABLE = {
    CONSERVATIVE: LossConfig(Tile(1, 4096, 8)),
    HOPPER: LossConfig(Tile(1, 8192, 16), matmul=Tile(128, 256, 8, 4)),
}
