"""A language model's softmax attention, with grouped heads, a window and packed documents, and with no dense mask."""

from torch import Tensor

from twinops import reference
from twinops.fast.backends import TORCH
from twinops.fast.builds import current_ticket
from twinops.fast.causal_attention import library
from twinops.fast.op import FastOps, Keep, Op
from twinops.reference._attention_arguments import check_causal


def causal_attention(
    ops: FastOps, q: Tensor, k: Tensor, v: Tensor, *, window: int | None = None, cu_seqlens: Tensor | None = None
) -> Tensor:
    """Attend from q [B, T, H, D] to the same and earlier tokens of k, v [B, T, HK, D], in a window and a segment."""
    check_causal(q, k, v, window, cu_seqlens)
    ops.begin_native()
    o, _ = library.causal_attention(q, k, v, cu_seqlens, window, f"{TORCH}@{current_ticket()}")
    return o


CAUSAL_ATTENTION = Op(
    reference.causal_attention,
    causal_attention,
    "causal_attention",
    keep=Keep.calls_of("attention", "causal_attention"),
    native=True,
)
