"""Layers that models share. Each one's `reset_parameters` sets only its own, so that it can follow `to_empty`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from twinops._compat import has_any_global_hook, has_hooks
from twinops.ops import Ops


def upcast(x: Tensor) -> Tensor:
    """Return `x` in fp32, or in fp64 if it already is."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


class Linear(nn.Linear):
    """A linear layer that starts with normal weights and a zero bias."""

    def __init__(self, inputs: int, outputs: int, std: float, *, bias: bool = False) -> None:
        self.std = std
        super().__init__(inputs, outputs, bias=bias)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.std)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class Embedding(nn.Embedding):
    def __init__(self, rows: int, width: int, std: float, *, padding_idx: int | None = None) -> None:
        self.std = std
        super().__init__(rows, width, padding_idx)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.std)


class NormWeight(nn.Module):
    """The weight of an RMSNorm. The owner chooses the op: plain, with a residual, or gated."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)


def project(ops: Ops, x: Tensor, *layers: nn.Module) -> list[Tensor]:
    """Apply each layer to `x`. From two to six plain layers run as one `shared_projections` op."""
    weights = _plain_weights(layers)
    if not 2 <= len(weights) <= 6:
        return [layer(x) for layer in layers]
    return list(ops.shared_projections(x.to(compute_dtype(x)), *weights))


def compute_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype in which a linear layer would read `x`, under any autocast."""
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def _plain_weights(layers: Sequence[nn.Module]) -> list[Tensor]:
    """Return the layers' weights, or none if any layer has an adapter, a hook, or a quantised or shared weight."""
    weights: list[Tensor] = []
    for layer in layers:
        if type(layer) is not Linear or not is_plain_matmul(layer) or any(layer.weight is other for other in weights):
            return []
        weights.append(layer.weight)
    return weights


def is_plain_matmul(layer: nn.Module) -> bool:
    """Return whether calling `layer` does no more than multiply by its weight, so that an op may do that instead."""
    if type(layer) not in (Linear, nn.Linear) or layer.bias is not None or "forward" in layer.__dict__:
        return False
    return not (has_hooks(layer) or has_any_global_hook()) and type(layer.weight) in (nn.Parameter, Tensor)
