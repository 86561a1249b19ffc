"""Chunked Kimi delta attention, in the names of triton/__init__.py, and with the gated delta rule's steps."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from twinops.fast.common.steps import step
from twinops.fast.delta_rule._chunks import ScanCall
from twinops.fast.delta_rule.torch import CHUNK, ChunkIndex, Maps, input_gradient, unit_rows
from twinops.fast.kda._call import DecayGate
from twinops.reference.kimi_delta_attention import log_decay

# exp of this is 0 even in fp64, and unlike -inf it can be multiplied by 0.
_NO_MEMORY = -800.0


def _spans(g: Tensor, middle: Tensor | int) -> Tensor:
    """Return [i, t]: 1 where g[t] lies between token i and the start of token `middle`."""
    token = torch.arange(CHUNK, device=g.device)
    return ((token < middle).to(g.dtype) - (token <= token[:, None]).to(g.dtype)).abs()


def _levels(g: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each level's spans, and the pairs [i, j] that it joins: i in a block's later half, and j in its earlier."""
    i = torch.arange(CHUNK, device=g.device)[:, None]
    for level in range(CHUNK.bit_length() - 1):
        yield _spans(g, (i >> level | 1) << level), ((i ^ i.T) >> level == 1) & (i > i.T)


@step(varying=5)
def _maps(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float, l2norm: bool) -> tuple[Tensor, ...]:
    """Return the fields of `Maps`."""
    q, k, g = scale * unit_rows(q, v, l2norm), unit_rows(k, v, l2norm), g.clamp(min=_NO_MEMORY)
    qk = torch.diag_embed((q * k).sum(-1))
    kk = torch.zeros_like(qk)
    for spans, joins in _levels(g):
        decay = (spans @ g).exp()
        decayed = k * decay
        qk, kk = torch.where(joins, (q * decay) @ decayed.mT, qk), torch.where(joins, decayed @ decayed.mT, kk)
    identity = torch.eye(CHUNK, dtype=q.dtype, device=q.device).expand_as(kk)
    a = torch.linalg.solve_triangular(kk * beta[..., None, :], identity, upper=False, unitriangular=True)
    gamma, rho, p = (_spans(g, 0) @ g).exp(), (_spans(g, CHUNK) @ g).exp(), qk * beta[..., None, :]
    u, w, stored = a @ v, a @ (gamma * k), (rho * beta[..., None] * k).mT
    return torch.diag_embed(gamma[..., -1, :]) - stored @ w, stored @ u, gamma * q - p @ w, p @ u, a, p


@step(varying=10)
def _gradients(
    q_in: Tensor,
    k_in: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    a: Tensor,
    p: Tensor,
    do: Tensor,
    state: Tensor,
    dstate: Tensor,
    scale: float,
    l2norm: bool,
) -> tuple[Tensor, ...]:
    """Return (dq, dk, dv, dg, dbeta). `written` is the gradient of beta K."""
    q, k, g = scale * unit_rows(q_in, v, l2norm), unit_rows(k_in, v, l2norm), g.clamp(min=_NO_MEMORY)
    from_start, to_end, beta = _spans(g, 0), _spans(g, CHUNK), beta[..., None]
    gamma, rho = (from_start @ g).exp(), (to_end @ g).exp()
    e = a @ (v - (gamma * k) @ state)
    dv = a.mT @ (p.mT @ do + (rho * beta * k) @ dstate)
    dq, dk, written = gamma * (do @ state.mT), -gamma * (dv @ state.mT), rho * (e @ dstate.mT)
    dg = from_start.T @ (q * dq + k * dk) + to_end.T @ (beta * k * written)
    dg = dg + gamma[..., -1:, :] * (state * dstate).sum(-1)[..., None, :]
    all_dqk, all_dkk = do @ e.mT, -dv @ e.mT
    for spans, joins in _levels(g):
        decay, dqk, dkk = (spans @ g).exp(), torch.where(joins, all_dqk, 0), torch.where(joins, all_dkk, 0)
        stored = beta * k * decay
        to_q, to_k = decay * (dqk @ stored), decay * (dkk @ stored)
        to_written = decay * (dqk.mT @ (q * decay) + dkk.mT @ (k * decay))
        dq, dk, written = dq + to_q, dk + to_k, written + to_written
        dg = dg + spans.T @ (q * to_q + k * (to_k + beta * to_written))
    own = (do * e).sum(-1, keepdim=True)
    dq, written = scale * (dq + own * beta * k), written + own * q
    dq, dk = input_gradient(dq, q_in, l2norm), input_gradient(dk + beta * written, k_in, l2norm)
    return dq, dk, dv, dg, (k * written).sum(-1)


def _gate_gradients(dg: Tensor, g: Tensor, gate: DecayGate) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return the gradients of the raw g, A_log and dt_bias, from that of the log decay."""
    if gate.a_log is None:
        return dg.to(g.dtype), None, None
    rate = gate.a_log.to(dg.dtype).exp()[:, None]
    x = g.to(dg.dtype) if gate.dt_bias is None else g.to(dg.dtype) + gate.dt_bias.reshape(g.shape[-2:])
    if gate.lower_bound is None:
        dx, da = dg * -rate * x.sigmoid(), dg * rate * logsigmoid(-x)
    else:
        dx = dg * gate.lower_bound * rate * (rate * x).sigmoid() * (-rate * x).sigmoid()
        da = dx * x
    # A token in no segment has no gradient, whatever its g holds.
    dx, da = (torch.where(dg == 0, 0, one) for one in (dx, da))
    dbias = None if gate.dt_bias is None else dx.sum((0, 1)).flatten().to(gate.dt_bias.dtype)
    return dx.to(g.dtype), da.sum((0, 1, 3)).to(gate.a_log.dtype), dbias


def _gathered(index: ChunkIndex, call: ScanCall, gate: DecayGate) -> tuple[Tensor, ...]:
    return tuple(map(index.gather, call._replace(g=log_decay(call.g, *gate)).token_inputs))


def forward(call: ScanCall, gate: DecayGate, want_final: bool) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    index = ChunkIndex(call)
    q, k, v, g, beta = _gathered(index, call, gate)
    maps = Maps(*_maps(q, k, v, g, beta, call.scale, call.l2norm))
    states, final = index.carry(maps.m, maps.b, call.initial, reverse=False)
    return index.scatter(maps.r @ states + maps.c, call.v.dtype), final if want_final else None, []


def backward(
    call: ScanCall, gate: DecayGate, chunks: list[Tensor], do: Tensor, dfinal: Tensor | None
) -> tuple[Tensor | None, ...]:
    index = ChunkIndex(call)
    (q, k, v, g, beta), do = _gathered(index, call, gate), index.gather(do)
    maps = Maps(*_maps(q, k, v, g, beta, call.scale, call.l2norm))
    states, _ = index.carry(maps.m, maps.b, call.initial, reverse=False)
    dstates, dinitial = index.carry(maps.m.mT, maps.r.mT @ do, dfinal, reverse=True)
    *dqkv, dg, dbeta = _gradients(q, k, v, g, beta, maps.a, maps.p, do, states, dstates, call.scale, call.l2norm)
    dg, da_log, ddt_bias = _gate_gradients(index.scatter(dg, dg.dtype), call.g, gate)
    return (
        *(index.scatter(dx, call.q.dtype) for dx in dqkv),
        dg,
        index.scatter(dbeta, call.beta.dtype),
        None if call.initial is None else dinitial.to(call.initial.dtype),
        da_log,
        ddt_bias,
    )
