"""The library ops behind frame_causal_attention: matmuls around a softmax, a slice of queries at a time.

A head this large leaves a fused kernel no registers for its accumulators. Each slice meets only the keys up to its last
frame, and the backward recomputes its scores, so memory is linear in the tokens. Scores and all sums are in fp32.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from twinops.fast.backends import running
from twinops.fast.common.dispatch import custom_op
from twinops.fast.common.library import add_matmul, empty_upcast, for_every_input, matmul, zero_gradients
from twinops.reference._common import upcast

_SCORES_AT_ONCE = 2**24
_SCORES_AT_ONCE_ON_A_GPU = 2**26
# Frames of fewer tokens share a slice, since matmuls of a few rows are slow.
_GOOD_ROWS = 512


def _by_head(x: Tensor) -> Tensor:
    """Rearrange [B, T, H, D] to [B * H, T, D]."""
    return x.transpose(1, 2).flatten(0, 1).contiguous()


def _by_token(x: Tensor, like: Tensor) -> Tensor:
    """Undo `_by_head`, into the dtype of `like`."""
    return like.new_empty(like.shape).copy_(x.unflatten(0, like.shape[0:3:2]).transpose(1, 2))


def _slices(x: Tensor, frame: int) -> Iterator[tuple[slice, slice, slice]]:
    """Yield slices of the heads and the queries of x [B * H, T, D], each with the keys that they see."""
    batch_heads, tokens, _ = x.shape
    scores = _SCORES_AT_ONCE_ON_A_GPU if x.is_cuda else _SCORES_AT_ONCE
    span = min(tokens, frame * max(1, _GOOD_ROWS // frame))
    splits = -(-span // max(64, scores // tokens))
    rows = -(-span // splits)
    heads_at_once = max(1, scores // (rows * tokens))
    for heads in (slice(first, first + heads_at_once) for first in range(0, batch_heads, heads_at_once)):
        for begin in range(0, tokens, span):
            end = min(begin + span, tokens)
            for start in range(begin, end, rows):
                # Rows of a multiple of 16 keys get the fast matmuls.
                yield heads, slice(start, min(start + rows, end)), slice(-(-end // 16) * 16)


@custom_op("frame_causal")
def frame_causal(
    q: Tensor, k: Tensor, v: Tensor, frame: int, scale: float, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Return (o, o before it is rounded [B * H, T, D], the softmax stats [B * H, T, 2]: row max and row sum)."""
    if q.numel() == 0:
        return _allocate(q)
    with running(backend, "frame_causal", q) as module:
        queries, keys, values = map(_by_head, (q, k, v))
        acc, stats = empty_upcast(q, *queries.shape).zero_(), empty_upcast(q, *queries.shape[:2], 2)
        for heads, rows, seen in _slices(queries, frame):
            scores = matmul(queries[heads, rows], keys[heads, seen].mT)
            exponentials, stats[heads, rows] = module.forward(scores, rows.start, frame, scale, q.dtype)
            add_matmul(acc[heads, rows], exponentials, values[heads, seen])
            del scores, exponentials
        acc /= stats[..., 1:]  # the row sums
    return _by_token(acc, q), acc, stats


@frame_causal.register_fake
def _allocate(q: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    batch, tokens, heads, size = q.shape
    return q.new_empty(q.shape), empty_upcast(q, batch * heads, tokens, size), empty_upcast(q, batch * heads, tokens, 2)


@custom_op("frame_causal_backward")
def frame_causal_backward(
    q: Tensor, k: Tensor, v: Tensor, acc: Tensor, stats: Tensor, do: Tensor, frame: int, scale: float, backend: str
) -> list[Tensor]:
    """Return [dq, dk, dv]."""
    if q.numel() == 0:
        return _zero_gradients(q, k, v)
    with running(backend, "frame_causal", q) as module:
        queries, keys, values, do = map(_by_head, (q, k, v, do))
        delta = (acc * do).sum(-1, keepdim=True)
        stats = torch.cat([stats, delta], dim=-1)
        # Among many keys, P and dS would underflow in fp16.
        q_operand, k_operand, do_operand = (upcast(x) if q.dtype == torch.float16 else x for x in (queries, keys, do))
        dq, dk, dv = (torch.zeros_like(acc) for _ in range(3))
        for heads, rows, seen in _slices(queries, frame):
            scores = matmul(queries[heads, rows], keys[heads, seen].mT)
            dp = matmul(do[heads, rows], values[heads, seen].mT)
            p, ds = module.backward(scores, dp, stats[heads, rows], rows.start, frame, scale, q_operand.dtype)
            add_matmul(dv[heads, seen], p.mT, do_operand[heads, rows])
            add_matmul(dq[heads, rows], ds, k_operand[heads, seen], scale)
            add_matmul(dk[heads, seen], ds.mT, q_operand[heads, rows], scale)
            del scores, dp, p, ds
    return [_by_token(gradient, q) for gradient in (dq, dk, dv)]


@frame_causal_backward.register_fake
def _zero_gradients(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> list[Tensor]:
    return zero_gradients(q, q, k, v)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    (q, k, v, ctx.frame, ctx.scale, ctx.backend), (_, acc, stats) = inputs, output
    ctx.save_for_backward(q, k, v, acc, stats)
    ctx.mark_non_differentiable(acc, stats)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, do: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    if do is None:
        return for_every_input(ctx)
    return for_every_input(ctx, *frame_causal_backward(*ctx.saved_tensors, do, ctx.frame, ctx.scale, ctx.backend))


frame_causal.register_autograd(_differentiate, setup_context=_save)
