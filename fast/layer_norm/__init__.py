"""A diffusion transformer's layer norm: after a gated residual add, and modulated for each sample."""

from torch import Tensor

from twinops import reference
from twinops.fast.backends import SizeLimit
from twinops.fast.layer_norm import library
from twinops.fast.layer_norm.configs import MAX_WIDTH
from twinops.fast.op import FastOps, Op
from twinops.reference._arguments import check_modulated_norm


def modulated_layer_norm(
    ops: FastOps,
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    update: Tensor | None = None,
    gate: Tensor | None = None,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor | None]:
    """Return (layer_norm(total) * scale + shift, total = x + gate * update), for x [B, T, D] and vectors [B, D]."""
    check_modulated_norm(x, scale, shift, update, gate, eps)
    limit = SizeLimit("a width", x.shape[-1], MAX_WIDTH)
    backend = ops.dispatch("modulated_layer_norm", x, scale, shift, update, gate, limit=limit)
    y, total = library.layer_norm(x, scale, shift, update, gate, eps, backend)
    return y, None if update is None else total


MODULATED_LAYER_NORM = Op(reference.modulated_layer_norm, modulated_layer_norm, "layer_norm")
