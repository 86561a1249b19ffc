"""The launch table of SwiGLU's elementwise kernels, which see their tensors as one row, and the calls Hopper fuses."""

import torch
from torch import Tensor

from twinops.fast.common.configs import CONSERVATIVE, Tile

TABLE = {CONSERVATIVE: Tile(1, 1024, 4)}


def can_fuse(left: Tensor, hidden: int) -> bool:
    """Return whether the Gluon kernels multiply `left` into `hidden` columns. TMA needs rows of whole 16 bytes."""
    return left.dtype == torch.bfloat16 and left.shape[1] > 0 and left.shape[1] % 8 == 0 and hidden % 64 == 0
