"""The launch table of SwiGLU's elementwise kernels, which see their tensors as one row."""

from twinops.fast.common.configs import CONSERVATIVE, Tile

TABLE = {CONSERVATIVE: Tile(1, 1024, 4)}
