import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from twinops.reference._arguments import check_channel_gate, check_delta_rule
from twinops.reference._common import upcast
from twinops.reference._types import type_checked
from twinops.reference.gated_delta_rule import delta_rule


def log_decay(g: Tensor, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None) -> Tensor:
    """Return the gate of g [..., HV, K] in at least fp32. Without `A_log`, g is the log decay already."""
    x = upcast(g)
    if A_log is None:
        return x
    if dt_bias is not None:
        x = x + dt_bias.reshape(g.shape[-2:])
    rate = upcast(A_log).exp()[:, None]
    return rate * logsigmoid(-x) if lower_bound is None else lower_bound * torch.sigmoid(rate * x)


@type_checked
def kimi_delta_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`gated_delta_rule` with one decay for each key channel: S' = diag(exp(g)) S, for g [B, T, HV, K].

    With `A_log` [HV], g is raw. For x = g + dt_bias [HV * K], the log decay is then -exp(A_log) softplus(x), or with
    a `lower_bound`, lower_bound * sigmoid(exp(A_log) x).
    """
    check_delta_rule(q, k, v, g, beta, initial_state, cu_seqlens, by_channel=True)
    check_channel_gate(g, A_log, dt_bias, lower_bound)
    g = log_decay(g, A_log, dt_bias, lower_bound)
    o, state = delta_rule(q, k, v, g, beta, scale, initial_state, use_qk_l2norm_in_kernel, cu_seqlens)
    return o, state if output_final_state else None
