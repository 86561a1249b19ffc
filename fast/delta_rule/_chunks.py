"""A call of the scan, and the buffers that its kernels keep. Tracing needs their shapes without importing Triton."""

from typing import NamedTuple

import torch
from torch import Tensor

from twinops.fast.common.configs import ScanLaunch, entry_for, table_for

FACTORS_PER_TOKEN = 7
# A piece's state is as large as this many tokens of k and v, so shorter pieces would move more than they save.
_SHORTEST_PIECE = 256


class ScanCall(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    initial: Tensor | None
    offsets: Tensor | None
    scale: float
    normalise: bool

    @property
    def state_shape(self) -> tuple[int, int, int, int]:
        sequences = self.q.shape[0] if self.offsets is None else self.offsets.shape[0] - 1
        return sequences, self.v.shape[2], self.q.shape[3], self.v.shape[3]

    @property
    def state_dtype(self) -> torch.dtype:
        return torch.promote_types(self.v.dtype, torch.float32)


def scan_launch(q: Tensor) -> ScanLaunch:
    table = table_for(q.device)
    return entry_for(table.scan_bf16 if q.dtype == torch.bfloat16 else table.scan_fp32, q.shape[-1])


def is_one_token(call: ScanCall) -> bool:
    return call.offsets is None and call.q.shape[1] == 1


def count_slots(call: ScanCall, chunk: int) -> int:
    """An upper bound on the number of chunks that does not read the offsets."""
    batch, tokens = call.q.shape[:2]
    if call.offsets is None:
        return batch * ((tokens + chunk - 1) // chunk)
    return tokens // chunk + call.offsets.shape[0] - 1


def piece_length(call: ScanCall) -> int:
    """The tokens of a fair share of the work, in whole chunks. A sequence of more than two shares is cut."""
    launch, (batch, tokens, heads, values) = scan_launch(call.q), call.v.shape
    work, share = batch * tokens * heads * ((values + 127) // 128), launch.side_by_side * launch.chunk
    return torch.sym_max((work + share - 1) // share * launch.chunk, _SHORTEST_PIECE)


def count_joints(call: ScanCall) -> int:
    """An upper bound on the places where sequences are cut."""
    (batch, tokens), piece = call.q.shape[:2], piece_length(call)
    return (batch * tokens - 1) // piece * torch.sym_min((tokens - 1) // (2 * piece), 1) if batch * tokens else 0


def allocate_chunks(call: ScanCall) -> list[Tensor]:
    """P and A, and the factors, for each slot and value head; and S and M, for each joint and value head."""
    q, chunk, (_, heads, keys, values) = call.q, scan_launch(call.q).chunk, call.state_shape
    slots, joints = count_slots(call, chunk), count_joints(call)
    dtype, parts = (torch.bfloat16, 3) if q.dtype == torch.bfloat16 else (torch.float32, 2)
    wide = (slots, heads, FACTORS_PER_TOKEN, chunk), (joints, heads, keys, values), (joints, heads, keys, keys)
    triangles = q.new_empty(slots, heads, parts, chunk * (chunk + 8) // 2, dtype=dtype)
    return [triangles, *(q.new_empty(shape, dtype=torch.float32) for shape in wide)]
