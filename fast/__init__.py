"""The fast twin of each op in `twinops.reference`: Triton on CUDA, torch.compile elsewhere.

`compiled.<op>` is the plain PyTorch algorithm under torch.compile on any device, and `uncompiled.<op>` is the same
without the compiler. `default.backend(device)` tells what the functions here run.
"""

from twinops.fast.backends import UNCOMPILED, compiled_backend, default_backend
from twinops.fast.forms import Form

default = Form(default_backend)
compiled = Form(compiled_backend)
uncompiled = Form(lambda device_type: UNCOMPILED)

add_rms_norm = default.add_rms_norm
causal_conv1d = default.causal_conv1d
causal_conv1d_step = default.causal_conv1d_step
gated_delta_rule = default.gated_delta_rule
gated_rms_norm = default.gated_rms_norm
linear_cross_entropy = default.linear_cross_entropy
rms_norm = default.rms_norm
rotary = default.rotary

__all__ = [
    "add_rms_norm",
    "causal_conv1d",
    "causal_conv1d_step",
    "compiled",
    "default",
    "gated_delta_rule",
    "gated_rms_norm",
    "linear_cross_entropy",
    "rms_norm",
    "rotary",
    "uncompiled",
]
