"""The fast twin of each op in `twinops.reference`: Triton on NVIDIA's GPUs, torch.compile elsewhere.

`compiled.<op>` is the PyTorch backend under torch.compile on any device, and `uncompiled.<op>` is the same
without the compiler. `block_causal_attention`, `causal_attention`, `dense_attention` and `shared_projections` run
PyTorch's own kernels in all three, but for one kernel of the last on Hopper. `default.backend_of(op, device)` tells
what a function here runs.
"""

from twinops.fast.backends import UNCOMPILED, compiled_backend, default_backend
from twinops.fast.block_causal import BLOCK_CAUSAL_ATTENTION
from twinops.fast.causal_attention import CAUSAL_ATTENTION
from twinops.fast.conv import CAUSAL_CONV1D, CAUSAL_CONV1D_STEP
from twinops.fast.cross_entropy import LINEAR_CROSS_ENTROPY
from twinops.fast.decoding import DECODE_ATTENTION, DECODE_DELTA_RULE, DECODE_LINEAR
from twinops.fast.delta_rule import GATED_DELTA_RULE
from twinops.fast.dense_attention import DENSE_ATTENTION
from twinops.fast.frame_causal import FRAME_CAUSAL_ATTENTION
from twinops.fast.gelu_mlp import GELU_MLP
from twinops.fast.kda import KIMI_DELTA_ATTENTION
from twinops.fast.layer_norm import MODULATED_LAYER_NORM
from twinops.fast.mlp import SWIGLU_MLP
from twinops.fast.norm import ADD_RMS_NORM, GATED_RMS_NORM, RMS_NORM
from twinops.fast.norm_rotary import RMS_NORM_ROTARY
from twinops.fast.op import FastOps
from twinops.fast.projections import SHARED_PROJECTIONS
from twinops.fast.rotary import ROTARY
from twinops.fast.sparse_attention import (
    BLOCK_SPARSE_ATTENTION,
    SELECT_TILES,
    SLIDING_TILE_ATTENTION,
    VIDEO_SPARSE_ATTENTION,
)

default = FastOps(default_backend, prefer_gluon=True)
compiled = FastOps(compiled_backend)
uncompiled = FastOps(lambda device: UNCOMPILED)

# In the order of the fields of `Ops`, so a new op goes last.
rms_norm = default.add(RMS_NORM)
add_rms_norm = default.add(ADD_RMS_NORM)
gated_rms_norm = default.add(GATED_RMS_NORM)
rotary = default.add(ROTARY)
causal_conv1d = default.add(CAUSAL_CONV1D)
causal_conv1d_step = default.add(CAUSAL_CONV1D_STEP)
linear_cross_entropy = default.add(LINEAR_CROSS_ENTROPY)
gated_delta_rule = default.add(GATED_DELTA_RULE)
block_sparse_attention = default.add(BLOCK_SPARSE_ATTENTION)
select_tiles = default.add(SELECT_TILES)
video_sparse_attention = default.add(VIDEO_SPARSE_ATTENTION)
sliding_tile_attention = default.add(SLIDING_TILE_ATTENTION)
frame_causal_attention = default.add(FRAME_CAUSAL_ATTENTION)
dense_attention = default.add(DENSE_ATTENTION)
shared_projections = default.add(SHARED_PROJECTIONS)
kimi_delta_attention = default.add(KIMI_DELTA_ATTENTION)
causal_attention = default.add(CAUSAL_ATTENTION)
decode_linear = default.add(DECODE_LINEAR)
decode_delta_rule = default.add(DECODE_DELTA_RULE)
decode_attention = default.add(DECODE_ATTENTION)
block_causal_attention = default.add(BLOCK_CAUSAL_ATTENTION)
swiglu_mlp = default.add(SWIGLU_MLP)
modulated_layer_norm = default.add(MODULATED_LAYER_NORM)
rms_norm_rotary = default.add(RMS_NORM_ROTARY)
gelu_mlp = default.add(GELU_MLP)

__all__ = [
    "add_rms_norm",
    "block_causal_attention",
    "block_sparse_attention",
    "causal_attention",
    "causal_conv1d",
    "causal_conv1d_step",
    "compiled",
    "decode_attention",
    "decode_delta_rule",
    "decode_linear",
    "default",
    "dense_attention",
    "frame_causal_attention",
    "gated_delta_rule",
    "gated_rms_norm",
    "gelu_mlp",
    "kimi_delta_attention",
    "linear_cross_entropy",
    "modulated_layer_norm",
    "rms_norm",
    "rms_norm_rotary",
    "rotary",
    "select_tiles",
    "shared_projections",
    "sliding_tile_attention",
    "swiglu_mlp",
    "uncompiled",
    "video_sparse_attention",
]
