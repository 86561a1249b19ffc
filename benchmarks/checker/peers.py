"""Other libraries' Triton kernels, wrapped in the ops' signatures."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.checker.sound import ANYWHERE, Op, Sizes
from twinops.bench.attention_peers import FastVideoAttention, import_fastvideo
from twinops.bench.peers import fla_delta_rule, import_fla


@cache
def skip_autotuning() -> None:
    """Make every kernel take its first configuration, since tuning for every case's sizes would take hours."""
    from triton.runtime.autotuner import Autotuner

    Autotuner._bench = lambda self, *args, config, **options: [1.0] * 3
    Autotuner.check_disk_cache = lambda self, key, configs, benchmark: benchmark()


def fla_scan_of_whole_segments() -> Op:
    """Return fla's scan, given only the tokens up to the last segment's end: it writes no results for the others."""
    scan = fla_delta_rule()

    def whole(*tensors: Tensor, cu_seqlens: Tensor | None = None, **options: Any) -> tuple[Tensor, Tensor | None]:
        end = tensors[0].shape[1] if cu_seqlens is None else int(cu_seqlens[-1])
        o, state = scan(*(x[:, :end] for x in tensors), cu_seqlens=cu_seqlens, **options)
        return torch.nn.functional.pad(o, (0, 0, 0, 0, 0, tensors[0].shape[1] - end)), state

    return whole


def without_cudnn(attention: Op) -> Op:
    return sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])(attention)


def fla_rms_norm() -> Op:
    import_fla()
    from fla.modules.norm.layernorm import rms_norm

    return lambda x, weight, eps=1e-6: rms_norm(x, weight, None, eps=eps)


def fla_gated_rms_norm() -> Op:
    import_fla()
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    return lambda x, gate, weight, eps=1e-6: rms_norm_gated(x, gate, weight, None, eps=eps)


def liger_rms_norm(**options: bool) -> Op:
    from liger_kernel.transformers.functional import liger_rms_norm

    return lambda x, weight, eps=1e-6, weight_offset=0.0: liger_rms_norm(x, weight, eps, weight_offset, **options)


def liger_cross_entropy() -> Op:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy as fused

    def loss(x: Tensor, weight: Tensor, labels: Tensor, *, ignore_index: int = -100) -> Tensor:
        options = {"ignore_index": ignore_index, "reduction": "sum", "accum_dtype": torch.float32}
        return fused(x.flatten(0, -2), weight, labels.flatten(), **options)

    return loss


def _require_its_head_size(q: Tensor) -> None:
    if q.shape[-1] not in (64, 128):
        raise NotImplementedError("it takes heads of 64 and 128")


def fastvideo_block_sparse() -> Op:
    """Return FastVideo's kernel, which takes whole blocks and the number of real keys in each."""
    library = import_fastvideo()

    def attention(q: Tensor, k: Tensor, v: Tensor, block_mask: Tensor, *, key_lengths: Tensor | None = None) -> Tensor:
        _require_its_head_size(q)
        sizes = (k.shape[1] - 64 * torch.arange(block_mask.shape[-1], device=q.device)).clamp(max=64)
        sizes = sizes if key_lengths is None else sizes.minimum(key_lengths)
        padded = (torch.nn.functional.pad(x.transpose(1, 2), (0, 0, 0, -x.shape[1] % 64)) for x in (q, k, v))
        mask = block_mask.expand(len(q), q.shape[2], -1, -1).contiguous()
        o = library.block_sparse_attn(*(x.contiguous() for x in padded), mask, sizes.int())[0]
        return o.transpose(1, 2)[:, : q.shape[1]]

    return attention


def fastvideo_video_sparse() -> Op:
    theirs = FastVideoAttention()

    def attention(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, *, grid: Sizes, sparsity: float) -> Tensor:
        _require_its_head_size(q)
        return theirs(q, k, v, gate, grid, sparsity)

    return attention


# name: (op, what builds the function)
ON_A_GPU: dict[str, tuple[str, Callable[[], Op]]] = {
    "sound: fla scan": ("gated_delta_rule", fla_scan_of_whole_segments),
    "sound: fla rms_norm": ("rms_norm", fla_rms_norm),
    "sound: fla gated norm": ("gated_rms_norm", fla_gated_rms_norm),
    "sound: Liger rms_norm": ("rms_norm", lambda: liger_rms_norm(in_place=False)),
    **{
        f"sound: efficient {name.removeprefix('SDPA ')}": (op, partial(without_cudnn, build()))
        for name, (op, build) in ANYWHERE.items()
        if name.startswith("SDPA")
    },
    "as shipped: fla scan": ("gated_delta_rule", fla_delta_rule),
    "as shipped: Liger rms_norm": ("rms_norm", liger_rms_norm),
    "as shipped: Liger loss": ("linear_cross_entropy", liger_cross_entropy),
    "as shipped: FastVideo block-sparse": ("block_sparse_attention", fastvideo_block_sparse),
    "as shipped: FastVideo VSA": ("video_sparse_attention", fastvideo_video_sparse),
}
