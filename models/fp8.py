"""Run the large matmuls of a model's blocks in FP8, on torchao's recipe with one dynamic scale for each tensor."""

import copy
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from twinops._compat import replace_parameters
from twinops.errors import UsageError
from twinops.extras import import_extra
from twinops.models.layers import compute_dtype

# With no more rows, inputs or outputs than this, the casts take longer than the matmul.
_NARROW = 64
_ALIGNMENT = 16  # of the sizes that FP8 tensor cores take

Matmul = Callable[[Tensor, Tensor], Tensor]  # x @ weight.T, for x [rows, inputs]
Admit = Callable[[Matmul, Tensor, Tensor], None]  # is shown each uncompiled matmul and its operands, before it runs


class FP8Linear(nn.Linear):
    """What `use_fp8` turns a linear layer into. In fp64 it is the plain layer, and so a compiled block's truth."""

    _admit: Admit
    _torchao_forward: Callable[[nn.Module, Tensor], Tensor]

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype == torch.float64 or x.numel() <= _NARROW * self.in_features:
            return linear(x, self.weight, self.bias)
        rows = x.reshape(-1, self.in_features).to(compute_dtype(x))
        if not torch.compiler.is_compiling():
            self._admit(self._matmul_with, rows, self.weight)
        return self._in_fp8(rows).unflatten(0, x.shape[:-1])

    def _in_fp8(self, x: Tensor) -> Tensor:
        missing = -len(x) % _ALIGNMENT if torch.is_grad_enabled() else 0  # the weight's gradient sums over the rows
        if not missing:
            return self._torchao_forward(self, x)
        return self._torchao_forward(self, pad(x, (0, 0, 0, missing)))[: len(x)]

    def _matmul_with(self, x: Tensor, weight: Tensor) -> Tensor:
        replace_parameters(twin := copy.copy(self), {"weight": weight, "bias": None})
        return twin._in_fp8(x)


def require_fp8(device: torch.device) -> None:
    """Raise unless `device` has FP8 matmuls and torchao is installed."""
    if device.type == "cuda" and (found := torch.cuda.get_device_capability(device)) < (8, 9):
        raise UsageError(f"--precision fp8 needs a GPU from sm_89 on, and this one is sm_{found[0]}{found[1]}")
    import_extra("torchao.float8", "--precision fp8", "fp8")


def use_fp8(blocks: Iterable[nn.Module], admit: Admit) -> int:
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
        vars(layer).update(vars(example) | vars(layer), _admit=admit, _torchao_forward=type(example).forward)
    return len(layers)


def _suits(name: str, layer: nn.Module) -> bool:
    if not isinstance(layer, nn.Linear) or type(layer).forward is not nn.Linear.forward or "lora_" in name:
        return False
    return all(size > _NARROW and size % _ALIGNMENT == 0 for size in (layer.in_features, layer.out_features))
