"""The definition of each op, in eager PyTorch, with gradients from autograd.

References ignore autocast and keep fp64. They compute in at least fp32, except that `shared_projections` and
`swiglu_mlp` leave the accumulation to PyTorch's matmul.
"""

from twinops.reference.add_rms_norm import add_rms_norm
from twinops.reference.block_causal_attention import block_causal_attention
from twinops.reference.block_sparse_attention import block_sparse_attention
from twinops.reference.causal_attention import causal_attention
from twinops.reference.causal_conv1d import causal_conv1d, causal_conv1d_step
from twinops.reference.decoding import decode_attention, decode_delta_rule, decode_linear
from twinops.reference.dense_attention import dense_attention
from twinops.reference.frame_causal_attention import frame_causal_attention, frame_causal_mask
from twinops.reference.gated_delta_rule import gated_delta_rule
from twinops.reference.gated_rms_norm import gated_rms_norm
from twinops.reference.gelu_mlp import gelu_mlp
from twinops.reference.kimi_delta_attention import kimi_delta_attention
from twinops.reference.linear_cross_entropy import linear_cross_entropy
from twinops.reference.modulated_layer_norm import modulated_layer_norm
from twinops.reference.rms_norm import rms_norm
from twinops.reference.rms_norm_rotary import rms_norm_rotary
from twinops.reference.rotary import rotary, rotary_tables, video_rotary_tables
from twinops.reference.shared_projections import shared_projections
from twinops.reference.sliding_tile_attention import sliding_tile_attention
from twinops.reference.swiglu_mlp import swiglu_mlp
from twinops.reference.video_sparse_attention import select_tiles, video_sparse_attention

__all__ = [
    "add_rms_norm",
    "block_causal_attention",
    "block_sparse_attention",
    "causal_attention",
    "causal_conv1d",
    "causal_conv1d_step",
    "decode_attention",
    "decode_delta_rule",
    "decode_linear",
    "dense_attention",
    "frame_causal_attention",
    "frame_causal_mask",
    "gated_delta_rule",
    "gated_rms_norm",
    "gelu_mlp",
    "kimi_delta_attention",
    "linear_cross_entropy",
    "modulated_layer_norm",
    "rms_norm",
    "rms_norm_rotary",
    "rotary",
    "rotary_tables",
    "select_tiles",
    "shared_projections",
    "sliding_tile_attention",
    "swiglu_mlp",
    "video_rotary_tables",
    "video_sparse_attention",
]
