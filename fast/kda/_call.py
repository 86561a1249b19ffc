"""What a call has beside a `ScanCall`, and what its kernels keep. Tracing needs the shapes without importing Triton."""

from typing import NamedTuple

from torch import Tensor

from twinops.fast.delta_rule._chunks import Chunks


class DecayGate(NamedTuple):
    """The parameters that turn a raw g into log decays. With no `a_log`, g holds them already."""

    a_log: Tensor | None
    dt_bias: Tensor | None
    lower_bound: float | None


def allocate_products(chunks: Chunks) -> Tensor:
    """Return a buffer for the decayed products of each slot and value head, from which the backward makes dbeta."""
    slots, heads, _, chunk = chunks.factors.shape
    return chunks.triangles.new_empty(slots, heads, chunk, chunk)
