"""Checks that a fast op agrees with its reference, forward and backward, and the gate that demands them."""

from twinops.parity.cases import Case, OpSpec, Slot
from twinops.parity.certificate import ParityFailure
from twinops.parity.gate import Gate
from twinops.parity.specs import SPECS
from twinops.parity.trial import Verdict, judge

__all__ = ["SPECS", "Case", "Gate", "OpSpec", "ParityFailure", "Slot", "Verdict", "judge"]
