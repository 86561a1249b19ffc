"""The one record of an op, and the table of them.

`Ops`, the gate, the sweep, activation checkpointing, `twinops.nn`, `doctor` and the benchmarks all read `OPS`.
"""

import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Concatenate, Generic, Literal, NamedTuple, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor

from twinops.fast.backends import (
    GLUON,
    KERNELS,
    TORCH,
    TRITON,
    SizeLimit,
    check_triton_limits,
    default_backend,
    runs_gluon,
)
from twinops.fast.builds import current_ticket
from twinops.reference._types import type_checked

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Every other module in an op's folder is a backend, unless its name starts with an underscore.
_NOT_BACKENDS = ("configs", "library")


def library_op(name: str) -> Any:
    """Return one of twinops' `torch.library` ops, as a checkpointing policy is shown it."""
    return getattr(torch.ops.twinops, name).default


class Keep(NamedTuple):
    """Which dispatched calls hold an op's result, and which checkpointing setting keeps them for the backward."""

    group: Literal["attention", "matmul", "scan", "residual"]
    matches: Callable[[Any, tuple[Any, ...]], bool]  # given the dispatched op and its arguments

    @classmethod
    def calls_of(cls, group: Literal["attention", "matmul", "scan"], *names: str) -> "Keep":
        ops = tuple(map(library_op, names))
        return cls(group, lambda op, args: op in ops)


@dataclass(frozen=True)
class Op(Generic[Arguments, Result]):
    """One of twinops' ops. Its folder is the package that defines `entry`."""

    reference: Callable[..., Any]
    entry: Callable[Concatenate["FastOps", Arguments], Result]  # checks the arguments, and calls the library op
    spec_module: str  # in parity/specs, which has the spec under the op's name in capitals
    keep: Keep | None = field(default=None, kw_only=True)
    native: bool = field(default=False, kw_only=True)  # it runs PyTorch's own kernels, on any backend but gluon

    @property
    def name(self) -> str:
        return self.reference.__name__

    @property
    def kernel_backends(self) -> list[str]:
        """Return the backends in its folder beside torch.py, such as triton."""
        files = (module.name for module in pkgutil.iter_modules(sys.modules[self.entry.__module__].__path__))
        return [name for name in files if name not in (TORCH, *_NOT_BACKENDS) and not name.startswith("_")]


OPS: dict[str, Op[..., Any]] = {}
_WITH_GLUON: set[str] = set()


class FastOps:
    """Every op as a method, on the backend that `choose` names for a device.

    With `prefer_gluon`, an op that has Gluon kernels takes them in place of Triton's where they run.
    """

    def __init__(self, choose: Callable[[torch.device], str], *, prefer_gluon: bool = False) -> None:
        self._choose, self._prefer_gluon = choose, prefer_gluon

    if TYPE_CHECKING:

        def __getattr__(self, op: str) -> Callable[..., Any]: ...

    def add(self, op: Op[Arguments, Result]) -> Callable[Arguments, Result]:
        """Enter an op in `OPS` and make it a method of every instance. Return it as this instance's."""
        OPS[op.name] = op
        if GLUON in op.kernel_backends:
            _WITH_GLUON.add(op.name)
        setattr(FastOps, op.name, type_checked(op.entry))
        return getattr(self, op.name)

    def backend(self, device: torch.device) -> str:
        """Return what runs on `device`: triton, compiled or uncompiled."""
        return self._choose(device)

    def backend_of(self, op: str, device: torch.device) -> str:
        """Return what runs `op` on `device`: as `backend`, or gluon, or torch for an op on PyTorch's own kernels."""
        if OPS[op].native and op not in _WITH_GLUON:
            return TORCH
        backend = self._own_backend(op, device)
        return TORCH if OPS[op].native and backend != GLUON else backend

    def _own_backend(self, op: str, device: torch.device) -> str:
        backend = self.backend(device)
        return (
            GLUON if backend == TRITON and self._prefer_gluon and op in _WITH_GLUON and runs_gluon(device) else backend
        )

    def begin_native(self) -> None:
        """Mark the end of the argument checks in an op that needs no `dispatch`."""

    def dispatch_native(self, op: str, x: Tensor) -> str:
        """Return the `backend` argument of an op on PyTorch's kernels that also has some in Gluon, for bf16."""
        self.begin_native()
        is_gluon = x.dtype == torch.bfloat16 and self._own_backend(op, x.device) == GLUON
        return self.dispatch(op, x) if is_gluon else TORCH

    def dispatch(self, op: str, x: Tensor, *others: Tensor | None, limit: SizeLimit | None = None) -> str:
        """Return a library op's `backend` argument: the name, and after an @ the ticket of any gate.

        Raise ValueError if that backend cannot take these tensors.
        """
        backend = self._own_backend(op, x.device)
        if backend == GLUON and not self._prefer_gluon and not runs_gluon(x.device):  # pinned by name
            raise ValueError(f"the Gluon {op} needs a Hopper GPU (sm_90), and {x.device} is not: leave {op} to `fast`")
        if backend in KERNELS:
            check_triton_limits(op, x, *others, limit=limit)
        return f"{backend}@{current_ticket()}"


class _ArgumentsAccepted(Exception):
    pass


class _ChecksOnly(FastOps):
    """Stops each op at the end of its argument checks."""

    def begin_native(self) -> NoReturn:
        raise _ArgumentsAccepted

    def backend(self, device: torch.device) -> NoReturn:
        raise _ArgumentsAccepted


def check_call(op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raise what `op` would for a wrong shape, dtype or device, without running it."""
    with suppress(_ArgumentsAccepted), torch.no_grad():
        getattr(_ChecksOnly(default_backend), op)(*args, **kwargs)
