"""Report which builds a call launches, so that a gate can hold it to those that a verdict saw.

A build is one compiled kernel or graph, named by its compiler's own key. A call's listener is found by a ticket, which
rides in the `backend` argument of the library ops. So it reaches the backward pass, and the inside of a compiled model.
"""

import hashlib
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol
from unittest.mock import patch
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from twinops import _compat
from twinops._compat import TracingContext

Graph = Callable[..., Any]

_KEY_DIGITS = 16
# Comments hold paths and running numbers, and the script at the end holds the sizes that were first seen.
_NOT_CODE = re.compile(r"^\s*# .*?$|^def (get_args|benchmark_compiled_module)\b.*", re.MULTILINE | re.DOTALL)


class Listener(Protocol):
    def launched(self, build: str) -> None:
        """Receive the name of a launched build, before the op returns. It may raise."""

    def chose(self, arguments: Mapping[str, Any]) -> None:
        """Receive a call's sparsity or window, since in a compiled model the gate does not see its arguments."""


class _Thread(threading.local):
    ticket = ""
    selections: list[Tensor] | None = None


_thread = _Thread()
# While Dynamo traces, a ticket belongs to that trace, which may be given up before the ticket is handed back.
_traced: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
LISTENERS: WeakValueDictionary[str, Listener] = WeakValueDictionary()


def current_ticket() -> str:
    return _traced_ticket() if torch.compiler.is_dynamo_compiling() else _thread.ticket


def swap_ticket(ticket: str) -> str:
    """Make `ticket` the current one, and return the one before."""
    if torch.compiler.is_dynamo_compiling():
        return _swap_traced_ticket(ticket)
    before, _thread.ticket = _thread.ticket, ticket
    return before


@torch.compiler.assume_constant_result
def _traced_ticket() -> str:
    return _traced.get(TracingContext.get(), "")


@torch.compiler.assume_constant_result
def _swap_traced_ticket(ticket: str) -> str:
    before, _traced[TracingContext.get()] = _traced_ticket(), ticket
    return before


def build_name(label: str, key: str) -> str:
    return f"{label} {key[:_KEY_DIGITS]}"


def report_build(build: str) -> None:
    if _thread.ticket and (listener := LISTENERS.get(_thread.ticket)) is not None:
        listener.launched(build)


def report_setting(**arguments: Any) -> None:
    if _thread.ticket and (listener := LISTENERS.get(_thread.ticket)) is not None:
        listener.chose(arguments)


def report_selection(mask: Tensor) -> None:
    """Hand a tile mask, bool [B, H, tiles, tiles], to any `recording_selections` on this thread."""
    if _thread.selections is not None:
        _thread.selections.append(mask)


class _Recorder(set[str]):
    def launched(self, build: str) -> None:
        self.add(build)

    def chose(self, arguments: Mapping[str, Any]) -> None:
        pass


@contextmanager
def recording_builds() -> Iterator[set[str]]:
    """Collect the builds of the fast ops that are called in here, and of their backward passes."""
    recorder = _Recorder()
    LISTENERS[ticket := f"recorder-{id(recorder)}"] = recorder
    before = swap_ticket(ticket)
    try:
        yield recorder
    finally:
        swap_ticket(before)
        del LISTENERS[ticket]


@contextmanager
def recording_selections() -> Iterator[list[Tensor]]:
    """Collect the tile masks that are selected on this thread, in order."""
    masks: list[Tensor] = []
    before, _thread.selections = _thread.selections, masks
    try:
        yield masks
    finally:
        _thread.selections = before


def code_key(source: str) -> str:
    """Hash the code that Inductor wrote for a graph."""
    return hashlib.sha256(_NOT_CODE.sub("", source).strip().encode()).hexdigest()


@contextmanager
def generated_code() -> Iterator[list[str]]:
    """Collect the `code_key` of each graph that Inductor compiles in here, or loads from its cache."""
    keys: list[str] = []
    with patch.object(_compat.GraphLowering, "save_output_code", lambda source: keys.append(code_key(source))):
        yield keys


def inductor_backend(options: Mapping[str, Any], wrap: Callable[[list[str], Graph], Graph]) -> Callable[..., Graph]:
    """Return a torch.compile backend. `wrap` gets each new graph with its keys, and returns what runs in its place."""

    def backend(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        traced = graph.code
        with generated_code() as keys:
            compiled = _compat.inductor_compile(graph, list(inputs), dict(options))
        return wrap(keys or [code_key(traced)], compiled)  # a graph of views alone has no code

    return backend
