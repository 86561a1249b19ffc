"""The processes of a job, and what they decide together. None of it waits for a GPU."""

import atexit
import os
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

import torch
import torch.distributed as dist

from twinops import _compat, launcher
from twinops.errors import RunError, UsageError
from twinops.parity import ParityFailure
from twinops.train.config import ParallelConfig
from twinops.train.parallel.watchdog import Watchdog

Value = TypeVar("Value")

# Work of any length, such as preparing data. The watchdog still ends the wait if a rank is gone.
_PATIENCE = timedelta(days=14)
_SECONDS_TO_APPEAR = 60.0  # NFS may remember for that long that a file was absent


class Ranks:
    """Every rank makes the same calls in the same order. With one rank, they do nothing."""

    _joined: ClassVar["Ranks | None"] = None

    def __init__(self, timeout: float | None = None) -> None:
        self.rank, self.size, self.timeout = 0, 1, timedelta(seconds=timeout or ParallelConfig.timeout)
        self.host_group: Any = None  # gloo, over all ranks
        self._agreed: BaseException | None = None
        self._watched = self._broken = False
        if timeout is not None:
            start_process_group(timeout)
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
            self.host_group, self._patient, self._pulse = (
                dist.new_group(backend="gloo", timeout=limit) for limit in (self.timeout, _PATIENCE, self.timeout)
            )

    @classmethod
    def join(cls, timeout: float = ParallelConfig.timeout) -> "Ranks":
        """Those that torchrun started. The first call's `timeout` holds for the life of the process."""
        if launcher.world_size() == 1:
            return ALONE
        if cls._joined is None:
            cls._joined = cls(timeout)
        return cls._joined

    @classmethod
    def have_met(cls) -> bool:
        return cls._joined is not None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: Value, *, patient: bool = False) -> list[Value]:
        """Each rank's value, on all ranks."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._patient if patient else self.host_group)
        return values

    def gather(self, value: Value) -> list[Value]:
        """Each rank's value on rank 0, and none on the others."""
        values = [value] * self.size * self.leads
        if self.size > 1:
            dist.gather_object(value, values or None, dst=0, group=self._patient)
        return values

    def broadcast(self, rank: int, value: Value) -> Value:
        held = [value]
        if self.size > 1:
            dist.broadcast_object_list(held, rank, self.host_group)
        return held[0]

    def scatter(self, values: list[Any]) -> Any:
        """Rank 0 gives a value for each rank, and the others give none."""
        own = values[:1] or [None]
        if self.size > 1:
            dist.scatter_object_list(own, values or None, 0, self._patient)
        return own[0]

    def all_reduce_max(self, numbers: list[int]) -> list[int]:
        """Place by place."""
        if self.size == 1:
            return numbers
        dist.all_reduce(held := torch.tensor(numbers, device="cpu"), dist.ReduceOp.MAX, self.host_group)
        return held.tolist()

    @contextmanager
    def together(self, *, patient: bool = False) -> Iterator[None]:
        """For work that involves no other rank. If it fails on any, all raise the same error."""
        if self.size == 1:
            yield
            return
        try:
            yield
        except Exception as error:
            self._agree(error, patient)
        else:
            self._agree(None, patient)

    def on_lead(self, work: Callable[[], Value]) -> Value:
        """Rank 0 does it, however long it takes, and all get its result or its error."""
        with self.together(patient=True):
            result = work() if self.leads else None
        return cast(Value, self.broadcast(0, result))

    def require_same(self, what: str, value: object) -> None:
        values = self.all_gather(value)
        if other := next((rank for rank, one in enumerate(values) if one != values[0]), 0):
            raise UsageError(f"ranks 0 and {other} differ in their {what}: all nodes need the same command and files")

    def require_shared(self, file: Path) -> None:
        """Rank 0 has just made `file`."""
        with self.together():
            deadline = time.monotonic() + min(_SECONDS_TO_APPEAR, self.timeout.total_seconds() / 2)
            while not file.exists():
                if time.monotonic() > deadline:
                    raise UsageError(f"{file.parent} is not the folder that rank 0 sees: use one that all nodes share")
                time.sleep(0.2)

    def all_raised(self, error: BaseException) -> bool:
        """If so, the ranks are still in step, and can save."""
        return self.size == 1 or error is self._agreed

    def _agree(self, error: Exception | None, patient: bool) -> None:
        kind = next((kind for kind in (UsageError, ParityFailure, RunError) if isinstance(error, kind)), None)
        if error is not None and kind is None:
            traceback.print_exception(error)
        text = str(error) if kind else f"{type(error).__name__}: {error}"
        outcomes = self.all_gather(None if error is None else (kind or RunError, text), patient=patient)
        for rank, outcome in enumerate(outcomes):
            if outcome is not None:
                place = "" if outcomes.count(outcome) == self.size else f"on rank {rank}: "
                self._agreed = outcome[0](place + outcome[1])
                raise self._agreed from error

    @contextmanager
    def watched(self) -> Iterator["Ranks"]:
        """In here, a rank that fails or is killed ends all the others."""
        if self.size == 1 or self._watched:
            yield self
            return
        self._watched, watchdog = True, Watchdog(self._pulse, self.timeout.total_seconds())
        try:
            with watchdog:
                yield self
        finally:
            self._watched, self._broken = False, self._broken or watchdog.out_of_step


ALONE = Ranks()


def start_process_group(timeout: float) -> None:
    """NCCL for tensors on a GPU, and gloo for all else. One process needs no launcher."""
    if dist.is_initialized():
        return
    on_gpus = torch.cuda.is_available() and dist.is_nccl_available()
    backend, limit = "cpu:gloo,cuda:nccl" if on_gpus else "gloo", timedelta(seconds=timeout)
    if launcher.world_size() == 1:
        dist.init_process_group(backend, timeout=limit, store=_compat.HashStore(), rank=0, world_size=1)
    elif missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise UsageError(f"WORLD_SIZE is {launcher.world_size()}, but {missing[0]} is not set: start it with torchrun")
    else:
        try:
            dist.init_process_group(backend, timeout=limit)
        except RuntimeError as error:
            raise RunError(f"the {launcher.world_size()} ranks did not meet in {timeout:g} s: {error}") from error
    atexit.register(_leave)


def _leave() -> None:
    # NCCL would wait for exchanges that a failed rank will never finish.
    if dist.is_initialized() and not (Ranks._joined and Ranks._joined._broken):
        dist.destroy_process_group()
