"""A call of the scan, and the buffers that its kernels keep. Tracing needs their shapes without importing Triton."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from twinops.fast.delta_rule.configs import config_for

FACTORS_PER_TOKEN = 8
# A piece's state is as large as this many tokens of k and v, so shorter pieces would move more than they save.
_SHORTEST_PIECE = 256


class ScanCall(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    initial: Tensor | None
    cu_seqlens: Tensor | None
    scale: float
    l2norm: bool

    @property
    def token_inputs(self) -> tuple[Tensor, ...]:
        return self.q, self.k, self.v, self.g, self.beta

    @property
    def state_shape(self) -> tuple[int, int, int, int]:
        sequences = self.q.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1
        return sequences, self.v.shape[2], self.q.shape[3], self.v.shape[3]

    @property
    def state_dtype(self) -> torch.dtype:
        return torch.promote_types(self.v.dtype, torch.float32)


class Chunks(NamedTuple):
    """What the kernels' forward saves for the backward. triton/chunks.py gives the layout of the first two."""

    triangles: Tensor  # P and A, for each slot and value head
    factors: Tensor
    boundary_states: Tensor  # [boundaries, HV, K, V]: S where a long sequence is split
    maps: Tensor  # [boundaries, HV, K, K]: the M of the piece that ends there


class Split(NamedTuple):
    chunk: int
    piece_len: int  # the tokens of one program's share of the work, in whole chunks
    boundaries: int  # an upper bound on the number of places where sequences are split


def is_one_token(call: ScanCall) -> bool:
    return call.cu_seqlens is None and call.q.shape[1] == 1


def count_slots(call: ScanCall, chunk: int) -> int:
    """Return an upper bound on the number of chunks, without reading `cu_seqlens`."""
    batch, tokens = call.q.shape[:2]
    if call.cu_seqlens is None:
        return batch * ((tokens + chunk - 1) // chunk)
    return tokens // chunk + call.cu_seqlens.shape[0] - 1


def split_along_time(call: ScanCall) -> Split:
    """Return how sequences are split, without reading `cu_seqlens`. A sequence of over two pieces is."""
    config, (batch, tokens, heads, values) = config_for(call.q), call.v.shape
    work, share = batch * tokens * heads * ((values + 127) // 128), config.concurrent_scans * config.chunk
    larger: Any = max if isinstance(work, int) else torch.sym_max  # which is slow, but adds no guard to a trace
    smaller: Any = min if isinstance(work, int) else torch.sym_min
    piece_len = larger((work + share - 1) // share * config.chunk, _SHORTEST_PIECE)
    is_split = smaller((tokens - 1) // (2 * piece_len), 1)
    return Split(config.chunk, piece_len, (batch * tokens - 1) // piece_len * is_split if batch * tokens else 0)


def allocate_chunks(call: ScanCall, split: Split | None = None) -> Chunks:
    q, (chunk, _, boundaries), (_, heads, keys, values) = call.q, split or split_along_time(call), call.state_shape
    slots = count_slots(call, chunk)
    dtype, parts = (torch.bfloat16, 3) if q.dtype == torch.bfloat16 else (torch.float32, 2)
    return Chunks(
        triangles=q.new_empty(slots, heads, parts, chunk * (chunk + 8) // 2, dtype=dtype),
        factors=q.new_empty(slots, heads, FACTORS_PER_TOKEN, chunk, dtype=torch.float32),
        boundary_states=q.new_empty(boundaries, heads, keys, values, dtype=torch.float32),
        maps=q.new_empty(boundaries, heads, keys, keys, dtype=torch.float32),
    )
