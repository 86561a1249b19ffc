"""The only way from a trainer to a fast op."""

import inspect
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from twinops.ops import Ops, describe_choice
from twinops.parity.cases import OpSpec, Slot, describe, is_mask_or_index, template_of
from twinops.parity.certificate import Entry, ParityFailure, certify, write_certificate
from twinops.parity.environment import describe_environment
from twinops.parity.specs import SPECS


def _feature(value: Any, ragged: bool) -> Any:
    """guard_scalar makes a compiled graph hold for these numbers alone, so that it cannot serve an unchecked call."""
    if value is not None and ragged and not is_mask_or_index(value):
        return "*"
    if isinstance(value, tuple | list):
        return tuple(_feature(item, False) for item in value)
    if not isinstance(value, Tensor):
        return guard_scalar(value) if isinstance(value, int | float) else value
    return (() if ragged else tuple(guard_scalar(size) for size in value.shape)), value.dtype, value.device.type


class Gate:
    """`ops` is the bundle for an `--ops` choice, in which a fast op refuses any call that has not been certified.

    Calls made inside `admitting()` are certified as they come. `seconds` is the time that this has taken. With
    `on_first_use`, all calls are.
    """

    def __init__(
        self,
        choice: str,
        device: torch.device | str,
        *,
        log: Callable[[str], None] | None = None,
        on_first_use: bool = False,
    ) -> None:
        self._choice, self._device, self._log = choice, torch.device(device), log
        self.backends = describe_choice(choice, self._device)
        self.seconds, self._pin_as = 0.0, 'ops="{}"' if on_first_use else "--ops {}"
        self._admitting = self._on_first_use = on_first_use
        self._admitted: set[tuple[Any, ...]] = set()
        self._entries: list[Entry] = []
        self._cached = 0
        self._held_back: list[ParityFailure] | None = None
        unguarded = Ops.parse(choice)
        fast_ops = [op for op, backend in self.backends.items() if backend != "reference"]
        self.ops = Ops(**{op: self._guard(SPECS[op], getattr(unguarded, op)) for op in fast_ops})

    @contextmanager
    def admitting(self) -> Iterator[None]:
        """Run a forward pass in here, between steps. It is not compiled and keeps no graph."""
        known, cached, seconds = len(self._entries), self._cached, self.seconds
        before, self._admitting = self._admitting, True
        try:
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self._admitting = before
        if len(self._entries) > known and self._log:
            calls, cached, seconds = len(self._entries) - known, self._cached - cached, self.seconds - seconds
            self._log(f"certified {calls} calls ({cached} from the cache) in {seconds:.2f} s")

    @contextmanager
    def holding_back(self) -> Iterator[list[ParityFailure]]:
        """The first failure goes into the list, and the pass ends on the references: other ranks wait for it."""
        self._held_back = failures = list[ParityFailure]()
        try:
            yield failures
        finally:
            self._held_back = None

    @property
    def entries(self) -> list[Entry]:
        return list(self._entries)

    @property
    def certified_ops(self) -> list[str]:
        return list(dict.fromkeys(entry["op"] for entry in self._entries))

    def write(self, path: Path, others: Iterable[Entry] = ()) -> None:
        """`others` are the entries of other ranks. Those for the same call in the same environment stand once."""
        entries: dict[str, Entry] = {}
        for entry in (*self._entries, *others):
            entries.setdefault(repr([entry[key] for key in ("op", "signature", "environment")]), entry)
        write_certificate(path, list(entries.values()), self.backends)

    def _guard(self, spec: OpSpec, function: Callable[..., Any]) -> Callable[..., Any]:
        parameters = inspect.signature(spec.reference).parameters
        names, ragged, op = tuple(parameters), spec.ragged, spec.name
        defaults = {name: one.default for name, one in parameters.items() if one.default is not one.empty}

        @torch.compiler.assume_constant_result
        def is_admitted(signature: tuple[Any, ...]) -> bool:
            return signature in self._admitted

        def guarded(*args: Any, **kwargs: Any) -> Any:
            given = {**defaults, **dict(zip(names, args)), **kwargs}  # noqa: B905
            signature = (op, *(_feature(given.get(name), name in ragged) for name in names))
            if self._on_first_use and not is_admitted(signature):
                self._admit_apart(spec, function, {name: given[name] for name in names if name in given}, signature)
            elif not is_admitted(signature):
                if torch.compiler.is_dynamo_compiling():
                    raise ParityFailure(f"{op} has no certificate for this call: run it inside Gate.admitting() first")
                try:
                    if not self._held_back:
                        self._admit(spec, function, {name: given[name] for name in names if name in given}, signature)
                except ParityFailure as failure:
                    if self._held_back is None:
                        raise
                    self._held_back.append(failure)
                if self._held_back:
                    return spec.reference(*args, **kwargs)
            return function(*args, **kwargs)

        return guarded

    @torch.compiler.disable
    def _admit_apart(
        self, spec: OpSpec, function: Callable[..., Any], arguments: dict[str, Any], signature: tuple[Any, ...]
    ) -> None:
        """On a new thread, free of the caller's modes: checkpointing would take the check's tensors for its own."""

        def admit() -> None:
            with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
                self._admit(spec, function, arguments, signature)

        if signature in self._admitted:  # since the calling graph was compiled
            return
        seconds, cached = self.seconds, self._cached
        with ThreadPoolExecutor(1) as thread:
            thread.submit(admit).result()
        if self._log and self._cached == cached:
            self._log(f"certified {spec.name}({self._entries[-1]['signature']}) in {self.seconds - seconds:.1f} s")

    def _admit(
        self, spec: OpSpec, function: Callable[..., Any], arguments: dict[str, Any], signature: tuple[Any, ...]
    ) -> None:
        template = template_of(arguments, spec.ragged)
        if not self._admitting:
            call = f"{spec.name}({describe(template, spec.ragged)})"
            raise ParityFailure(f"{call} has no certificate: run it inside Gate.admitting() first")
        drawn = [x for name, x in arguments.items() if isinstance(template[name], Slot)]
        if any(x.device.type != self._device.type for x in drawn):
            raise ValueError(f"{spec.name} got a tensor that is not on {self._device}, the device of its gate")
        start = time.perf_counter()
        environment = describe_environment(self._device, self.backends[spec.name])
        entry, cached = certify(spec, template, function, self._device, environment, self._choice, self._pin_as)
        self._admitted.add(signature)
        self._entries.append(entry)
        self._cached += cached
        self.seconds += time.perf_counter() - start
