"""Block-sparse attention. triton/__init__.py gives the equations.

Each step takes a fixed number of blocks from the lists of several rows, so one build serves every mask.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from twinops.fast.common.steps import step
from twinops.fast.sparse_attention._blocks import RESIDUAL_DTYPE, Attended, Blocks, SparseCall
from twinops.reference._common import upcast

_SLOTS_IN_A_STEP = 256
_SCORES_AT_ONCE = 2**20
_SCORES_AT_ONCE_ON_A_GPU = 2**25


def _gather(x: Tensor, slots: Tensor) -> Tensor:
    """Gather [B, T, H, D] into [B * H * blocks, slots, D], upcast, with zeros in empty slots."""
    samples = torch.arange(x.shape[0], device=x.device)[:, None, None]
    blocks = upcast(x[samples, slots.long()]).masked_fill_((slots < 0)[..., None, None], 0)
    return blocks.permute(0, 3, 1, 2, 4).flatten(0, 2)


def _scatter(blocks: Tensor, slots: Tensor, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Undo `_gather`. Empty slots, with the index -1, go to one more token, which is dropped."""
    batch, tokens, heads, size = like.shape
    x = like.new_zeros(batch, tokens + 1, heads, size, dtype=dtype)
    samples = torch.arange(batch, device=like.device)[:, None, None]
    x[samples, slots.long()] = blocks.unflatten(0, (batch, heads, -1)).permute(0, 2, 3, 1, 4).to(x.dtype)
    return x[:, :tokens].contiguous()


def _with_padding_block(blocks: Tensor, value: float = 0.0) -> Tensor:
    """Append one block, which the index -1 selects where a list is padded."""
    return torch.cat([blocks, blocks.new_full((1, *blocks.shape[1:]), value)])


def _schedule(blocks: Blocks, q: Tensor) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Yield groups of mask rows with about as many blocks each, and a group's steps [rows, blocks] along its lists."""
    (rows, columns), slots = blocks.mask.shape[2:], blocks.keys.shape[2]
    present = (blocks.queries[:, None, :, None, 0] >= 0) & (blocks.keys[:, None, None, :, 0] >= 0)
    mask = (blocks.mask & present).expand(q.shape[0], q.shape[2], -1, -1).flatten(0, 2)
    counts, order = mask.sum(1).sort(descending=True, stable=True)
    step_blocks = max(1, _SLOTS_IN_A_STEP // slots)
    size = max(1, (_SCORES_AT_ONCE_ON_A_GPU if q.is_cuda else _SCORES_AT_ONCE) // (step_blocks * slots**2))
    for group, longest in zip(order.split(size), counts[::size].tolist(), strict=True):
        if longest:
            kept, listed = (x[:, :longest] for x in mask[group].sort(descending=True, stable=True))
            listed = torch.where(kept, listed + group[:, None] // rows * columns, -1)
            yield group, list(pad(listed, (0, -longest % step_blocks), value=-1).split(step_blocks, dim=1))


def _take(listed: Tensor, *tensors: Tensor) -> list[Tensor]:
    return [x[listed].flatten(1, 2) for x in tensors]


def _scores(q: Tensor, k: Tensor) -> Tensor:
    """Return q @ k.mT, block by block: matmuls of one shape round alike, so each pass gives a score the same bits."""
    slots = min(q.shape[1], k.shape[1])
    by_pair = q.unflatten(1, (-1, 1, slots)) @ k.unflatten(1, (1, -1, slots)).mT
    return by_pair.transpose(2, 3).reshape(-1, q.shape[1], k.shape[1])


@step(varying=7)
def _online_softmax(
    q: Tensor, row_max: Tensor, row_sum: Tensor, acc: Tensor, k: Tensor, v: Tensor, empty: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    scores = _scores(q, k).masked_fill(empty[:, None], -torch.inf)
    new_max = row_max.maximum(scores.amax(2))
    p, alpha = ((scores - new_max[..., None]) * scale).exp(), ((row_max - new_max) * scale).exp()
    return new_max, row_sum * alpha + p.sum(2), acc * alpha[..., None] + p @ v


def _p_and_ds(
    q: Tensor, do: Tensor, row_stats: Tensor, k: Tensor, v: Tensor, empty: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    row_max, log_sum, delta = row_stats.split(1, dim=2)
    p = ((_scores(q, k) - row_max) * scale - log_sum).exp().masked_fill(empty[:, None], 0)
    return p, p * (do @ v.mT - delta) * (log_sum != 0)


@step(varying=6)
def _dq(q: Tensor, do: Tensor, row_stats: Tensor, k: Tensor, v: Tensor, empty: Tensor, *, scale: float) -> Tensor:
    return _p_and_ds(q, do, row_stats, k, v, empty, scale)[1] @ k


@step(varying=6)
def _dk_and_dv(
    q: Tensor, do: Tensor, row_stats: Tensor, k: Tensor, v: Tensor, empty: Tensor, *, scale: float
) -> Tensor:
    p, ds = _p_and_ds(q, do, row_stats, k, v, empty, scale)
    return torch.stack([ds.mT @ q, p.mT @ do], dim=1)


def _is_empty(slots: Tensor, q: Tensor) -> Tensor:
    return (slots < 0)[:, None].expand(q.shape[0], q.shape[2], -1, -1).flatten(0, 2)


def _key_side(call: SparseCall) -> list[Tensor]:
    """Return the blocks of k and of v, and which of their slots are empty."""
    keys = call.blocks.keys
    return [
        *(_with_padding_block(_gather(x, keys)) for x in (call.k, call.v)),
        _with_padding_block(_is_empty(keys, call.q), True),
    ]


def block_sums(
    x: Tensor, slots: Tensor, gaps: bool = False, gate: Tensor | None = None, coarse: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Return the sums [B, H, blocks, D] of x * gate, and x * coarse, which is dgate where x is dO."""
    blocks, dgate = _gather(x, slots), None
    if gate is not None and coarse is not None:
        dgate = _scatter(blocks * coarse.flatten(0, 2)[:, None], slots, gate)
        blocks = blocks * _gather(gate, slots)
    return blocks.sum(1).view(x.shape[0], x.shape[2], -1, x.shape[3]), dgate


def _gated_coarse(call: SparseCall) -> Tensor | float:
    if call.coarse is None:
        return 0.0
    return call.coarse.flatten(0, 2)[:, None] * (1 if call.gate is None else _gather(call.gate, call.blocks.queries))


def top_k_mask(scores: Tensor, kept: int) -> Tensor:
    """Return whether each score is in the top `kept` of its row. Ties go to the lower index."""
    order = scores.argsort(dim=-1, descending=True, stable=True)
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, order[..., :kept], True)


def forward(call: SparseCall) -> Attended:
    slots = call.blocks.queries
    q, key_side = _gather(call.q, slots), _key_side(call)
    result, stats = torch.zeros_like(q), q.new_zeros(2, *q.shape[:2])
    for rows, steps in _schedule(call.blocks, call.q):
        own, acc = q[rows], result[rows]
        row_max, row_sum = own.new_full(own.shape[:2], torch.finfo(q.dtype).min), own.new_zeros(own.shape[:2])
        for listed in steps:
            k, v, empty = _take(listed, *key_side)
            row_max, row_sum, acc = _online_softmax(own, row_max, row_sum, acc, k, v, empty, call.scale)
        row_sum = row_sum.masked_fill(row_sum == 0, 1)  # a row with no keys
        result[rows], stats[:, rows] = acc / row_sum[..., None], torch.stack([row_max, row_sum.log()])
    stats[0].masked_fill_(_is_empty(slots, call.q), torch.inf)
    exact = _scatter(result + _gated_coarse(call), slots, call.q, result.dtype)
    o = exact.to(call.q.dtype)
    batch, _, heads, _ = o.shape
    return Attended(o, (exact - o).to(RESIDUAL_DTYPE), stats.view(2, batch, heads, *slots.shape[1:]))


def backward(call: SparseCall, do: Tensor, attended: Attended, dmeans: Tensor | None = None) -> list[Tensor]:
    o, o_residual, stats = attended
    blocks, key_side = call.blocks, _key_side(call)
    q, do = _gather(call.q, blocks.queries), _gather(do, blocks.queries)
    delta = (do * (_gather(upcast(o) + o_residual, blocks.queries) - _gated_coarse(call))).sum(2)
    query_side = [_with_padding_block(x) for x in (q, do, torch.stack([*stats.flatten(1, 3), delta], dim=2))]

    dq, dkdv = torch.zeros_like(q), q.new_zeros(len(key_side[0]) - 1, 2, *q.shape[1:])
    for rows, steps in _schedule(blocks, call.q):
        own = [x[rows] for x in query_side]
        for listed in steps:
            dq[rows] += _dq(*own, *_take(listed, *key_side), scale=call.scale)
    for rows, steps in _schedule(blocks.transposed, call.q):
        own = [x[rows] for x in key_side]
        for listed in steps:
            dkdv[rows] += _dk_and_dv(*_take(listed, *query_side), *own, scale=call.scale)

    gradients = [dq * call.scale, dkdv[:, 0] * call.scale, dkdv[:, 1]]
    if dmeans is not None:
        gradients = [gradient + more.flatten(0, 2)[:, None] for gradient, more in zip(gradients, dmeans, strict=True)]
    places = ((blocks.queries, call.q), (blocks.keys, call.k), (blocks.keys, call.v))
    return [_scatter(gradient, *place) for gradient, place in zip(gradients, places, strict=True)]
