"""The `Ops` bundle, and the `--ops` choice that says which backend serves each op in it."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import InitVar, dataclass, field, make_dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

from twinops import fast, reference
from twinops.errors import UsageError, require_known
from twinops.fast.backends import COMPILED, UNCOMPILED, explain_backend
from twinops.fast.decoding.library import states_written_to as states_written_to
from twinops.fast.fp8.library import fp8_layers as fp8_layers
from twinops.fast.op import OPS, FastOps
from twinops.outside import OUTSIDE, OutsideKernel, is_outside, load_function, source_of
from twinops.reference import rotary_tables, video_rotary_tables
from twinops.reference.kimi_delta_attention import log_decay as log_decay

__all__ = ["OP_NAMES", "Ops", "rotary_tables", "video_rotary_tables"]

OP_NAMES = tuple(OPS)
FAST, REFERENCE = "fast", "reference"
_FOR_ALL_OPS = (FAST, COMPILED, REFERENCE)
UNHOOKED = "_twinops_unhooked"  # marks a layer that an op stands in for, which the guard's hooks would prevent
# Ops that a model calls in place of others. Where a user has chosen one of those parts, it calls the parts instead.
_PARTS = {
    "rms_norm_rotary": ("rms_norm", "rotary"),
    "decode_delta_rule": ("causal_conv1d_step", "gated_delta_rule", "kimi_delta_attention"),
    "gated_rms_norm": ("rms_norm",),  # only for Gated DeltaNet's sigmoid gate
}


class RegisteredOp(NamedTuple):
    """The record of a user's op, from `parity.register`."""

    reference: Callable[..., Any]
    kernel: OutsideKernel | None
    spec: Any


REGISTERED: dict[str, RegisteredOp] = {}

# The last three are no fields, so `fields(Ops)` lists only ops. `dataclasses.replace` still passes them on.
_Fields: Any = make_dataclass(
    "_Fields",
    [
        *((name, Callable[..., Any], field(default=op.reference)) for name, op in OPS.items()),
        ("by_name", InitVar[Mapping[str, Any] | None], field(default=None, kw_only=True)),
        ("unfused", InitVar[tuple[str, ...] | None], field(default=None, kw_only=True)),
        ("outside", InitVar[frozenset[str] | None], field(default=None, kw_only=True)),
    ],
    frozen=True,
    eq=False,
)


@dataclass(frozen=True, eq=False, init=False)
class Ops(_Fields):
    """One function for each op, twinops' own and those registered so far.

    `Ops()` holds the references, and `Ops.parse` mixes backends as `--ops` does. `unfused` names the fused ops whose
    parts a model must call instead, because a part was given here or to `dataclasses.replace`, or was pinned.
    `outside` names the ops that a user's function serves. A bundle that only wraps another is given that one's.
    """

    def __init__(self, *args: Any, **functions: Any) -> None:
        source, unfused = functions.pop("by_name", None) or {}, functions.pop("unfused", None)
        outside = functions.pop("outside", None)
        if source or unfused is None:
            given = dict(zip(OP_NAMES, args, strict=False)) | functions
            changed = {op for op, function in given.items() if op not in source or function is not source[op]}
            # A function for gated_rms_norm that was written against the first release takes no `activation`.
            unfused = ({*(unfused or ())} - changed) | _fused_around(changed) | (changed & {"gated_rms_norm"})
        registered = {name: op.reference for name, op in REGISTERED.items()}
        registered |= {name: function for name, function in source.items() if name not in OPS}
        registered |= {name: functions.pop(name) for name in registered.keys() & functions.keys()}
        super().__init__(*args, **functions)
        by_name = {op: getattr(self, op) for op in OPS} | registered
        if source or outside is None:
            wrappers = {op for op, function in source.items() if function is by_name[op]} - {*(outside or ())}
            outside = {op for op, function in by_name.items() if not _is_ours(op, function)} - wrappers
        derived = {"by_name": by_name, "unfused": tuple(sorted(unfused)), "outside": frozenset(outside)}
        for name, value in (registered | derived).items():
            object.__setattr__(self, name, value)

    __signature__ = inspect.signature(_Fields)

    @classmethod
    def parse(cls, choice: str) -> "Ops":
        """Build a bundle from text such as "fast", "fast,rotary=reference" or "fast,rotary=my_kernels:rope"."""
        functions = {op: _function_for(op, backend) for op, backend in parse_choice(choice).items()}
        default, pins = _default_and_pins(choice)
        # A pin to kernels, ours or a user's, serves only calls that the model makes anyway.
        differing = {op for op, backend in pins.items() if backend != default and backend in _FOR_ALL_OPS}
        return cls(**functions, unfused=tuple(_fused_around(differing) - pins.keys()))

    def __getattr__(self, name: str) -> Any:
        late = ": it was registered after this bundle was made, so register it sooner" * (name in REGISTERED)
        raise AttributeError(f"these Ops have no {name!r}{late}")

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ops":
        # A copied model (an EMA, a teacher) keeps the same functions, and so the same gate.
        return self


def _is_ours(op: str, function: Callable[..., Any]) -> bool:
    """Return whether a function is twinops' own reference for the op, or one of its fast ops."""
    return op in OPS and (function is OPS[op].reference or isinstance(getattr(function, "__self__", None), FastOps))


def _fused_around(chosen: set[str]) -> set[str]:
    """Return the fused ops that would bypass a chosen op, and are not chosen themselves."""
    return {fused for fused, parts in _PARTS.items() if not chosen.isdisjoint(parts)} - chosen


def op_names() -> list[str]:
    """Return the names of twinops' ops, and then of those registered so far."""
    return [*OPS, *REGISTERED]


@cache
def fast_ops_on(backend: str) -> FastOps:
    """Return twinops' ops on a backend that `fast_backends` lists."""
    shared = {FAST: fast.default, COMPILED: fast.compiled, UNCOMPILED: fast.uncompiled}
    return shared.get(backend) or FastOps(lambda device: backend)


def fast_backends(op: str) -> list[str]:
    return [FAST, COMPILED, UNCOMPILED, *(OPS[op].kernel_backends if op in OPS else ())]


def _function_for(op: str, backend: str) -> Callable[..., Any] | None:
    if ":" in backend:
        function = load_function(backend, "--ops")  # first, since its module may register the op again
        try:
            return OutsideKernel(op, (OPS.get(op) or REGISTERED[op]).reference, function)
        except UsageError as error:
            raise UsageError(f"--ops: {backend} cannot serve {op}: {error}") from error
    if op in REGISTERED:
        return REGISTERED[op].kernel if backend == FAST else REGISTERED[op].reference
    return getattr({FAST: fast, REFERENCE: reference}.get(backend) or fast_ops_on(backend), op)


def parse_choice(choice: str) -> dict[str, str]:
    """Return the backend that `choice` asks for, for each op that has more than a reference. It imports nothing."""
    default, pins = _default_and_pins(choice)
    with_kernels = [*OPS, *(name for name, op in REGISTERED.items() if op.kernel is not None)]
    chosen = dict.fromkeys(with_kernels, default) | pins
    # A registered op has no backend between its kernel and its reference.
    return {op: REFERENCE if op in REGISTERED and backend == COMPILED else backend for op, backend in chosen.items()}


def _default_and_pins(choice: str) -> tuple[str, dict[str, str]]:
    if not isinstance(choice, str):
        raise UsageError(f'ops must be text such as "fast,rotary=reference", not {choice!r}')
    default, pins = None, {}
    for part in choice.split(","):
        op, pinned, backend = (word.strip() for word in part.rpartition("="))
        if pinned:
            require_known("op", op, op_names(), "--ops: ")
            _require_backend(op, backend)
            pins[op] = backend
        elif ":" in backend:
            raise UsageError(f"--ops: say which op {backend} serves, as in fast,gated_delta_rule={backend}")
        else:
            require_known("backend", backend, _FOR_ALL_OPS, "--ops: ")
            if default is not None:
                raise UsageError(f"--ops names both {default} and {backend} for all ops: pin single ops as OP=BACKEND")
            default = backend
    return default or FAST, pins


def describe_idle(choice: str, device: torch.device, called: Collection[str], when: str = "") -> list[str]:
    """Return a line for each pin, and each kernel of the user's, whose op is not among the `called`."""
    pins, lines = _default_and_pins(choice)[1], []
    for op, backend in describe_choice(choice, device).items():
        if op not in called and (op in pins or is_outside(backend)):
            unchecked = f"{backend} has neither run nor been checked"
            result = unchecked if is_outside(backend) else f"{op}={pins[op]} had no effect{when}"
            fused = " and ".join(name for name, parts in _PARTS.items() if op in parts and name in called)
            lines.append(f"the model has not called {op}, so {result}" + f": it calls {fused}" * bool(fused))
    return lines


def _require_backend(op: str, backend: str) -> None:
    if not {*":./"} & {*backend}:
        require_known("backend", backend, [*_FOR_ALL_OPS, *(OPS[op].kernel_backends if op in OPS else ())], "--ops: ")
    elif not all(backend.rpartition(":")):
        raise UsageError(f"--ops: a kernel of your own is MODULE:FUNCTION or FILE.py:FUNCTION, got {backend!r}")
    if backend == FAST and op in REGISTERED and REGISTERED[op].kernel is None:
        raise UsageError(f"--ops: {op} was registered without a kernel: give one to parity.register")


def with_pin(choice: str, op: str, backend: str) -> str:
    others = [part.strip() for part in choice.split(",") if part.partition("=")[0].strip() != op]
    return ",".join([*others, f"{op}={backend}"])


def describe_choice(choice: str, device: torch.device) -> dict[str, str]:
    """Return what runs each op on `device`: triton, compiled, uncompiled, torch, reference, or a user's kernel."""

    def describe(op: str, backend: str) -> str:
        if backend == REFERENCE or ":" in backend:
            return backend
        if op in OPS:
            return fast_ops_on(backend).backend_of(op, device)
        kernel = REGISTERED[op].kernel
        return (kernel and source_of(kernel.function)) or OUTSIDE

    chosen = parse_choice(choice)
    return {op: describe(op, chosen.get(op, REFERENCE)) for op in op_names()}


def describe_backend(backend: str, device: torch.device) -> str:
    """Return a backend from `describe_choice`, and the reason if the device can run no faster one."""
    reason = explain_backend(backend, device)
    return f"{backend}, since {reason}" if reason else backend


def is_kept(group: str, dispatched: Any, args: tuple[Any, ...]) -> bool:
    """Return whether a dispatched call makes a result that some op's record puts in this checkpointing group."""
    return any(op.keep and op.keep.group == group and op.keep.matches(dispatched, args) for op in OPS.values())
