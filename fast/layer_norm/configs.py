"""The layer norm kernels' launch table, by architecture and row width."""

from twinops.fast.common.configs import CONSERVATIVE, HOPPER, Tile
from twinops.fast.norm.configs import NormConfig

TABLE = {
    CONSERVATIVE: {
        512: NormConfig(Tile(4, 512, 4), Tile(2, 512, 4), 4),
        2048: NormConfig(Tile(1, 2048, 4), Tile(1, 2048, 8), 2),
        8192: NormConfig(Tile(1, 8192, 16), Tile(1, 8192, 16), 1),
    },
    HOPPER: {
        512: NormConfig(Tile(4, 512, 4), Tile(2, 512, 4, 3), 4),
        2048: NormConfig(Tile(1, 2048, 2), Tile(1, 2048, 4, 3), 4),
        4096: NormConfig(Tile(1, 4096, 4), Tile(1, 4096, 4, 3), 2),
        8192: NormConfig(Tile(1, 8192, 8), Tile(1, 8192, 16, 2), 1),
    },
}
MAX_WIDTH = max(TABLE[CONSERVATIVE])
