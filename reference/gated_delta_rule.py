import torch
from torch import Tensor

from twinops.reference._arguments import check_delta_rule
from twinops.reference._common import scan_in_pieces, scan_segments, upcast, without_autocast
from twinops.reference._types import type_checked

L2_NORM_EPS = 1e-6


def _recurrence(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """Run the recurrence token by token. state is [N, HV, K, V]; each token's q, k and v are row vectors."""
    per_token = (q[..., None, :], k[..., None, :], v[..., None, :], g.exp()[..., None], beta[..., None, None])
    outputs = []
    with without_autocast(q):
        for q_t, k_t, v_t, decay_t, beta_t in zip(*(x.unbind(1) for x in per_token), strict=True):
            state = decay_t * state
            state = state + k_t.mT * (beta_t * (v_t - k_t @ state))
            outputs.append(q_t @ state)
    return torch.stack(outputs, dim=1).squeeze(-2) if outputs else v.clone(), state


@type_checked
def gated_delta_rule(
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
    """Scan each value head: S' = exp(g) S;  S = S' + beta k (v - S'^T k)^T;  o = scale S^T q.

    q, k: [B, T, H, K]. v: [B, T, HV, V]; value head j uses key head j // (HV / H).
    g (the log decay, at most 0) and beta: [B, T, HV]. scale defaults to K^-0.5.
    initial_state: [N, HV, K, V], where N is B, or the number of segments in `cu_seqlens` (B = 1).
    use_qk_l2norm_in_kernel: first replace q and k by x / sqrt(sum(x^2) + 1e-6).

    Returns o [B, T, HV, V] in the dtype of v, and the fp32 final state if `output_final_state`, else None.
    An empty segment passes its state through, and tokens outside every segment give zeros.
    """
    check_delta_rule(q, k, v, g, beta, initial_state, cu_seqlens)
    o, state = delta_rule(q, k, v, g[..., None], beta, scale, initial_state, use_qk_l2norm_in_kernel, cu_seqlens)
    return o, state if output_final_state else None


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None,
    initial_state: Tensor | None,
    l2norm: bool,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return o and the final state, for log decays [B, T, HV, 1 or K] of the state's rows."""
    output_dtype, key_size = v.dtype, q.shape[-1]
    q, k, v = upcast(q), upcast(k), upcast(v)
    if l2norm:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_NORM_EPS) for x in (q, k))
    q = q * (key_size**-0.5 if scale is None else scale)
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
    inputs = (q, k, v, g.to(v.dtype), beta.to(v.dtype))

    sequences = q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    if initial_state is None:
        state = v.new_zeros(sequences, v.shape[2], key_size, v.shape[3])
    else:
        state = initial_state.to(v.dtype, copy=True)
    if cu_seqlens is None:
        o, state = scan_in_pieces(_recurrence, state, *inputs)
    else:
        o, state = scan_segments(_recurrence, cu_seqlens, state, *inputs)
    return o.to(output_dtype), state
