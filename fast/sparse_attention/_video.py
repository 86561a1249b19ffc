"""Video sparse attention: the coarse branch and the selection in fp32 here, and the fine branch in a backend.

With the tiles' means Qm, Km and Vm:   C = softmax(scale Qm Km^T),   coarse = C Vm.
The gradient of a mean is shared by the tile's tokens, and the backends add it as they store their own.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from twinops._compat import softmax_backward
from twinops.fast.backends import running
from twinops.fast.builds import report_selection, report_setting
from twinops.fast.common.outputs import blank, outputs, present, wide_like
from twinops.fast.sparse_attention._blocks import REST_DTYPE, Blocks, SparseCall, with_text
from twinops.reference._attention import mask_from_indices
from twinops.reference._attention_arguments import tiles_kept


def _sizes(slots: Tensor, tiles: int) -> Tensor:
    return (slots[0, :tiles] >= 0).sum(1, keepdim=True)


def _means(module: ModuleType, slots: Tensor, tiles: int, *tensors: Tensor) -> Tensor:
    return torch.stack([module.block_sums(x, slots[:1, :tiles])[0] for x in tensors]) / _sizes(slots, tiles)


def _scores(means: Tensor) -> Tensor:
    # In fp64, since a program that allows TF32 products would otherwise select other tiles.
    q, k = means[:2].double() if means.is_cuda else means[:2]
    return ((q * means.shape[-1] ** -0.5) @ k.mT).to(means.dtype)


def _select(module: ModuleType, scores: Tensor, kept: int, sparsity: float | Tensor | None = None) -> Tensor:
    report_setting(sparsity=sparsity, top_k=kept if sparsity is None else None)
    report_selection(mask := module.best(scores, kept))
    return mask


def _for_every_block(by_tile: Tensor, slots: Tensor) -> Tensor:
    """Text has no part in the coarse branch."""
    text = slots.shape[1] - by_tile.shape[-2]
    return pad(by_tile, (0, 0, 0, text)) if text else by_tile


@torch.library.custom_op("twinops::select_tiles", mutates_args=())
def select_tiles(q: Tensor, k: Tensor, slots: Tensor, tiles: int, kept: int, backend: str) -> Tensor:
    if q.numel() == 0:
        return _allocate_selection(q, k, slots, tiles, kept)
    with running(backend, "sparse_attention", q) as module:
        mask = _select(module, _scores(_means(module, slots, tiles, q, k)), kept)
    return mask.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)[..., :kept].contiguous()


@select_tiles.register_fake
def _allocate_selection(q: Tensor, k: Tensor, slots: Tensor, tiles: int, kept: int, *_: Any) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[2], tiles, kept, dtype=torch.int64)


@torch.library.custom_op("twinops::video_attention", mutates_args=())
def video_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor | None,
    slots: Tensor,
    tiles: int,
    gaps: bool,
    tile: list[int],
    grid: list[int],
    backend: str,
    selection: Tensor | None,
    ramped_sparsity: Tensor | None,
    sparsity: float | None,
    top_k: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """(o, rest, summary, means, mask). No shape depends on the sparsity, so a ramp compiles nothing."""
    given = sparsity if ramped_sparsity is None else ramped_sparsity
    kept = 0 if selection is not None else tiles_kept(tiles, given, top_k)
    if q.numel() == 0:
        return _allocate(q, k, v, gate, slots, tiles)
    with running(backend, "sparse_attention", q) as module:
        means = _means(module, slots, tiles, q, k, v)
        scores = _scores(means)
        if selection is None:
            mask = _select(module, scores, kept, given)
        else:
            mask = mask_from_indices("selection", selection, tiles).expand(scores.shape).clone()
        mask, coarse = with_text(mask, slots.shape[1]), _for_every_block(scores.softmax(-1) @ means[2], slots)
        del scores
        call = SparseCall(q, k, v, Blocks(mask, slots, slots, gaps, tile, grid), q.shape[-1] ** -0.5, gate, coarse)
        o, rest, summary = module.forward(call)
    return o, rest, summary, means, mask


@video_attention.register_fake
def _allocate(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, slots: Tensor, tiles: int, *_: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    (batch, heads, size), (blocks, width) = (q.shape[0], *q.shape[2:]), slots.shape[1:]
    summary, means = wide_like(q, 2, batch, heads, blocks, width), wide_like(q, 3, batch, heads, tiles, size)
    mask = q.new_empty(batch, heads, blocks, blocks, dtype=torch.bool)
    return q.new_empty(q.shape), q.new_empty(q.shape, dtype=REST_DTYPE), summary, means, mask


def _coarse_gradients(
    module: ModuleType, do: Tensor, gate: Tensor | None, means: Tensor, slots: Tensor, gaps: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """(coarse; what each token of a block adds to dq, dk and dv; dgate)"""
    (q, k, v), tiles = means, means.shape[3]
    weights = _scores(means).softmax(-1)
    coarse = _for_every_block(weights @ v, slots)
    sums, dgate = module.block_sums(do, slots, gaps, gate, coarse)
    dcoarse = sums[:, :, :tiles]
    dscores = softmax_backward((dcoarse * q.shape[-1] ** -0.5) @ v.mT, weights, -1, weights.dtype)
    dmeans = torch.empty_like(means)
    for into, left, right in zip(dmeans, (dscores, dscores.mT, weights.mT), (k, q, dcoarse), strict=True):
        torch.matmul(left, right, out=into)
    return coarse, _for_every_block(dmeans.div_(_sizes(slots, tiles)), slots), dgate


@torch.library.custom_op("twinops::video_attention_backward", mutates_args=())
def video_attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor | None,
    slots: Tensor,
    o: Tensor,
    rest: Tensor,
    summary: Tensor,
    means: Tensor,
    mask: Tensor,
    do: Tensor,
    gaps: bool,
    tile: list[int],
    grid: list[int],
    backend: str,
) -> list[Tensor]:
    """[dq, dk, dv, dgate]"""
    if q.numel() == 0:
        return _zero_gradients(q, k, v, gate)
    with running(backend, "sparse_attention", q) as module:
        coarse, shared, dgate = _coarse_gradients(module, do, gate, means, slots, gaps)
        call = SparseCall(q, k, v, Blocks(mask, slots, slots, gaps, tile, grid), q.shape[-1] ** -0.5, gate, coarse)
        return outputs(q, *module.backward(call, do, o, rest, summary, shared), dgate)


@video_attention_backward.register_fake
def _zero_gradients(q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, *_: Any) -> list[Tensor]:
    return blank(q, q, k, v, gate)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.options = inputs[6:10]
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, do: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    if do is None:
        return (None,) * 14
    saved = ctx.saved_tensors
    return *present(video_attention_backward(*saved, do, *ctx.options), *saved[:4]), *[None] * 10


video_attention.register_autograd(_differentiate, setup_context=_save)
