"""Several linear layers that read one input."""

from torch import Tensor

from twinops import reference
from twinops.fast.op import FastOps, Op
from twinops.fast.projections import torch as backend
from twinops.reference._arguments import check_projections


def shared_projections(
    ops: FastOps,
    x: Tensor,
    weight0: Tensor,
    weight1: Tensor,
    weight2: Tensor | None = None,
    weight3: Tensor | None = None,
    weight4: Tensor | None = None,
    weight5: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Return x @ weight.T for each weight given, in the dtype of x, for x [..., D] and weights [any, D]."""
    weights = check_projections(x, weight0, weight1, weight2, weight3, weight4, weight5)
    return backend.shared_projections(x, weights, ops.dispatch_native("shared_projections", x))


SHARED_PROJECTIONS = Op(reference.shared_projections, shared_projections, "projections", native=True)
