"""One spec an op."""

from twinops.parity.specs.block_sparse import BLOCK_SPARSE_ATTENTION
from twinops.parity.specs.conv import CAUSAL_CONV1D, CAUSAL_CONV1D_STEP
from twinops.parity.specs.cross_entropy import LINEAR_CROSS_ENTROPY
from twinops.parity.specs.delta_rule import GATED_DELTA_RULE
from twinops.parity.specs.dense_attention import DENSE_ATTENTION
from twinops.parity.specs.frame_causal import FRAME_CAUSAL_ATTENTION
from twinops.parity.specs.norms import ADD_RMS_NORM, GATED_RMS_NORM, RMS_NORM
from twinops.parity.specs.projections import SHARED_PROJECTIONS
from twinops.parity.specs.rotary import ROTARY
from twinops.parity.specs.sliding_tile import SLIDING_TILE_ATTENTION
from twinops.parity.specs.video_sparse import SELECT_TILES, VIDEO_SPARSE_ATTENTION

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
        BLOCK_SPARSE_ATTENTION,
        SELECT_TILES,
        VIDEO_SPARSE_ATTENTION,
        SLIDING_TILE_ATTENTION,
        FRAME_CAUSAL_ATTENTION,
        DENSE_ATTENTION,
        SHARED_PROJECTIONS,
    )
}
