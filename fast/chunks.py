"""A call of the scan, and the buffers that its kernels keep. Tracing needs their shapes without importing Triton."""

from typing import NamedTuple

import torch
from torch import Tensor

from twinops.fast.launch import ScanLaunch, entry_for, table_for

FACTORS_PER_TOKEN = 6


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


def allocate_chunks(call: ScanCall) -> list[Tensor]:
    """A, P and the factors, for each slot and value head."""
    q, chunk = call.q, scan_launch(call.q).chunk
    blocks = (count_slots(call, chunk), call.v.shape[2])
    dtype, parts = (torch.bfloat16, 2) if q.dtype == torch.bfloat16 else (torch.float32, 1)
    a, p = q.new_empty(*blocks, parts, chunk, chunk, dtype=dtype), q.new_empty(*blocks, chunk, chunk, dtype=dtype)
    return [a, p, q.new_empty(*blocks, FACTORS_PER_TOKEN, chunk, dtype=torch.float32)]
