"""The chunked gated delta rule, in the names of triton/__init__.py.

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

CHUNK = 32


class ChunkIndex:
    """The index of each token in [slots, heads, CHUNK, ...]. Padding holds zeros, which leave the state alone."""

    def __init__(self, call: ScanCall) -> None:
        (batch, tokens), device = call.q.shape[:2], call.q.device
        self.shape, self.dtype, self.slots = (batch, tokens), call.state_dtype, count_slots(call, CHUNK)
        self.batch = batch
        if call.cu_seqlens is None:
            cu_seqlens = torch.arange(batch + 1, device=device) * tokens
            self.first = torch.arange(batch, device=device) * (self.slots // batch)
        else:
            check_offsets(call.cu_seqlens, tokens)
            cu_seqlens = call.cu_seqlens.long()
            self.first = cu_seqlens[:-1] // CHUNK + torch.arange(cu_seqlens.shape[0] - 1, device=device)
        slot = torch.arange(self.slots, device=device)
        self.sequence = (torch.searchsorted(self.first, slot, right=True) - 1).clamp(min=0)
        start = cu_seqlens[self.sequence] + (slot - self.first[self.sequence]) * CHUNK
        row = start[:, None] + torch.arange(CHUNK, device=device)
        owned = (row >= cu_seqlens[self.sequence, None]) & (row < cu_seqlens[self.sequence + 1, None])
        self.row = torch.where(owned, row, batch * tokens).flatten()
        self.last = torch.cat([self.first[1:], self.first.new_full((1,), self.slots)]) - 1

    def gather(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, 1).to(self.dtype)
        rows = torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])
        return rows[self.row].unflatten(0, (self.slots, CHUNK)).transpose(1, 2).contiguous()

    def scatter(self, chunks: Tensor, dtype: torch.dtype) -> Tensor:
        rows = chunks.transpose(1, 2).flatten(0, 1).to(dtype)
        result = rows.new_zeros(self.shape[0] * self.shape[1] + 1, *rows.shape[1:]).index_copy_(0, self.row, rows)
        return result[:-1].unflatten(0, self.shape).clone()

    def carry(self, maps: Tensor, shifts: Tensor, start: Tensor | None, reverse: bool) -> tuple[Tensor, Tensor]:
        """Return the state that enters each slot, and the one that leaves each sequence."""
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
    """The terms of every chunk. q and k are L2-normed and repeated for each value head; gamma and rho are columns."""

    q: Tensor
    k: Tensor
    gamma: Tensor
    rho: Tensor
    decay_mask: Tensor
    qk: Tensor
    kk: Tensor


def _reciprocal_norm(x: Tensor) -> Tensor:
    return torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_NORM_EPS)


def unit_rows(x: Tensor, like: Tensor, l2norm: bool) -> Tensor:
    """Return q or k after the L2 norm, and repeated for each head of `like`."""
    return (x * _reciprocal_norm(x) if l2norm else x).repeat_interleave(like.shape[1] // x.shape[1], dim=1)


def _earlier(like: Tensor) -> Tensor:
    token = torch.arange(CHUNK, device=like.device)
    return token[:, None] > token[None, :]


def _chunk(q: Tensor, k: Tensor, g: Tensor, l2norm: bool) -> _Chunk:
    q, k, earlier = unit_rows(q, g, l2norm), unit_rows(k, g, l2norm), _earlier(g)
    # Each span of g is summed by itself, since a difference of two cumsums loses it after strong decay.
    decay_mask = torch.where(earlier.T, 0, torch.where(earlier, g[..., None], 0).cumsum(-2).exp())
    return _Chunk(q, k, g.cumsum(-1).exp()[..., None], decay_mask[..., -1, :, None], decay_mask, q @ k.mT, k @ k.mT)


class Maps(NamedTuple):
    """Each chunk's affine maps, S+ = M S + b and O = R S + c, with its A and P."""

    m: Tensor
    b: Tensor
    r: Tensor
    c: Tensor
    a: Tensor
    p: Tensor


@step(varying=5)
def _maps(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float, l2norm: bool) -> tuple[Tensor, ...]:
    """Return the fields of `Maps`."""
    q, k, gamma, rho, decay_mask, qk, kk = _chunk(q, k, g, l2norm)
    decay_beta = decay_mask * beta[..., None, :]
    identity = torch.eye(CHUNK, dtype=q.dtype, device=q.device).expand_as(kk)
    a = torch.linalg.solve_triangular(kk * decay_beta, identity, upper=False, unitriangular=True)
    p = scale * qk * decay_beta
    u, w, stored = a @ v, a @ (gamma * k), (rho * beta[..., None] * k).mT
    decay = gamma[..., -1:, :] * torch.eye(k.shape[-1], dtype=q.dtype, device=q.device)
    return decay - stored @ w, stored @ u, scale * gamma * q - p @ w, p @ u, a, p


def input_gradient(dx: Tensor, x: Tensor, l2norm: bool) -> Tensor:
    """Return the gradient of q or k: sum a group's value heads, and backpropagate through the L2 norm."""
    dx = dx.unflatten(1, (x.shape[1], -1)).sum(2)
    if not l2norm:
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
    l2norm: bool,
) -> tuple[Tensor, ...]:
    """Return (dq, dk, dv, dg, dbeta), by the equations in triton/gradients.py."""
    q, k, gamma, rho, decay_mask, qk, kk = _chunk(q_in, k_in, g, l2norm)
    earlier, column_beta, beta = _earlier(g), beta[..., None, :], beta[..., None]
    e = a @ (v - gamma * (k @ state))
    dv = a.mT @ (p.mT @ do + rho * beta * (k @ dstate))
    dqk, dkk = scale * (do @ e.mT) * decay_mask, torch.where(earlier, (dv @ e.mT) * decay_mask, 0)
    paths = dqk * qk - dkk * kk
    z, y, x = scale * gamma * (do @ state.mT), gamma * (dv @ state.mT), rho * (e @ dstate.mT)
    dqk, dkk = dqk * column_beta, dkk * column_beta
    dq = z + dqk @ k
    dk = beta * x - y + dqk.mT @ q - (dkk + dkk.mT) @ k
    to_state = (k * x).sum(-1)
    # For row i and column j of `reaching`, the paths from token j or the incoming state that end at i or later.
    reaching = (paths * column_beta).flip(-2).cumsum(-2).flip(-2) + to_state[..., None, :] * column_beta
    dg = torch.where(earlier, reaching, 0).sum(-1) + (q * z - k * y).sum(-1).flip(-1).cumsum(-1).flip(-1)
    dg = dg + gamma[..., -1, :] * (state * dstate).sum((-2, -1))[..., None]
    return input_gradient(dq, q_in, l2norm), input_gradient(dk, k_in, l2norm), dv, dg, paths.sum(-2) + to_state


def forward(call: ScanCall, want_final: bool) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    index = ChunkIndex(call)
    q, k, v, g, beta = map(index.gather, call.token_inputs)
    maps = Maps(*_maps(q, k, v, g, beta, call.scale, call.l2norm))
    states, final = index.carry(maps.m, maps.b, call.initial, reverse=False)
    return index.scatter(maps.r @ states + maps.c, call.v.dtype), final if want_final else None, []


def backward(
    call: ScanCall, chunks: list[Tensor], do: Tensor, dfinal: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    index = ChunkIndex(call)
    q, k, v, g, beta, do = map(index.gather, (*call.token_inputs, do))
    maps = Maps(*_maps(q, k, v, g, beta, call.scale, call.l2norm))
    states, _ = index.carry(maps.m, maps.b, call.initial, reverse=False)
    dstates, dinitial = index.carry(maps.m.mT, maps.r.mT @ do, dfinal, reverse=True)
    gradients = _gradients(q, k, v, g, beta, maps.a, maps.p, do, states, dstates, call.scale, call.l2norm)
    dq, dk, dv, dg, dbeta = (index.scatter(dx, x.dtype) for dx, x in zip(gradients, call.token_inputs, strict=True))
    return dq, dk, dv, dg, dbeta, None if call.initial is None else dinitial.to(call.initial.dtype)
