"""The scan's launch table, by architecture, dtype and key size."""

from typing import NamedTuple

import torch
from torch import Tensor

from twinops.fast.common.configs import CONSERVATIVE, HOPPER, Tile, for_device, for_size


class ScanConfig(NamedTuple):
    """The scan's launch settings. Tiles are value channels by key channels; only `gradients` can split the keys."""

    chunk: int
    forward: Tile  # also the scans that find a piece's affine map, in both directions
    states: Tile  # the backward's scan that recomputes the states
    reverse: Tile
    gradients: Tile
    tma: bool = False  # where the key and value sizes are powers of two
    prepare_warps: int = 4
    prepare_registers: int | None = None  # a cap, for occupancy
    concurrent_scans: int = 128  # how many scans of 128 value channels fill the GPU
    rounds: int = 2  # the backward takes the heads in this many rounds, and holds the states of one


# fp16 inputs take these too, since their intermediates need fp32's range.
_FP32 = {
    128: ScanConfig(32, Tile(32, 128, 4), Tile(32, 128, 4), Tile(32, 128, 4), Tile(32, 32, 4)),
    256: ScanConfig(16, Tile(16, 256, 4), Tile(16, 256, 4), Tile(16, 256, 4), Tile(32, 64, 4)),
}
_BF16 = {
    128: ScanConfig(64, Tile(64, 128, 4), Tile(64, 128, 4), Tile(64, 128, 4), Tile(32, 64, 4)),
    256: ScanConfig(32, Tile(32, 256, 4), Tile(32, 256, 4), Tile(32, 256, 4), Tile(32, 64, 4)),
}
_HOPPER_BF16 = {
    64: ScanConfig(64, Tile(64, 64, 4, 2), Tile(64, 64, 4, 2), Tile(64, 64, 4, 2), Tile(32, 64, 4, 2)),
    128: ScanConfig(
        64, Tile(128, 128, 8, 3), Tile(64, 128, 4, 3), Tile(64, 128, 4, 3), Tile(32, 128, 4, 2),
        tma=True, prepare_registers=168,
    ),
    256: ScanConfig(64, Tile(128, 256, 8, 2), Tile(64, 256, 4, 3), Tile(64, 256, 4, 2), Tile(32, 128, 4, 2), tma=True),
}  # fmt: skip
TABLE = {
    CONSERVATIVE: {torch.bfloat16: _BF16, torch.float32: _FP32},
    HOPPER: {torch.bfloat16: _HOPPER_BF16, torch.float32: _FP32},
}
MAX_KEY_SIZE = max(_BF16)


def config_for(q: Tensor) -> ScanConfig:
    """Return the entry for the device, dtype and key size of q."""
    dtype = torch.bfloat16 if q.dtype == torch.bfloat16 else torch.float32
    return for_size(for_device(TABLE, q.device)[dtype], q.shape[-1])
