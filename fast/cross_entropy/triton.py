"""The kernels of linear_cross_entropy. On Hopper, bf16 calls go to _fused.py.

Other calls have a softmax step on fp32 logits. For each row:

    row_max = max(logits)
    log_sum = log(sum(exp(logits - row_max)))
    loss    = log_sum - (logits[label] - row_max)
    dlogits = exp(logits - row_max - log_sum) - onehot(label)

row_max and log_sum stay apart, since the LSE would round away the loss of a confident row. A label of -1 gives zeros.
A program reads its row twice, the second time from the end, which is the part that is still in the cache.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinops.fast.common.configs import for_device
from twinops.fast.common.launching import Kernel, aligned, ceil_div
from twinops.fast.cross_entropy import _fused
from twinops.fast.cross_entropy._slices import from_logits
from twinops.fast.cross_entropy.configs import TABLE


@Kernel
@triton.jit
def _row_losses(
    logits: tl.tensor,
    labels: tl.tensor,
    losses: tl.tensor,
    sums: tl.tensor,
    dlogits: tl.tensor,
    vocabulary: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * vocabulary
    blocks = tl.cdiv(vocabulary, BLOCK)
    row_max, row_sum = tl.full((), float("-inf"), tl.float32), tl.zeros((), tl.float32)
    for step in range(blocks):
        column = step * BLOCK + tl.arange(0, BLOCK)
        block = tl.load(logits + column, mask=column < vocabulary, other=float("-inf"))
        new_max = tl.maximum(row_max, tl.max(block))
        row_sum = row_sum * tl.exp(row_max - new_max) + tl.sum(tl.exp(block - new_max))
        row_max = new_max
    log_sum = tl.log(row_sum)
    label = tl.load(labels + row)
    picked = tl.load(logits + label, mask=label >= 0, other=0.0)
    tl.store(losses + row, tl.where(label >= 0, log_sum - (picked - row_max), 0.0))
    total = tl.zeros((BLOCK,), tl.float32)
    if dlogits is not None:
        dlogits += row * vocabulary
        for step in range(blocks):
            column = (blocks - 1 - step) * BLOCK + tl.arange(0, BLOCK)
            block = tl.load(logits + column, mask=column < vocabulary, other=0.0, eviction_policy="evict_first")
            gradient = tl.where(label >= 0, tl.exp(block - row_max - log_sum) - (column == label).to(tl.float32), 0.0)
            gradient = gradient.to(dlogits.dtype.element_ty)
            tl.store(dlogits + column, gradient, mask=column < vocabulary)
            total += tl.where(column < vocabulary, gradient.to(tl.float32), 0.0)
    tl.store(sums + row, tl.sum(total))


@Kernel
@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["dloss"])
def _scale(
    gradient: tl.tensor, dloss: tl.tensor, result: tl.tensor, rows: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    exists = index < rows.to(tl.int64) * width
    block = tl.load(gradient + index, mask=exists) * tl.load(dloss)
    tl.store(result + index, block.to(result.dtype.element_ty), mask=exists)


def softmax(logits: Tensor, labels: Tensor, dlogits: Tensor | None) -> tuple[Tensor, Tensor]:
    """Write `dlogits` if given, and return each row's loss and its sum of them."""
    tile = for_device(TABLE, logits.device).softmax
    rows, vocabulary = logits.shape
    losses, sums = logits.new_empty(rows), logits.new_empty(rows)
    _row_losses[(rows,)](
        logits=logits, labels=aligned(labels), losses=losses, sums=sums, dlogits=dlogits, vocabulary=vocabulary,
        BLOCK=tile.columns, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return losses, sums


def forward(x: Tensor, weight: Tensor, labels: Tensor, dx: Tensor | None, dweight: Tensor | None) -> Tensor:
    """Return each row's loss, and write the gradients that are given. A label of -1 is ignored."""
    config = for_device(TABLE, x.device)
    # TMA takes rows of whole 16 bytes.
    if config.matmul is not None and x.dtype == torch.bfloat16 and x.shape[1] % 8 == 0:
        return _fused.forward(aligned(x), aligned(weight), aligned(labels), dx, dweight, config.matmul, config.group)
    return from_logits(softmax, x, weight, labels, dx, dweight)


def scaled(gradient: Tensor, dloss: Tensor, dtype: torch.dtype) -> Tensor:
    """Return gradient * dloss in `dtype`, in one pass."""
    result, block = gradient.new_empty(gradient.shape, dtype=dtype), 2048
    _scale[(ceil_div(gradient.numel(), block),)](aligned(gradient), dloss, result, *gradient.shape, BLOCK=block)
    return result
