"""A language model's head and loss in one op."""

from torch import Tensor, is_grad_enabled

from twinops import reference
from twinops.fast.cross_entropy import library
from twinops.fast.op import FastOps, Op
from twinops.reference._arguments import check_cross_entropy


def linear_cross_entropy(
    ops: FastOps, x: Tensor, weight: Tensor, labels: Tensor, *, ignore_index: int = -100
) -> Tensor:
    """Return the summed cross-entropy of x [..., D] @ weight [vocabulary, D].T, without holding all logits."""
    check_cross_entropy(x, weight, labels)
    backend = ops.dispatch("linear_cross_entropy", x, weight)
    want_dx, want_dweight = (is_grad_enabled() and tensor.requires_grad for tensor in (x, weight))
    rows, labels = x.reshape(x.shape[:-1].numel(), x.shape[-1]), labels.reshape(-1)
    loss, *_ = library.cross_entropy(rows, weight, labels, ignore_index, want_dx, want_dweight, backend)
    return loss


LINEAR_CROSS_ENTROPY = Op(reference.linear_cross_entropy, linear_cross_entropy, "cross_entropy")
