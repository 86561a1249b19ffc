"""The loss kernel's launch table. A tile's columns are the logits that it reads in one step."""

from twinops.fast.common.configs import CONSERVATIVE, HOPPER, Tile

TABLE = {CONSERVATIVE: Tile(1, 4096, 8), HOPPER: Tile(1, 8192, 16)}
