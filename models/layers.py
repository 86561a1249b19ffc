"""Small modules that hold parameters. Each one's `reset_parameters` sets its own, so it can follow `to_empty`."""

import torch
from torch import Tensor, nn


def upcast(x: Tensor) -> Tensor:
    """`x` in fp32, or in fp64 if it already is."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


class Linear(nn.Linear):
    """Normal weights and a zero bias."""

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
