"""A thread on each rank that hears from all the others twice a second, so that none is left waiting for a dead one."""

import os
import sys
import threading
import time
from types import TracebackType
from typing import Any, NamedTuple

import torch.distributed as dist

from twinops.errors import RunError, UsageError

_SECONDS_BETWEEN_BEATS = 0.5
# An error that every rank meets by itself should be told once, as it is.
_BEATS_OF_GRACE = 4


class _Ending(NamedTuple):
    problem: str | None  # None after work that went well
    is_an_echo: bool = False  # an exchange failed, because of what befell another rank


class Watchdog:
    """Leaving waits for all ranks. One that is stuck while another has failed is ended here, with a message."""

    def __init__(self, group: Any, timeout: float) -> None:
        self._group, self._rank, self._timeout = group, dist.get_rank(), timeout
        self._ending: _Ending | None = None
        self._left = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="twinops watchdog", daemon=True)
        self._verdict: str | None = None
        self.out_of_step = False

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        problem = str(error) if isinstance(error, UsageError | RunError) else f"{type(error).__name__}: {error}"
        self._ending = ending = _Ending(None) if error is None else _Ending(problem, _is_an_echo(error))
        self._left.set()
        self._thread.join()
        if self._verdict is not None and (ending.problem is None or ending.is_an_echo):
            raise RunError(self._verdict) from error
        if error is not None and self._verdict is None and self._rank:
            error.told_by_rank_0 = True  # type: ignore[attr-defined]

    def _watch(self) -> None:
        endings: list[_Ending | None] = [None] * dist.get_world_size()
        grace = _BEATS_OF_GRACE
        try:
            while grace and not all(endings):
                if self._ending is None:
                    self._left.wait(_SECONDS_BETWEEN_BEATS)
                dist.all_gather_object(endings, self._ending, self._group)
                grace -= any(one and one.problem for one in endings)
        except RuntimeError:
            self._verdict = self._cause(endings) or (
                f"rank {self._rank} has lost another rank, which was killed or has been silent for {self._timeout:g} s"
            )
        else:
            is_common = len(set(endings)) == 1 and not (self._ending and self._ending.is_an_echo)
            self._verdict = None if is_common else self._cause(endings) or self._hang(endings)
        if self._verdict is not None:
            self.out_of_step = True
            self._verdict += ". Saved checkpoints are whole"
            if not self._left.is_set():
                print(f"error: {self._verdict}", file=sys.stderr, flush=True)
                time.sleep(_SECONDS_BETWEEN_BEATS)  # torchrun kills all ranks once one ends, and they have yet to speak
                os._exit(1)

    @staticmethod
    def _cause(endings: list[_Ending | None]) -> str | None:
        causes = ((rank, one.problem) for rank, one in enumerate(endings) if one and not one.is_an_echo)
        return next((f"rank {rank} failed: {problem}" for rank, problem in causes if problem), None)

    def _hang(self, endings: list[_Ending | None]) -> str:
        stuck = ", ".join(str(rank) for rank, one in enumerate(endings) if one is None)
        echo = next(one.problem for one in endings if one and one.problem)
        waited = f"the others waited {self._timeout:g} s (parallel.timeout) for rank {stuck}"
        return waited if stuck else f"an exchange between the ranks failed: {echo}"


def _is_an_echo(error: BaseException) -> bool:
    """gloo raises plain RuntimeErrors, which name its source files."""
    return isinstance(error, dist.DistError) or (type(error) is RuntimeError and "gloo/" in str(error))
