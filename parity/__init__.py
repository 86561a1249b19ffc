"""Checks that a fast op agrees with its reference, forward and backward, and the gate that demands them."""

from twinops.parity.check.api import assert_parity, check
from twinops.parity.check.report import Report
from twinops.parity.gate.admission import Gate
from twinops.parity.gate.certificate import ParityFailure
from twinops.parity.judge.cases import Case, OpSpec, TensorSpec
from twinops.parity.judge.fault_kinds import FaultKind
from twinops.parity.judge.trial import judge
from twinops.parity.judge.verdicts import Verdict
from twinops.parity.registry import register
from twinops.parity.specs import SPECS
from twinops.parity.specs.custom import op_spec

Slot = TensorSpec  # its released name

__all__ = [
    "SPECS",
    "Case",
    "FaultKind",
    "Gate",
    "OpSpec",
    "ParityFailure",
    "Report",
    "Slot",
    "TensorSpec",
    "Verdict",
    "assert_parity",
    "check",
    "judge",
    "op_spec",
    "register",
]
