"""Attention between listed blocks. `kernels/sparse` gives the equations.

Each step takes a fixed number of blocks from the lists of several rows, so one build serves every mask.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from twinops.fast.common.steps import step
from twinops.fast.sparse_attention._blocks import REST_DTYPE, Blocks, SparseCall
from twinops.reference._common import upcast

_SLOTS_IN_A_STEP = 256
_SCORES_AT_ONCE = 2**20
_SCORES_AT_ONCE_ON_A_GPU = 2**25


def _gathered(x: Tensor, slots: Tensor) -> Tensor:
    """[B, T, H, D] -> [B * H * blocks, slots, D] in at least fp32, with zeros in empty slots."""
    samples = torch.arange(x.shape[0], device=x.device)[:, None, None]
    blocks = upcast(x[samples, slots.long()]).masked_fill_((slots < 0)[..., None, None], 0)
    return blocks.permute(0, 3, 1, 2, 4).flatten(0, 2)


def _scattered(blocks: Tensor, slots: Tensor, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The inverse of `_gathered`. Empty slots, numbered -1, go to one more token, which is dropped."""
    batch, tokens, heads, size = like.shape
    x = like.new_zeros(batch, tokens + 1, heads, size, dtype=dtype)
    samples = torch.arange(batch, device=like.device)[:, None, None]
    x[samples, slots.long()] = blocks.unflatten(0, (batch, heads, -1)).permute(0, 2, 3, 1, 4).to(x.dtype)
    return x[:, :tokens].contiguous()


def _with_spare(blocks: Tensor, value: float = 0.0) -> Tensor:
    """One more block, numbered -1, pads the lists."""
    return torch.cat([blocks, blocks.new_full((1, *blocks.shape[1:]), value)])


def _walk(blocks: Blocks, q: Tensor) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Groups of rows with about as many blocks each, and for each group the steps [rows, blocks] through its lists."""
    (rows, columns), slots = blocks.mask.shape[2:], blocks.keys.shape[2]
    present = (blocks.queries[:, None, :, None, 0] >= 0) & (blocks.keys[:, None, None, :, 0] >= 0)
    mask = (blocks.mask & present).expand(q.shape[0], q.shape[2], -1, -1).flatten(0, 2)
    counts, order = mask.sum(1).sort(descending=True, stable=True)
    across = max(1, _SLOTS_IN_A_STEP // slots)
    size = max(1, (_SCORES_AT_ONCE_ON_A_GPU if q.is_cuda else _SCORES_AT_ONCE) // (across * slots**2))
    for group, longest in zip(order.split(size), counts[::size].tolist(), strict=True):
        if longest:
            kept, listed = (x[:, :longest] for x in mask[group].sort(descending=True, stable=True))
            listed = torch.where(kept, listed + group[:, None] // rows * columns, -1)
            yield group, list(pad(listed, (0, -longest % across), value=-1).split(across, dim=1))


def _taken(listed: Tensor, *tensors: Tensor) -> list[Tensor]:
    return [x[listed].flatten(1, 2) for x in tensors]


def _scores(q: Tensor, k: Tensor) -> Tensor:
    """q @ k.mT, block by block: products of one shape round alike, and each pass must give a score the same bits."""
    slots = min(q.shape[1], k.shape[1])
    by_pair = q.unflatten(1, (-1, 1, slots)) @ k.unflatten(1, (1, -1, slots)).mT
    return by_pair.transpose(2, 3).reshape(-1, q.shape[1], k.shape[1])


@step(varying=7)
def _absorb(
    q: Tensor, peak: Tensor, total: Tensor, weighted: Tensor, k: Tensor, v: Tensor, empty: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    scores = _scores(q, k).masked_fill(empty[:, None], -torch.inf)
    new_peak = peak.maximum(scores.amax(2))
    p, shrink = ((scores - new_peak[..., None]) * scale).exp(), ((peak - new_peak) * scale).exp()
    return new_peak, total * shrink + p.sum(2), weighted * shrink[..., None] + p @ v


def _p_and_ds(
    q: Tensor, do: Tensor, by_query: Tensor, k: Tensor, v: Tensor, empty: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    peak, log_sum, delta = by_query.split(1, dim=2)
    p = ((_scores(q, k) - peak) * scale - log_sum).exp().masked_fill(empty[:, None], 0)
    return p, p * (do @ v.mT - delta) * (log_sum != 0)


@step(varying=6)
def _dq(q: Tensor, do: Tensor, by_query: Tensor, k: Tensor, v: Tensor, empty: Tensor, *, scale: float) -> Tensor:
    return _p_and_ds(q, do, by_query, k, v, empty, scale)[1] @ k


@step(varying=6)
def _dk_and_dv(q: Tensor, do: Tensor, by_query: Tensor, k: Tensor, v: Tensor, empty: Tensor, *, scale: float) -> Tensor:
    p, ds = _p_and_ds(q, do, by_query, k, v, empty, scale)
    return torch.stack([ds.mT @ q, p.mT @ do], dim=1)


def _is_empty(slots: Tensor, q: Tensor) -> Tensor:
    return (slots < 0)[:, None].expand(q.shape[0], q.shape[2], -1, -1).flatten(0, 2)


def _key_side(call: SparseCall) -> list[Tensor]:
    keys = call.blocks.keys
    return [*(_with_spare(_gathered(x, keys)) for x in (call.k, call.v)), _with_spare(_is_empty(keys, call.q), True)]


def block_sums(
    x: Tensor, slots: Tensor, gaps: bool = False, gate: Tensor | None = None, coarse: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    blocks, dgate = _gathered(x, slots), None
    if gate is not None and coarse is not None:
        dgate = _scattered(blocks * coarse.flatten(0, 2)[:, None], slots, gate)
        blocks = blocks * _gathered(gate, slots)
    return blocks.sum(1).view(x.shape[0], x.shape[2], -1, x.shape[3]), dgate


def _gated_coarse(call: SparseCall) -> Tensor | float:
    if call.coarse is None:
        return 0.0
    return call.coarse.flatten(0, 2)[:, None] * (1 if call.gate is None else _gathered(call.gate, call.blocks.queries))


def best(scores: Tensor, kept: int) -> Tensor:
    order = scores.argsort(dim=-1, descending=True, stable=True)
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, order[..., :kept], True)


def forward(call: SparseCall) -> tuple[Tensor, Tensor, Tensor]:
    slots = call.blocks.queries
    q, key_side = _gathered(call.q, slots), _key_side(call)
    result, summary = torch.zeros_like(q), q.new_zeros(2, *q.shape[:2])
    for rows, steps in _walk(call.blocks, call.q):
        own, weighted = q[rows], result[rows]
        peak, total = own.new_full(own.shape[:2], torch.finfo(q.dtype).min), own.new_zeros(own.shape[:2])
        for listed in steps:
            k, v, empty = _taken(listed, *key_side)
            peak, total, weighted = _absorb(own, peak, total, weighted, k, v, empty, call.scale)
        total = total.masked_fill(total == 0, 1)  # a row with no keys
        result[rows], summary[:, rows] = weighted / total[..., None], torch.stack([peak, total.log()])
    summary[0].masked_fill_(_is_empty(slots, call.q), torch.inf)
    exact = _scattered(result + _gated_coarse(call), slots, call.q, result.dtype)
    o = exact.to(call.q.dtype)
    return o, (exact - o).to(REST_DTYPE), summary.view(2, *call.q.shape[0:3:2], *slots.shape[1:])


def backward(
    call: SparseCall, do: Tensor, o: Tensor, rest: Tensor, summary: Tensor, shared: Tensor | None
) -> list[Tensor]:
    blocks, key_side = call.blocks, _key_side(call)
    q, do = _gathered(call.q, blocks.queries), _gathered(do, blocks.queries)
    delta = (do * (_gathered(upcast(o) + rest, blocks.queries) - _gated_coarse(call))).sum(2)
    query_side = [_with_spare(x) for x in (q, do, torch.stack([*summary.flatten(1, 3), delta], dim=2))]

    dq, both = torch.zeros_like(q), q.new_zeros(len(key_side[0]) - 1, 2, *q.shape[1:])
    for rows, steps in _walk(blocks, call.q):
        own = [x[rows] for x in query_side]
        for listed in steps:
            dq[rows] += _dq(*own, *_taken(listed, *key_side), scale=call.scale)
    for rows, steps in _walk(blocks.transposed, call.q):
        own = [x[rows] for x in key_side]
        for listed in steps:
            both[rows] += _dk_and_dv(*_taken(listed, *query_side), *own, scale=call.scale)

    gradients = [dq * call.scale, both[:, 0] * call.scale, both[:, 1]]
    if shared is not None:
        gradients = [gradient + more.flatten(0, 2)[:, None] for gradient, more in zip(gradients, shared, strict=True)]
    places = ((blocks.queries, call.q), (blocks.keys, call.k), (blocks.keys, call.v))
    return [_scattered(gradient, *place) for gradient, place in zip(gradients, places, strict=True)]
