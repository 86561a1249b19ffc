"""Checks on each step's gradients: a norm that is not finite or spikes, and parameters that get no gradient."""

import math
from collections.abc import Mapping
from statistics import median

from torch import Tensor

from twinops._compat import local_tensor

_NORMS_KEPT, _NORMS_NEEDED = 32, 5


def stored_values(x: Tensor) -> Tensor:
    """Return the values that this rank holds: a DTensor's shard, a sparse tensor's entries, or `x` itself."""
    if hasattr(x, "device_mesh"):
        return local_tensor(x)
    return x.coalesce().values() if x.is_sparse else x


class SpikeDetector:
    """Compares a gradient norm with `factor` times the median of the recent ones. A factor of 0 turns it off.

    `recent` holds the norms of the latest applied steps, for each objective (a loss with an optimizer of its own).
    """

    def __init__(self, factor: float) -> None:
        self.factor = factor
        self.recent: dict[str, list[float]] = {}

    def usual(self, objective: str = "") -> float:
        """Return the median of the recent norms, or 0 while there are too few."""
        norms = self.recent.get(objective, [])
        return median(norms) if len(norms) >= _NORMS_NEEDED else 0.0

    def limit(self, objective: str = "") -> float:
        return self.factor * self.usual(objective) or math.inf

    def record(self, norm: float, objective: str = "") -> None:
        self.recent[objective] = [*self.recent.get(objective, []), norm][-_NORMS_KEPT:]

    def problem(self, loss: float, norm: float, objective: str = "", *, prefix: str = "") -> str | None:
        """Return why a step with this loss and norm must not be applied, or None. `prefix` names the objective."""
        if not (math.isfinite(loss) and math.isfinite(norm)):
            return f"its {prefix}{'gradient' if math.isfinite(loss) else 'loss'} is not finite"
        if norm > self.limit(objective):
            return f"its {prefix}gradient spikes to {norm:.3g}, from a usual norm of {self.usual(objective):.3g}"
        return None


class ZeroGradients:
    """Finds parameters whose gradient is missing or all zero, and reports each once.

    Behind a gate or a LoRA factor that starts at zero, gradients are zero until that has moved. So a parameter that has
    never had a gradient is excused as long as another got its first within the last `period` steps.
    """

    def __init__(self, period: int = 1) -> None:
        self._period, self._last_new_step = period, 0
        self._had_gradient: set[str] = set()
        self._reported: set[str] = set()

    def check(self, step: int, max_abs: Mapping[str, float | None]) -> dict[str, str]:
        """Return "missing" or "all zero" for each new find. `max_abs` is None where a gradient is missing."""
        new = {name for name, size in max_abs.items() if size} - self._had_gradient
        self._had_gradient |= new
        if new or not self._last_new_step:
            self._last_new_step = step
        settled = step - self._last_new_step >= self._period
        found = {
            name: "missing" if size is None else "all zero"
            for name, size in max_abs.items()
            if name not in self._reported and (size is None or (size == 0 and (settled or name in self._had_gradient)))
        }
        self._reported |= found.keys()
        return found
