"""The ops that can be checked: twinops' own, and those that users have registered."""

from difflib import get_close_matches

from twinops.errors import UsageError
from twinops.parity.cases import OpSpec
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
    if name not in known:
        nearest = "".join(f" (did you mean {match}?)" for match in get_close_matches(name, known, n=1))
        raise UsageError(f"unknown op {name!r}{nearest}; choose from {', '.join(known)}")
    return known[name]
