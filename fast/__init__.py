"""The fast twin of each op in `twinops.reference`: Triton on CUDA, torch.compile elsewhere.

`compiled.<op>` is the plain PyTorch algorithm under torch.compile on any device, and `uncompiled.<op>` is the same
without the compiler. `dense_attention` and `shared_projections` run PyTorch's own kernels in all three.
`default.backend_of(op, device)` tells what a function here runs.
"""

from twinops.fast.backends import UNCOMPILED, compiled_backend, default_backend
from twinops.fast.forms import Form

default = Form(default_backend)
compiled = Form(compiled_backend)
uncompiled = Form(lambda device_type: UNCOMPILED)

add_rms_norm = default.add_rms_norm
block_sparse_attention = default.block_sparse_attention
causal_conv1d = default.causal_conv1d
causal_conv1d_step = default.causal_conv1d_step
dense_attention = default.dense_attention
frame_causal_attention = default.frame_causal_attention
gated_delta_rule = default.gated_delta_rule
gated_rms_norm = default.gated_rms_norm
linear_cross_entropy = default.linear_cross_entropy
rms_norm = default.rms_norm
rotary = default.rotary
select_tiles = default.select_tiles
shared_projections = default.shared_projections
sliding_tile_attention = default.sliding_tile_attention
video_sparse_attention = default.video_sparse_attention

__all__ = [
    "add_rms_norm",
    "block_sparse_attention",
    "causal_conv1d",
    "causal_conv1d_step",
    "compiled",
    "default",
    "dense_attention",
    "frame_causal_attention",
    "gated_delta_rule",
    "gated_rms_norm",
    "linear_cross_entropy",
    "rms_norm",
    "rotary",
    "select_tiles",
    "shared_projections",
    "sliding_tile_attention",
    "uncompiled",
    "video_sparse_attention",
]
