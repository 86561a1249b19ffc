import torch
from torch import Tensor

from twinops.reference._arguments import check_modulated_norm
from twinops.reference._common import upcast
from twinops.reference._types import type_checked


@type_checked
def modulated_layer_norm(
    x: Tensor, scale: Tensor, shift: Tensor, update: Tensor | None = None, gate: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor | None]:
    """Return (layer_norm(total) * scale + shift, total), where total = x + gate * update.

    x and update are [B, T, D]. scale, shift and gate are [B, D], one vector for each sample. With no gate the update is
    added as it is, and with no update the second result is None. Both have the dtype of x, and are rounded once.
    """
    check_modulated_norm(x, scale, shift, update, gate, eps)
    total = upcast(x)
    if update is not None:
        total = total + (upcast(update) if gate is None else upcast(gate)[:, None] * upcast(update))
    centred = total - total.mean(-1, keepdim=True)
    normed = centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps)
    y = normed * upcast(scale)[:, None] + upcast(shift)[:, None]
    return y.to(x.dtype), None if update is None else total.to(x.dtype)
