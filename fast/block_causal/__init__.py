"""Block-causal attention with a cache, on PyTorch's SDPA."""

from torch import Tensor

from twinops import reference
from twinops.fast.block_causal import torch as backend
from twinops.fast.op import FastOps, Op
from twinops.reference._attention_arguments import check_block_causal


def block_causal_attention(
    ops: FastOps, q: Tensor, k: Tensor, v: Tensor, *, block_size: int, window: int | None = None, sink: int = 0
) -> Tensor:
    """Attend from each block of q [B, T, H, D] to itself and to what is before it in k, v [B, cached + T, H, D]."""
    check_block_causal(q, k, v, block_size, window, sink)
    ops.begin_native()
    return backend.block_causal_attention(q, k, v, block_size, window, sink)


BLOCK_CAUSAL_ATTENTION = Op(reference.block_causal_attention, block_causal_attention, "block_causal", native=True)
