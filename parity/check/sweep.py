"""Run a check's cases in other processes.

In a worker, a crash or a hang fails one case and not the check. NVIDIA's compute-sanitizer sees stray accesses that
change no result.
"""

import faulthandler
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import IO, NamedTuple

import cloudpickle
import torch

from twinops.errors import RunError, UsageError
from twinops.outside import load_function
from twinops.parity.check.plan import Step, is_compiled
from twinops.parity.check.subject import Subject
from twinops.parity.judge.axes import Cuts
from twinops.parity.judge.cases import describe
from twinops.parity.judge.trial import TrialOptions, cut_case
from twinops.parity.judge.verdicts import Verdict
from twinops.parity.registry import find_spec
from twinops.parity.specs import SPECS
from twinops.terminal import say

HANG = "hang"
# For one forward or backward pass. On a GPU, and in twinops' own ops, a first pass compiles.
_SECONDS_ON_A_CPU, _SECONDS_WITH_COMPILING = 30.0, 600.0
_SECONDS_TO_TRACE = 15.0
_START = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import main; main(*map(int, sys.argv[1:3]))"
_RESTART = "restart"
_TIMEOUT = "Timeout"  # as faulthandler's watchdog begins its dump
_SECONDS_TO_DUMP = 2.0
_FOUND_ERRORS = 86  # no status that a check has


@dataclass(frozen=True)
class Job:
    """The request to a worker to judge one case."""

    op: str
    dtype: torch.dtype
    case: str
    shape: tuple[int, ...] | None
    options: TrialOptions
    seconds: float  # for each pass of the function


class Judged(NamedTuple):
    verdict: Verdict
    longest_pass: float  # in seconds


class Death(NamedTuple):
    """How a worker ended during a case."""

    hung: bool
    how: str  # such as "SIGSEGV", or "exit status 3"
    where: str  # the innermost Python frame, if it is known


def _pack(subject: Subject, *, by_value: bool = False) -> bytes:
    """Pickle a subject for a worker. `by_value` sends the function's module too, for one that it cannot import."""
    fields = {"device": subject.device, "form": subject.form, "strict": subject.strict, "calls": subject.calls}
    if subject.source is not None and not by_value:
        return cloudpickle.dumps(fields | {"spec": subject.spec.name, "source": subject.source})
    spec = subject.spec.name if SPECS.get(subject.spec.name) is subject.spec else subject.spec
    owners = (getattr(one, "__module__", "") for one in (subject.function, subject.spec.reference) if by_value)
    modules = [sys.modules[name] for name in set(owners) & sys.modules.keys() if not name.startswith("twinops.")]
    try:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        return cloudpickle.dumps(fields | {"spec": spec, "function": subject.function})
    except Exception as error:
        raise UsageError(f"the function cannot be sent to another process ({error}): pass isolate=False") from error
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _unpack(packed: bytes) -> Subject:
    fields = cloudpickle.loads(packed)
    spec, function = fields.pop("spec"), fields.pop("function", None)
    function = load_function(fields["source"]) if "source" in fields else function
    if getattr(function, "__globals__", {}).get("__name__") == "__main__":  # torch.compile looks for its names there
        vars(sys.modules["__main__"]).update(function.__globals__)
    return Subject(find_spec(spec) if isinstance(spec, str) else spec, function=function, **fields)


class Worker:
    """The parent's handle on a worker process, which starts with the first job, and again after it has died."""

    def __init__(self, subjects: list[Subject]) -> None:
        self._subjects, self._closed = subjects, False
        self._process: subprocess.Popen[bytes] | None = None
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115

    def run(self, job: Job) -> Judged | Death:
        if self._process is None:
            self._start()
        try:
            self._connection.send(job)
            reply = self._connection.recv()
        except (EOFError, OSError):
            reply = self._stop()
        if isinstance(reply, Exception):
            raise reply
        if isinstance(reply, int):
            return self._death(reply)
        judged, usable = reply
        if not usable:
            self.restart()
        return judged

    def restart(self) -> None:
        """Discard the state that earlier jobs left in the worker."""
        if self._process is not None and self._subjects[0].device.type == "cpu":
            self._connection.send(_RESTART)
            self._connection.recv()
        else:
            self._stop()

    def close(self) -> None:
        self._closed = True
        self._stop()
        self._stacks.close()

    def _start(self) -> None:
        if self._closed:
            raise RunError("the check was stopped")
        self._connection, theirs = Pipe()
        handles = theirs.fileno(), self._stacks.fileno()
        command = [sys.executable, "-c", _START, *map(str, handles), *sys.path]
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=handles, start_new_session=True)
        theirs.close()
        try:
            for by_value in (False, True):
                self._connection.send([_pack(subject, by_value=by_value) for subject in self._subjects])
                if (problem := self._connection.recv()) is None:
                    return
        except (EOFError, OSError):
            raise RunError(f"a worker ended before its first case, with {self._death(self._stop()).how}") from None
        raise UsageError(f"another process cannot load the function ({problem}): pass isolate=False")

    def _stop(self) -> int:
        process, self._process = self._process, None
        if process is None:
            return 0
        with suppress(subprocess.TimeoutExpired):
            self._connection.close()
            process.wait(0 if self._closed else 5)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        return process.wait()

    def _death(self, status: int) -> Death:
        self._stacks.seek(0)
        stacks = self._stacks.read().decode(errors="replace")
        self._stacks.seek(0)
        self._stacks.truncate()
        hung = stacks.startswith(_TIMEOUT)
        frames = re.findall(
            r'File "(.*)", line (\d+) in (.*)', stacks if hung else stacks.rpartition("Current thread")[2]
        )
        theirs = (one for one in frames if not re.search(r"/(torch|triton|twinops|parity)/|/threading\.py", one[0]))
        where = next((f" in {name} ({os.path.basename(path)}:{line})" for path, line, name in theirs), "")
        how = f"exit status {status}" if status >= 0 else signal.Signals(-status).name
        return Death(hung, how, where)


class Sweep(ExitStack):
    """A pool of `jobs` workers that judge cases. With none, cases run in this process, and a crash ends it."""

    def __init__(
        self, subjects: Sequence[Subject], shape: tuple[int, ...] | None, seed: int, jobs: int, timeout: float | None
    ) -> None:
        super().__init__()
        self.subjects = {subject.spec.name: subject for subject in subjects}
        self._shape, self._seed, self._jobs, self._timeout = shape, seed, jobs, timeout
        self._threads = self.enter_context(ThreadPoolExecutor(max(1, jobs)))
        self._idle: SimpleQueue[Worker] = SimpleQueue()
        self._workers = [Worker(list(subjects)) for _ in range(jobs)]
        for worker in self._workers:
            self.callback(worker.close)
            self._idle.put(worker)
        self._longest_pass, self._has_hung = 0.0, False
        self._wrong: dict[str, set[str]] = defaultdict(set)  # by op

    def run(self, steps: Sequence[Step], cuts: Cuts) -> Iterator[list[Verdict]]:
        """Yield each family's verdicts as it ends. Cases that need the GPU to themselves run last."""
        alone = [step for step in steps if step.case.gpu_bytes and self.subjects[step.family.op].device.type == "cuda"]
        names = {(step.family.op, step.case.name) for step in alone}
        shared = [step for step in steps if (step.family.op, step.case.name) not in names]
        groups = [list(group) for _, group in groupby(shared, lambda step: (step.family.op, step.family.label))]
        if not self._jobs:
            yield from ([self.judge(step, cuts) for step in group] for group in (*groups, alone))
            return
        for future in as_completed([self._threads.submit(self._run_family, group, cuts) for group in groups]):
            yield future.result()
        yield from ([self.judge(step, cuts)] for step in alone)

    def judge(self, step: Step, cuts: Cuts, *, fresh_process: bool = False) -> Verdict:
        """Judge one case while nothing else runs."""
        if fresh_process and self._jobs:
            self._workers[0].restart()
        return self._judge(self._workers[0] if self._jobs else None, step, cuts)

    def _run_family(self, steps: list[Step], cuts: Cuts) -> list[Verdict]:
        worker, verdicts = self._idle.get(), list[Verdict]()
        try:
            for step in steps:
                if not step.skip and any(verdict.symptom == HANG for verdict in verdicts):
                    step = replace(step, skip="an earlier case of its family hung")
                verdicts.append(self._judge(worker, step, cuts, frozenset(self._wrong[step.family.op])))
                if verdicts[-1].status == "fail" and not self.subjects[step.family.op].strict:
                    self._wrong[step.family.op].add(verdicts[-1].symptom)
        finally:
            self._idle.put(worker)
        return verdicts

    def _judge(self, worker: Worker | None, step: Step, cuts: Cuts, known: frozenset[str] = frozenset()) -> Verdict:
        subject = self.subjects[step.family.op]
        if step.skip:
            return subject.skipped(step, step.skip)
        options = TrialOptions(self._seed, cuts=cuts, known=known)
        if worker is None:
            return subject.judge(step, options)
        tracing = is_compiled(step.case) and subject.function is not None
        seconds = self._seconds(subject, tracing)
        reply = worker.run(Job(step.family.op, step.family.dtype, step.case.name, self._shape, options, seconds))
        if not isinstance(reply, Death):
            self._longest_pass = max(self._longest_pass, 0 if tracing else reply.longest_pass)
            return reply.verdict
        if reply.hung and tracing:
            return subject.skipped(
                step, f"torch.compile took over {seconds:g} s to trace it; --timeout gives it longer"
            )
        self._has_hung |= reply.hung
        reason = f"did not return in {seconds:g} s" if reply.hung else f"ended its process with {reply.how}"
        return replace(
            subject.skipped(step, reason + reply.where),
            status="fail",
            call=describe(cut_case(subject.spec, step.case, cuts).template),
            symptom=HANG if reply.hung else reply.how,
            backend=subject.backend,
        )

    def _seconds(self, subject: Subject, tracing: bool) -> float:
        if subject.function is None or subject.device.type != "cpu":
            seconds = self._timeout or _SECONDS_WITH_COMPILING
        else:
            seconds = self._timeout or (_SECONDS_TO_TRACE if tracing else _SECONDS_ON_A_CPU)
        # The check has failed by now, and need not wait as long again.
        return min(seconds, math.ceil(1 + 4 * self._longest_pass)) if self._has_hung and not tracing else seconds


def _is_usable(device: torch.device) -> bool:
    """Return False if the device is lost: after an illegal access, every CUDA call in the process fails."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
            torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True


@contextmanager
def _deadline(seconds: float, stacks: IO[bytes]) -> Iterator[None]:
    """Write every thread's stack and end the process, if the block takes longer than `seconds`."""

    def end() -> None:
        os.write(stacks.fileno(), f"{_TIMEOUT}\n".encode())
        faulthandler.dump_traceback(stacks)
        os._exit(1)

    # The C watchdog reads frames while they change, and can crash on one. It is for a hang that holds the GIL.
    faulthandler.dump_traceback_later(seconds + _SECONDS_TO_DUMP, file=stacks, exit=True)
    (timer := threading.Timer(seconds, end)).start()
    try:
        yield
    finally:
        timer.cancel()
        faulthandler.cancel_dump_traceback_later()


def _judge(subject: Subject, step: Step, job: Job, stacks: IO[bytes]) -> Judged:
    longest = 0.0

    @contextmanager
    def watch() -> Iterator[None]:
        nonlocal longest
        start = time.monotonic()
        try:
            with _deadline(job.seconds, stacks):
                yield
                if subject.device.type == "cuda":
                    torch.cuda.synchronize(subject.device)
        finally:
            longest = max(longest, time.monotonic() - start)

    return Judged(subject.judge(step, replace(job.options, watch=watch)), longest)


def _serve(connection: Connection, subjects: dict[str, Subject], stacks: IO[bytes]) -> None:
    @cache
    def steps(op: str, dtype: torch.dtype, shape: tuple[int, ...] | None) -> dict[str, Step]:
        return {step.case.name: step for step in subjects[op].steps([dtype], shape)}

    while (job := connection.recv()) != _RESTART:
        subject = subjects[job.op]
        try:
            judged = _judge(subject, steps(job.op, job.dtype, job.shape)[job.case], job, stacks)
            connection.send((judged, _is_usable(subject.device)))
        except UsageError as error:
            connection.send(UsageError(str(error)))
        except Exception as error:
            connection.send(
                UsageError(f"{job.op}'s reference cannot run {job.case!r}: {type(error).__name__}: {error}")
            )


def main(connection_handle: int, stacks_handle: int) -> None:
    """Serve the parent's jobs. This is the entry point of a worker process."""
    connection, stacks = Connection(connection_handle), os.fdopen(stacks_handle, "wb")
    torch.set_num_threads(1)
    faulthandler.enable(stacks)
    with suppress(EOFError, BrokenPipeError):
        while True:
            packed = connection.recv()
            try:
                subjects = {subject.spec.name: subject for subject in map(_unpack, packed)}
            except Exception as error:
                connection.send(f"{type(error).__name__}: {error}")
            else:
                connection.send(None)
                break
        if next(iter(subjects.values())).device.type != "cpu":
            return _serve(connection, subjects, stacks)
        # Forking from here replaces a dead process in milliseconds. CUDA does not survive a fork.
        while True:
            if not (child := os.fork()):
                try:
                    _serve(connection, subjects, stacks)
                finally:
                    sys.stdout.flush()
                    os._exit(0)
            connection.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def run_sanitized(words: Sequence[str]) -> int:
    """Run `twinops check` with these arguments under memcheck. Return its exit status, or 1 for a stray access."""
    if (program := shutil.which("compute-sanitizer")) is None:
        raise UsageError("--sanitize needs compute-sanitizer on the PATH: it comes with the CUDA toolkit")
    # Libraries probe the driver with calls that fail, which are no faults.
    flags = ["--tool=memcheck", f"--error-exitcode={_FOUND_ERRORS}", "--report-api-errors=no"]
    command = [program, *flags, sys.executable, "-m", "twinops", "check", "--in-process", *words]
    # In the caching allocator's large blocks, a stray access would look valid.
    status = subprocess.run(command, env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}).returncode
    if status == _FOUND_ERRORS:
        say("fail: compute-sanitizer found errors, which it lists above")
        return 1
    if status not in (0, 1, 2):
        raise RunError(f"compute-sanitizer ended with status {status} before the check did: see its output above")
    return status
