"""The definition of right: each op in plain PyTorch, with gradients from autograd.

References compute in at least fp32, keep fp64, and ignore autocast.
"""

from twinops.reference.add_rms_norm import add_rms_norm
from twinops.reference.causal_conv1d import causal_conv1d, causal_conv1d_step
from twinops.reference.gated_delta_rule import gated_delta_rule
from twinops.reference.gated_rms_norm import gated_rms_norm
from twinops.reference.linear_cross_entropy import linear_cross_entropy
from twinops.reference.rms_norm import rms_norm
from twinops.reference.rotary import rotary, rotary_tables, video_rotary_tables

__all__ = [
    "add_rms_norm",
    "causal_conv1d",
    "causal_conv1d_step",
    "gated_delta_rule",
    "gated_rms_norm",
    "linear_cross_entropy",
    "rms_norm",
    "rotary",
    "rotary_tables",
    "video_rotary_tables",
]
