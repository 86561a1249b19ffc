"""Rotary position embedding."""

from torch import Tensor

from twinops import reference
from twinops.fast.op import FastOps, Op
from twinops.fast.rotary import library
from twinops.reference._arguments import check_rotary


def rotary(ops: FastOps, x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Rotate the first R channels of x [B, T, H, D] by tables [T, R/2] or [B, T, R/2]."""
    check_rotary(x, cos, sin)
    return library.rotary(x, cos, sin, interleaved, sign=1.0, backend=ops.dispatch("rotary", x, cos, sin))


ROTARY = Op(reference.rotary, rotary, "rotary")
