"""SwiGLU between PyTorch's matmuls. For each element, in fp32:

    hidden = silu(gate) * up

    dgate = dhidden * up * silu'(gate),  dhidden = dy @ down_weight
    dup   = dhidden * silu(gate)

The backward reads gate and up anyway, so it makes hidden again for the gradient of down_weight, in dhidden's place.
"""

import triton
import triton.language as tl
from torch import Tensor

from twinops.fast.common.configs import for_device
from twinops.fast.common.kernels import sigmoid
from twinops.fast.common.launching import Kernel, aligned, ceil_div
from twinops.fast.mlp.configs import TABLE


@triton.jit
def _own_elements(rows: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return at, at < rows.to(tl.int64) * WIDTH


@Kernel
@triton.jit(do_not_specialize=["rows"])
def _swiglu_forward(
    gate_in: tl.tensor, up_in: tl.tensor, hidden: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at, exists = _own_elements(rows, WIDTH, BLOCK)
    gate, up = tl.load(gate_in + at, exists).to(tl.float32), tl.load(up_in + at, exists).to(tl.float32)
    tl.store(hidden + at, gate * sigmoid(gate) * up, exists)


@Kernel
@triton.jit(do_not_specialize=["rows"])
def _swiglu_backward(
    hidden: tl.tensor,
    gate_in: tl.tensor,
    up_in: tl.tensor,
    dgate: tl.tensor,
    dup: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write dgate and dup. Read dhidden from `hidden`, and overwrite it with the recomputed hidden."""
    at, exists = _own_elements(rows, WIDTH, BLOCK)
    gate, up = tl.load(gate_in + at, exists).to(tl.float32), tl.load(up_in + at, exists).to(tl.float32)
    dhidden, s = tl.load(hidden + at, exists).to(tl.float32), sigmoid(gate)
    tl.store(dgate + at, dhidden * up * (s * (1.0 + gate * (1.0 - s))), exists)
    tl.store(dup + at, dhidden * (gate * s), exists)
    tl.store(hidden + at, gate * s * up, exists)


def _launch(kernel: Kernel, *tensors: Tensor) -> None:
    (rows, width), tile = tensors[0].shape, for_device(TABLE, tensors[0].device)
    kernel[(ceil_div(rows * width, tile.columns),)](
        *tensors, rows, WIDTH=width, BLOCK=tile.columns, num_warps=tile.warps
    )


def activate(gate: Tensor, up: Tensor) -> Tensor:
    """Return hidden."""
    hidden = gate.new_empty(gate.shape)
    _launch(_swiglu_forward, aligned(gate), aligned(up), hidden)
    return hidden


def backward(dy: Tensor, down_weight: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return (dgate, dup, hidden)."""
    hidden, dgate, dup = dy @ down_weight, gate.new_empty(gate.shape), gate.new_empty(gate.shape)
    _launch(_swiglu_backward, hidden, aligned(gate), aligned(up), dgate, dup)
    return dgate, dup, hidden
