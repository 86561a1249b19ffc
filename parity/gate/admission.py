"""The gate: a call of a fast op runs only once a certificate covers it.

Every call is admitted in one way, by `Gate._admit`: find or make a certificate, and then listen for new builds.
"""

import hashlib
import inspect
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from twinops._compat import guard_scalar
from twinops.errors import UsageError
from twinops.fast.backends import COMPILED, GLUON, TORCH, TRITON, UNCOMPILED, compiling_ahead, why_no_pin
from twinops.fast.builds import LISTENERS, swap_ticket
from twinops.fast.op import OPS, check_call
from twinops.ops import FAST, REFERENCE, Ops, describe_choice, parse_choice, with_pin
from twinops.parity.gate.certificate import (
    Certifier,
    Entry,
    ParityFailure,
    describe_entry,
    proved_builds,
    write_certificate,
)
from twinops.parity.judge.cases import Template, TensorSpec, describe, is_mask_or_index, template_of
from twinops.parity.registry import find_spec
from twinops.reference._types import type_check

Signature = tuple[Any, ...]

NO_CERTIFICATE = "a fast op has no certificate for this call: run it once uncompiled first"
_MOST_KEPT = 2**16  # elements of an integer argument
# Numbered in order, so that a program's tickets, which its compiled graphs hold, are the same each time it runs.
_gate_numbers = itertools.count()


def _feature(value: Any, ragged: bool) -> Any:
    """Return an argument's part of a signature.

    guard_scalar makes a compiled graph hold for these numbers alone, so that it cannot serve an unchecked call.
    """
    if value is not None and ragged and not is_mask_or_index(value):
        return "*"
    if isinstance(value, tuple | list):
        return tuple(_feature(item, False) for item in value)
    if not isinstance(value, Tensor):
        return guard_scalar(value) if isinstance(value, int | float) else value
    shape = tuple(guard_scalar(size) for size in value.shape) if not ragged else ()
    return shape, value.dtype, value.device.type


def _fallbacks(op: str, backend: str) -> list[str]:
    """Return the backends that a refusal offers in place of this one."""
    if op not in OPS or backend in (COMPILED, UNCOMPILED, TORCH):
        return [REFERENCE]
    has_triton = backend == GLUON and TRITON in OPS[op].kernel_backends
    return [FAST if ":" in backend else TRITON if has_triton else COMPILED, REFERENCE]


class _Admitted:
    """A signature that may run. It listens to its calls, and has anything new checked before they return."""

    def __init__(self, gate: "Gate", certifier: Certifier, template: Template, ticket: str) -> None:
        self.gate, self.certifier, self.ticket = gate, certifier, ticket
        # A mask for each of a thousand lengths would fill the GPU. With free sizes, the spec can make another.
        large = {name: x for name, x in template.items() if isinstance(x, Tensor) and x.numel() > _MOST_KEPT}
        self._is_outline = bool(large) and bool(certifier.spec.free(template))
        self._template = {**template, **{name: x.to("meta") for name, x in large.items() if self._is_outline}}
        self.ranged = False  # a certificate for a range of sizes will do
        self.is_exact = False  # checked at these very sizes, and not only in a range
        self.builds: set[str] = set()
        self.settings: set[str] = set()
        LISTENERS[ticket] = self

    @property
    def template(self) -> Template:
        return self.certifier.spec.refit(self._template) if self._is_outline else self._template

    def add(self, entry: Entry) -> None:
        self.is_exact |= not entry["range"]
        self.builds |= proved_builds(entry)
        self.settings.add(entry["setting"])

    def launched(self, build: str) -> None:
        if build not in self.builds:
            self.gate._prove(self, self.template, build)

    def chose(self, arguments: Mapping[str, Any]) -> None:
        spec = self.certifier.spec
        if arguments.keys() <= set(spec.ragged):  # not those of another op, which a foreign function may call
            self.gate._require_setting(self, {**self.template, **arguments})


class Gate:
    """Serve an `--ops` choice as `ops`, in which a fast op runs no call that has not been certified.

    A new call is certified inside `admitting()`, and with `on_first_use` anywhere; elsewhere it is refused. `seconds`
    is the time that certifying has taken. `pin_as` is how a refusal writes another choice.
    """

    def __init__(
        self,
        choice: str,
        device: torch.device | str,
        *,
        log: Callable[[str], None] | None = None,
        on_first_use: bool = False,
        pin_as: str | None = None,
    ) -> None:
        self._device, self._log, self._name = torch.device(device), log, f"gate{next(_gate_numbers)}"
        self.choice, self.backends = choice, describe_choice(choice, self._device)
        self.seconds = 0.0
        # What a new call's certificate covers. With None, a new call is refused.
        self._coverage: Literal["its shapes", "a range"] | None = "a range" if on_first_use else None
        self._log_each = log
        self._admitted: dict[Signature, _Admitted] = {}
        self._entries: dict[int, Entry] = {}  # by identity: one range serves many signatures
        self._cached = 0
        self._told: set[str] = set()
        self._held_back: list[ParityFailure] | None = None
        self._certifiers: dict[str, Certifier] = {}
        pin_as, unguarded = pin_as or ('ops="{}"' if on_first_use else "--ops {}"), Ops.parse(choice)
        for op, backend in self.backends.items():
            if backend != REFERENCE:
                pins = " or ".join(pin_as.format(with_pin(choice, op, other)) for other in _fallbacks(op, backend))
                way_out = f"To go on without it, pass {pins}"
                self._certifiers[op] = Certifier(find_spec(op), getattr(unguarded, op), self._device, backend, way_out)
        self._called_references: set[str] = set()
        references = {op: self._noting(op) for op in parse_choice(choice) if op not in self._certifiers}
        guarded = {op: self._guard(certifier) for op, certifier in self._certifiers.items()}
        self.ops = Ops(**references, **guarded, unfused=unguarded.unfused, outside=unguarded.outside)

    @contextmanager
    def admitting(self, *, ranges: bool = False) -> Iterator[None]:
        """Certify the calls of a forward pass at their own shapes. It keeps no graph, and only the ops are compiled.

        With `ranges`, as for decoding, a certificate covers a range of sizes around its call.
        """
        known, cached, seconds = len(self._entries), self._cached, self.seconds
        before = self._coverage, self._log_each
        self._coverage, self._log_each = "a range" if ranges else "its shapes", None
        try:
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self._coverage, self._log_each = before
        if len(self._entries) > known and self._log:
            calls, cached, seconds = len(self._entries) - known, self._cached - cached, self.seconds - seconds
            self._log(f"certified {calls} calls ({cached} from the cache) in {seconds:.2f} s")

    @contextmanager
    def rehearsing(self) -> Iterator[Ops]:
        """Yield ops that give garbage, and meanwhile compile all that their calls' certificates will launch."""

        def rehearsal(certifier: Certifier, *args: Any, **kwargs: Any) -> Any:
            call = inspect.signature(certifier.spec.reference).bind(*args, **kwargs)
            call.apply_defaults()
            certifier.rehearse(template_of(call.arguments, certifier.spec.ragged))
            return certifier.function(*args, **kwargs)

        start = time.perf_counter()
        with compiling_ahead(self._device), torch.no_grad(), torch.compiler.set_stance("force_eager"):
            rehearsed = {op: partial(rehearsal, certifier) for op, certifier in self._certifiers.items()}
            yield Ops(**rehearsed, unfused=self.ops.unfused)
        self.seconds += time.perf_counter() - start

    @contextmanager
    def holding_back(self) -> Iterator[list[ParityFailure]]:
        """Put the first failure into the list and let the pass finish on the references, since other ranks wait."""
        self._held_back = failures = list[ParityFailure]()
        try:
            yield failures
        finally:
            self._held_back = None

    @property
    def entries(self) -> list[Entry]:
        return list(self._entries.values())

    @property
    def certified_ops(self) -> list[str]:
        return list(dict.fromkeys(entry["op"] for entry in self._entries.values()))

    @property
    def called_ops(self) -> set[str]:
        return {*self.certified_ops, *self._called_references}

    def write(self, path: Path, others: Iterable[Entry] = (), blocks: Iterable[Entry] = ()) -> None:
        """Write certificate.json, with the entries of `others` ranks and of compiled `blocks`. Each stands once."""
        write_certificate(path, self.backends, (*self.entries, *others), blocks)

    def _noting(self, op: str) -> Callable[..., Any]:
        """Return the op's reference, which also records that it was called."""
        reference = find_spec(op).reference

        def noted(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling():  # a model's first pass is never compiled
                self._called_references.add(op)
            return reference(*args, **kwargs)

        return noted

    def _guard(self, certifier: Certifier) -> Callable[..., Any]:
        spec, function = certifier.spec, certifier.function
        parameters = inspect.signature(spec.reference).parameters
        names, ragged, op = tuple(parameters), spec.ragged, spec.name
        defaults = {name: one.default for name, one in parameters.items() if one.default is not one.empty}
        check_types = type_check(spec.reference) if op in OPS else None  # a user's annotations promise nothing

        @torch.compiler.assume_constant_result
        def ticket_of(signature: Signature) -> str:
            return self._admitted[signature].ticket if self._covers(signature) else ""

        def bind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Signature, dict[str, Any]]:
            """Return the signature and arguments. The gate's name is in it, so another gate's graphs cannot serve."""
            given = {**defaults, **dict(zip(names, args)), **kwargs}  # noqa: B905
            signature = (self._name, op, *(_feature(given.get(name), name in ragged) for name in names))
            return signature, {name: given[name] for name in names if name in given}

        def run(signature: Signature, arguments: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if ragged and not torch.compiler.is_dynamo_compiling():
                self._require_setting(self._admitted[signature], arguments)
            before = swap_ticket(ticket_of(signature))
            try:
                return function(*args, **kwargs)
            finally:
                swap_ticket(before)

        def guarded(*args: Any, **kwargs: Any) -> Any:
            if check_types is not None:
                check_types(args, kwargs)
            signature, arguments = bind(args, kwargs)
            if ticket_of(signature):
                return run(signature, arguments, args, kwargs)
            if torch.compiler.is_dynamo_compiling() and self._coverage is None:
                raise ParityFailure(f"{op} has no certificate for this call: run it inside Gate.admitting() first")
            if not self._admit(certifier, signature, arguments, args, kwargs):
                return spec.reference(*args, **kwargs)
            return run(*bind(args, kwargs), args, kwargs)  # after a graph break, the sizes may be symbols again

        return guarded

    def _covers(self, signature: Signature) -> bool:
        admitted = self._admitted.get(signature)
        return admitted is not None and (admitted.is_exact or self._coverage != "its shapes")

    @torch.compiler.disable(reason=NO_CERTIFICATE)
    def _admit(
        self,
        certifier: Certifier,
        signature: Signature,
        arguments: Mapping[str, Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> bool:
        """Certify a new signature. Return False if that failed and the failure is held back."""
        if self._covers(signature):  # since the calling graph was compiled
            return True
        spec = certifier.spec
        if spec.name in OPS:
            check_call(spec.name, args, kwargs)
        pin = parse_choice(self.choice).get(spec.name, FAST)
        if reason := why_no_pin(pin, self._device):
            raise UsageError(f"{spec.name}={pin} cannot run on {self._device}, since {reason}: leave that pin out")
        if self._device.type == "mps":
            raise UsageError('a fast op is checked in fp64, which mps lacks: pass ops="reference", or use the CPU')
        start, template = time.perf_counter(), template_of(arguments, spec.ragged)
        if self._coverage is None:
            call = f"{spec.name}({describe(template, spec.ragged)})"
            raise ParityFailure(f"{call} has no certificate: run it inside Gate.admitting() first")
        for name, x in arguments.items():
            if isinstance(template[name], TensorSpec) and x.device.type != self._device.type:
                raise ValueError(f"{spec.name}'s {name} is not on {self._device}, the device of its gate")
        ticket = hashlib.sha256(repr(signature).encode()).hexdigest()[:16]
        admitted = self._admitted.get(signature) or _Admitted(self, certifier, template, ticket)
        # An outside kernel's builds are unknown, and may follow the sizes.
        admitted.ranged = self._coverage == "a range" and not certifier.is_outside
        self.seconds += time.perf_counter() - start
        if not self._prove(admitted, template):
            return False
        self._admitted[signature] = admitted
        return True

    @torch.compiler.disable
    def _require_setting(self, admitted: _Admitted, arguments: Mapping[str, Any]) -> None:
        spec = admitted.certifier.spec
        if spec.setting(arguments) not in admitted.settings:
            self._prove(admitted, template_of(arguments, spec.ragged))

    def _prove(self, admitted: _Admitted, template: Template, build: str | None = None) -> bool:
        """Find or make an entry for the call. Return False if that failed and the failure is held back."""
        if self._held_back:
            return False
        certifier, start = admitted.certifier, time.perf_counter()
        try:
            found = certifier.in_range(template, build) if admitted.ranged else None
            found = found or certifier.cached(template, build)
            entry = found or certifier.certify(template, ranged=admitted.ranged, build=build)
        except ParityFailure as failure:
            if self._held_back is None:
                raise
            self._held_back.append(failure)
            return False
        finally:
            self.seconds += (seconds := time.perf_counter() - start)
        self._cached += found is not None and id(entry) not in self._entries
        self._entries[id(entry)] = entry
        admitted.add(entry)
        if self._log_each and not found:
            cause = f", on the new build {build}," * bool(build)
            self._log_each(f"certified {describe_entry(entry)}{cause} in {seconds:.1f} s")
        if self.backends[entry["op"]] == GLUON:
            self._tell_kernels(entry)
        return True

    def _tell_kernels(self, entry: Entry) -> None:
        """Name a call's kernels, once for each set of them: Gluon's do not serve every call."""
        kernels = ", ".join(sorted({build.split()[0] for build in entry["verdicts"][0]["builds"]}))
        if self._log and kernels and kernels not in self._told:
            self._told.add(kernels)
            self._log(f"{entry['op']} runs the kernels {kernels}")
