"""The launch table: the gated delta rule's, with the tiles that differ. The chunks and pieces are the same."""

from typing import Any

import torch
from torch import Tensor

from twinops.fast.common.configs import CONSERVATIVE, HOPPER, Tile, for_device, for_size
from twinops.fast.delta_rule import configs as delta_rule
from twinops.fast.delta_rule.configs import ScanConfig


def _changed(architecture: str, dtype: torch.dtype, changes: dict[int, dict[str, Any]]) -> dict[int, ScanConfig]:
    return {keys: entry._replace(**changes[keys]) for keys, entry in delta_rule.TABLE[architecture][dtype].items()}


# A scan's stage holds one more tile of keys here, so most have fewer stages.
_FP32 = _changed(CONSERVATIVE, torch.float32, {128: {}, 256: {"gradients": Tile(32, 32, 4)}})
# With 64 of the 256 keys at a time, Triton 3.6's build for sm_90 gives a wrong dk.
_BF16 = _changed(CONSERVATIVE, torch.bfloat16, {128: {}, 256: {"gradients": Tile(32, 32, 4)}})
_HOPPER_BF16 = _changed(HOPPER, torch.bfloat16, {
    64: {"gradients": Tile(32, 64, 4, 3)},
    128: {"forward": Tile(128, 128, 8, 2), "reverse": Tile(64, 128, 4, 2), "gradients": Tile(32, 128, 8, 3)},
    256: {
        "forward": Tile(128, 256, 8, 1), "states": Tile(64, 256, 4, 2), "reverse": Tile(64, 256, 4, 1),
        "gradients": Tile(32, 128, 8, 3),
    },
})  # fmt: skip
TABLE = {
    CONSERVATIVE: {torch.bfloat16: _BF16, torch.float32: _FP32},
    HOPPER: {torch.bfloat16: _HOPPER_BF16, torch.float32: _FP32},
}


def config_for(q: Tensor) -> ScanConfig:
    dtype = torch.bfloat16 if q.dtype == torch.bfloat16 else torch.float32
    return for_size(for_device(TABLE, q.device)[dtype], q.shape[-1])
