"""The softmax steps of linear_cross_entropy, on one slice of fp32 logits. For each row:

    peak    = max(logits)
    log_sum = log(sum(exp(logits - peak)))
    loss    = log_sum - (logits[label] - peak)
    dlogits = exp(logits - peak - log_sum) - onehot(label)

peak and log_sum stay apart, since their sum would round away the loss of a confident row. A label of -1 gives zeros.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinops.fast.kernels.layout import ceil_div, dense
from twinops.fast.launch import table_for


@triton.jit
def _row_losses(
    logits: tl.tensor, labels: tl.tensor, summary: tl.tensor, vocabulary: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * vocabulary
    peak = tl.full((), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in tl.range(0, vocabulary, BLOCK):
        column = start + tl.arange(0, BLOCK)
        block = tl.load(logits + column, mask=column < vocabulary, other=float("-inf"))
        new_peak = tl.maximum(peak, tl.max(block))
        total = total * tl.exp(peak - new_peak) + tl.exp(block - new_peak)
        peak = new_peak
    log_sum = tl.log(tl.sum(total))
    label = tl.load(labels + row)
    picked = tl.load(logits + label, mask=label >= 0, other=0.0)
    tl.store(summary + 3 * row, tl.where(label >= 0, log_sum - (picked - peak), 0.0))
    tl.store(summary + 3 * row + 1, peak)
    tl.store(summary + 3 * row + 2, log_sum)


@triton.jit
def _logit_gradients(
    logits: tl.tensor,
    labels: tl.tensor,
    summary: tl.tensor,
    dlogits: tl.tensor,
    vocabulary: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    across = tl.cdiv(vocabulary, BLOCK)
    row = (tl.program_id(0) // across).to(tl.int64)
    column = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)
    label, peak, log_sum = tl.load(labels + row), tl.load(summary + 3 * row + 1), tl.load(summary + 3 * row + 2)
    block = tl.load(logits + row * vocabulary + column, mask=column < vocabulary, other=float("-inf"))
    gradient = tl.where(label >= 0, tl.exp(block - peak - log_sum) - (column == label).to(tl.float32), 0.0)
    tl.store(dlogits + row * vocabulary + column, gradient.to(dlogits.dtype.element_ty), mask=column < vocabulary)


def forward(logits: Tensor, labels: Tensor) -> Tensor:
    tile = table_for(logits.device).cross_entropy
    rows, vocabulary = logits.shape
    summary = logits.new_empty(rows, 3)
    _row_losses[(rows,)](logits, dense(labels), summary, vocabulary, tile.columns, **tile.options)
    return summary


def backward(logits: Tensor, labels: Tensor, summary: Tensor, dtype: torch.dtype) -> Tensor:
    tile = table_for(logits.device).cross_entropy
    rows, vocabulary = logits.shape
    dlogits = torch.empty_like(logits, dtype=dtype)
    _logit_gradients[(rows * ceil_div(vocabulary, tile.columns),)](
        logits, dense(labels), dense(summary), dlogits, vocabulary, tile.columns, **tile.options
    )
    return dlogits
