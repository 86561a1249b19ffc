"""Users' own ops, and the spec of any op by its name."""

from collections.abc import Callable
from typing import Any

from twinops.errors import UsageError, require_known
from twinops.ops import REGISTERED, Ops, RegisteredOp, op_names
from twinops.outside import OutsideKernel
from twinops.parity.judge.cases import OpSpec
from twinops.parity.specs import SPECS


def register(spec: OpSpec, kernel: Callable[..., Any] | None = None) -> OpSpec:
    """Make an op of your own known by its name. Registering a name again replaces it.

    `Ops` then serves it: by `kernel` under "fast", gated and audited as twinops' own are, and else by its reference.
    """
    if not isinstance(spec, OpSpec):
        raise UsageError(f"register takes a spec from op_spec and then a kernel, not a {type(spec).__name__} first")
    if spec.name in SPECS:
        pin = f", or serve that one with --ops fast,{spec.name}=MODULE:FUNCTION"
        raise UsageError(f"{spec.name} is one of twinops' ops: give yours another name{pin}")
    if kernel is not None and not callable(kernel):
        raise UsageError(f"the kernel of {spec.name} is a {type(kernel).__name__}, which cannot be called")
    if hasattr(Ops, spec.name) or (kernel is not None and not spec.name.isidentifier()):
        raise UsageError(f"Ops cannot serve an op named {spec.name!r}: give op_spec another name")
    served = None if kernel is None else OutsideKernel(spec.name, spec.reference, kernel)
    REGISTERED[spec.name] = RegisteredOp(spec.reference, served, spec)
    return spec


def find_spec(name: str) -> OpSpec:
    require_known("op", name, op_names())
    return SPECS[name] if name in SPECS else REGISTERED[name].spec
