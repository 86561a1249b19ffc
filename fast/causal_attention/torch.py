"""Causal attention as matmuls in at least fp32, a slice of queries at a time, for where FlashAttention cannot run.

A slice meets only the keys in its window, and the backward recomputes its scores, so memory is linear in the tokens.

    P = softmax(scale Q K^T)      O = P V      dS = scale P * (dP - sum(P * dP))
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from twinops.fast.common.library import empty_upcast
from twinops.reference._common import segment_positions, upcast

_QUERIES_AT_ONCE = 128


class _Slices:
    """A call's tensors by key head, and the probabilities of each slice of its queries."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, window: int | None) -> None:
        batch, tokens, self.key_heads, size = k.shape
        self.window, self.scale, self.token = window or tokens, size**-0.5, torch.arange(tokens, device=q.device)
        positions = self.token if cu_seqlens is None else segment_positions(cu_seqlens, batch * tokens)
        self.is_padding = positions.view(-1, tokens, 1, 1) < 0
        # Padding sees itself, so that its softmax is finite.
        self.first_key = (self.token - positions.view(-1, tokens).clamp(0, self.window - 1)).clamp(min=0)
        self.q, self.k, self.v = map(self.by_head, (q, k, v))

    def by_head(self, x: Tensor) -> Tensor:
        """Rearrange [B, T, heads, D] to [B, HK, T, heads / HK, D], with zeros at the padding."""
        x = upcast(x).masked_fill(self.is_padding, 0)
        return x.unflatten(2, (self.key_heads, -1)).transpose(1, 2).contiguous()

    def by_token(self, x: Tensor, like: Tensor) -> Tensor:
        """Undo `by_head`, into the dtype of `like`."""
        return like.new_empty(like.shape).copy_(x.transpose(1, 2).flatten(2, 3)).masked_fill_(self.is_padding, 0)

    def __iter__(self) -> Iterator[tuple[slice, slice, Tensor]]:
        """Yield slices of the queries and the keys, and P [B, HK, queries * heads / HK, keys]."""
        for start in range(0, len(self.token), _QUERIES_AT_ONCE):
            rows = slice(start, start + _QUERIES_AT_ONCE)
            # On a GPU, reading where the segments start would make the host wait.
            first = int(self.first_key[:, start].min()) if self.q.is_cpu else max(0, start - self.window + 1)
            seen = slice(first, rows.stop)
            hidden = (self.token[seen] > self.token[rows, None]) | (self.token[seen] < self.first_key[:, rows, None])
            scores = (_matrix(self.q, rows) @ _matrix(self.k, seen).mT).mul_(self.scale)
            scores.unflatten(2, (-1, self.q.shape[3])).masked_fill_(hidden[:, None, :, None], -torch.inf)
            yield rows, seen, scores.softmax(-1)


def _matrix(x: Tensor, tokens: slice) -> Tensor:
    """Return a view of some tokens, with a row for each of their heads in a group."""
    return x[:, :, tokens].flatten(2, 3)


def forward(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, window: int | None) -> tuple[Tensor, Tensor]:
    """Return o, and zeros in place of an LSE, which this backward does not need."""
    slices = _Slices(q, k, v, cu_seqlens, window)
    o = torch.empty_like(slices.q)
    for rows, seen, p in slices:
        _matrix(o, rows).copy_(p @ _matrix(slices.v, seen))
    return slices.by_token(o, q), empty_upcast(q, q.shape[2], q.shape[0] * q.shape[1]).zero_()


def backward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, o: Tensor, lse: Tensor, do: Tensor, window: int | None
) -> list[Tensor]:
    """Return [dq, dk, dv]."""
    slices = _Slices(q, k, v, cu_seqlens, window)
    do, (dq, dk, dv) = slices.by_head(do), map(torch.zeros_like, (slices.q, slices.k, slices.v))
    for rows, seen, p in slices:
        dp = _matrix(do, rows) @ _matrix(slices.v, seen).mT
        ds = dp.sub_((p * dp).sum(-1, keepdim=True)).mul_(p).mul_(slices.scale)
        _matrix(dq, rows).copy_(ds @ _matrix(slices.k, seen))
        _matrix(dk, seen).add_(ds.mT @ _matrix(slices.q, rows))
        _matrix(dv, seen).add_(p.mT @ _matrix(do, rows))
    return [slices.by_token(dq, q), slices.by_token(dk, k), slices.by_token(dv, v)]
