"""The chunked gated delta rule, in the names of `kernels/delta_rule`.

Each chunk's effect on the state is an affine map, S+ = M S + b. One compiled step builds the maps of all chunks, a
short loop carries the state through them, and a second step gives the gradients of all chunks.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from twinops.fast.common.steps import step
from twinops.fast.delta_rule._chunks import ScanCall, count_slots
from twinops.reference._arguments import check_offsets
from twinops.reference.gated_delta_rule import L2_NORM_EPS

_CHUNK = 32


class _ChunkIndex:
    """Where each token sits in [slots, heads, CHUNK, ...]. Unused places hold zeros, which leave the state alone."""

    def __init__(self, call: ScanCall) -> None:
        (batch, tokens), device = call.q.shape[:2], call.q.device
        self.shape, self.dtype, self.slots = (batch, tokens), call.state_dtype, count_slots(call, _CHUNK)
        self.batch = batch
        if call.offsets is None:
            offsets = torch.arange(batch + 1, device=device) * tokens
            self.first = torch.arange(batch, device=device) * (self.slots // batch)
        else:
            check_offsets(call.offsets, tokens)
            offsets = call.offsets.long()
            self.first = offsets[:-1] // _CHUNK + torch.arange(offsets.shape[0] - 1, device=device)
        slot = torch.arange(self.slots, device=device)
        self.sequence = (torch.searchsorted(self.first, slot, right=True) - 1).clamp(min=0)
        start = offsets[self.sequence] + (slot - self.first[self.sequence]) * _CHUNK
        row = start[:, None] + torch.arange(_CHUNK, device=device)
        owned = (row >= offsets[self.sequence, None]) & (row < offsets[self.sequence + 1, None])
        self.row = torch.where(owned, row, batch * tokens).flatten()
        self.last = torch.cat([self.first[1:], self.first.new_full((1,), self.slots)]) - 1

    def gather(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, 1).to(self.dtype)
        rows = torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])
        return rows[self.row].unflatten(0, (self.slots, _CHUNK)).transpose(1, 2).contiguous()

    def scatter(self, chunks: Tensor, dtype: torch.dtype) -> Tensor:
        rows = chunks.transpose(1, 2).flatten(0, 1).to(dtype)
        result = rows.new_zeros(self.shape[0] * self.shape[1] + 1, *rows.shape[1:]).index_copy_(0, self.row, rows)
        return result[:-1].unflatten(0, self.shape).clone()

    def carry(self, maps: Tensor, shifts: Tensor, start: Tensor | None, reverse: bool) -> tuple[Tensor, Tensor]:
        """The state that enters each slot, and the one that leaves each sequence."""
        # The rows of a batch advance together. Packed segments are one row, in which the state is set afresh.
        entry, exit_ = (self.last, self.first) if reverse else (self.first, self.last)
        fresh = torch.zeros(self.slots, dtype=torch.bool, device=maps.device).index_fill_(0, entry, True)
        entering = torch.zeros_like(shifts) if start is None else start.to(self.dtype)[self.sequence]
        by_step = [
            x.unflatten(0, (self.batch, -1)).unbind(1) for x in (maps, shifts, entering, fresh.view(-1, 1, 1, 1))
        ]
        steps = list(zip(*by_step, strict=True))
        state = torch.zeros_like(steps[0][1])
        for map_, shift, slot, is_fresh in reversed(steps) if reverse else steps:
            torch.where(is_fresh, slot, state, out=state)
            slot.copy_(state)
            state = map_ @ state + shift
        return entering, maps[exit_] @ entering[exit_] + shifts[exit_]


class _Chunk(NamedTuple):
    """q and k are after the L2 norm, one for each value head. Vectors over tokens are columns."""

    q: Tensor
    k: Tensor
    gamma: Tensor
    rho: Tensor
    between: Tensor
    qk: Tensor
    kk: Tensor


def _reciprocal_norm(x: Tensor) -> Tensor:
    return torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_NORM_EPS)


def _earlier(like: Tensor) -> Tensor:
    token = torch.arange(_CHUNK, device=like.device)
    return token[:, None] > token[None, :]


def _chunk(q: Tensor, k: Tensor, g: Tensor, normalise: bool) -> _Chunk:
    if normalise:
        q, k = q * _reciprocal_norm(q), k * _reciprocal_norm(k)
    q, k = (x.repeat_interleave(g.shape[1] // x.shape[1], dim=1) for x in (q, k))
    earlier = _earlier(g)
    # Each gap is summed by itself, since a difference of two running sums loses it after strong decay.
    between = torch.where(earlier.T, 0, torch.where(earlier, g[..., None], 0).cumsum(-2).exp())
    return _Chunk(q, k, g.cumsum(-1).exp()[..., None], between[..., -1, :, None], between, q @ k.mT, k @ k.mT)


@step(varying=5)
def _maps(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float, normalise: bool
) -> tuple[Tensor, ...]:
    """(M, b, R, c, A, P), where S+ = M S + b and O = R S + c."""
    q, k, gamma, rho, between, qk, kk = _chunk(q, k, g, normalise)
    written = between * beta[..., None, :]
    identity = torch.eye(_CHUNK, dtype=q.dtype, device=q.device).expand_as(kk)
    a = torch.linalg.solve_triangular(kk * written, identity, upper=False, unitriangular=True)
    p = scale * qk * written
    u, w, stored = a @ v, a @ (gamma * k), (rho * beta[..., None] * k).mT
    decay = gamma[..., -1:, :] * torch.eye(k.shape[-1], dtype=q.dtype, device=q.device)
    return decay - stored @ w, stored @ u, scale * gamma * q - p @ w, p @ u, a, p


def _finish(dx: Tensor, x: Tensor, normalise: bool) -> Tensor:
    dx = dx.unflatten(1, (x.shape[1], -1)).sum(2)
    if not normalise:
        return dx
    reciprocal = _reciprocal_norm(x)
    unit = x * reciprocal
    return (dx - unit * (dx * unit).sum(-1, keepdim=True)) * reciprocal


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
    normalise: bool,
) -> tuple[Tensor, ...]:
    q, k, gamma, rho, between, qk, kk = _chunk(q_in, k_in, g, normalise)
    earlier, across, beta = _earlier(g), beta[..., None, :], beta[..., None]
    e = a @ (v - gamma * (k @ state))
    dv = a.mT @ (p.mT @ do + rho * beta * (k @ dstate))
    from_o, from_v = scale * (do @ e.mT) * between, torch.where(earlier, (dv @ e.mT) * between, 0)
    paths = from_o * qk - from_v * kk
    z, y, x = scale * gamma * (do @ state.mT), gamma * (dv @ state.mT), rho * (e @ dstate.mT)
    from_o, from_v = from_o * across, from_v * across
    dq = z + from_o @ k
    dk = beta * x - y + from_o.mT @ q - (from_v + from_v.mT) @ k
    kept = (k * x).sum(-1)
    # For row i and column j of `reaching`, the paths from token j or the incoming state that end at i or later.
    reaching = (paths * across).flip(-2).cumsum(-2).flip(-2) + kept[..., None, :] * across
    dg = torch.where(earlier, reaching, 0).sum(-1) + (q * z - k * y).sum(-1).flip(-1).cumsum(-1).flip(-1)
    dg = dg + gamma[..., -1, :] * (state * dstate).sum((-2, -1))[..., None]
    return _finish(dq, q_in, normalise), _finish(dk, k_in, normalise), dv, dg, paths.sum(-2) + kept


def forward(call: ScanCall, want_final: bool) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    layout = _ChunkIndex(call)
    q, k, v, g, beta = map(layout.gather, call[:5])
    maps, shifts, readout, local, _, _ = _maps(q, k, v, g, beta, call.scale, call.normalise)
    states, final = layout.carry(maps, shifts, call.initial, reverse=False)
    return layout.scatter(readout @ states + local, call.v.dtype), final if want_final else None, []


def backward(
    call: ScanCall, chunks: list[Tensor], do: Tensor, dfinal: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    layout = _ChunkIndex(call)
    q, k, v, g, beta, do = map(layout.gather, (*call[:5], do))
    maps, shifts, readout, _, a, p = _maps(q, k, v, g, beta, call.scale, call.normalise)
    states, _ = layout.carry(maps, shifts, call.initial, reverse=False)
    dstates, dinitial = layout.carry(maps.mT, readout.mT @ do, dfinal, reverse=True)
    gradients = _gradients(q, k, v, g, beta, a, p, do, states, dstates, call.scale, call.normalise)
    dq, dk, dv, dg, dbeta = (layout.scatter(dx, x.dtype) for dx, x in zip(gradients, call[:5], strict=True))
    return dq, dk, dv, dg, dbeta, None if call.initial is None else dinitial.to(call.initial.dtype)
