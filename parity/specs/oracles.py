"""Quicker ways to compute a reference's values. They share no code with the fast ops."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from twinops.reference._arguments import check_channel_gate, check_delta_rule, check_offsets
from twinops.reference._common import map_over_rows
from twinops.reference.gated_delta_rule import L2_NORM_EPS
from twinops.reference.kimi_delta_attention import log_decay

_CHUNK = 64
_ELEMENTS_AT_ONCE = 2**25
# exp of this is 0 in fp64, and unlike -inf it can be subtracted from itself.
_NO_MEMORY = -800.0


def chunked_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Compute `reference.kimi_delta_attention` as `chunked_delta_rule` does."""
    check_channel_gate(g, A_log, dt_bias, lower_bound)
    g = log_decay(g.double(), None if A_log is None else A_log.double(), dt_bias, lower_bound)
    return chunked_delta_rule(q, k, v, g, beta, **options)


def chunked_delta_rule(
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
    """Compute `reference.gated_delta_rule` in fp64, whatever the inputs' dtype, a chunk of tokens at a time."""
    check_delta_rule(q, k, v, g, beta, initial_state, cu_seqlens, by_channel=g.ndim == 4)
    g = g if g.ndim == 4 else g[..., None]
    (batch, tokens, heads, values), keys = v.shape, q.shape[-1]
    if cu_seqlens is not None:
        check_offsets(cu_seqlens.cpu(), tokens)
    bounds = [row * tokens for row in range(batch + 1)] if cu_seqlens is None else cu_seqlens.tolist()
    rows, running, order = _schedule(bounds, batch * tokens, v.device)

    q, k, v, g, beta = (x.double().flatten(0, 1) for x in (q, k, v, g, beta))
    if use_qk_l2norm_in_kernel:
        q, k = (x / (x.square().sum(-1, keepdim=True) + L2_NORM_EPS).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (q * (keys**-0.5 if scale is None else scale), k))
    state = v.new_zeros(len(order), heads, keys, values) if initial_state is None else initial_state.double()

    # A long call takes some heads at a time, and runs them again in the backward pass.
    at_once = max(1, _ELEMENTS_AT_ONCE // max(1, rows.numel() * max(keys, values, _CHUNK)))
    parts = [
        checkpoint(_scan, rows, running, *part, use_reentrant=False) if at_once < heads else _scan(rows, running, *part)
        for part in zip(*(x.split(at_once, 1) for x in (state[order], q, k, v, g, beta)), strict=True)
    ]
    o, final = (torch.cat(by_head, 1) for by_head in zip(*parts, strict=True))
    return o.view(batch, tokens, heads, values), final[order.argsort()] if output_final_state else None


class _Schedule(NamedTuple):
    rows: Tensor  # [chunks, CHUNK]: each chunk's tokens
    running: list[int]  # the number of sequences in each step
    order: Tensor  # the sequences, longest first


def _schedule(bounds: list[int], padding: int, device: torch.device) -> _Schedule:
    """Lay out the chunks step by step, with the longest sequence first, so that those still running are a prefix."""
    spans = list(pairwise(bounds))
    order = sorted(range(len(spans)), key=lambda sequence: spans[sequence][0] - spans[sequence][1])
    steps: list[list[tuple[int, int]]] = []
    for start, end in (spans[sequence] for sequence in order):
        for step, first in enumerate(range(start, end, _CHUNK)):
            steps += [[]] * (step == len(steps))
            steps[step].append((first, end))
    chunks = torch.tensor([chunk for step in steps for chunk in step], dtype=torch.int64, device=device).view(-1, 2)
    rows = chunks[:, :1] + torch.arange(_CHUNK, device=device)
    sequences = torch.tensor(order, dtype=torch.int64, device=device)
    return _Schedule(rows.where(rows < chunks[:, 1:], padding), [len(step) for step in steps], sequences)


def _earlier(like: Tensor) -> Tensor:
    token = torch.arange(_CHUNK, device=like.device)
    return (token[:, None] > token).double()


def _decayed_products(q: Tensor, k: Tensor, g: Tensor) -> Tensor:
    """Return [..., t, s, 2]: q[t].k[s] and k[t].k[s], each term decayed from s to t."""
    # Each gap is a sum of its own. A difference of two running sums would lose a small gradient beside a large one.
    decay = (g[..., None, :] * _earlier(g)[..., None]).cumsum(-3).exp()
    if g.shape[-1] == 1:
        return decay * torch.stack([q @ k.mT, k @ k.mT], -1)
    return (decay * k[..., None, :, :]) @ torch.stack([q, k], -1)


def _scan(rows: Tensor, running: list[int], state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return o [rows, H, V] and the final states. In a chunk that starts from the state S, with c = cumsum(g):

        token t writes   u[t] = beta[t] (v[t] - exp(c[t]) S^T k[t] - sum over s < t of exp(c[t] - c[s]) k[t].k[s] u[s])
        and reads        o[t] = exp(c[t]) S^T q[t] + sum over s <= t of exp(c[t] - c[s]) q[t].k[s] u[s]

    The first line is a triangular system for u, whose solution is `own` - `recall` S. g is [rows, H, 1 or K].
    """
    tokens = len(inputs[0])
    padded = (torch.cat([x, x.new_zeros(1, *x.shape[1:])]) for x in inputs)  # a token of zeros changes nothing
    q, k, v, g, beta = (x.index_select(0, rows.flatten()).unflatten(0, rows.shape).transpose(1, 2) for x in padded)
    g = g.clamp(min=_NO_MEMORY)
    from_start, to_end = g.cumsum(-2).exp(), (k * (_earlier(g).T @ g).exp()).mT
    at_once = max(1, _ELEMENTS_AT_ONCE // (_CHUNK * g.shape[1:].numel()))
    qk, kk = map_over_rows(_decayed_products, at_once, q, k, g).unbind(-1)

    system, sides = beta[..., None] * kk.tril(-1), beta[..., None] * torch.cat([v, from_start * k], -1)
    solved = torch.linalg.solve_triangular(system, sides, upper=False, unitriangular=True)
    own, recall = solved.split([v.shape[-1], k.shape[-1]], -1)

    entering, written, finished = [state[:0]], [own[:0]], []
    for step in zip(
        *(x.split(running or [0]) for x in (own, recall, to_end, from_start[..., -1, :, None])), strict=True
    ):
        own_now, recall_now, to_end_now, decay_now = step
        if len(own_now) < len(state):
            state, done = state.split([len(own_now), len(state) - len(own_now)])
            finished.append(done)
        entering.append(state)
        written.append(own_now - recall_now @ state)
        state = decay_now * state + to_end_now @ written[-1]
    o = (from_start * q) @ torch.cat(entering) + qk.tril() @ torch.cat(written)
    by_row = o.new_zeros(tokens + 1, o.shape[1], o.shape[3]).index_add(
        0, rows.flatten(), o.transpose(1, 2).flatten(0, 1)
    )
    return by_row[:tokens], torch.cat([state, *reversed(finished)])
