"""One spec an op."""

from twinops.parity.specs.conv import CAUSAL_CONV1D, CAUSAL_CONV1D_STEP
from twinops.parity.specs.cross_entropy import LINEAR_CROSS_ENTROPY
from twinops.parity.specs.delta_rule import GATED_DELTA_RULE
from twinops.parity.specs.norms import ADD_RMS_NORM, GATED_RMS_NORM, RMS_NORM
from twinops.parity.specs.rotary import ROTARY

SPECS = {
    spec.name: spec
    for spec in (
        RMS_NORM,
        ADD_RMS_NORM,
        GATED_RMS_NORM,
        ROTARY,
        CAUSAL_CONV1D,
        CAUSAL_CONV1D_STEP,
        LINEAR_CROSS_ENTROPY,
        GATED_DELTA_RULE,
    )
}
