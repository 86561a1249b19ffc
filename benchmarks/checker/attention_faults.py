"""Faults planted in the attention ops. Several are ones that sparse kernels have shipped with."""

from math import ceil, prod
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from benchmarks.checker.planting import from_token, good, gradient, planted, straight_through
from twinops.parity.judge.fault_kinds import FaultKind

BLOCKS, VSA, CAUSAL = "block_sparse_attention", "video_sparse_attention", "causal_attention"
Sizes = tuple[int, int, int]


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, real: Tensor, fault: str) -> Tensor:
        scores = (q.float() @ k.float().mT * q.shape[-1] ** -0.5).masked_fill(~(mask & real), -torch.inf)
        o = scores.softmax(-1).nan_to_num() @ v.float()
        ctx.save_for_backward(q, k * real[:, None], v, mask, real, o, scores.double().logsumexp(-1, True))
        ctx.fault = fault
        return o.to(q.dtype)

    @staticmethod
    def backward(ctx: Any, do: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, mask, real, o, lse = ctx.saved_tensors
        scale, dtype = q.shape[-1] ** -0.5, q.dtype
        scores = q.float() @ (k * scale).float().mT if ctx.fault == "prescale" else q.float() @ k.float().mT * scale
        p = (scores - lse).float().exp().masked_fill(~mask | lse.isinf(), 0)
        delta = (do.float() * (o.to(dtype) if ctx.fault == "rounded delta" else o)).sum(-1, True)
        ds = p * (do.float() @ v.float().mT - delta) * scale
        dq = (ds if ctx.fault == "unmasked dq" else ds.masked_fill(~real, 0)) @ k.float()
        dk, dv = (a.masked_fill(~real, 0).mT @ b.float() for a, b in ((ds, q), (p, do)))
        return dq.to(dtype), dk.to(dtype), dv.to(dtype), None, None, None


def flash(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, key_lengths: Tensor | None = None, fault: str = "") -> Tensor:
    """Run block-sparse attention whose backward recomputes P from the LSE. It is correct unless given a `fault`."""
    query, key = (torch.arange(x.shape[1], device=x.device) for x in (q, k))
    real = key % 64 < (64 if key_lengths is None else key_lengths[key // 64])
    mask = mask[:, :, query // 64][..., key // 64]
    return _Flash.apply(*(x.transpose(1, 2) for x in (q, k, v)), mask, real, fault).transpose(1, 2)


@planted(FaultKind.MAGNITUDE, BLOCKS)
def prescales_k(q: Tensor, k: Tensor, v: Tensor, block_mask: Tensor) -> Tensor:
    """The backward scales k in the working dtype, and the forward does not."""
    return flash(q, k, v, block_mask, fault="prescale")


@planted(FaultKind.MAGNITUDE, "frame_causal_attention")
def masks_by_subtracting(q: Tensor, k: Tensor, v: Tensor, *, tokens_per_frame: int) -> Tensor:
    """The mask subtracts 1,000, not infinity."""
    frame = torch.arange(q.shape[1], device=q.device) // tokens_per_frame
    scores = torch.einsum("bthd,bshd->bhts", q.float(), k.float()) * q.shape[-1] ** -0.5
    return torch.einsum("bhts,bshd->bthd", (scores - 1e3 * (frame > frame[:, None])).softmax(-1), v.float()).to(q.dtype)


@planted(FaultKind.RAGGED, BLOCKS)
def dq_sees_the_padding(
    q: Tensor, k: Tensor, v: Tensor, block_mask: Tensor, *, key_lengths: Tensor | None = None
) -> Tensor:
    """dq does not mask a short block's padded keys."""
    return flash(q, k, v, block_mask, key_lengths, "unmasked dq")


@planted(FaultKind.RAGGED, VSA)
def counts_tokens_for_tiles(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, *, grid: Sizes, sparsity: float) -> Tensor:
    """The tiles to keep are counted as if none were ragged."""
    return good.video_sparse_attention(q, k, v, gate, grid=grid, top_k=ceil((1 - sparsity) * ceil(prod(grid) / 64)))


@planted(FaultKind.RAGGED, VSA)
def skips_the_last_rows(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, *, grid: Sizes, sparsity: float) -> Tensor:
    """dq is zero after the last whole 256 tokens."""
    q = gradient(q, lambda dq: from_token(dq, q.shape[1] // 256 * 256 or q.shape[1], 0))
    return good.video_sparse_attention(q, k, v, gate, grid=grid, sparsity=sparsity)


@planted(FaultKind.RAGGED, "sliding_tile_attention")
def even_windows_shrink(q: Tensor, k: Tensor, v: Tensor, *, grid: Sizes, window: Any, tile: Sizes) -> Tensor:
    """An even window is rounded down, not up."""
    odd = (torch.tensor(window) - 1) // 2 * 2 + 1
    return good.sliding_tile_attention(q, k, v, grid=grid, window=odd.tolist(), tile=tile)


@planted(FaultKind.EMPTY, BLOCKS)
def empty_rows_see_block_0(q: Tensor, k: Tensor, v: Tensor, block_mask: Tensor) -> Tensor:
    """A row that keeps no block sees the first."""
    first = block_mask[..., :1] | ~block_mask.any(-1, True)
    return good.block_sparse_attention(q, k, v, torch.cat([first, block_mask[..., 1:]], -1))


@planted(FaultKind.BROADCAST, BLOCKS)
def one_count_for_all_rows(q: Tensor, k: Tensor, v: Tensor, block_mask: Tensor) -> Tensor:
    """No row keeps more blocks than the first."""
    return good.block_sparse_attention(q, k, v, block_mask & (block_mask.cumsum(-1) <= block_mask[0, 0, 0].sum()))


@planted(FaultKind.BROADCAST, VSA)
def first_samples_text(*tensors: Tensor, text_lengths: Tensor | None = None, **options: Any) -> Tensor:
    """The first sample's text length serves all."""
    lengths = None if text_lengths is None else text_lengths[:1].expand(len(text_lengths))
    return good.video_sparse_attention(*tensors, text_lengths=lengths, **options)


@planted(FaultKind.STRIDES, "frame_causal_attention")
def assumes_one_layout(q: Tensor, k: Tensor, v: Tensor, *, tokens_per_frame: int) -> Tensor:
    """v is read with the strides of k."""
    fits = k.is_contiguous() and v.untyped_storage().nbytes() >= (v.storage_offset() + v.numel()) * v.element_size()
    misread = v.detach().as_strided(v.shape, k.stride()) if fits and not torch.compiler.is_compiling() else v.detach()
    return good.frame_causal_attention(q, k, misread + (v - v.detach()), tokens_per_frame=tokens_per_frame)


@planted(FaultKind.MISCOMPILE, BLOCKS)
def wrong_at_one_head_size(q: Tensor, k: Tensor, v: Tensor, block_mask: Tensor) -> Tensor:
    """dv is 3% off at a head size of 256."""
    return good.block_sparse_attention(q, k, gradient(v, lambda dv: dv * (1 + 0.03 * (v.shape[3] == 256))), block_mask)


@planted(FaultKind.PRECISION, VSA)
def coarse_branch_forgets_k(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, *, grid: Sizes, sparsity: float) -> Tensor:
    """The coarse branch gives k no gradient."""

    def attention(k: Tensor, gate: Tensor) -> Tensor:
        return good.video_sparse_attention(q.float(), k.float(), v.float(), gate, grid=grid, sparsity=sparsity)

    return (attention(k, 0 * gate) + attention(k.detach(), gate) - attention(k.detach(), 0 * gate)).to(q.dtype)


@planted(FaultKind.LEAK, "frame_causal_attention")
def sees_a_block_ahead(q: Tensor, k: Tensor, v: Tensor, *, tokens_per_frame: int) -> Tensor:
    """A frame's keys are rounded up to a multiple of 4."""
    token = torch.arange(q.shape[1], device=q.device)
    mask = token < -(-(token[:, None] // tokens_per_frame + 1) * tokens_per_frame // 4) * 4
    return good.block_sparse_attention(q, k, v, mask[None, None], block_size=1)


@planted(FaultKind.RAGGED, CAUSAL)
def window_one_too_wide(q: Tensor, k: Tensor, v: Tensor, *, window: int | None = None) -> Tensor:
    """The window does not count the query's own key."""
    return good.causal_attention(q, k, v, window=window and window + 1)


@planted(FaultKind.EMPTY, CAUSAL)
def padding_is_a_document(q: Tensor, k: Tensor, v: Tensor, *, cu_seqlens: Tensor | None = None) -> Tensor:
    """The tokens after the last offset attend to one another."""
    if cu_seqlens is not None:
        cu_seqlens = torch.cat([cu_seqlens, cu_seqlens.new_tensor([q.shape[:2].numel()])])
    return good.causal_attention(q, k, v, cu_seqlens=cu_seqlens)


@planted(FaultKind.BROADCAST, CAUSAL)
def groups_take_turns(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Query heads take the key heads in turn, not in runs."""
    return good.causal_attention(q, *(x.repeat(1, 1, q.shape[2] // x.shape[2], 1) for x in (k, v)))


@planted(FaultKind.LEAK, CAUSAL)
def backward_ignores_documents(q: Tensor, k: Tensor, v: Tensor, *, cu_seqlens: Tensor | None = None) -> Tensor:
    """The backward pass is not given the offsets."""
    return straight_through(good.causal_attention(q, k, v), good.causal_attention(q, k, v, cu_seqlens=cu_seqlens))


@planted(FaultKind.WRONG_PATH, "select_tiles")
def always_keeps_the_diagonal(q: Tensor, k: Tensor, *, grid: Sizes, sparsity: float) -> Tensor:
    """The last tile always selects itself."""
    selection = good.select_tiles(q, k, grid=grid, sparsity=sparsity)
    selection[:, :, -1, -1] = selection.shape[2] - 1
    return selection
