"""What the trainer watches for in gradients: a spike in their norm, and parameters that get none."""

from collections.abc import Mapping
from statistics import median

_NORMS_KEPT, _NORMS_NEEDED = 32, 5


class SpikeDetector:
    """`recent` holds each objective's gradient norms on its latest applied steps."""

    def __init__(self, factor: float) -> None:
        self.factor = factor
        self.recent: dict[str, list[float]] = {}

    def usual(self, objective: str) -> float:
        """0 while there is nothing to compare with."""
        norms = self.recent.get(objective, [])
        return median(norms) if len(norms) >= _NORMS_NEEDED else 0.0

    def limit(self, objective: str) -> float:
        return self.factor * self.usual(objective) or float("inf")

    def record(self, objective: str, norm: float) -> None:
        self.recent[objective] = [*self.recent.get(objective, []), norm][-_NORMS_KEPT:]


class ZeroGradients:
    """Finds parameters whose gradient is missing or all zero, each once.

    Behind a gate or a LoRA factor that starts at zero, gradients are zero until that has moved. So a parameter that has
    never had one is excused for as long as some other gets its first, within the steps that update every objective.
    """

    def __init__(self, period: int) -> None:
        self._period, self._last_waking = period, 0
        self._awake: set[str] = set()
        self._reported: set[str] = set()

    def check(self, step: int, peaks: Mapping[str, float | None]) -> dict[str, str]:
        """`peaks` holds each gradient's largest magnitude, or None. The result says "missing" or "all zero"."""
        waking = {name for name, peak in peaks.items() if peak} - self._awake
        self._awake |= waking
        if waking or not self._last_waking:
            self._last_waking = step
        settled = step - self._last_waking >= self._period
        silent = {
            name: "missing" if peak is None else "all zero"
            for name, peak in peaks.items()
            if name not in self._reported and (peak is None or (peak == 0 and (settled or name in self._awake)))
        }
        self._reported |= silent.keys()
        return silent
