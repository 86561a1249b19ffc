"""Faults planted in the gated delta rule."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.checker.planting import from_token, good, gradient, planted, straight_through
from twinops.parity.judge.fault_kinds import FaultKind

OP = "gated_delta_rule"
Results = tuple[Tensor, Tensor | None]


@planted(FaultKind.MAGNITUDE, OP)
def another_norm_epsilon(q: Tensor, k: Tensor, *rest: Tensor, use_qk_l2norm_in_kernel: bool = False) -> Results:
    """The L2 norm has its epsilon outside the root."""
    if use_qk_l2norm_in_kernel:
        q, k = (x / (x.norm(dim=-1, keepdim=True) + 1e-6) for x in (q.float(), k.float()))
    o, state = good.gated_delta_rule(q, k, rest[0].to(q.dtype), *rest[1:])
    return o.to(rest[0].dtype), state


@planted(FaultKind.GATE_VALUES, OP)
def forgets_old_chunks(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Results:
    """A chunk's update drops the state that came into it."""
    starts = range(0, q.shape[1], 64)
    pairs = (good.gated_delta_rule(*(x[:, max(0, n - 64) : n + 64] for x in (q, k, v, g, beta)))[0] for n in starts)
    return torch.cat([o[:, min(n, 64) :] for n, o in zip(starts, pairs, strict=True)], 1), None


@planted(FaultKind.GATE_VALUES, OP)
def zero_gates_are_padding(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Results:
    """A token with g = 0 is taken for padding."""
    return good.gated_delta_rule(q, k, v, g, beta * (g != 0))


@planted(FaultKind.GATE_VALUES, OP)
def masks_after_the_exponential(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Results:
    """Decays are masked after exp, which overflows for steep gates."""
    growth = torch.cat([(-chunk.float().cumsum(1)).exp() for chunk in g.detach().split(16, dim=1)], 1)
    return good.gated_delta_rule(q, k, v, gradient(g, lambda dg: dg + (0 * growth).to(dg.dtype)), beta)


@planted(FaultKind.GATE_VALUES, OP)
def clamps_the_decay(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Results:
    """g is clamped at -8."""
    return good.gated_delta_rule(q, k, v, straight_through(g, g.clamp(min=-8)), beta)


@planted(FaultKind.RAGGED, OP)
def wrong_tail_chunk(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Results:
    """dk is 10% off in the last head of a ragged last chunk."""

    def spoil(dk: Tensor) -> Tensor:
        return torch.cat([dk[:, :, :-1], from_token(dk[:, :, -1:], dk.shape[1] // 64 * 64, 0.9)], 2)

    return good.gated_delta_rule(q, gradient(k, spoil), v, g, beta)


@planted(FaultKind.EMPTY, OP)
def empty_segments_lose_their_state(*tensors: Tensor, **options: Any) -> Results:
    """An empty segment's state is lost."""
    o, state = good.gated_delta_rule(*tensors, **options)
    if state is not None and "cu_seqlens" in options:
        state = state * (options["cu_seqlens"].diff() > 0).view(-1, 1, 1, 1)
    return o, state


@planted(FaultKind.BROADCAST, OP)
def groups_heads_the_other_way(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Results:
    """Grouped heads are tiled, not interleaved."""
    return good.gated_delta_rule(*(x.repeat(1, 1, v.shape[2] // x.shape[2], 1) for x in (q, k)), v, g, beta)


@planted(FaultKind.BROADCAST, OP)
def scales_by_the_values_width(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Results:
    """The default scale comes from the values' width."""
    return good.gated_delta_rule(q, k, v, g, beta, scale=v.shape[-1] ** -0.5)


@planted(FaultKind.PRECISION, OP)
def uses_tf32(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Results:
    """One fp32 matmul is in TF32."""
    return good.gated_delta_rule(
        straight_through(q, (q.float().view(torch.int32) >> 13 << 13).view(torch.float32)), k, v, g, beta
    )


@planted(FaultKind.PRECISION, OP)
def dg_a_little_off(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Results:
    """dg is 3% too small."""
    return good.gated_delta_rule(q, k, v, gradient(g, lambda dg: dg * 0.97), beta)


@planted(FaultKind.LEAK, OP)
def final_state_has_no_gradient(
    *tensors: Tensor, initial_state: Tensor | None = None, output_final_state: bool = False
) -> Results:
    """The final state's gradient is ignored."""
    o, state = good.gated_delta_rule(*tensors, initial_state=initial_state, output_final_state=output_final_state)
    return o, None if state is None else state.detach()


@planted(FaultKind.WRONG_PATH, OP)
def wrong_when_decoding(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Results:
    """The path for one token gives beta no gradient."""
    return good.gated_delta_rule(q, k, v, g, beta.detach() if q.shape[1] == 1 else beta)
