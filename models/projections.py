"""Several linear layers that read one input."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from twinops._compat import has_any_global_hook, has_hooks
from twinops.models.layers import Linear
from twinops.ops import Ops


def project(ops: Ops, x: Tensor, *layers: nn.Module) -> list[Tensor]:
    """Each layer's result. From two to six plain layers share their passes over x and its gradient."""
    weights = _plain_weights(layers)
    if not 2 <= len(weights) <= 6:
        return [layer(x) for layer in layers]
    return list(ops.shared_projections(x.to(compute_dtype(x)), *weights))


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a linear layer would take x."""
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def _plain_weights(layers: Sequence[nn.Module]) -> list[Tensor]:
    """None at all if a layer needs its own call: it has an adapter, a hook, or a quantised or shared weight."""
    weights: list[Tensor] = []
    for layer in layers:
        if type(layer) is not Linear or layer.bias is not None or "forward" in layer.__dict__:
            return []
        is_shared = any(layer.weight is other for other in weights)
        if has_hooks(layer) or has_any_global_hook() or is_shared or type(layer.weight) not in (nn.Parameter, Tensor):
            return []
        weights.append(layer.weight)
    return weights
