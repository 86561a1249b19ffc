"""Fast ops for a loop that is not ours: each signature is certified when it first comes, inside the caller's pass."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from twinops.ops import OP_NAMES, Ops, parse_choice
from twinops.parity.gate import Gate


class FirstUse:
    """`ops` serves any device, with a gate for each, since a model may be moved after it is patched."""

    def __init__(self, choice: str, log: Callable[[str], None] | None = None) -> None:
        parse_choice(choice)
        self._choice, self._log, self._gates = choice, log, dict[str, Gate]()
        self.ops = Ops(**{op: self._by_device(op) for op in OP_NAMES})

    def _by_device(self, op: str) -> Callable[..., Any]:
        def call(x: Tensor, *args: Any, **kwargs: Any) -> Any:
            if str(x.device) not in self._gates:
                self._open(x.device)
            return getattr(self._gates[str(x.device)].ops, op)(x, *args, **kwargs)

        return call

    @torch.compiler.disable
    def _open(self, device: torch.device) -> None:
        self._gates.setdefault(str(device), Gate(self._choice, device, log=self._log, on_first_use=True))

    def write(self, path: Path) -> None:
        first, *others = self._gates.values() or [Gate(self._choice, "cpu")]
        first.write(path, (entry for gate in others for entry in gate.entries))


@cache
def certified(choice: str) -> Ops:
    """One bundle for each choice in a process."""
    return FirstUse(choice).ops
