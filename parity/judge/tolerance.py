"""The one tolerance rule: a result may be a small multiple further from the truth than honest rounding puts it."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

TENSOR_MULTIPLE = 4.0
BLOCK_MULTIPLE = 6.0
# A model's activations have a hundred thousand blocks, with longer tails than noise has.
LIVE_BLOCK_MULTIPLE = 18.0
BLOCK = 256
# Where one rounding error decides a whole block, a single draw of noise can be many times too small.
DRAWS_IN_DOUBT = 16
# If the allowance is more than this share of the truth, a wrong answer would fit in it too.
SWAMPED = 0.25
# A GPU's exp and rsqrt, and fp32 products on tensor cores, are good to about 20 bits.
_FINEST_ROUNDOFF = 2.0**-20

Status = Literal["pass", "inconclusive", "fail", "skipped"]


def roundoff(dtype: torch.dtype) -> float:
    return max(torch.finfo(dtype).eps / 2, _FINEST_ROUNDOFF)


@dataclass(frozen=True)
class Score:
    """Errors and allowances are L2 norms over the norm of the truth. `block_at` is the worst block's worst element."""

    tensor: str
    shape: tuple[int, ...]
    status: Status
    error: float
    allowed: float
    block_error: float
    block_allowed: float
    block_at: tuple[int, ...]

    @property
    def used(self) -> float:
        """The share of its allowance that the tensor or its worst block takes. Above 1 is a failure."""
        return max(_share(self.error, self.allowed), _share(self.block_error, self.block_allowed))

    @property
    def share(self) -> str:
        return f"{self.used:.0%}" if self.used < 10 else f"{self.used:,.0f}x" if self.used < 1e6 else f"{self.used:.0e}"

    def explain(self) -> str:
        where = f"{self.tensor} {list(self.shape)}"
        if not math.isfinite(self.error):
            return f"{where} is not finite, or not zero where it must be, at {list(self.block_at)}"
        if self.error > self.allowed:
            return f"{where} has a relative error of {self.error:.2e}, where rounding allows {self.allowed:.2e}"
        return (
            f"{where} has a relative error of {self.block_error:.2e} in the block around {list(self.block_at)}, "
            f"where rounding allows {self.block_allowed:.2e}"
        )


def _share(part: float, whole: float) -> float:
    if part == 0:
        return 0.0
    return part / whole if whole > 0 and math.isfinite(part) else math.inf


def block_energy(x: Tensor) -> Tensor:
    """The sum of squares in each run of BLOCK elements."""
    flat = x.double().flatten()
    return pad(flat, (0, -flat.numel() % BLOCK)).view(-1, BLOCK).square().sum(1)


def score(name: str, result: Tensor, truth: Tensor, cost: Tensor, unit: float, live: bool = False) -> Score:
    """`cost` is the block energy of honest rounding's error, and `unit` the roundoff of the call's coarsest dtype."""
    shape = tuple(truth.shape)
    if truth.numel() == 0:
        return Score(name, shape, "pass", 0.0, 0.0, 0.0, 0.0, ())
    difference = (result.double() - truth).flatten().nan_to_num(math.inf, math.inf, math.inf)
    error, size = block_energy(difference), block_energy(truth)
    # A few elements can round well by luck, so no cost is less than a quarter of a roundoff.
    cost = torch.maximum(cost, size * (unit / 4) ** 2)
    # Nor is a block's less than the tensor's mean: where large terms cancel, their errors do not.
    block_cost = cost.clamp(min=cost.mean())
    worst = int(torch.where(error > 0, error / block_cost, 0).argmax())
    element = worst * BLOCK + int(difference[worst * BLOCK : (worst + 1) * BLOCK].abs().argmax())
    energies = (error.sum(), cost.sum(), size.sum(), error[worst], block_cost[worst], size[worst].clamp(size.mean()))
    wrong, honest, whole, block_wrong, block_honest, block_whole = torch.stack(energies).sqrt().tolist()

    status: Status = "pass"
    block_multiple = LIVE_BLOCK_MULTIPLE if live else BLOCK_MULTIPLE
    if wrong > TENSOR_MULTIPLE * honest or block_wrong > block_multiple * block_honest:
        status = "fail"
    elif not TENSOR_MULTIPLE * honest <= SWAMPED * whole:
        status = "inconclusive"
    at = tuple(element // math.prod(shape[axis + 1 :]) % length for axis, length in enumerate(shape))
    return Score(
        name, shape, status, _share(wrong, whole), _share(TENSOR_MULTIPLE * honest, whole),
        _share(block_wrong, block_whole), _share(block_multiple * block_honest, block_whole), at,
    )  # fmt: skip
