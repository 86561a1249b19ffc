"""Dense attention, on PyTorch's SDPA."""

from typing import Any

from torch import Tensor

from twinops import reference
from twinops._compat import sdpa_cudnn, sdpa_efficient, sdpa_flash, sdpa_flash_cpu
from twinops.fast.dense_attention import torch as backend
from twinops.fast.op import FastOps, Keep, Op
from twinops.reference._attention_arguments import check_dense


def dense_attention(
    ops: FastOps, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, causal: bool = False
) -> Tensor:
    """Attend from q [B, T, H, D] to k, v [B, S, H, D], under a bool mask [B or 1, H or 1, T or 1, S]."""
    check_dense(q, k, v, mask, causal)
    ops.begin_native()
    return backend.dense_attention(q, k, v, mask, causal)


def _is_self_attention(op: Any, args: tuple[Any, ...]) -> bool:
    """Return whether a call is SDPA with as many keys as queries. Cross-attention on text is cheap to recompute."""
    if op not in (sdpa_cudnn, sdpa_flash, sdpa_efficient, sdpa_flash_cpu):
        return False
    q, k, *_ = args
    return q.shape[2] == k.shape[2]


DENSE_ATTENTION = Op(
    reference.dense_attention,
    dense_attention,
    "dense_attention",
    keep=Keep("attention", _is_self_attention),
    native=True,
)
