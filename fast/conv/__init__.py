"""The short causal convolution, over a sequence or from a decoding state."""

from torch import Tensor

from twinops import reference
from twinops.fast.conv import library
from twinops.fast.op import FastOps, Op
from twinops.reference._arguments import check_conv
from twinops.reference.causal_conv1d import continue_convolution


def causal_conv1d(
    ops: FastOps,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Convolve x [B, T, C] causally and depthwise with weight [C, W]."""
    check_conv(x, weight, bias, activation, cu_seqlens)
    backend = ops.dispatch("causal_conv1d", x, weight, bias)
    positions = None if cu_seqlens is None else library.locate_tokens(cu_seqlens, x.shape[1], backend)
    return library.conv(x, weight, bias, positions, silu=activation is not None, backend=backend)


def causal_conv1d_step(
    ops: FastOps, x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None
) -> tuple[Tensor, Tensor]:
    """Decode: return (y, new state), for x [B, C] or [B, T, C] and the latest inputs in state [B, C, S]."""
    return continue_convolution(ops.causal_conv1d, x, state, weight, bias, activation)


CAUSAL_CONV1D = Op(reference.causal_conv1d, causal_conv1d, "conv")
CAUSAL_CONV1D_STEP = Op(reference.causal_conv1d_step, causal_conv1d_step, "conv")
