"""The ops of a run and their checks: the gate, the taps, the check of compiled blocks, and the certificate."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch

from twinops import _compat
from twinops.files import writing
from twinops.ops import Ops, describe_choice, parse_choice
from twinops.parity import Gate, ParityFailure
from twinops.parity.gate.compiled_blocks import CompileCheck, start_compile_workers
from twinops.parity.gate.first_use import Host, hosted_by
from twinops.parity.guard.tracing import Taps
from twinops.train.parallel.ranks import Ranks
from twinops.train.parallel.shards import local
from twinops.train.step.execution import Execution


class CheckedOps:
    """Models are built on `taps.ops`, which passes each call to the gate of the present choice of ops."""

    def __init__(self, choice: str, execution: Execution, ranks: Ranks, log: Callable[[str], None] | None) -> None:
        self._execution, self._ranks, self._log = execution, ranks, log
        self.taps = Taps(Ops())
        self.compile_check = CompileCheck(
            self.taps.served_by,
            lambda: Ops.parse(self._choice),
            local=local,
            exchanges=execution.layout.sequence * execution.layout.tensor > 1,
            log=log,
        )
        self.forces_eager = False  # an op was pinned to its reference, which a compiled block cannot hold
        self.has_unchecked_block = False  # on any rank, in the latest step
        self._unaudited: set[str] = set()
        self._open_gate(choice)

    def switch_to(self, choice: str) -> None:
        """Serve the models with another choice of ops, through a new gate."""
        self._open_gate(choice)
        # Not `gate.backends`, where any op that was registered without a kernel counts as a reference.
        self.forces_eager = self._execution.compile and "reference" in parse_choice(choice).values()

    def _open_gate(self, choice: str) -> None:
        device = self._execution.device
        self._choice, self.gate = choice, Gate(choice, device, log=self._log, on_first_use=True, pin_as="--ops {}")
        self.taps.serving = self.gate.ops
        # A patched module that asks for `fast` follows --ops. One that was pinned to `compiled` stays there.
        compiled = describe_choice("compiled", device)
        self._served = {
            op: ("fast", "compiled") if backend in (compiled.get(op), "reference") else ("fast",)
            for op, backend in self.gate.backends.items()
        }
        self._host = Host(self.taps.ops, device.type, self._served, self._say_unaudited)

    def _say_unaudited(self, op: str, backend: str) -> None:
        if self._log and op not in self._unaudited:
            self._unaudited.add(op)
            why = "on another device" if backend in self._served[op] else f"pinned to {backend}, unlike --ops"
            self._log(f"{op} in a patched module is certified but not audited, since it is {why}")

    def hosting(self) -> AbstractContextManager[None]:
        """Serve patched modules and `twinops.nn` too, for the forward and backward passes in here."""
        return hosted_by(self._host)

    @contextmanager
    def admitting(self, *, ranges: bool) -> Iterator[None]:
        """Run forward passes eagerly and without gradients, and certify their new op calls."""
        with self._deferring_failures() as failures, self.hosting(), self.gate.admitting(ranges=ranges):
            yield
        self._raise_on_all_ranks(failures)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Wrap the passes of a step. Afterwards, the ranks agree on what its checks have found."""
        stance = torch.compiler.set_stance
        with self._deferring_failures() as failures, stance("force_eager") if self.forces_eager else nullcontext():
            yield
        unchecked, failed = self._ranks.all_reduce_max([self.compile_check.is_unsure, bool(failures)])
        self.has_unchecked_block = bool(unchecked)
        self.compile_check.conclude(again=bool(unchecked or failed))
        if failed:
            self._raise_on_all_ranks(failures)

    @contextmanager
    def _deferring_failures(self) -> Iterator[list[ParityFailure]]:
        """Collect failed checks in a list if there are other ranks, which wait for this one's collectives."""
        if self._ranks.size == 1:
            yield []
            return
        with self.gate.holding_back() as failures, self.compile_check.holding_back(failures):
            yield failures

    def _raise_on_all_ranks(self, failures: list[ParityFailure]) -> None:
        with self._ranks.together():
            if failures:
                raise failures[0]

    @property
    def can_compile_ahead(self) -> bool:
        """Return whether every op is served by its built-in GPU backend."""
        backends = {self.gate.backends[op] for op in parse_choice(self._choice)}
        return self._execution.device.type == "cuda" and backends - {"gluon"} == {"triton", "torch"}

    def compile_ahead(self, forward: Callable[[], object]) -> None:
        """Compile the kernels of all ops side by side, during a forward pass in which the ops return garbage."""
        if self._execution.compile:
            start_compile_workers()
        began = time.perf_counter()
        with self.gate.rehearsing() as ops, self.taps.served_by(ops), self._execution.autocast():
            forward()
            if self._execution.compile:
                _ = _compat.compile_fx  # its import takes seconds, and the host is only waiting
        if self._log:
            self._log(f"compiled the kernels in {time.perf_counter() - began:.1f} s")

    def write_certificate(self, path: Path) -> None:
        by_rank = self._ranks.gather((self.gate.entries, self.compile_check.entries))
        with self._ranks.together(patient=True), writing(path):
            if self._ranks.is_main:
                calls, blocks = ([entry for one in kind for entry in one] for kind in zip(*by_rank, strict=True))
                self.gate.write(path, calls, blocks)
