"""Sparse attention's launch table, by architecture, dtype and head size."""

from typing import NamedTuple

import torch
from torch import Tensor

from twinops.fast.common.configs import CONSERVATIVE, HOPPER, Tile, for_device, for_size


class SparseConfig(NamedTuple):
    """Sparse attention's launch settings. Tiles are BLOCK_M slots that a program owns by BLOCK_N of one step."""

    forward: Tile
    dq: Tile
    dkdv: Tile
    tma: bool = False  # for full tiles, where the head size is a power of two
    dkdv_gathered: Tile | None = None  # with TMA: the columns and stages of `dkdv` in the steps that gather


# fp16 inputs take these too. One square tile, so that each pass gives a score the same bits.
_FP32 = {
    128: SparseConfig(Tile(32, 32, 4), Tile(32, 32, 4), Tile(32, 32, 4)),
    256: SparseConfig(Tile(16, 16, 4), Tile(16, 16, 4), Tile(16, 16, 4)),
}
_BF16 = {
    128: SparseConfig(Tile(64, 64, 4, 2), Tile(64, 32, 4, 2), Tile(64, 32, 4, 2)),
    256: SparseConfig(Tile(32, 32, 4), Tile(32, 32, 4), Tile(32, 32, 8)),
}
_HOPPER_BF16 = _BF16 | {
    128: SparseConfig(
        Tile(64, 64, 4, 3), Tile(64, 64, 4, 3), Tile(64, 64, 4, 2), tma=True, dkdv_gathered=Tile(64, 32, 4, 3)
    ),
}
TABLE = {
    CONSERVATIVE: {torch.bfloat16: _BF16, torch.float32: _FP32},
    HOPPER: {torch.bfloat16: _HOPPER_BF16, torch.float32: _FP32},
}
MAX_HEAD_SIZE = max(_BF16)


def config_for(q: Tensor) -> SparseConfig:
    """Return the entry for the device, dtype and head size of q."""
    dtype = torch.bfloat16 if q.dtype == torch.bfloat16 else torch.float32
    return for_size(for_device(TABLE, q.device)[dtype], q.shape[-1])
