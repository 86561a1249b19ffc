"""The launch table of rms_norm_rotary, by architecture and the width of all heads. A program holds one token."""

from twinops.fast.common.configs import CONSERVATIVE, HOPPER, Tile
from twinops.fast.norm.configs import NormConfig

TABLE = {
    CONSERVATIVE: {
        2048: NormConfig(Tile(1, 2048, 4), Tile(1, 2048, 4), 4),
        8192: NormConfig(Tile(1, 8192, 16), Tile(1, 8192, 16), 1),
    },
    HOPPER: {
        2048: NormConfig(Tile(1, 2048, 4), Tile(1, 2048, 4, 3), 4),
        4096: NormConfig(Tile(1, 4096, 8), Tile(1, 4096, 4, 3), 2),
        8192: NormConfig(Tile(1, 8192, 8), Tile(1, 8192, 8, 3), 1),
    },
}
MAX_WIDTH = max(TABLE[CONSERVATIVE])
