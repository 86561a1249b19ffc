"""Other ways to compute the attention ops, behind the signatures of ours."""

import os
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from twinops.bench.peers import Op, Unsupported
from twinops.reference import frame_causal_mask
from twinops.reference._attention_arguments import tiles_kept

_TILE, _SLOTS = (4, 4, 4), 64


def import_fastvideo(cuda: bool = False) -> Any:
    """Import fastvideo-kernel, and put all its calls from now on onto its Triton kernels, or its CUDA ones."""
    os.environ["FASTVIDEO_VSA_TRITON"] = "0" if cuda else "1"
    import fastvideo_kernel

    if cuda:  # where it cannot run those, it takes Triton's without a word
        if torch.cuda.get_device_capability() != (9, 0):
            raise Unsupported("its CUDA kernels are for Hopper")
        try:
            import_module("fastvideo_kernel._C.fastvideo_kernel_ops")
        except ImportError as error:
            raise Unsupported(f"its extension does not load beside this torch: {error}") from error
    return fastvideo_kernel


class FastVideoAttention:
    """fastvideo-kernel's VSA, with one scatter into its tiles for each input and one gather back."""

    def __init__(self, cuda: bool = False) -> None:
        self._library = import_fastvideo(cuda)
        self._layouts: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor, grid: tuple[int, ...], sparsity: float) -> Tensor:
        return self._attend(self._library.video_sparse_attn, *self._layout(grid, q.device), sparsity, q, k, v, gate)

    def on_grid(self, grid: tuple[int, ...], sparsity: float, device: torch.device) -> Op:
        """Return a function of q, k, v and the gate, of which torch.compile takes all but the library's call."""
        kernel = torch.compiler.disable(self._library.video_sparse_attn)
        return partial(self._attend, kernel, *self._layout(grid, device), sparsity)

    @staticmethod
    def _attend(kernel: Op, slot: Tensor, sizes: Tensor, sparsity: float, *inputs: Tensor) -> Tensor:
        q, k, v, gate = [_tiled(x, slot, sizes) for x in inputs]
        o = kernel(q, k, v, sizes, sizes, tiles_kept(len(sizes), sparsity, None), _TILE, gate)
        return o.transpose(1, 2).index_select(1, slot)

    def choices(self, q: Tensor, k: Tensor, grid: tuple[int, ...], sparsity: float, **_: Tensor) -> dict[str, Tensor]:
        """Return the peer's own selection. It rounds scores to bf16, and so settles near-ties differently."""
        ops, (slot, sizes) = self._library.ops, self._layout(grid, q.device)
        q, k = (ops.fused_block_mean(_tiled(x, slot, sizes), sizes, _SLOTS) for x in (q, k))
        mask = ops.fused_topk_mask(q @ k.mT / q.shape[-1] ** 0.5, tiles_kept(len(sizes), sparsity, None))
        return {"selection": torch.where(mask.bool(), torch.arange(len(sizes), device=q.device), -1)}

    def _layout(self, grid: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
        """Return (the slot of each token, the size of each tile)."""
        if grid not in self._layouts:
            facts = self._library.build_vsa_metadata(grid, _TILE, device)
            slot = facts["non_pad_index"][facts["reverse_tile_partition_indices"]]
            self._layouts[grid] = slot, facts["variable_block_sizes"]
        return self._layouts[grid]


def _tiled(x: Tensor, slot: Tensor, sizes: Tensor) -> Tensor:
    tiled = x.new_zeros(x.shape[0], x.shape[2], len(sizes) * _SLOTS, x.shape[3])
    return tiled.index_copy_(2, slot, x.transpose(1, 2))


def fastvideo_block_sparse(cuda: bool = False) -> Op:
    """Return FastVideo's block-sparse attention. It takes heads first, so its time includes the transposes."""
    library = import_fastvideo(cuda)

    def attention(q: Tensor, k: Tensor, v: Tensor, block_mask: Tensor) -> Tensor:
        sizes = torch.full(block_mask.shape[-1:], _SLOTS, dtype=torch.int32, device=q.device)
        by_head = (x.transpose(1, 2).contiguous() for x in (q, k, v))
        return library.block_sparse_attn(*by_head, block_mask, sizes)[0].transpose(1, 2)

    return attention


def masked_sdpa() -> Op:
    """Return SDPA under a dense mask, as in diffusers' VAEs, but with the mask built once."""

    @cache
    def mask(tokens: int, frame: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        visible = frame_causal_mask(tokens, frame, device=device)
        return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)

    def attention(q: Tensor, k: Tensor, v: Tensor, tokens_per_frame: int) -> Tensor:
        bias = mask(q.shape[1], tokens_per_frame, q.dtype, q.device)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return scaled_dot_product_attention(q, k, v, bias).transpose(1, 2)

    return attention


def products_by_frame() -> Op:
    """Return attention as one pair of matmuls a frame. It keeps its probabilities, so its memory is quadratic."""

    def attention(q: Tensor, k: Tensor, v: Tensor, tokens_per_frame: int) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q * q.shape[-1] ** -0.5, k, v))
        ends = range(tokens_per_frame, q.shape[2] + 1, tokens_per_frame)
        frames = zip(q.split(tokens_per_frame, dim=2), ends, strict=True)
        return torch.cat([(x @ k[:, :, :end].mT).softmax(-1) @ v[:, :, :end] for x, end in frames], 2).transpose(1, 2)

    return attention
