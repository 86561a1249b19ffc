"""Checks that a fast op agrees with its reference, forward and backward, and the gate that demands them."""

from twinops.parity.cases import Case, OpSpec, Slot
from twinops.parity.certificate import ParityFailure
from twinops.parity.checking import assert_parity, check
from twinops.parity.custom import op_spec
from twinops.parity.gate import Gate
from twinops.parity.registry import register
from twinops.parity.report import Report
from twinops.parity.specs import SPECS
from twinops.parity.trial import judge
from twinops.parity.verdicts import Verdict

__all__ = [
    "SPECS",
    "Case",
    "Gate",
    "OpSpec",
    "ParityFailure",
    "Report",
    "Slot",
    "Verdict",
    "assert_parity",
    "check",
    "judge",
    "op_spec",
    "register",
]
