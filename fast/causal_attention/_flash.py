"""PyTorch's variable-length FlashAttention, with each row or packed segment as one of its sequences.

These are the aten ops behind `torch.nn.attention.varlen`. Its arguments differ between releases, and it gives no
way to make its backward alone deterministic.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from twinops._compat import flash_backward, flash_forward
from twinops.fast.backends import older_architecture

_MAX_HEAD_SIZE = 256
_MOST_SEQUENCES = 65_535  # they are an axis of its launch grid
_switching = threading.Lock()


@cache
def _runs_on(device: torch.device) -> bool:
    is_supported = device.type == "cuda" and not torch.version.hip and older_architecture(device) is None
    return is_supported and torch.backends.cuda.is_flash_attention_available()


@cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def takes(q: Tensor, cu_seqlens: Tensor | None, window: int | None) -> bool:
    """Return whether it can serve a call. With one key, dq and dk are zero, and it would leave rounding errors."""
    batch, tokens, _, size = q.shape
    fits = size % 8 == 0 and size <= _MAX_HEAD_SIZE and q.element_size() == 2
    sequences = batch + (0 if cu_seqlens is None else len(cu_seqlens))
    return _runs_on(q.device) and fits and sequences <= _MOST_SEQUENCES and tokens > 1 and window != 1


def _offsets(q: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Return the offsets of the sequences. None crosses a row, so T bounds their lengths without a read of them."""
    batch, tokens, heads, _ = q.shape
    rows = torch.arange(0, batch * tokens + 1, tokens, dtype=torch.int32, device=q.device)
    if cu_seqlens is None:
        return rows
    # With fewer sequences and heads than multiprocessors, the backward splits its sums by their number. Empty
    # sequences prevent that, so that dq has the same bits however `cu_seqlens` is padded.
    offsets, empty = cu_seqlens.int(), _multiprocessors(q.device) // heads
    return torch.cat([offsets, rows.clamp(offsets[:1], offsets[-1:]), offsets[-1:].expand(empty)]).sort().values


def _as_sequences(x: Tensor) -> Tensor:
    """Return x as [B * T, heads, D], contiguous and aligned."""
    is_ready = x.is_contiguous() and x.data_ptr() % 16 == 0
    return (x if is_ready else x.clone(memory_format=torch.contiguous_format)).view(-1).view(-1, *x.shape[2:])


def _as_rows(q: Tensor, cu_seqlens: Tensor | None, *results: Tensor) -> list[Tensor]:
    """Return the results as [B, T, heads, D], with zeros at the tokens in no segment, which no kernel wrote."""
    if cu_seqlens is not None:
        token = torch.arange(len(results[0]), device=q.device)[:, None, None]
        is_padding = (token < cu_seqlens[0]) | (token >= cu_seqlens[-1])
        for x in results:
            x.masked_fill_(is_padding, 0)
    return [x.unflatten(0, q.shape[:2]) for x in results]


def _visibility(tokens: int, window: int | None) -> dict[str, Any]:
    return {"window_size_left": -1 if window is None or window >= tokens else window - 1, "window_size_right": 0}


@contextmanager
def _deterministic() -> Iterator[None]:
    """Make the backward add up dq in a fixed order. PyTorch has only a process-wide switch for that."""
    with _switching:
        before = torch.get_deterministic_debug_mode()
        torch.set_deterministic_debug_mode("error")
        try:
            yield
        finally:
            torch.set_deterministic_debug_mode(before)


def forward(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, window: int | None) -> tuple[Tensor, Tensor]:
    """Return (o, the LSE [H, B * T])."""
    offsets, tokens = _offsets(q, cu_seqlens), q.shape[1]
    o, lse, *_ = flash_forward(
        *map(_as_sequences, (q, k, v)), offsets, offsets, tokens, tokens, dropout_p=0.0, is_causal=True,
        return_debug_mask=False, **_visibility(tokens, window),
    )  # fmt: skip
    return _as_rows(q, cu_seqlens, o)[0], lse


def backward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, o: Tensor, lse: Tensor, do: Tensor, window: int | None
) -> list[Tensor]:
    """Return [dq, dk, dv]."""
    offsets, tokens, tensors = _offsets(q, cu_seqlens), q.shape[1], [_as_sequences(x) for x in (do, q, k, v, o)]
    no_dropout = q.new_empty(2, dtype=torch.uint64)
    with _deterministic():
        gradients = flash_backward(
            *tensors, lse, offsets, offsets, tokens, tokens, dropout_p=0.0, is_causal=True, rng_state=no_dropout,
            unused=no_dropout, **_visibility(tokens, window),
        )  # fmt: skip
    return _as_rows(q, cu_seqlens, *gradients)
