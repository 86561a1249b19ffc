"""The ops as modules. Each certifies a call's signature when it first meets it. `ops` is as for `--ops`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from twinops.errors import require_known
from twinops.ops import Ops, op_names, rotary_tables
from twinops.parity.gate.first_use import certified
from twinops.reference import rms_norm
from twinops.reference._arguments import check_shape
from twinops.reference._attention_arguments import Window
from twinops.reference._types import type_check, type_checked

__all__ = [
    "AddRMSNorm",
    "BlockSparseAttention",
    "CausalConv1d",
    "FrameCausalAttention",
    "GatedDeltaRule",
    "GatedRMSNorm",
    "LinearCrossEntropy",
    "Op",
    "RMSNorm",
    "Rotary",
    "SlidingTileAttention",
    "VideoSparseAttention",
]


class _Op(nn.Module):
    """`options` are keywords of the op that stay the same from call to call."""

    def __init__(self, ops: str, **options: Any) -> None:
        super().__init__()
        self.choice, self.options = ops, options
        self.ops: Ops = certified(ops)

    def extra_repr(self) -> str:
        shapes = [f"{name}={list(x.shape)}" for name, x in self.named_parameters()]
        return ", ".join([*shapes, *(f"{key}={x!r}" for key, x in self.options.items()), f"ops={self.choice!r}"])

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"ops": None}  # certificates are for this machine

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"ops": certified(state["choice"])})


class Op(_Op):
    """Any op by its name, a registered one too. `options` are keywords for every call."""

    @type_checked
    def __init__(self, name: str, *, ops: str = "fast", **options: Any) -> None:
        require_known("op", name, op_names())
        super().__init__(ops, **options)
        self.name = name

    def extra_repr(self) -> str:
        return f"{self.name}, {super().extra_repr()}"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.ops, self.name)(*args, **self.options | kwargs)


class _Norm(_Op):
    @type_checked
    def __init__(
        self,
        width: int | Sequence[int],
        eps: float = 1e-6,
        *,
        ops: str = "fast",
        device: Any = None,
        dtype: Any = None,
        **options: Any,
    ) -> None:
        type_check(rms_norm)((), options)
        super().__init__(ops, eps=eps, **options)
        self.weight = nn.Parameter(torch.empty(width, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 1 - self.options.get("weight_offset", 0.0))


class RMSNorm(_Norm):
    """RMSNorm with a weight. It also takes `weight_offset` and `round_before_weight`."""

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight, **self.options)


class AddRMSNorm(_Norm):
    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Return (the normed sum, the sum)."""
        return self.ops.add_rms_norm(x, residual, self.weight, **self.options)


class GatedRMSNorm(_Norm):
    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return self.ops.gated_rms_norm(x, gate, self.weight, **self.options)


class Rotary(_Op):
    """Rotary embedding of the first `width` channels. It keeps no table, which a cast of the model would round."""

    @type_checked
    def __init__(self, width: int, theta: float = 10000.0, *, interleaved: bool = False, ops: str = "fast") -> None:
        super().__init__(ops, width=width, theta=theta, interleaved=interleaved)

    @type_checked
    def forward(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        """Rotate x [B, T, H, D] by positions [T] or [B, T], which by default count from 0."""
        check_shape("x", x, "[B, T, H, D]", None, None, None, None)
        if positions is not None and positions.device != x.device:
            raise ValueError(f"positions is on {positions.device} and x on {x.device}: move it with .to()")
        positions = torch.arange(x.shape[1], device=x.device) if positions is None else positions
        cos, sin = rotary_tables(positions, self.options["width"], self.options["theta"])
        return self.ops.rotary(x, cos, sin, interleaved=self.options["interleaved"])


class CausalConv1d(_Op):
    """Depthwise causal convolution of [B, T, C]. Its parameters are those of a depthwise `torch.nn.Conv1d`."""

    @type_checked
    def __init__(
        self,
        channels: int,
        taps: int = 4,
        *,
        bias: bool = False,
        activation: str | None = None,
        ops: str = "fast",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(ops, activation=activation)
        self.weight = nn.Parameter(torch.empty(channels, 1, taps, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(channels, device=device, dtype=dtype)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.weight.shape[-1])
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor, cu_seqlens: Tensor | None = None) -> Tensor:
        return self.ops.causal_conv1d(x, self.weight.squeeze(1), self.bias, cu_seqlens=cu_seqlens, **self.options)

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Decode from a state, and return (y, the new state)."""
        return self.ops.causal_conv1d_step(x, state, self.weight.squeeze(1), self.bias, **self.options)


class LinearCrossEntropy(_Op):
    """The summed cross-entropy of a linear head. The head's weight is an argument, since it is often tied."""

    @type_checked
    def __init__(self, ignore_index: int = -100, *, ops: str = "fast") -> None:
        super().__init__(ops, ignore_index=ignore_index)

    def forward(self, x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        return self.ops.linear_cross_entropy(x, weight, labels, **self.options)


class GatedDeltaRule(_Op):
    @type_checked
    def __init__(self, *, scale: float | None = None, use_qk_l2norm_in_kernel: bool = False, ops: str = "fast") -> None:
        super().__init__(ops, scale=scale, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **rest: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Run the scan. `rest` is `initial_state`, `output_final_state` and `cu_seqlens`."""
        return self.ops.gated_delta_rule(q, k, v, g, beta, **self.options | rest)


class BlockSparseAttention(_Op):
    @type_checked
    def __init__(self, block_size: int = 64, *, scale: float | None = None, ops: str = "fast") -> None:
        super().__init__(ops, block_size=block_size, scale=scale)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block_mask: Tensor, **rest: Any) -> Tensor:
        return self.ops.block_sparse_attention(q, k, v, block_mask, **self.options | rest)


class VideoSparseAttention(_Op):
    @type_checked
    def __init__(self, sparsity: float | Tensor | None, tile: Sequence[int] = (4, 4, 4), *, ops: str = "fast") -> None:
        super().__init__(ops, sparsity=sparsity, tile=tuple(tile))

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None = None, *, grid: Sequence[int], **rest: Any
    ) -> Tensor:
        return self.ops.video_sparse_attention(q, k, v, gate, grid=grid, **self.options | rest)


class SlidingTileAttention(_Op):
    @type_checked
    def __init__(self, window: Window, tile: Sequence[int] = (4, 4, 4), *, ops: str = "fast") -> None:
        super().__init__(ops, window=window, tile=tuple(tile))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *, grid: Sequence[int], **rest: Any) -> Tensor:
        return self.ops.sliding_tile_attention(q, k, v, grid=grid, **self.options | rest)


class FrameCausalAttention(_Op):
    @type_checked
    def __init__(self, *, scale: float | None = None, ops: str = "fast") -> None:
        super().__init__(ops, scale=scale)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *, tokens_per_frame: int) -> Tensor:
        return self.ops.frame_causal_attention(q, k, v, tokens_per_frame=tokens_per_frame, **self.options)
