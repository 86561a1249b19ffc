"""The gated delta rule's scan."""

from torch import Tensor

from twinops import reference
from twinops.fast.backends import SizeLimit
from twinops.fast.delta_rule import library
from twinops.fast.delta_rule.configs import MAX_KEY_SIZE
from twinops.fast.op import FastOps, Keep, Op
from twinops.reference._arguments import check_delta_rule


def gated_delta_rule(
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
) -> tuple[Tensor, Tensor | None]:
    """Return (o, final state or None), for q, k [B, T, H, K], v [B, T, HV, V], and g, beta [B, T, HV]."""
    check_delta_rule(q, k, v, g, beta, initial_state, cu_seqlens)
    keys = q.shape[-1]
    backend = ops.dispatch(
        "gated_delta_rule", q, g, beta, initial_state, limit=SizeLimit("a key size", keys, MAX_KEY_SIZE)
    )
    o, final, *_ = library.delta_rule(
        q, k, v, g, beta, initial_state, cu_seqlens, scale=keys**-0.5 if scale is None else scale,
        l2norm=use_qk_l2norm_in_kernel, want_final=output_final_state, backend=backend,
    )  # fmt: skip
    return o, final if output_final_state else None


GATED_DELTA_RULE = Op(
    reference.gated_delta_rule, gated_delta_rule, "delta_rule", keep=Keep.calls_of("scan", "delta_rule")
)
