from torch import Tensor
from torch.nn.functional import linear

from twinops.reference._arguments import check_projections
from twinops.reference._common import without_autocast
from twinops.reference._types import type_checked


@type_checked
def shared_projections(
    x: Tensor,
    weight0: Tensor,
    weight1: Tensor,
    weight2: Tensor | None = None,
    weight3: Tensor | None = None,
    weight4: Tensor | None = None,
    weight5: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Return x @ weight.T for each weight given, for x [..., D] and weights [any, D].

    Weights are rounded to the dtype of x, as autocast rounds them, and the matmuls run in that dtype.
    """
    weights = check_projections(x, weight0, weight1, weight2, weight3, weight4, weight5)
    with without_autocast(x):
        return tuple(linear(x, weight.to(x.dtype)) for weight in weights)
