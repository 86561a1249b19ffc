"""Attention under a mask of blocks, whatever their geometry."""

from typing import Any

import torch
from torch import Tensor

from twinops.fast.backends import running
from twinops.fast.common.outputs import blank, wide_like
from twinops.fast.sparse_attention._blocks import REST_DTYPE, Blocks, SparseCall


@torch.library.custom_op("twinops::sparse_attention", mutates_args=())
def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    queries: Tensor,
    keys: Tensor,
    gaps: bool,
    tile: list[int],
    grid: list[int],
    scale: float,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """(o, what rounding took from it, summary)"""
    if q.numel() == 0 or k.numel() == 0:
        return _allocate(q, k, v, mask, queries)
    with running(backend, "sparse_attention", q) as module:
        return module.forward(SparseCall(q, k, v, Blocks(mask, queries, keys, gaps, tile, grid), scale))


@sparse_attention.register_fake
def _allocate(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, queries: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    summary = wide_like(q, 2, q.shape[0], q.shape[2], *queries.shape[1:])
    return q.new_zeros(q.shape), q.new_zeros(q.shape, dtype=REST_DTYPE), summary


@torch.library.custom_op("twinops::sparse_attention_backward", mutates_args=())
def sparse_attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    queries: Tensor,
    keys: Tensor,
    o: Tensor,
    rest: Tensor,
    summary: Tensor,
    do: Tensor,
    gaps: bool,
    tile: list[int],
    grid: list[int],
    scale: float,
    backend: str,
) -> list[Tensor]:
    """[dq, dk, dv]"""
    if q.numel() == 0 or k.numel() == 0:
        return _zero_gradients(q, k, v)
    with running(backend, "sparse_attention", q) as module:
        return module.backward(
            SparseCall(q, k, v, Blocks(mask, queries, keys, gaps, tile, grid), scale), do, o, rest, summary, None
        )


@sparse_attention_backward.register_fake
def _zero_gradients(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> list[Tensor]:
    return blank(q, q, k, v)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.options = inputs[6:]
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, do: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    gradients = [None] * 3 if do is None else sparse_attention_backward(*ctx.saved_tensors, do, *ctx.options)
    return *gradients, *[None] * 8


sparse_attention.register_autograd(_differentiate, setup_context=_save)
