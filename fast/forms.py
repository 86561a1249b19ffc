"""The fast ops' entry points. Each has the signature and the meaning of its namesake in `twinops.reference`."""

import torch
from torch import Tensor

from twinops.fast.attention_forms import AttentionForm
from twinops.fast.common.configs import CONSERVATIVE
from twinops.fast.conv.library import conv, locate_tokens
from twinops.fast.cross_entropy.library import cross_entropy
from twinops.fast.delta_rule.library import delta_rule
from twinops.fast.norm.library import norm
from twinops.fast.projections.torch import shared_projections
from twinops.fast.rotary.library import rotary
from twinops.reference._arguments import (
    check_conv,
    check_cross_entropy,
    check_delta_rule,
    check_norm,
    check_projections,
    check_rotary,
)
from twinops.reference.causal_conv1d import continue_convolution

TORCH = "torch"
# These run PyTorch's own kernels, in every form and on every device.
TORCH_OPS = ("dense_attention", "shared_projections")

_WIDEST_ROW = max(CONSERVATIVE.norm)
_WIDEST_KEY = max(CONSERVATIVE.scan_bf16)


class Form(AttentionForm):
    """All ops, on the backend that `choose` names for a type of device."""

    def backend_of(self, op: str, device: torch.device) -> str:
        """What runs `op` on `device`: triton, compiled, uncompiled or torch."""
        return TORCH if op in TORCH_OPS else self.backend(device)

    def rms_norm(
        self,
        x: Tensor,
        weight: Tensor | None = None,
        eps: float = 1e-6,
        *,
        weight_offset: float = 0.0,
        round_before_weight: bool = False,
    ) -> Tensor:
        """x / sqrt(mean(x^2) + eps) * (weight_offset + weight), for x [..., D] and weight [D]."""
        check_norm(x, weight, eps)
        return self._norm("rms_norm", x, None, None, weight, eps, weight_offset, round_before_weight)[0].view(x.shape)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
    ) -> tuple[Tensor, Tensor]:
        """(rms_norm(x + residual), x + residual), for x and residual [..., D]."""
        check_norm(x, weight, eps, residual=residual)
        normed, total = self._norm("add_rms_norm", x, residual, None, weight, eps)
        return normed.view(x.shape), total.view(x.shape)

    def gated_rms_norm(self, x: Tensor, gate: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
        """rms_norm(x) * weight * silu(gate), for x and gate [..., D]."""
        check_norm(x, weight, eps, gate=gate)
        return self._norm("gated_rms_norm", x, None, gate, weight, eps)[0].view(x.shape)

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
        """Rotate the first R channels of x [B, T, H, D] by tables [T, R/2] or [B, T, R/2]."""
        check_rotary(x, cos, sin)
        return rotary(x, cos, sin, interleaved, 1.0, self._admit("rotary", x, cos, sin))

    def causal_conv1d(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        activation: str | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> Tensor:
        """Depthwise causal convolution of x [B, T, C] with weight [C, W]."""
        check_conv(x, weight, bias, activation, cu_seqlens)
        backend = self._admit("causal_conv1d", x, weight, bias)
        positions = None if cu_seqlens is None else locate_tokens(cu_seqlens, x.shape[1], backend)
        return conv(x, weight, bias, positions, activation is not None, backend)

    def causal_conv1d_step(
        self, x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None
    ) -> tuple[Tensor, Tensor]:
        """(y, new state), for x [B, C] or [B, T, C] and the latest inputs in state [B, C, S]."""
        return continue_convolution(self.causal_conv1d, x, state, weight, bias, activation)

    def linear_cross_entropy(self, x: Tensor, weight: Tensor, labels: Tensor, *, ignore_index: int = -100) -> Tensor:
        """The summed cross-entropy of x [..., D] @ weight [vocabulary, D].T, without holding all logits."""
        check_cross_entropy(x, weight, labels)
        backend = self._admit("linear_cross_entropy", x, weight)
        want_dx, want_dweight = (torch.is_grad_enabled() and tensor.requires_grad for tensor in (x, weight))
        return cross_entropy(_rows(x), weight, labels.reshape(-1), ignore_index, want_dx, want_dweight, backend)[0]

    def gated_delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        *,
        scale: float | None = None,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """(o, final state or None), for q, k [B, T, H, K], v [B, T, HV, V], and g, beta [B, T, HV]."""
        check_delta_rule(q, k, v, g, beta, initial_state, cu_seqlens)
        keys = q.shape[-1]
        backend = self._admit("gated_delta_rule", q, g, beta, initial_state, size=("a key size", keys, _WIDEST_KEY))
        o, final, *_ = delta_rule(
            q, k, v, g, beta, initial_state, cu_seqlens, keys**-0.5 if scale is None else scale,
            use_qk_l2norm_in_kernel, output_final_state, backend,
        )  # fmt: skip
        return o, final if output_final_state else None

    def shared_projections(
        self,
        x: Tensor,
        weight0: Tensor,
        weight1: Tensor,
        weight2: Tensor | None = None,
        weight3: Tensor | None = None,
        weight4: Tensor | None = None,
        weight5: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """x @ weight.T for each weight given, in the dtype of x, for x [..., D] and weights [any, D]."""
        return shared_projections(x, check_projections(x, weight0, weight1, weight2, weight3, weight4, weight5))

    def _norm(
        self,
        op: str,
        x: Tensor,
        residual: Tensor | None,
        gate: Tensor | None,
        weight: Tensor | None,
        eps: float,
        offset: float = 0.0,
        round_first: bool = False,
    ) -> list[Tensor]:
        backend = self._admit(op, x, residual, gate, weight, size=("a width", x.shape[-1], _WIDEST_ROW))
        residual, gate = (None if other is None else _rows(other) for other in (residual, gate))
        return norm(_rows(x), residual, gate, weight, eps, offset, round_first, backend)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])
