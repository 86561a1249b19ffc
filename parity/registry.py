"""The ops that can be checked: twinops' own, and those that users have registered."""

from twinops.errors import UsageError, require_known
from twinops.parity.judge.cases import OpSpec
from twinops.parity.specs import SPECS

_REGISTERED: dict[str, OpSpec] = {}


def register(spec: OpSpec) -> OpSpec:
    """Make an op of your own known by its name. Registering a name again replaces it."""
    if spec.name in SPECS:
        raise UsageError(f"{spec.name} is one of twinops' ops: give yours another name")
    _REGISTERED[spec.name] = spec
    return spec


def find_spec(name: str) -> OpSpec:
    known = SPECS | _REGISTERED
    require_known("op", name, known)
    return known[name]
