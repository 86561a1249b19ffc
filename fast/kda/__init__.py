"""Kimi delta attention: the delta rule's scan with one decay for each key channel."""

from torch import Tensor

from twinops import reference
from twinops.fast.backends import SizeLimit
from twinops.fast.delta_rule.configs import MAX_KEY_SIZE
from twinops.fast.kda import library
from twinops.fast.op import FastOps, Keep, Op
from twinops.reference._arguments import check_channel_gate, check_delta_rule


def kimi_delta_attention(
    ops: FastOps,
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
    """Return (o, final state or None), for q, k [B, T, H, K], v [B, T, HV, V], g [B, T, HV, K] and beta [B, T, HV]."""
    check_delta_rule(q, k, v, g, beta, initial_state, cu_seqlens, by_channel=True)
    check_channel_gate(g, A_log, dt_bias, lower_bound)
    keys = q.shape[-1]
    limit = SizeLimit("a key size", keys, MAX_KEY_SIZE)
    backend = ops.dispatch("kimi_delta_attention", q, g, beta, initial_state, A_log, dt_bias, limit=limit)
    o, final, *_ = library.kda(
        q, k, v, g, beta, initial_state, A_log, dt_bias, cu_seqlens, keys**-0.5 if scale is None else scale,
        use_qk_l2norm_in_kernel, lower_bound, output_final_state, backend,
    )  # fmt: skip
    return o, final if output_final_state else None


KIMI_DELTA_ATTENTION = Op(
    reference.kimi_delta_attention, kimi_delta_attention, "kda", keep=Keep.calls_of("scan", "kda")
)
