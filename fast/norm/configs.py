"""The norm kernels' launch table, by architecture and row width."""

from typing import NamedTuple

from twinops.fast.common.configs import CONSERVATIVE, HOPPER, Tile


class NormConfig(NamedTuple):
    forward: Tile
    backward: Tile
    backward_programs_per_sm: int


TABLE = {
    CONSERVATIVE: {
        128: NormConfig(Tile(16, 128, 4), Tile(16, 128, 4), 4),
        512: NormConfig(Tile(4, 512, 4), Tile(4, 512, 4), 4),
        1024: NormConfig(Tile(2, 1024, 4), Tile(2, 1024, 4), 4),
        2048: NormConfig(Tile(1, 2048, 4), Tile(1, 2048, 4), 4),
        4096: NormConfig(Tile(1, 4096, 8), Tile(1, 4096, 8), 2),
        8192: NormConfig(Tile(1, 8192, 16), Tile(1, 8192, 16), 1),
        32768: NormConfig(Tile(1, 32768, 16), Tile(1, 32768, 16), 1),
    },
    HOPPER: {
        128: NormConfig(Tile(16, 128, 4), Tile(32, 128, 8, 3), 2),
        512: NormConfig(Tile(4, 512, 4), Tile(8, 512, 4, 3), 2),
        1024: NormConfig(Tile(2, 1024, 4), Tile(4, 1024, 4, 3), 2),
        2048: NormConfig(Tile(1, 2048, 4), Tile(1, 2048, 4, 3), 4),
        4096: NormConfig(Tile(1, 4096, 4), Tile(1, 4096, 4, 3), 2),
        8192: NormConfig(Tile(1, 8192, 8), Tile(1, 8192, 8, 3), 1),
        32768: NormConfig(Tile(1, 32768, 16), Tile(1, 32768, 16), 1),
    },
}
MAX_WIDTH = max(TABLE[CONSERVATIVE])
