"""Fast ops for a loop that is not ours: each call is certified when it first comes, inside the caller's pass."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from twinops.ops import OP_NAMES, Ops, parse_choice
from twinops.parity.gate.admission import Gate


class Host(NamedTuple):
    """A run that serves patched models and `twinops.nn` itself, so that its certificate, audits and pins cover them."""

    ops: Ops
    device_type: str
    forms: Mapping[str, tuple[str, ...]]  # for each op, the forms of a module that the run serves
    left_out: Callable[[str, str], None]  # is told the op and the form of any other fast call


class _Hosting:
    host: Host | None = None


_hosting = _Hosting()


@contextmanager
def hosted_by(host: Host) -> Iterator[None]:
    """Whole passes go in here, forward and backward, so that a recomputed block finds the same ops."""
    before, _hosting.host = _hosting.host, host
    try:
        yield
    finally:
        _hosting.host = before


class FirstUse:
    """`ops` serves any device, with a gate for each, since a model may be moved after it is patched."""

    def __init__(self, choice: str, log: Callable[[str], None] | None = None) -> None:
        forms = parse_choice(choice)
        self._choice, self._log, self._gates = choice, log, dict[str, Gate]()
        self.ops = Ops(**{op: self._by_device(op, forms[op]) for op in OP_NAMES})

    @property
    def gates(self) -> list[Gate]:
        return list(self._gates.values())

    def _by_device(self, op: str, form: str) -> Callable[..., Any]:
        def call(x: Tensor, *args: Any, **kwargs: Any) -> Any:
            if (host := _hosting.host) is not None and form != "reference":
                if x.device.type == host.device_type and form in host.forms[op]:
                    return getattr(host.ops, op)(x, *args, **kwargs)
                if not torch.compiler.is_compiling():
                    host.left_out(op, form)
            if str(x.device) not in self._gates:
                self._open(x.device)
            return getattr(self._gates[str(x.device)].ops, op)(x, *args, **kwargs)

        return call

    @torch.compiler.disable
    def _open(self, device: torch.device) -> None:
        self._gates.setdefault(str(device), Gate(self._choice, device, log=self._log, on_first_use=True))

    def write(self, path: Path) -> None:
        first, *others = self.gates or [Gate(self._choice, "cpu")]
        first.write(path, (entry for gate in others for entry in gate.entries))


@cache
def certified(choice: str) -> Ops:
    """One bundle for each choice in a process."""
    return FirstUse(choice).ops
