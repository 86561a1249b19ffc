"""What a call has beside a `ScanCall`."""

from typing import NamedTuple

from torch import Tensor


class DecayGate(NamedTuple):
    """What turns a raw g into log decays. With no `a_log`, g holds them already."""

    a_log: Tensor | None
    dt_bias: Tensor | None
    lower_bound: float | None
