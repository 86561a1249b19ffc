"""The precision that references compute in."""

import torch
from torch import Tensor


def upcast(x: Tensor) -> Tensor:
    """`x` in fp32, or in fp64 if it already is."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def without_autocast(x: Tensor) -> torch.autocast:
    return torch.autocast(x.device.type, enabled=False)
