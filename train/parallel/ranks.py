"""The processes of a job: starting them, host-side collectives, shared errors, and a watchdog. None waits for a GPU."""

import atexit
import os
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from itertools import islice
from pathlib import Path
from types import TracebackType
from typing import Any, ClassVar, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist

from twinops import _compat, launcher
from twinops.errors import RunError, UsageError, is_out_of_host_memory
from twinops.parity import ParityFailure
from twinops.terminal import say
from twinops.train.config import ParallelConfig

Value = TypeVar("Value")

# For work of any length, such as preparing data. The watchdog still ends the wait if a rank is gone.
PATIENT_TIMEOUT = timedelta(days=14)
# A rank compiles between two collectives of a pass. That wait has a limit, since a deadlock looks just the same.
_TIMEOUTS_TO_COMPILE = 12
_TIME_TO_FAIL_ALIKE = timedelta(seconds=5)
_SECONDS_TO_APPEAR = 60.0  # NFS may remember for that long that a file was absent

_SECONDS_BETWEEN_BEATS = 0.5
# An error that every rank meets by itself should be reported once, unchanged.
_BEATS_OF_GRACE = 4

Item = TypeVar("Item")
Result = TypeVar("Result")


class Ranks:
    """Collectives on Python objects. All ranks make the same calls in the same order; for one they are no-ops."""

    _joined: ClassVar["Ranks | None"] = None

    def __init__(self, timeout: float | None = None) -> None:
        self.rank, self.size, self.timeout = 0, 1, timedelta(seconds=timeout or ParallelConfig.timeout)
        self.host_group: Any = None  # gloo, over all ranks
        self._timed_groups: list[Any] = []
        self._present_timeout = self.timeout
        self._shared_error: BaseException | None = None
        self._watched = self._broken = False
        if timeout is not None:
            start_process_group(timeout)
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
            self.host_group, self._patient_group, self._heartbeat_group, self._failure_group = (
                dist.new_group(backend="gloo", timeout=limit)
                for limit in (self.timeout, PATIENT_TIMEOUT, self.timeout, self.timeout)
            )
            self._failure_group.set_timeout(_TIME_TO_FAIL_ALIKE)
            self._timed_groups += [dist.group.WORLD, self.host_group]

    @classmethod
    def join(cls, timeout: float = ParallelConfig.timeout) -> "Ranks":
        """Join the ranks that torchrun started. The first call's `timeout` holds for the life of the process."""
        if launcher.world_size() == 1:
            return ALONE
        if cls._joined is None:
            cls._joined = cls(timeout)
        return cls._joined

    @classmethod
    def is_joined(cls) -> bool:
        return cls._joined is not None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def new_subgroup(self, members: list[list[int]], purpose: str) -> Any:
        """Return this rank's among new process groups, whose timeout follows `set_timeout`."""
        group = dist.new_subgroups_by_enumeration(members, timeout=self._present_timeout, group_desc=purpose)[0]
        self._timed_groups.append(group)
        return group

    def set_timeout(self, limit: timedelta) -> None:
        """Set how long this rank's later collectives wait, but for the patient ones and the watchdog's."""
        if self.size > 1 and limit != self._present_timeout:
            self._present_timeout = limit
            for group in self._timed_groups:
                group.set_timeout(limit)
                group.get_group_store().set_timeout(limit)  # NCCL's ranks meet there, on their first collective

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Wait longer for the other ranks, in passes during which any of them may compile or check a kernel."""
        before = self._present_timeout
        self.set_timeout(max(before, self.timeout * _TIMEOUTS_TO_COMPILE))
        try:
            yield
        finally:
            self.set_timeout(before)

    def barrier(self, *, patient: bool = False) -> None:
        if self.size > 1:
            dist.all_reduce(torch.zeros(1, device="cpu"), group=self._patient_group if patient else self.host_group)

    def all_gather(self, value: Value, *, patient: bool = False) -> list[Value]:
        """Return each rank's value, on all ranks. If `patient`, the usual timeout does not apply."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._patient_group if patient else self.host_group)
        return values

    def gather(self, value: Value) -> list[Value]:
        """Return each rank's value on rank 0, and an empty list on the others."""
        values = [value] * self.size * self.is_main
        if self.size > 1:
            dist.gather_object(value, values or None, dst=0, group=self._patient_group)
        return values

    def broadcast(self, rank: int, value: Value) -> Value:
        """Return the value of `rank`, however long that rank takes to give it."""
        held = [value]
        if self.size > 1:
            dist.broadcast_object_list(held, rank, self._patient_group)
        return held[0]

    def scatter(self, values: list[Any]) -> Any:
        """Return this rank's entry of rank 0's `values`. The other ranks pass an empty list."""
        own = values[:1] or [None]
        if self.size > 1:
            dist.scatter_object_list(own, values or None, 0, self._patient_group)
        return own[0]

    def all_reduce_max(self, numbers: list[int]) -> list[int]:
        """Return the elementwise maximum over the ranks."""
        if self.size == 1:
            return numbers
        dist.all_reduce(held := torch.tensor(numbers, device="cpu"), dist.ReduceOp.MAX, self.host_group)
        return held.tolist()

    @contextmanager
    def together(self, *, patient: bool = False) -> Iterator[None]:
        """Run work that uses no collective. If it fails on any rank, all ranks raise the same error."""
        if self.size == 1:
            yield
            return
        try:
            yield
        except Exception as error:
            self._share_error(error, patient)
        else:
            self._share_error(None, patient)

    def on_main(self, work: Callable[[], Value]) -> Value:
        """Run `work` on rank 0, however long it takes, and broadcast its result or its error."""
        with self.together(patient=True):
            result = work() if self.is_main else None
        return cast(Value, self.broadcast(0, result))

    def require_same(self, what: str, value: object) -> None:
        values = self.all_gather(value, patient=True)
        if other := next((rank for rank, one in enumerate(values) if one != values[0]), 0):
            raise UsageError(f"ranks 0 and {other} differ in their {what}: all nodes need the same command and files")

    def require_shared(self, file: Path) -> None:
        """Raise on all ranks unless each sees `file`, which rank 0 has just made."""
        with self.together(patient=True):
            deadline = time.monotonic() + min(_SECONDS_TO_APPEAR, self.timeout.total_seconds() / 2)
            while not file.exists():
                if time.monotonic() > deadline:
                    raise UsageError(f"{file.parent} is not the folder that rank 0 sees: use one that all nodes share")
                time.sleep(0.2)

    def all_raised(self, error: BaseException) -> bool:
        """Return whether every rank raised `error`, in which case they are still in step and can save."""
        return self.size == 1 or error is self._shared_error

    def all_failed_after(self, step: int) -> bool:
        """Return whether every rank has met an error of its own after `step`. Only those that have met one call it."""
        steps = [step] * self.size
        try:
            dist.all_gather_object(steps, step, self._failure_group)
        except RuntimeError:
            return False
        return steps == [step] * self.size

    def _share_error(self, error: Exception | None, patient: bool) -> None:
        kind = next((kind for kind in (UsageError, ParityFailure, RunError) if isinstance(error, kind)), None)
        if error is not None and kind is None and not is_out_of_host_memory(error):
            with suppress(OSError):
                say("".join(traceback.format_exception(error)).rstrip(), error=True)
        outcomes = self.all_gather(None if error is None else (kind or RunError, _describe(error)), patient=patient)
        for rank, outcome in enumerate(outcomes):
            if outcome is not None:
                place = "" if outcomes.count(outcome) == self.size else f"on rank {rank}: "
                self._shared_error = outcome[0](place + outcome[1])
                raise self._shared_error from error

    @contextmanager
    def watched(self) -> Iterator["Ranks"]:
        """Run a watchdog, so that a rank that fails or is killed ends all the others."""
        if self.size == 1 or self._watched:
            yield self
            return
        self._watched, watchdog = True, Watchdog(self._heartbeat_group, self.timeout.total_seconds())
        try:
            with watchdog:
                yield self
        finally:
            self._watched, self._broken = False, self._broken or watchdog.out_of_step


ALONE = Ranks()


def start_process_group(timeout: float) -> None:
    """Start the default group: NCCL for GPU tensors, and gloo for all else. One process needs no launcher."""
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
    atexit.register(_destroy_process_group)


def _destroy_process_group() -> None:
    # NCCL would wait for collectives that a failed rank will never finish.
    if dist.is_initialized() and not (Ranks._joined and Ranks._joined._broken):
        dist.destroy_process_group()


class _Outcome(NamedTuple):
    problem: str | None  # None after work that went well
    is_collective_error: bool = False  # the cause is then on another rank


class Watchdog:
    """A thread that all-gathers a heartbeat twice a second, so that no rank is left waiting for a dead one.

    Exiting waits for all ranks. A rank that is stuck while another has failed is ended here, with a message.
    """

    def __init__(self, group: Any, timeout: float) -> None:
        self._group, self._rank, self._timeout = group, dist.get_rank(), timeout
        self._outcome: _Outcome | None = None
        self._exited = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="twinops watchdog", daemon=True)
        self._failure: str | None = None
        self.out_of_step = False

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        outcome = _Outcome(None) if error is None else _Outcome(_describe(error), is_collective_error(error))
        self._outcome = outcome
        self._exited.set()
        self._thread.join()
        if self._failure is not None and (outcome.problem is None or outcome.is_collective_error):
            raise RunError(self._failure) from error
        if error is not None and self._failure is None and self._rank:
            error.told_by_rank_0 = True  # type: ignore[attr-defined]

    def _watch(self) -> None:
        outcomes: list[_Outcome | None] = [None] * dist.get_world_size()
        grace = _BEATS_OF_GRACE
        try:
            while grace and not all(outcomes):
                if self._outcome is None:
                    self._exited.wait(_SECONDS_BETWEEN_BEATS)
                dist.all_gather_object(outcomes, self._outcome, self._group)
                grace -= any(one and one.problem for one in outcomes)
        except RuntimeError:
            self._failure = self._cause(outcomes) or (
                f"rank {self._rank} has lost another rank, which was killed or has been silent for {self._timeout:g} s"
            )
        else:
            is_common = len(set(outcomes)) == 1 and not (self._outcome and self._outcome.is_collective_error)
            self._failure = None if is_common else self._cause(outcomes) or self._hang(outcomes)
        if self._failure is not None:
            self.out_of_step = True
            self._failure += ". Saved checkpoints are whole"
            if not self._exited.is_set():
                with suppress(OSError):
                    say(f"error: {self._failure}", error=True)
                time.sleep(_SECONDS_BETWEEN_BEATS)  # torchrun kills all ranks once one ends, and they have yet to print
                os._exit(1)

    @staticmethod
    def _cause(outcomes: list[_Outcome | None]) -> str | None:
        causes = ((rank, one.problem) for rank, one in enumerate(outcomes) if one and not one.is_collective_error)
        return next((f"rank {rank} failed: {problem}" for rank, problem in causes if problem), None)

    def _hang(self, outcomes: list[_Outcome | None]) -> str:
        stuck = ", ".join(str(rank) for rank, one in enumerate(outcomes) if one is None)
        first = next(one.problem for one in outcomes if one and one.problem)
        waited = f"the others waited {self._timeout:g} s (parallel.timeout) for rank {stuck}"
        return waited if stuck else f"a collective failed: {first}"


def _describe(error: BaseException) -> str:
    if isinstance(error, UsageError | ParityFailure | RunError):
        return str(error)
    return "the host ran out of memory" if is_out_of_host_memory(error) else f"{type(error).__name__}: {error}"


def is_collective_error(error: BaseException) -> bool:
    """Return whether `error` is a failed collective. gloo raises plain RuntimeErrors, which name its source files."""
    return isinstance(error, dist.DistError) or (type(error) is RuntimeError and "gloo/" in str(error))


@contextmanager
def distributed_map(
    work: Callable[[Item], Result], ranks: Ranks
) -> Iterator[Callable[[Iterable[Item]], Iterator[Result]]]:
    """Yield on rank 0 a `map` of `work` that runs on all ranks and keeps the order.

    The other ranks serve it, and enter the block only once rank 0 has left it.
    """

    def attempt(held: list[Item]) -> list[Any]:
        try:
            return [work(item) for item in held]
        except Exception as error:
            return [error]

    def mapped(items: Iterable[Item]) -> Iterator[Result]:
        items = iter(items)
        while at_once := list(islice(items, ranks.size)):
            own = ranks.scatter([at_once[rank : rank + 1] for rank in range(ranks.size)])
            for result in (one for results in ranks.gather(attempt(own)) for one in results):
                if isinstance(result, Exception):
                    raise result
                yield result

    while not ranks.is_main and (held := ranks.scatter([])) is not None:
        ranks.gather(attempt(held))
    try:
        yield mapped
    finally:
        if ranks.is_main:
            ranks.scatter([None] * ranks.size)


def environments(count: int) -> list[dict[str, str]]:
    """Return the environment of each of `count` local ranks."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(count)}
    threads = str(max(1, (os.cpu_count() or 1) // count))
    defaults = {"OMP_NUM_THREADS": threads} | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    return [defaults | os.environ | rendezvous | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


def run_on_ranks(words: Sequence[str], count: int) -> int:
    """Run `twinops` with these arguments on `count` ranks, and return rank 0's exit status."""
    with ExitStack() as running:
        ranks = []
        for environment in environments(count):
            rank = subprocess.Popen([sys.executable, "-m", "twinops", *words], env=environment)
            ranks.append(running.enter_context(rank))
            running.callback(rank.kill)
        status = ranks[0].wait()
    return status if status >= 0 else 128 - status
