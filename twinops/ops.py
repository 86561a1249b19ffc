"""The `Ops` bundle, and the `--ops` choice that says which backend serves each op in it."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import InitVar, dataclass, field, make_dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from twinops import fast, reference
from twinops.errors import UsageError, require_known
from twinops.fast.backends import COMPILED, UNCOMPILED, explain_backend
from twinops.fast.decoding.library import states_written_to as states_written_to
from twinops.fast.op import OPS, FastOps
from twinops.outside import OUTSIDE, OutsideKernel, load_function, source_of
from twinops.reference import rotary_tables, video_rotary_tables
from twinops.reference.kimi_delta_attention import log_decay as log_decay

__all__ = ["OP_NAMES", "Ops", "rotary_tables", "video_rotary_tables"]

OP_NAMES = tuple(OPS)
FAST, REFERENCE = "fast", "reference"
_FOR_ALL_OPS = (FAST, COMPILED, REFERENCE)
UNHOOKED = "_twinops_unhooked"  # marks a layer that an op stands in for, which the guard's hooks would prevent
# Wan calls these two as one op, which follows what a user has chosen for them.
_FUSED, _PARTS = "rms_norm_rotary", ("rms_norm", "rotary")


class RegisteredOp(NamedTuple):
    """The record of a user's op, from `parity.register`."""

    reference: Callable[..., Any]
    kernel: OutsideKernel | None
    spec: Any


REGISTERED: dict[str, RegisteredOp] = {}

# `registered` is no field, so `fields(Ops)` lists only ops. `dataclasses.replace` still passes it on.
_Fields: Any = make_dataclass(
    "_Fields",
    [
        *((name, Callable[..., Any], field(default=op.reference)) for name, op in OPS.items()),
        ("registered", InitVar[Mapping[str, Any] | None], field(default=None, kw_only=True)),
    ],
    frozen=True,
    eq=False,
)


@dataclass(frozen=True, eq=False, init=False)
class Ops(_Fields):
    """One function for each op, twinops' own and those registered so far.

    `Ops()` holds the references, and `Ops.parse` mixes backends as `--ops` does. Unless it is given,
    `rms_norm_rotary` runs on any `rms_norm` and `rotary` that are.
    """

    def __init__(self, *args: Any, **functions: Any) -> None:
        registered = {name: op.reference for name, op in REGISTERED.items()} | (functions.pop("registered", None) or {})
        registered |= {name: functions.pop(name) for name in registered.keys() & functions.keys()}
        super().__init__(*args, **functions)
        given = {*OP_NAMES[: len(args)], *functions}
        is_composed = _FUSED not in given and not given.isdisjoint(_PARTS)
        composed = {_FUSED: partial(_norm_then_rotate, self.rms_norm, self.rotary)} if is_composed else {}
        for name, value in {**registered, **composed, "registered": registered}.items():
            object.__setattr__(self, name, value)

    __signature__ = inspect.signature(_Fields)

    @classmethod
    def parse(cls, choice: str) -> "Ops":
        """Build a bundle from text such as "fast", "fast,rotary=reference" or "fast,rotary=my_kernels:rope"."""
        return cls(**{op: _function_for(op, backend) for op, backend in parse_choice(choice).items()})

    def __getattr__(self, name: str) -> Any:
        late = ": it was registered after this bundle was made, so register it sooner" * (name in REGISTERED)
        raise AttributeError(f"these Ops have no {name!r}{late}")

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ops":
        # A copied model (an EMA, a teacher) keeps the same functions, and so the same gate.
        return self


def _norm_then_rotate(
    rms_norm: Callable[..., Tensor],
    rotary: Callable[..., Tensor],
    x: Tensor,
    weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
) -> Tensor:
    return rotary(rms_norm(x.flatten(2), weight, eps).view(x.shape), cos, sin, interleaved=True)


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
    for backend in (REFERENCE, COMPILED) if default != REFERENCE else ():
        if backend in map(pins.get, _PARTS):
            pins.setdefault(_FUSED, backend)
    with_kernels = [*OPS, *(name for name, op in REGISTERED.items() if op.kernel is not None)]
    chosen = dict.fromkeys(with_kernels, default or FAST) | pins
    # A registered op has no backend between its kernel and its reference.
    return {op: REFERENCE if op in REGISTERED and backend == COMPILED else backend for op, backend in chosen.items()}


def idle_pins(choice: str, called: Collection[str]) -> dict[str, str]:
    """Return the pins of `choice` that have reached none of the `called` ops."""
    chosen, named = parse_choice(choice), [part.rpartition("=")[0].strip() for part in choice.split(",")]
    followed = chosen[_FUSED] if _FUSED in called and chosen[_FUSED] in (REFERENCE, COMPILED) else None
    return {op: chosen[op] for op in named if op and op not in called and not (op in _PARTS and chosen[op] == followed)}


def stand_in_for(op: str, called: Collection[str]) -> str | None:
    """Return the called op that `op` is fused into, if there is one."""
    return _FUSED if op in _PARTS and _FUSED in called else None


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
