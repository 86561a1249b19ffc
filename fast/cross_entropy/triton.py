"""The softmax step of linear_cross_entropy, on one slice of fp32 logits. For each row:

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
from twinops.fast.common.launching import Kernel, aligned
from twinops.fast.cross_entropy.configs import TABLE


@Kernel
@triton.jit
def _row_losses(
    logits: tl.tensor,
    labels: tl.tensor,
    losses: tl.tensor,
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
    if dlogits is not None:
        dlogits += row * vocabulary
        for step in range(blocks):
            column = (blocks - 1 - step) * BLOCK + tl.arange(0, BLOCK)
            block = tl.load(logits + column, mask=column < vocabulary, other=0.0, eviction_policy="evict_first")
            gradient = tl.where(label >= 0, tl.exp(block - row_max - log_sum) - (column == label).to(tl.float32), 0.0)
            tl.store(dlogits + column, gradient.to(dlogits.dtype.element_ty), mask=column < vocabulary)


def losses(logits: Tensor, labels: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, Tensor | None]:
    """Return each row's loss, and dlogits in `dtype` if one is given."""
    tile = for_device(TABLE, logits.device)
    rows, vocabulary = logits.shape
    result, dlogits = logits.new_empty(rows), None if dtype is None else torch.empty_like(logits, dtype=dtype)
    _row_losses[(rows,)](
        logits,
        aligned(labels),
        result,
        dlogits,
        vocabulary,
        BLOCK=tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return result, dlogits
