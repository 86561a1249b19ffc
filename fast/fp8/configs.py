"""The launch table of the FP8 casts."""

from typing import NamedTuple

from twinops.fast.common.configs import CONSERVATIVE, Tile


class CastConfig(NamedTuple):
    amax: Tile  # with 256 columns for each warp, so that a thread reduces its rows alone
    amax_steps: int  # how many tiles, one below the other, a program reads
    cast: Tile


TABLE = {CONSERVATIVE: CastConfig(Tile(4, 256, 1, 3), 16, Tile(64, 128, 8))}
