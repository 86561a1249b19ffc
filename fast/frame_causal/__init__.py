"""A video VAE's frame-causal attention."""

from torch import Tensor

from twinops import reference
from twinops.fast.common.library import with_positive_scale
from twinops.fast.frame_causal import library
from twinops.fast.op import FastOps, Op
from twinops.reference._attention_arguments import check_frame_causal


def frame_causal_attention(
    ops: FastOps, q: Tensor, k: Tensor, v: Tensor, *, tokens_per_frame: int, scale: float | None = None
) -> Tensor:
    """Attend to a token's own and earlier frames, for q, k, v [B, T, H, D], with no dense mask."""
    check_frame_causal(q, k, v, tokens_per_frame)
    q, scale = with_positive_scale(q, scale)
    o, *_ = library.frame_causal(q, k, v, tokens_per_frame, scale, ops.dispatch("frame_causal_attention", q))
    return o


FRAME_CAUSAL_ATTENTION = Op(reference.frame_causal_attention, frame_causal_attention, "frame_causal")
