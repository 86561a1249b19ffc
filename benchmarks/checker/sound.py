"""Other libraries' correct implementations, in the ops' signatures. The checker must raise no false alarm on them."""

import inspect
from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from twinops import fast
from twinops.parity import SPECS
from twinops.reference._attention import tile_of_each_token
from twinops.reference._attention_arguments import tiles_by_axis, tiles_kept
from twinops.reference.sliding_tile_attention import window_mask

Op = Callable[..., Any]
Sizes = tuple[int, int, int]


def torch_rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], None if weight is None else weight.to(x.dtype), eps)


def llama_rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    return torch.func.functional_call(LlamaRMSNorm(len(weight), eps), {"weight": weight}, (x,))


def qwen_gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

    return torch.func.functional_call(Qwen3NextRMSNormGated(len(weight), eps), {"weight": weight}, (x, gate))


def qwen_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    from transformers.models.qwen3_next.modeling_qwen3_next import apply_rotary_pos_emb

    cos, sin = (torch.cat([table, table], -1).to(x.dtype) for table in (cos, sin))
    return apply_rotary_pos_emb(x, x, cos, sin, unsqueeze_dim=-2)[0]


def torch_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None) -> Tensor:
    padded = functional.pad(x.mT.float(), (weight.shape[1] - 1, 0))
    y = functional.conv1d(padded, weight[:, None].float(), None if bias is None else bias.float(), groups=len(weight))
    return (functional.silu(y) if activation else y).mT.to(x.dtype)


def torch_cross_entropy(x: Tensor, weight: Tensor, labels: Tensor, *, ignore_index: int = -100) -> Tensor:
    logits = functional.linear(x.flatten(0, -2), weight).float()
    return functional.cross_entropy(logits, labels.flatten(), ignore_index=ignore_index, reduction="sum")


def transformers_scan() -> Op:
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    return inspect.unwrap(torch_chunk_gated_delta_rule)  # a decorator hands the work to fla, where that is installed


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None = None) -> Tensor:
    by_head = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    return functional.scaled_dot_product_attention(*by_head, mask, scale=scale).transpose(1, 2)


def sdpa_block_sparse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_mask: Tensor,
    *,
    block_size: int = 64,
    key_lengths: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    query, key = (torch.arange(x.shape[1], device=x.device) for x in (q, k))
    mask = block_mask[:, :, query // block_size][..., key // block_size]
    if key_lengths is not None:
        mask = mask & (key % block_size < key_lengths[key // block_size])
    # What SDPA gives a query with no keys depends on its backend.
    sees = mask.any(-1, keepdim=True)
    return _sdpa(q, k, v, (mask | ~sees).contiguous(), scale) * sees.transpose(1, 2)


def sdpa_frame_causal(q: Tensor, k: Tensor, v: Tensor, *, tokens_per_frame: int, scale: float | None = None) -> Tensor:
    frame = torch.arange(q.shape[1], device=q.device) // tokens_per_frame
    return _sdpa(q, k, v, frame <= frame[:, None], scale)


def sdpa_sliding_tile(q: Tensor, k: Tensor, v: Tensor, *, grid: Sizes, window: Any, tile: Sizes) -> Tensor:
    tiles = tile_of_each_token(grid, tile, q.device)
    mask = window_mask(torch.tensor(window, device=q.device).view(-1, 3), tiles_by_axis(grid, tile))
    return _sdpa(q, k, v, mask[:, :, tiles][..., tiles].contiguous())


def sdpa_video_sparse(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor, *, grid: Sizes, sparsity: float, tile: Sizes = (4, 4, 4)
) -> Tensor:
    """Run VSA on SDPA, with the coarse branch rounded at each step, as FastVideo's is."""
    tiles, count = tile_of_each_token(grid, tile, q.device), prod(tiles_by_axis(grid, tile))
    members = functional.one_hot(tiles, count).T.float()
    means = [((members / members.sum(1, True)) @ x.transpose(1, 2).float()).to(x.dtype) for x in (q, k, v)]
    scores = means[0] @ means[1].mT / q.shape[-1] ** 0.5
    chosen = scores.topk(tiles_kept(count, sparsity, None)).indices
    mask = torch.zeros_like(scores, dtype=torch.bool).scatter(-1, chosen, True)
    coarse = members.T @ (scores.softmax(-1) @ means[2]).float()
    return _sdpa(q, k, v, mask[:, :, tiles][..., tiles].contiguous()) + gate * coarse.transpose(1, 2).to(q.dtype)


# name: (op, what builds the function)
ANYWHERE: dict[str, tuple[str, Callable[[], Op]]] = {
    "torch rms_norm": ("rms_norm", lambda: torch_rms_norm),
    "transformers LlamaRMSNorm": ("rms_norm", lambda: llama_rms_norm),
    "transformers gated norm": ("gated_rms_norm", lambda: qwen_gated_rms_norm),
    "transformers rotary": ("rotary", lambda: qwen_rotary),
    "torch conv1d": ("causal_conv1d", lambda: torch_conv),
    "torch cross_entropy": ("linear_cross_entropy", lambda: torch_cross_entropy),
    "transformers chunked scan": ("gated_delta_rule", transformers_scan),
    "SDPA block-sparse": ("block_sparse_attention", lambda: sdpa_block_sparse),
    "SDPA video sparse": ("video_sparse_attention", lambda: sdpa_video_sparse),
    "SDPA sliding tile": ("sliding_tile_attention", lambda: sdpa_sliding_tile),
    "SDPA frame-causal": ("frame_causal_attention", lambda: sdpa_frame_causal),
}


def ours(device: torch.device) -> dict[str, tuple[str, Callable[[], Op]]]:
    ops = fast.default if device.type == "cuda" else fast.uncompiled
    return {f"twinops {op}": (op, lambda op=op: getattr(ops, op)) for op in SPECS}
