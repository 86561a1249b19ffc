"""The convolution kernels' launch table. A tile's rows are tokens, and its columns channels."""

from typing import NamedTuple

from twinops.fast.common.configs import CONSERVATIVE, HOPPER, Tile


class ConvConfig(NamedTuple):
    forward: Tile
    backward: Tile


TABLE = {
    CONSERVATIVE: ConvConfig(Tile(8, 256, 4), Tile(64, 128, 1, 4)),
    HOPPER: ConvConfig(Tile(8, 256, 4), Tile(128, 256, 1, 4)),
}
