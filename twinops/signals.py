"""The signals by which terminals and schedulers ask a process to end, and a way to handle them for a while."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

# A closed terminal sends SIGHUP, or SIGBREAK on Windows. Slurm, LSF and Grid Engine warn with the others.
_NAMES = "SIGTERM", "SIGHUP", "SIGBREAK", "SIGUSR1", "SIGUSR2", "SIGXCPU"


def fatal_signals() -> list[signal.Signals]:
    """Return the signals that would now kill this process: not one that it handles, or ignores as under nohup."""
    known = (getattr(signal, name) for name in _NAMES if hasattr(signal, name))
    return [number for number in known if signal.getsignal(number) is signal.SIG_DFL]


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    """Install `handler` for the block. Only the main thread can have handlers, so on another this does nothing."""
    with ExitStack() as installed:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            previous = signal.signal(number, handler)
            installed.callback(signal.signal, number, signal.SIG_DFL if previous is None else previous)
        yield


@contextmanager
def exiting_cleanly() -> Iterator[None]:
    """Turn a signal that would kill the process into a `SystemExit`, so that `finally` blocks run."""
    received: list[int] = []

    def exit_once(number: int, frame: FrameType | None) -> None:
        if not received:  # a launcher may forward what the whole group got, and that must not end the cleaning
            received.append(number)
            raise SystemExit(128 + number)

    with handling(fatal_signals(), exit_once):
        yield
