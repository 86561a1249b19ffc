"""The library ops behind sparse attention: slot tables and masks, attention under a mask, and video sparse attention.

Slot tables and masks are ops so that a compiled model runs the very code that was checked.

Video sparse attention runs its coarse branch and its top-k here, in fp32, and its fine branch in a backend. With the
tiles' means Qm, Km and Vm:   coarse = softmax(scale Qm Km^T) Vm.   Each of a tile's tokens gets an equal share of a
mean's gradient, `dmeans`, which the backends add as they store their own.
"""

from math import prod
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from twinops._compat import softmax_backward
from twinops.fast.backends import running, under_ticket
from twinops.fast.builds import report_selection, report_setting
from twinops.fast.common.dispatch import custom_op
from twinops.fast.common.library import as_outputs, empty_upcast, for_every_input, none_if_absent, zero_gradients
from twinops.fast.sparse_attention import _blocks
from twinops.fast.sparse_attention._blocks import RESIDUAL_DTYPE, Attended, Blocks, SparseCall, slot_width, with_text
from twinops.reference._attention import mask_from_indices
from twinops.reference._attention_arguments import count_tiles, tiles_by_axis, tiles_kept
from twinops.reference.sliding_tile_attention import window_mask


@custom_op("run_slots")
def run_slots(x: Tensor, size: int, lengths: Tensor | None) -> Tensor:
    return _blocks.run_slots(x.shape[1], size, lengths, x.device)


@run_slots.register_fake
def _allocate_runs(x: Tensor, size: int, lengths: Tensor | None) -> Tensor:
    return x.new_empty(1, (x.shape[1] + size - 1) // size, slot_width(size), dtype=torch.int32)


@custom_op("tile_slots")
def tile_slots(x: Tensor, grid: list[int], tile: list[int], text_lengths: Tensor | None) -> Tensor:
    return _blocks.tile_slots(x.shape[1], grid, tile, text_lengths, x.device)


@tile_slots.register_fake
def _allocate_tiles(x: Tensor, grid: list[int], tile: list[int], text_lengths: Tensor | None) -> Tensor:
    width = slot_width(prod(tile))
    count = count_tiles(grid, tile) + (x.shape[1] - prod(grid) + width - 1) // width
    return x.new_empty(1 if text_lengths is None else x.shape[0], count, width, dtype=torch.int32)


@custom_op("listed_mask")
def listed_mask(indices: Tensor, columns: int, counts: Tensor | None) -> Tensor:
    return mask_from_indices("block_mask", indices, columns, counts).clone(memory_format=torch.contiguous_format)


@listed_mask.register_fake
def _allocate_listed(indices: Tensor, columns: int, counts: Tensor | None) -> Tensor:
    return indices.new_empty(*indices.shape[:-1], columns, dtype=torch.bool)


@custom_op("sliding_mask")
def sliding_mask(slots: Tensor, windows: list[int], grid: list[int], tile: list[int], backend: str) -> Tensor:
    by_head = torch.tensor(windows).view(-1, 3)
    with under_ticket(backend):
        report_setting(window=by_head.squeeze(0).tolist())
    by_head = by_head.to(slots.device, non_blocking=True)
    return with_text(window_mask(by_head, tiles_by_axis(grid, tile)), slots.shape[1])


@sliding_mask.register_fake
def _allocate_sliding(slots: Tensor, windows: list[int], grid: list[int], tile: list[int], backend: str) -> Tensor:
    return slots.new_empty(1, len(windows) // 3, slots.shape[1], slots.shape[1], dtype=torch.bool)


@custom_op("sparse_attention")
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
    """Return the fields of `Attended`: (o, o_residual, stats)."""
    if q.numel() == 0 or k.numel() == 0:
        return _allocate(q, k, v, mask, queries)
    with running(backend, "sparse_attention", q) as module:
        return tuple(module.forward(SparseCall(q, k, v, Blocks(mask, queries, keys, gaps, tile, grid), scale)))


@sparse_attention.register_fake
def _allocate(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, queries: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    stats = empty_upcast(q, 2, q.shape[0], q.shape[2], *queries.shape[1:])
    return q.new_zeros(q.shape), q.new_zeros(q.shape, dtype=RESIDUAL_DTYPE), stats


@custom_op("sparse_attention_backward")
def sparse_attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    queries: Tensor,
    keys: Tensor,
    o: Tensor,
    o_residual: Tensor,
    stats: Tensor,
    do: Tensor,
    gaps: bool,
    tile: list[int],
    grid: list[int],
    scale: float,
    backend: str,
) -> list[Tensor]:
    """Return [dq, dk, dv]."""
    if q.numel() == 0 or k.numel() == 0:
        return _zero_gradients(q, k, v)
    with running(backend, "sparse_attention", q) as module:
        call = SparseCall(q, k, v, Blocks(mask, queries, keys, gaps, tile, grid), scale)
        return module.backward(call, do, Attended(o, o_residual, stats))


@sparse_attention_backward.register_fake
def _zero_gradients(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> list[Tensor]:
    return zero_gradients(q, q, k, v)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.gaps, ctx.tile, ctx.grid, ctx.scale, ctx.backend = inputs
    o, o_residual, stats = output
    ctx.save_for_backward(*tensors, o, o_residual, stats)
    ctx.mark_non_differentiable(o_residual, stats)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, do: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    if do is None:
        return for_every_input(ctx)
    gradients = sparse_attention_backward(*ctx.saved_tensors, do, ctx.gaps, ctx.tile, ctx.grid, ctx.scale, ctx.backend)
    return for_every_input(ctx, *gradients)


sparse_attention.register_autograd(_differentiate, setup_context=_save)


def _tile_sizes(slots: Tensor, tiles: int) -> Tensor:
    return (slots[0, :tiles] >= 0).sum(1, keepdim=True)


def _tile_means(module: ModuleType, slots: Tensor, tiles: int, *tensors: Tensor) -> Tensor:
    """Return [len(tensors), B, H, tiles, D]: the mean of each tile's tokens."""
    return torch.stack([module.block_sums(x, slots[:1, :tiles])[0] for x in tensors]) / _tile_sizes(slots, tiles)


def _tile_scores(means: Tensor) -> Tensor:
    # In fp64, since a program that allows TF32 matmuls would otherwise select other tiles.
    q, k = means[:2].double() if means.is_cuda else means[:2]
    return ((q * means.shape[-1] ** -0.5) @ k.mT).to(means.dtype)


def _select(module: ModuleType, scores: Tensor, kept: int, sparsity: float | Tensor | None = None) -> Tensor:
    """Return the mask of each row's top-k scores, and report it to the gate."""
    report_setting(sparsity=sparsity, top_k=kept if sparsity is None else None)
    report_selection(mask := module.top_k_mask(scores, kept))
    return mask


def _pad_for_text(by_tile: Tensor, slots: Tensor) -> Tensor:
    """Add rows of zeros for the text's blocks, which have no part in the coarse branch."""
    text = slots.shape[1] - by_tile.shape[-2]
    return pad(by_tile, (0, 0, 0, text)) if text else by_tile


@custom_op("select_tiles")
def select_tiles(q: Tensor, k: Tensor, slots: Tensor, tiles: int, kept: int, backend: str) -> Tensor:
    if q.numel() == 0:
        return _allocate_selection(q, k, slots, tiles, kept)
    with running(backend, "sparse_attention", q) as module:
        mask = _select(module, _tile_scores(_tile_means(module, slots, tiles, q, k)), kept)
    return mask.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)[..., :kept].contiguous()


@select_tiles.register_fake
def _allocate_selection(q: Tensor, k: Tensor, slots: Tensor, tiles: int, kept: int, *_: Any) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[2], tiles, kept, dtype=torch.int64)


@custom_op("video_attention")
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
    """Return (o, o_residual, stats, means, mask). No shape depends on the sparsity, so a ramp compiles nothing."""
    given = sparsity if ramped_sparsity is None else ramped_sparsity
    kept = 0 if selection is not None else tiles_kept(tiles, given, top_k)
    if q.numel() == 0:
        return _allocate_video(q, k, v, gate, slots, tiles)
    with running(backend, "sparse_attention", q) as module:
        means = _tile_means(module, slots, tiles, q, k, v)
        scores = _tile_scores(means)
        if selection is None:
            mask = _select(module, scores, kept, given)
        else:
            mask = mask_from_indices("selection", selection, tiles).expand(scores.shape).clone()
        mask, coarse = with_text(mask, slots.shape[1]), _pad_for_text(scores.softmax(-1) @ means[2], slots)
        del scores
        call = SparseCall(q, k, v, Blocks(mask, slots, slots, gaps, tile, grid), q.shape[-1] ** -0.5, gate, coarse)
        o, o_residual, stats = module.forward(call)
    return o, o_residual, stats, means, mask


@video_attention.register_fake
def _allocate_video(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, slots: Tensor, tiles: int, *_: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    (batch, heads, size), (blocks, width) = (q.shape[0], *q.shape[2:]), slots.shape[1:]
    stats, means = empty_upcast(q, 2, batch, heads, blocks, width), empty_upcast(q, 3, batch, heads, tiles, size)
    mask = q.new_empty(batch, heads, blocks, blocks, dtype=torch.bool)
    return q.new_empty(q.shape), q.new_empty(q.shape, dtype=RESIDUAL_DTYPE), stats, means, mask


def _coarse_gradients(
    module: ModuleType, do: Tensor, gate: Tensor | None, means: Tensor, slots: Tensor, gaps: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return (coarse, dmeans, dgate). dmeans is what each token of a block adds to dq, dk and dv."""
    (q, k, v), tiles = means, means.shape[3]
    weights = _tile_scores(means).softmax(-1)
    coarse = _pad_for_text(weights @ v, slots)
    sums, dgate = module.block_sums(do, slots, gaps, gate, coarse)
    dcoarse = sums[:, :, :tiles]
    dscores = softmax_backward((dcoarse * q.shape[-1] ** -0.5) @ v.mT, weights, -1, weights.dtype)
    dmeans = torch.empty_like(means)
    for into, left, right in zip(dmeans, (dscores, dscores.mT, weights.mT), (k, q, dcoarse), strict=True):
        torch.matmul(left, right, out=into)
    return coarse, _pad_for_text(dmeans.div_(_tile_sizes(slots, tiles)), slots), dgate


@custom_op("video_attention_backward")
def video_attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor | None,
    slots: Tensor,
    o: Tensor,
    o_residual: Tensor,
    stats: Tensor,
    means: Tensor,
    mask: Tensor,
    do: Tensor,
    gaps: bool,
    tile: list[int],
    grid: list[int],
    backend: str,
) -> list[Tensor]:
    """Return [dq, dk, dv, dgate]."""
    if q.numel() == 0:
        return _zero_video_gradients(q, k, v, gate)
    with running(backend, "sparse_attention", q) as module:
        coarse, dmeans, dgate = _coarse_gradients(module, do, gate, means, slots, gaps)
        call = SparseCall(q, k, v, Blocks(mask, slots, slots, gaps, tile, grid), q.shape[-1] ** -0.5, gate, coarse)
        return as_outputs(q, *module.backward(call, do, Attended(o, o_residual, stats), dmeans), dgate)


@video_attention_backward.register_fake
def _zero_video_gradients(q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, *_: Any) -> list[Tensor]:
    return zero_gradients(q, q, k, v, gate)


def _save_video(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, v, gate, slots, _tiles, ctx.gaps, ctx.tile, ctx.grid, ctx.backend, *_ = inputs
    o, *for_backward = output
    ctx.save_for_backward(q, k, v, gate, slots, o, *for_backward)
    ctx.mark_non_differentiable(*for_backward)
    ctx.set_materialize_grads(False)


def _differentiate_video(ctx: Any, do: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    if do is None:
        return for_every_input(ctx)
    q, k, v, gate, *others = ctx.saved_tensors
    gradients = video_attention_backward(q, k, v, gate, *others, do, ctx.gaps, ctx.tile, ctx.grid, ctx.backend)
    return for_every_input(ctx, *none_if_absent(gradients, q, k, v, gate))


video_attention.register_autograd(_differentiate_video, setup_context=_save_video)
