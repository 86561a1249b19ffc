"""The softmax step of linear_cross_entropy, on one slice of fp32 logits. For each row:

    peak    = max(logits)
    log_sum = log(sum(exp(logits - peak)))
    loss    = log_sum - (logits[label] - peak)
    dlogits = exp(logits - peak - log_sum) - onehot(label)

peak and log_sum stay apart, since their sum would round away the loss of a confident row. A label of -1 gives zeros.
A program reads its row twice, the second time from the end, which is the part that is still in the cache.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinops.fast.common.configs import table_for
from twinops.fast.common.launching import Kernel, dense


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
    blocks, peak, total = tl.cdiv(vocabulary, BLOCK), tl.full((), float("-inf"), tl.float32), tl.zeros((), tl.float32)
    for number in range(blocks):
        column = number * BLOCK + tl.arange(0, BLOCK)
        block = tl.load(logits + column, mask=column < vocabulary, other=float("-inf"))
        new_peak = tl.maximum(peak, tl.max(block))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(block - new_peak))
        peak = new_peak
    log_sum = tl.log(total)
    label = tl.load(labels + row)
    picked = tl.load(logits + label, mask=label >= 0, other=0.0)
    tl.store(losses + row, tl.where(label >= 0, log_sum - (picked - peak), 0.0))
    if dlogits is not None:
        dlogits += row * vocabulary
        for number in range(blocks):
            column = (blocks - 1 - number) * BLOCK + tl.arange(0, BLOCK)
            block = tl.load(logits + column, mask=column < vocabulary, other=0.0, eviction_policy="evict_first")
            gradient = tl.where(label >= 0, tl.exp(block - peak - log_sum) - (column == label).to(tl.float32), 0.0)
            tl.store(dlogits + column, gradient.to(dlogits.dtype.element_ty), mask=column < vocabulary)


def losses(logits: Tensor, labels: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, Tensor | None]:
    """(each row's loss, dlogits in `dtype` if one is given)"""
    tile = table_for(logits.device).cross_entropy
    rows, vocabulary = logits.shape
    result, dlogits = logits.new_empty(rows), None if dtype is None else torch.empty_like(logits, dtype=dtype)
    _row_losses[(rows,)](logits, dense(labels), result, dlogits, vocabulary, tile.columns, **tile.options)
    return result, dlogits
