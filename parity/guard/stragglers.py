"""Name a rank that is persistently slow. A step takes as long on all ranks, so its waits are taken out of its time."""

import time
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from twinops._compat import TorchDispatchMode, tree_leaves
from twinops.parity.guard.finding import Finding, identify
from twinops.parity.guard.step import TrainingStep
from twinops.parity.guard.tracing import Call

_FIRST_STEP, _EVERY = 20, 1000
_IN_A_ROW = 5
_FACTOR, _LEAST_SECONDS = 1.5, 0.05  # by which a slow rank exceeds the median of the others


class Stragglers:
    """Times a rerun now and then, and on each step while a rank is slow. Each rank is named once."""

    def __init__(self) -> None:
        self._steps, self._in_a_row, self._named = 0, dict[int, int](), set[int]()

    def check(self, step: TrainingStep) -> Finding | None:
        """Count a sound step, and time it if that is due."""
        ranks = step.model.ranks
        self._steps += 1
        if ranks.size == 1 or not (self._in_a_row or self._steps % _EVERY == _FIRST_STEP):
            return None
        try:
            with _Stopwatch(step.model.device) as stopwatch:
                step.rerun(stopwatch)
        except Exception as error:  # an audit would meet and tell it too
            if not ranks.all_raised(error):
                raise
            self._in_a_row = {}
            return None
        seconds = ranks.all_gather(stopwatch.seconds, patient=True)
        if (rank := self.record(seconds)) is None:
            return None
        card = identify(rank, ranks)
        detail = (
            f"rank {rank}, on the host {card['host']}, was slow on {_IN_A_ROW} steps in a row: without its waits, "
            f"a traced pass takes it {seconds[rank]:.3g} s, and the others {_others(seconds, rank):.3g} s"
        )
        return Finding("unknown", detail, facts=card)

    def record(self, seconds: list[float]) -> int | None:
        """Take each rank's time for one step, and return a rank that has now been slow for long enough."""
        self._in_a_row = {
            rank: self._in_a_row.get(rank, 0) + 1
            for rank, own in enumerate(seconds)
            if rank not in self._named
            and own > max(_FACTOR * (usual := _others(seconds, rank)), usual + _LEAST_SECONDS)
        }
        rank = next((rank for rank, count in self._in_a_row.items() if count >= _IN_A_ROW), None)
        if rank is not None:
            self._named.add(rank)
            del self._in_a_row[rank]
        return rank


def _others(seconds: list[float], rank: int) -> float:
    return median(seconds[:rank] + seconds[rank + 1 :])


class _Stopwatch(TorchDispatchMode):
    """Times what runs inside it, and stops while a collective does. As an observer, it keeps nothing."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self.seconds = device, 0.0

    def __enter__(self) -> "_Stopwatch":
        self.seconds -= self._now()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self.seconds += self._now()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" not in func.namespace:
            return func(*args, **kwargs or {})
        stopped = self._now()
        result = func(*args, **kwargs or {})
        for work in tree_leaves(result):
            if isinstance(work, torch.ScriptObject):
                dist.Work.unbox(work).wait()
        self.seconds -= self._now() - stopped
        return result

    def _now(self) -> float:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        return time.perf_counter()

    def forward(self, call: Call) -> None:
        pass

    def backward(self, call: Call) -> None:
        pass
