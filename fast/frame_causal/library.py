"""Frame-causal attention as matrix products around a softmax, a slice of queries at a time.

A head this wide leaves a fused kernel no registers for its sums. Each slice meets only the keys up to its last frame,
and the backward makes its scores again, so memory is linear in the tokens. Scores and all sums are in fp32.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from twinops.fast.backends import running
from twinops.fast.common.library import add_matmul, blank, matmul, wide_like
from twinops.reference._common import upcast

_SCORES_AT_ONCE = 2**24
_SCORES_AT_ONCE_ON_A_GPU = 2**26
# Frames of fewer tokens share a slice, since products of a few rows are slow.
_GOOD_ROWS = 512


def _by_head(x: Tensor) -> Tensor:
    """[B, T, H, D] -> [B * H, T, D]"""
    return x.transpose(1, 2).flatten(0, 1).contiguous()


def _by_token(x: Tensor, like: Tensor) -> Tensor:
    return like.new_empty(like.shape).copy_(x.unflatten(0, like.shape[0:3:2]).transpose(1, 2))


def _slices(x: Tensor, frame: int) -> Iterator[tuple[tuple[slice, slice], tuple[slice, slice]]]:
    """Indices into [B * H, T, ...] of some queries, and of the keys that they need."""
    groups, tokens, _ = x.shape
    scores = _SCORES_AT_ONCE_ON_A_GPU if x.is_cuda else _SCORES_AT_ONCE
    span = min(tokens, frame * max(1, _GOOD_ROWS // frame))
    pieces = -(-span // max(64, scores // tokens))
    rows = -(-span // pieces)
    together = max(1, scores // (rows * tokens))
    for heads in (slice(first, first + together) for first in range(0, groups, together)):
        for begin in range(0, tokens, span):
            end = min(begin + span, tokens)
            for start in range(begin, end, rows):
                # Rows of a multiple of 16 keys get the fast products.
                yield (heads, slice(start, min(start + rows, end))), (heads, slice(-(-end // 16) * 16))


@torch.library.custom_op("twinops::frame_causal", mutates_args=())
def frame_causal(
    q: Tensor, k: Tensor, v: Tensor, frame: int, scale: float, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    """(o, o before it is rounded [B * H, T, D], each row's peak and total [B * H, T, 2])"""
    if q.numel() == 0:
        return _allocate(q)
    with running(backend, "frame_causal", q) as module:
        queries, keys, values = map(_by_head, (q, k, v))
        exact, summary = wide_like(q, *queries.shape).zero_(), wide_like(q, *queries.shape[:2], 2)
        for rows, seen in _slices(queries, frame):
            scores = matmul(queries[rows], keys[seen].mT)
            exponentials, summary[rows] = module.forward(scores, rows[1].start, frame, scale, q.dtype)
            add_matmul(exact[rows], exponentials, values[seen])
            del scores, exponentials
        exact /= summary[..., 1:]
    return _by_token(exact, q), exact, summary


@frame_causal.register_fake
def _allocate(q: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    batch, tokens, heads, size = q.shape
    return q.new_empty(q.shape), wide_like(q, batch * heads, tokens, size), wide_like(q, batch * heads, tokens, 2)


@torch.library.custom_op("twinops::frame_causal_backward", mutates_args=())
def frame_causal_backward(
    q: Tensor, k: Tensor, v: Tensor, exact: Tensor, summary: Tensor, do: Tensor, frame: int, scale: float, backend: str
) -> list[Tensor]:
    """[dq, dk, dv]"""
    if q.numel() == 0:
        return _zero_gradients(q, k, v)
    with running(backend, "frame_causal", q) as module:
        queries, keys, values, do = map(_by_head, (q, k, v, do))
        summary = torch.cat([summary, (exact * do).sum(-1, keepdim=True)], dim=-1)
        # Among many keys, P and dS would underflow in fp16.
        wide_q, wide_k, wide_do = (upcast(x) if q.dtype == torch.float16 else x for x in (queries, keys, do))
        dq, dk, dv = (torch.zeros_like(exact) for _ in range(3))
        for rows, seen in _slices(queries, frame):
            scores, dp = matmul(queries[rows], keys[seen].mT), matmul(do[rows], values[seen].mT)
            p, ds = module.backward(scores, dp, summary[rows], rows[1].start, frame, scale, wide_q.dtype)
            add_matmul(dv[seen], p.mT, wide_do[rows])
            add_matmul(dq[rows], ds, wide_k[seen], scale)
            add_matmul(dk[seen], ds.mT, wide_q[rows], scale)
            del scores, dp, p, ds
    return [_by_token(gradient, q) for gradient in (dq, dk, dv)]


@frame_causal_backward.register_fake
def _zero_gradients(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> list[Tensor]:
    return blank(q, q, k, v)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.options = inputs[3:]
    ctx.save_for_backward(*inputs[:3], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, do: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    gradients = [None] * 3 if do is None else frame_causal_backward(*ctx.saved_tensors, do, *ctx.options)
    return *gradients, None, None, None


frame_causal.register_autograd(_differentiate, setup_context=_save)
