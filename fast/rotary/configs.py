"""The rotary kernel's launch table. A head of another size gets a tile with as many elements."""

from twinops.fast.common.configs import CONSERVATIVE, HOPPER, Tile

TABLE = {CONSERVATIVE: Tile(16, 128, 4), HOPPER: Tile(8, 128, 4)}
