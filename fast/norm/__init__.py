"""RMSNorm: alone, after a residual add, or before a gate."""

from typing import Any

from torch import Tensor

from twinops import reference
from twinops.fast.backends import SizeLimit
from twinops.fast.norm import library
from twinops.fast.norm.configs import MAX_WIDTH
from twinops.fast.op import FastOps, Keep, Op, library_op
from twinops.reference._arguments import check_gate_activation, check_norm


def rms_norm(
    ops: FastOps,
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
) -> Tensor:
    """Return x / sqrt(mean(x^2) + eps) * (weight_offset + weight), for x [..., D] and weight [D]."""
    check_norm(x, weight, eps)
    y, _ = _norm(ops, "rms_norm", x, weight, eps, offset=weight_offset, round_first=round_before_weight)
    return _like(y, x)


def add_rms_norm(
    ops: FastOps, x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """Return (rms_norm(x + residual), x + residual), for x and residual [..., D]."""
    check_norm(x, weight, eps, residual=residual)
    normed, total = _norm(ops, "add_rms_norm", x, weight, eps, residual=residual)
    return _like(normed, x), _like(total, x)


def gated_rms_norm(
    ops: FastOps, x: Tensor, gate: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, activation: str = "silu"
) -> Tensor:
    """Return rms_norm(x) * weight * activation(gate), for x and gate [..., D]."""
    check_norm(x, weight, eps, gate=gate)
    check_gate_activation(activation)
    y, _ = _norm(ops, "gated_rms_norm", x, weight, eps, gate=gate, sigmoid_gate=activation == "sigmoid")
    return _like(y, x)


def _norm(
    ops: FastOps,
    op: str,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    *,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
    offset: float = 0.0,
    round_first: bool = False,
    sigmoid_gate: bool = False,
) -> list[Tensor]:
    backend = ops.dispatch(op, x, residual, gate, weight, limit=SizeLimit("a width", x.shape[-1], MAX_WIDTH))
    residual, gate = (None if other is None else _rows(other) for other in (residual, gate))
    return library.norm(_rows(x), residual, gate, weight, eps, offset, round_first, sigmoid_gate, backend)


def _rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])


def _like(rows: Tensor, x: Tensor) -> Tensor:
    return rows if x.ndim == 2 else rows.view(*x.shape)


def _adds_a_residual(op: Any, args: tuple[Any, ...]) -> bool:
    return op is library_op("norm") and args[1] is not None  # (x, residual, ...)


RMS_NORM = Op(reference.rms_norm, rms_norm, "norms")
ADD_RMS_NORM = Op(reference.add_rms_norm, add_rms_norm, "norms", keep=Keep("residual", _adds_a_residual))
GATED_RMS_NORM = Op(reference.gated_rms_norm, gated_rms_norm, "norms")
