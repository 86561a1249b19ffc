"""Turns Ctrl-C and SIGTERM into a request that the loop honours between steps."""

import signal
import threading
import time
from contextlib import ExitStack
from types import FrameType

from twinops.train.parallel.ranks import Ranks

# A launcher may forward a signal that the whole process group also gets, so a repeat this soon is the same request.
_SAME_REQUEST_SECONDS = 1.0


class StopRequest(ExitStack):
    """Once listening, the first signal is only noted. A second Ctrl-C interrupts at once."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self._ranks, self._received, self._received_at = ranks, 0, 0.0

    def received(self) -> signal.Signals | None:
        """By any rank. All of them ask together."""
        [number] = self._ranks.all_reduce_max([self._received])
        return signal.Signals(number) if number else None

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():  # only it can have handlers
            for number in (signal.SIGINT, signal.SIGTERM):
                previous = signal.signal(number, self._note)
                self.callback(signal.signal, number, signal.SIG_DFL if previous is None else previous)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self._received:
            self._received, self._received_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _SAME_REQUEST_SECONDS:
            raise KeyboardInterrupt
