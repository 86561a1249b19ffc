"""The loss by slices of rows, with the logits from torch's matmul in fp32. For each slice:

    dx       = dlogits @ weight - sum(dlogits) mean(weight)
    dweight += dlogits^T @ x

A row of dlogits sums to zero until it is rounded, so the weight's mean row would add only error to dx.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from twinops.fast.common.library import empty_upcast, matmul, write_matmul

_BYTES_AT_ONCE = 2**29
# Each slice reads and writes all of dweight. With this many rows, its matmul takes much longer than that.
_ROWS_TO_HIDE_A_SUM = 4096

# Takes (logits, labels, dlogits or None), and returns each row's loss and its sum of dlogits as rounded.
Softmax = Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]]


def row_slices(rows: int, weight: Tensor, *, bytes_a_logit: int = 4, for_gradients: bool) -> list[slice]:
    """Split the rows evenly. A slice for the gradients takes no more memory in 16 bits than dweight does in fp32."""
    words, width = weight.shape
    most = max(_BYTES_AT_ONCE // bytes_a_logit // words, min(_ROWS_TO_HIDE_A_SUM, 2 * width) if for_gradients else 0)
    count = -(-rows // max(128, most // 128 * 128))
    size = -(-rows // (count * 128)) * 128
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def from_logits(
    softmax: Softmax, x: Tensor, weight: Tensor, labels: Tensor, dx: Tensor | None, dweight: Tensor | None
) -> Tensor:
    """Return each row's loss, and write the gradients that are given. A label of -1 is ignored."""
    x = torch.where(labels[:, None] >= 0, x, 0)  # so that whatever an ignored row held reaches nothing
    losses, sums = empty_upcast(x, 2, len(x))
    has_gradients = dx is not None or dweight is not None
    slices = row_slices(len(x), weight, for_gradients=has_gradients)
    buffer = x.new_empty(slices[0].stop, len(weight)) if has_gradients else None
    for rows in slices:
        dlogits = None if buffer is None else buffer[: rows.stop - rows.start]
        for part in row_slices(rows.stop - rows.start, weight, for_gradients=False):
            losses[rows][part], sums[rows][part] = softmax(
                matmul(x[rows][part], weight.T), labels[rows][part], None if dlogits is None else dlogits[part]
            )
        if dlogits is not None and dx is not None:
            write_matmul(dx[rows], dlogits, weight)
        if dlogits is not None and dweight is not None:
            write_matmul(dweight, dlogits.T, x[rows], add=rows.start > 0)
    if dx is not None:
        dx.addr_(sums, weight.mean(0, dtype=dx.dtype), alpha=-1)
    return losses
