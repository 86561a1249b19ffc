"""Layers that models share. Each one's `reset_parameters` sets only its own, so that it can follow `to_empty`."""

from collections.abc import Sequence
from typing import Any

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


class DecodeLinear(nn.Module):
    """A linear layer of a decoding step. It casts its weight once, and runs on `decode_linear`."""

    def __init__(self, weight: Tensor, bias: Tensor | None, ops: Ops, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias = weight.detach(), None if bias is None else bias.detach()
        self.ops, self.dtype = ops, dtype
        self._merged: dict[tuple[nn.Module, ...], tuple[Tensor, Tensor | None]] = {}

    def forward(self, x: Tensor, *others: Any, swiglu: bool = False) -> Tensor:
        """Return the outputs of this layer and of `others` side by side, from one matmul."""
        if others not in self._merged:
            layers, bias = (self, *others), None
            if any(one.bias is not None for one in layers):
                bias = torch.cat([x.new_zeros(len(one.weight)) if one.bias is None else one.bias for one in layers])
            weights = [one.weight.to(self.dtype) for one in layers]
            self._merged[others] = torch.cat(weights) if others else weights[0], bias
        return self.ops.decode_linear(x.to(self.dtype), *self._merged[others], swiglu=swiglu)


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
    if merged := [layer for layer in layers if isinstance(layer, DecodeLinear)]:
        results = iter(merged[0](x, *merged[1:]).split([len(layer.weight) for layer in merged], -1))
        return [next(results) if isinstance(layer, DecodeLinear) else layer(x) for layer in layers]
    weights = plain_weights(layers)
    if not 2 <= len(weights) <= 6:
        return [layer(x) for layer in layers]
    return list(ops.shared_projections(x.to(compute_dtype(x)), *weights))


def compute_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype in which a linear layer would read `x`, under any autocast."""
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def plain_weights(layers: Sequence[nn.Module]) -> list[Tensor]:
    """Return the layers' weights, or none if any layer has an adapter, a hook, or a quantised or shared weight."""
    weights: list[Tensor] = []
    for layer in layers:
        if type(layer) is not Linear or not is_plain_matmul(layer) or any(layer.weight is other for other in weights):
            return []
        weights.append(layer.weight)
    return weights


def is_plain_matmul(layer: nn.Module) -> bool:
    """Return whether calling `layer` does no more than multiply by its weight, so that an op may do that instead."""
    return is_plain_linear(layer) and layer.bias is None


def is_plain_linear(layer: nn.Module) -> bool:
    """Return whether `layer` is a linear layer with no adapter, hook or quantised weight. It may have a bias."""
    return type(layer) in (Linear, nn.Linear) and is_unwrapped(layer) and type(layer.weight) in (nn.Parameter, Tensor)


def is_unwrapped(module: nn.Module) -> bool:
    """Return whether calling `module` runs its class's `forward` and nothing else."""
    return not ("forward" in module.__dict__ or has_hooks(module) or has_any_global_hook())
