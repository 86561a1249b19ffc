"""Run the large matmuls of a model's blocks in FP8, on torchao's recipe with one dynamic scale for each tensor."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from twinops._compat import replace_parameters
from twinops.errors import UsageError
from twinops.extras import import_extra
from twinops.models.layers import compute_dtype, is_unwrapped
from twinops.ops import fp8_layers

# With no more rows, inputs or outputs than this, the casts take longer than the matmul.
_NARROW = 64
_ALIGNMENT = 16  # of the sizes that FP8 tensor cores take

Parameters = Sequence[Tensor | None]  # each layer's weight, and then its bias


class Check(Protocol):
    on_kernels: bool  # whether `fp8_layers` runs, in place of torchao's layer

    def __call__(self, layers: Callable[..., Sequence[Tensor]], x: Tensor, parameters: Parameters, gelu: bool) -> None:
        """Is shown each uncompiled call before it runs: a function like `fp8_layers`, and its arguments."""


class FP8Linear(nn.Linear):
    """What `use_fp8` turns a linear layer into. In fp64 it is the plain layer, and so a compiled block's truth."""

    _check: Check
    _torchao_forward: Callable[[nn.Module, Tensor], Tensor]

    def forward(self, x: Tensor) -> Tensor:
        return self.fused(x, (self.weight, self.bias))[0] if self._takes(x) else linear(x, self.weight, self.bias)

    def fused(self, x: Tensor, parameters: Parameters, *, gelu: bool = False) -> list[Tensor]:
        """Return `fp8_layers` of x [..., inputs]. Parameters other than its own are only for where `can_fuse`."""
        rows, on_kernels = x.reshape(-1, self.in_features).to(compute_dtype(x)), self._check.on_kernels
        if not torch.compiler.is_compiling():
            self._check(fp8_layers if on_kernels else self._on_torchao, rows, parameters, gelu)
        ys = fp8_layers(rows, parameters, gelu) if on_kernels else [self._in_fp8(rows)]
        return [y.unflatten(0, x.shape[:-1]) for y in ys]

    def _takes(self, x: Tensor) -> bool:
        return x.dtype != torch.float64 and x.numel() > _NARROW * self.in_features

    def _in_fp8(self, x: Tensor) -> Tensor:
        missing = -len(x) % _ALIGNMENT if torch.is_grad_enabled() else 0  # the weight's gradient sums over the rows
        if not missing:
            return self._torchao_forward(self, x)
        return self._torchao_forward(self, pad(x, (0, 0, 0, missing)))[: len(x)]

    def _on_torchao(self, x: Tensor, parameters: Parameters, gelu: bool) -> list[Tensor]:
        replace_parameters(twin := copy.copy(self), dict(zip(("weight", "bias"), parameters, strict=True)))
        return [twin._in_fp8(x)]


def can_fuse(x: Tensor, *layers: Any) -> bool:
    """Return whether the layers, of which the first reads `x`, can run as one call of the FP8 kernels."""
    are_plain = all(type(layer) is FP8Linear and is_unwrapped(layer) for layer in layers)
    return are_plain and layers[0]._check.on_kernels and layers[0]._takes(x)


def apply_each(x: Tensor, *layers: Any) -> list[Tensor]:
    """Apply each layer to `x`. The FP8 kernels cast it once for all."""
    if not can_fuse(x, *layers):
        return [layer(x) for layer in layers]
    return layers[0].fused(x, [one for layer in layers for one in (layer.weight, layer.bias)])


def require_fp8(device: torch.device) -> None:
    """Raise unless `device` has FP8 matmuls and torchao is installed."""
    if device.type == "cuda" and (found := torch.cuda.get_device_capability(device)) < (8, 9):
        raise UsageError(f"--precision fp8 needs a GPU from sm_89 on, and this one is sm_{found[0]}{found[1]}")
    import_extra("torchao.float8", "--precision fp8", "fp8")


def use_fp8(blocks: Iterable[nn.Module], check: Check) -> int:
    """Convert the blocks' large linear layers, and return how many those are.

    They change class in place. torchao would replace them, and FSDP would go on filling the old ones.
    """
    layers = {layer for block in blocks for name, layer in block.named_modules() if _suits(name, layer)}
    if not layers:
        raise UsageError(
            f"--precision fp8 found no layer to convert: it takes a block's linear layers whose sizes are above "
            f"{_NARROW} and multiples of {_ALIGNMENT}"
        )
    float8 = import_extra("torchao.float8", "--precision fp8", "fp8")
    example = float8.convert_to_float8_training(nn.Linear(_ALIGNMENT, _ALIGNMENT, device="meta"))
    for layer in layers:
        layer.__class__ = FP8Linear
        vars(layer).update(vars(example) | vars(layer), _check=check, _torchao_forward=type(example).forward)
    return len(layers)


def _suits(name: str, layer: nn.Module) -> bool:
    if not isinstance(layer, nn.Linear) or type(layer).forward is not nn.Linear.forward or "lora_" in name:
        return False
    return all(size > _NARROW and size % _ALIGNMENT == 0 for size in (layer.in_features, layer.out_features))
