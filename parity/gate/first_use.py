"""Fast ops for a loop that is not ours: each call is certified when it first comes, inside the caller's pass."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from twinops.fast.op import OPS
from twinops.ops import REFERENCE, REGISTERED, Ops, parse_choice
from twinops.outside import device_of
from twinops.parity.gate.admission import Gate
from twinops.reference._types import type_check


class Host(NamedTuple):
    """A run that serves patched models and `twinops.nn` itself, so that its certificate, audits and pins cover them."""

    ops: Ops
    device_type: str
    backends: Mapping[str, tuple[str, ...]]  # for each op, the backends of a module that the run serves
    left_out: Callable[[str, str], None]  # is told the op and the backend of any other fast call


# Makes a call in a module's place. It is given the op, its backend, the gate's ops, and the call's arguments.
Tap = Callable[[str, str, Ops, tuple[Any, ...], dict[str, Any]], Any]


class _Hosting:
    host: Host | None = None
    tap: Tap | None = None


_hosting = _Hosting()


@contextmanager
def hosted_by(host: Host) -> Iterator[None]:
    """Route patched modules to a run's ops. Enclose the backward too, so that a recomputed block gets the same."""
    before, _hosting.host = _hosting.host, host
    try:
        yield
    finally:
        _hosting.host = before


@contextmanager
def tapped_by(tap: Tap) -> Iterator[None]:
    """Route the calls of patched modules and `twinops.nn` through `tap`. Unlike a host, it leaves them their gates."""
    before, _hosting.tap = _hosting.tap, tap
    try:
        yield
    finally:
        _hosting.tap = before


class FirstUse:
    """Serve a choice as `ops` with a gate for each device, since a model may be moved after it is patched."""

    def __init__(self, choice: str, log: Callable[[str], None] | None = None) -> None:
        backends = parse_choice(choice)
        parsed = Ops.parse(choice)  # which also refuses a misnamed kernel before the first forward pass
        self._choice, self._log, self._gates = choice, log, dict[str, Gate]()
        functions = {op: self._by_device(op, backend) for op, backend in backends.items()}
        self.ops = Ops(**functions, unfused=parsed.unfused, outside=parsed.outside)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FirstUse":
        return self  # as its `ops` are

    @property
    def gates(self) -> list[Gate]:
        return list(self._gates.values())

    def _by_device(self, op: str, backend: str) -> Callable[..., Any]:
        check_types = type_check(OPS[op].reference) if op in OPS else None

        def call(*args: Any, **kwargs: Any) -> Any:
            if check_types is not None and not (args and isinstance(args[0], torch.Tensor)):
                check_types(args, kwargs)  # the gate does too, but is found by a tensor's device
            device = device_of((*args, *kwargs.values()))
            if (host := _hosting.host) is not None and backend != REFERENCE and op in host.backends:
                if device.type == host.device_type and backend in host.backends[op]:
                    return getattr(host.ops, op)(*args, **kwargs)
                if not torch.compiler.is_compiling():
                    host.left_out(op, backend)
            if str(device) not in self._gates:
                self._open(device)
            ops = self._gates[str(device)].ops
            if _hosting.tap is not None:
                return _hosting.tap(op, backend, ops, args, kwargs)
            return getattr(ops, op)(*args, **kwargs)

        return call

    @torch.compiler.disable
    def _open(self, device: torch.device) -> None:
        self._gates.setdefault(str(device), Gate(self._choice, device, log=self._log, on_first_use=True))

    def write(self, path: Path) -> None:
        first, *others = self.gates or [Gate(self._choice, "cpu")]
        first.write(path, (entry for gate in others for entry in gate.entries))


def certified(choice: str) -> Ops:
    """Return the process's one bundle for a choice, and for the ops that are registered by now."""
    return _certified(choice, *((name, op.reference, op.kernel) for name, op in REGISTERED.items()))


@cache
def _certified(choice: str, *registered: Any) -> Ops:
    return FirstUse(choice).ops
