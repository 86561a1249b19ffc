"""Patch diffusers' models: the Wan transformer's self-attention, and the Hunyuan VAEs' frame-causal attention."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from twinops.errors import UsageError
from twinops.models.video.attention import VideoAttention
from twinops.models.video.vae import HUNYUAN, HUNYUAN15, attend_by_frame, mid_block_forward
from twinops.ops import Ops
from twinops.patching.changes import Change, Unpatchable, with_forward


def changes(module: Any, ops: Ops, wanted: Collection[str], *, attention: VideoAttention) -> Iterator[Change]:
    kinds = {kind.__name__ for kind in type(module).__mro__}
    if kinds & {HUNYUAN, HUNYUAN15} and "frame_causal_attention" in wanted:
        for block in (module.encoder.mid_block, module.decoder.mid_block):
            yield from _mid_block(block, ops)
    if "WanTransformer3DModel" in kinds:
        served = ["rotary", *["video_sparse_attention"] * attention.gated]
        if all(op in wanted for op in served):
            yield from _wan(module, ops, attention, served)


def _mid_block(block: Any, ops: Ops) -> list[Change]:
    def forward(self: nn.Module, x: Tensor) -> Tensor:
        return attend_by_frame(self, ops, x)

    if block.attentions[0] is None:
        return []
    attentions = [with_forward(layer, ["frame_causal_attention"], forward) for layer in block.attentions]
    return [with_forward(block, [], mid_block_forward), *attentions]


def _wan(model: Any, ops: Ops, attention: VideoAttention, served: list[str]) -> list[Change]:
    layers = [block.attn1 for block in model.blocks]
    for layer in layers:
        if type(layer.processor).__name__ != "WanAttnProcessor":
            raise Unpatchable(f"its self-attention has a {type(layer.processor).__name__}")
    processors = [
        Change(layer, served, {"processor": _SelfAttention(layer.processor, ops, attention)}) for layer in layers
    ]
    return [with_forward(model.rope, [], _tables_on_the_grid), *processors] if attention.gated else processors


def _tables_on_the_grid(self: Any, latents: Tensor) -> tuple[Tensor, ...]:
    """Return the rotary tables as [T, H, W, D], so that each block, even if recomputed, gets its own pass's grid."""
    grid = [length // patch for length, patch in zip(latents.shape[2:], self.patch_size, strict=True)]
    return tuple(table.view(*grid, -1) for table in type(self).forward(self, latents))


class _SelfAttention:
    """A processor for diffusers' `WanAttention`, which sets these two attributes on it."""

    def __init__(self, replaced: Any, ops: Ops, attention: VideoAttention) -> None:
        self._attention_backend, self._parallel_config = replaced._attention_backend, replaced._parallel_config
        self._ops, self._attention = ops, attention

    def __call__(
        self, layer: Any, x: Tensor, context: None = None, mask: Tensor | None = None, rotary_emb: Any = None
    ) -> Tensor:
        from diffusers.models.attention_dispatch import dispatch_attention_fn

        fused = getattr(layer, "fused_projections", False)
        q, k, v = layer.to_qkv(x).chunk(3, -1) if fused else (layer.to_q(x), layer.to_k(x), layer.to_v(x))
        q, k, v = (one.unflatten(2, (layer.heads, -1)) for one in (layer.norm_q(q), layer.norm_k(k), v))
        cos, sin = (table.flatten(0, -2)[:, ::2] for table in rotary_emb)
        q, k = (self._ops.rotary(one, cos, sin, interleaved=True).to(v.dtype) for one in (q, k))
        if not self._attention.gated:
            o = dispatch_attention_fn(
                q, k, v, mask, backend=self._attention_backend, parallel_config=self._parallel_config
            )
        elif mask is not None or self._parallel_config is not None:
            raise UsageError("VSA takes no attention mask and none of diffusers' context parallelism")
        else:
            # The model has no gates for the coarse branch. With zeros, a sparsity of 0 is its own attention.
            grid, settings = tuple(rotary_emb[0].shape[:3]), self._attention
            o = self._ops.video_sparse_attention(
                q, k, v, torch.zeros_like(q), grid=grid, sparsity=settings.sparsity, tile=settings.tile
            )
        return layer.to_out[1](layer.to_out[0](o.flatten(2)))
