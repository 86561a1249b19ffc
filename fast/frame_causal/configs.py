"""The softmax kernels' launch table. A tile's columns are the scores that they read in one step."""

from twinops.fast.common.configs import CONSERVATIVE, Tile

TABLE = {CONSERVATIVE: Tile(1, 2048, 8)}  # Hopper uses it too
