"""The tolerance rule: a result's error against fp64 may be a small multiple of what rounding alone causes."""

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
# Where one rounding error dominates a block, an estimate from one draw of noise can be many times too small.
DRAWS_IN_DOUBT = 16
# If the tolerance is more than this share of the truth, a wrong answer would pass too.
SWAMPED = 0.25
# A GPU's exp and rsqrt, and fp32 matmuls on tensor cores, are good to about 20 bits.
_FINEST_ROUNDOFF = 2.0**-20

Status = Literal["pass", "inconclusive", "fail", "skipped"]


def roundoff(dtype: torch.dtype) -> float:
    """Return the relative error of one rounding to `dtype`."""
    return max(torch.finfo(dtype).eps / 2, _FINEST_ROUNDOFF)


@dataclass(frozen=True)
class Score:
    """One tensor's error and tolerance, as a whole and in its worst block.

    Each is an L2 norm over that of the fp64 result. `block_at` is the index of the worst block's worst element.
    """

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
        """Return error over tolerance, for the tensor or its worst block. Above 1 is a failure."""
        return max(_ratio(self.error, self.allowed), _ratio(self.block_error, self.block_allowed))

    @property
    def share(self) -> str:
        """Return `used` as text, such as "37%" or "120x"."""
        return f"{self.used:.0%}" if self.used < 10 else f"{self.used:,.0f}x" if self.used < 1e6 else f"{self.used:.0e}"

    def explain(self) -> str:
        """Return a sentence that says where and by how much the tensor fails."""
        where = f"{self.tensor} {list(self.shape)}"
        if not math.isfinite(self.error):
            return f"{where} is not finite, or not zero where it must be, at {list(self.block_at)}"
        if self.error > self.allowed:
            return f"{where} has a relative error of {self.error:.2e}, where rounding allows {self.allowed:.2e}"
        return (
            f"{where} has a relative error of {self.block_error:.2e} in the block around {list(self.block_at)}, "
            f"where rounding allows {self.block_allowed:.2e}"
        )


def _ratio(part: float, whole: float) -> float:
    if part == 0:
        return 0.0
    return part / whole if whole > 0 and math.isfinite(part) else math.inf


def block_energy(x: Tensor) -> Tensor:
    """Return the sum of squares of each run of BLOCK elements."""
    flat = x.double().flatten()
    return pad(flat, (0, -flat.numel() % BLOCK)).view(-1, BLOCK).square().sum(1)


def _at_least_a_rounding(cost: Tensor, size: Tensor, unit: float) -> tuple[Tensor, Tensor]:
    """Return each block's cost as it counts towards the whole tensor, and as it counts by itself."""
    # A few elements can round well by luck, so no cost is less than a quarter of a roundoff.
    cost = torch.maximum(cost, size * (unit / 4) ** 2)
    # Nor is a block's less than the tensor's mean: where large terms cancel, their errors do not.
    return cost, cost.clamp(min=cost.mean())


def live_limits(truth: Tensor, cost: Tensor, unit: float) -> Tensor:
    """Return the L2 error that `score` allows a result on live inputs: as a whole, and then in each block."""
    cost, block_cost = _at_least_a_rounding(cost, block_energy(truth), unit)
    return torch.cat([TENSOR_MULTIPLE * cost.sum().sqrt()[None], LIVE_BLOCK_MULTIPLE * block_cost.sqrt()])


def score(name: str, result: Tensor, truth: Tensor, cost: Tensor, unit: float, live: bool = False) -> Score:
    """Compare a result with its fp64 truth, as a whole and block by block.

    `cost` is the block energy of the error that rounding alone causes. `unit` is the roundoff of the call's coarsest
    dtype. `live` says that the inputs are a model's activations.
    """
    shape = tuple(truth.shape)
    if truth.numel() == 0:
        return Score(name, shape, "pass", error=0.0, allowed=0.0, block_error=0.0, block_allowed=0.0, block_at=())
    difference = (result.double() - truth).flatten().nan_to_num(math.inf, math.inf, math.inf)
    error, size = block_energy(difference), block_energy(truth)
    cost, block_cost = _at_least_a_rounding(cost, size, unit)
    worst = int(torch.where(error > 0, error / block_cost, 0).argmax())
    element = worst * BLOCK + int(difference[worst * BLOCK : (worst + 1) * BLOCK].abs().argmax())
    energies = (error.sum(), cost.sum(), size.sum(), error[worst], block_cost[worst], size[worst].clamp(size.mean()))
    wrong, rounding, whole, block_wrong, block_rounding, block_whole = torch.stack(energies).sqrt().tolist()

    status: Status = "pass"
    block_multiple = LIVE_BLOCK_MULTIPLE if live else BLOCK_MULTIPLE
    if wrong > TENSOR_MULTIPLE * rounding or block_wrong > block_multiple * block_rounding:
        status = "fail"
    elif not TENSOR_MULTIPLE * rounding <= SWAMPED * whole:
        status = "inconclusive"
    at = tuple(element // math.prod(shape[axis + 1 :]) % length for axis, length in enumerate(shape))
    return Score(
        name,
        shape,
        status,
        error=_ratio(wrong, whole),
        allowed=_ratio(TENSOR_MULTIPLE * rounding, whole),
        block_error=_ratio(block_wrong, block_whole),
        block_allowed=_ratio(block_multiple * block_rounding, block_whole),
        block_at=at,
    )
