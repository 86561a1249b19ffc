"""GELU between PyTorch's matmuls. Since (1 + tanh(z)) / 2 = sigmoid(2z), for each element, in fp32:

    s      = sigmoid(LINEAR * up + CUBIC * up^3),  up = x @ up_weight.T + up_bias
    hidden = up * s

    dup      = dhidden * (s + hidden * (1 - s) * (LINEAR + 3 * CUBIC * up^2)),  dhidden = dy @ down_weight
    dup_bias = sum over rows of dup

The backward reads `up` anyway, so it makes hidden again for the gradient of down_weight, in dhidden's place.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinops._compat import addmm_activation
from twinops.fast.common.configs import for_device
from twinops.fast.common.kernels import load_tile, locate_block, sigmoid, store_tile, sum_partials
from twinops.fast.common.launching import Kernel, aligned, ceil_div
from twinops.fast.gelu_mlp import torch as plain
from twinops.fast.gelu_mlp.configs import TABLE

LINEAR, CUBIC = tl.constexpr(plain.LINEAR), tl.constexpr(plain.CUBIC)


@Kernel
@triton.jit(do_not_specialize=["rows"])
def _gelu_forward(
    up_in: tl.tensor, hidden: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    down, column = locate_block(tl.program_id(0), WIDTH, COLUMNS)
    at, count = down * ROWS * WIDTH + column, tl.minimum(rows - down * ROWS, ROWS).to(tl.int32)
    up = load_tile(up_in + at, WIDTH, count, WIDTH - column, ROWS, COLUMNS).to(tl.float32)
    store_tile(hidden + at, WIDTH, count, WIDTH - column, up * sigmoid(up * (LINEAR + CUBIC * up * up)))


@Kernel
@triton.jit(do_not_specialize=["rows"])
def _gelu_backward(
    hidden: tl.tensor,
    up_in: tl.tensor,
    dup_out: tl.tensor,
    partial: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """Write dup and partial sums of dbias. Read dhidden from `hidden`, and overwrite it with the recomputed hidden."""
    down, column = locate_block(tl.program_id(0), WIDTH, COLUMNS)
    first, dbias = down * (STEPS * ROWS), tl.zeros((ROWS, COLUMNS), tl.float32)
    own = tl.minimum(rows - first, STEPS * ROWS).to(tl.int32)
    for row in range(0, own, ROWS):
        at, count = (first + row) * WIDTH + column, own - row
        up = load_tile(up_in + at, WIDTH, count, WIDTH - column, ROWS, COLUMNS).to(tl.float32)
        dhidden = load_tile(hidden + at, WIDTH, count, WIDTH - column, ROWS, COLUMNS).to(tl.float32)
        s = sigmoid(up * (LINEAR + CUBIC * up * up))
        dup = dhidden * (s + up * s * (1.0 - s) * (LINEAR + 3.0 * CUBIC * up * up))
        dbias += dup
        store_tile(dup_out + at, WIDTH, count, WIDTH - column, dup)
        store_tile(hidden + at, WIDTH, count, WIDTH - column, up * s)
    store_tile(partial + down * WIDTH + column, 0, 1, WIDTH - column, tl.sum(dbias, 0, keep_dims=True))


def activate(up: Tensor) -> Tensor:
    """Return hidden."""
    (rows, width), tile, result = up.shape, for_device(TABLE, up.device).forward, up.new_empty(up.shape)
    _gelu_forward[(ceil_div(rows, tile.rows) * ceil_div(width, tile.columns),)](
        aligned(up), result, rows, WIDTH=width, ROWS=tile.rows, COLUMNS=tile.columns, num_warps=tile.warps
    )
    return result


def hidden(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return hidden alone. In bf16 GELU is cuBLASLt's epilogue, whose tanh is not known to be finer than that."""
    if x.is_cuda and x.dtype == torch.bfloat16:
        return addmm_activation(aligned(bias), aligned(x), aligned(weight).T, use_gelu=True)
    return activate(torch.addmm(bias, x, weight.T))


def backward(dy: Tensor, down_weight: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return (dup, dup_bias, hidden)."""
    (rows, width), config = up.shape, for_device(TABLE, up.device)
    tile, steps = config.backward, config.backward_steps
    reused, dup = aligned(dy @ down_weight), up.new_empty(up.shape)
    partial = up.new_empty(ceil_div(rows, steps * tile.rows), width, dtype=torch.float32)
    _gelu_backward[(len(partial) * ceil_div(width, tile.columns),)](
        reused, aligned(up), dup, partial, rows, WIDTH=width, ROWS=tile.rows, COLUMNS=tile.columns, STEPS=steps,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return dup, sum_partials(partial, up.dtype), reused
