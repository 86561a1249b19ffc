"""The launch table of GELU's kernels."""

from typing import NamedTuple

from twinops.fast.common.configs import CONSERVATIVE, Tile


class GeluConfig(NamedTuple):
    forward: Tile
    backward: Tile
    backward_steps: int  # how many tiles, one below the other, a program sums for the bias


TABLE = {CONSERVATIVE: GeluConfig(Tile(8, 256, 4), Tile(8, 256, 4), 16)}
