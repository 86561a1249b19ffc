"""The decoding kernels' launch table. No entry depends on the batch, so a row is summed in one order in any batch."""

from typing import NamedTuple

from twinops.fast.common.configs import CONSERVATIVE, Tile


class DecodingConfig(NamedTuple):
    """The decoding kernels' tiles. Those of the matmuls are for 16-bit inputs; fp32 gets a quarter of the elements."""

    narrow: Tile  # rows and columns of a weight. Few rows give the multiprocessors enough programs
    wide: Tile  # from WIDE outputs on
    swiglu: Tile  # of each half
    state: Tile  # key channels by value channels; other key sizes get as many elements
    keys: Tile  # cached keys by channels; likewise


TABLE = {
    CONSERVATIVE: DecodingConfig(
        narrow=Tile(16, 256, 4, 5),
        wide=Tile(32, 256, 4, 4),
        swiglu=Tile(16, 256, 4, 4),
        state=Tile(128, 32, 4),
        keys=Tile(64, 128, 4, 3),
    )
}
WIDE = 4096
MAX_KEY_SIZE, MAX_HEAD_SIZE = 256, 512
