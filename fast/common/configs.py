"""Launch configurations. There is no autotuning: what the gate checked is what runs.

`benchmarks/tune.py` measures the entries of a tuned architecture. Every other one gets `CONSERVATIVE`, which fits
the 99 KiB of shared memory of the smallest supported GPU.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, TypeVar

import torch

Entry = TypeVar("Entry")


class Tile(NamedTuple):
    """What one program holds at a time, and how it is run."""

    rows: int
    columns: int
    warps: int
    stages: int = 1

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


class NormLaunch(NamedTuple):
    forward: Tile
    backward: Tile
    backward_programs_per_sm: int


class ConvLaunch(NamedTuple):
    forward: Tile
    backward: Tile


class ScanLaunch(NamedTuple):
    """A tile's rows are value channels and its columns key channels. Only `gradients` can split the keys.

    `forward` also serves the scans that sum up a piece of a long sequence, in both directions.
    """

    chunk: int
    prepare_warps: int
    forward: Tile
    states: Tile
    reverse: Tile
    gradients: Tile
    described: bool = False  # tiles go through tensor descriptors, where the sizes are powers of two
    prepare_registers: int | None = None  # a cap, to fit more programs
    side_by_side: int = 128  # the scans of 128 value channels that fill the GPU
    rounds: int = 2  # the backward takes the heads in this many turns, and holds the states of one


class SparseLaunch(NamedTuple):
    """A tile's rows are the slots that a program owns, and its columns the other side's slots in one step."""

    forward: Tile
    queries: Tile
    keys: Tile
    described: bool = False  # whole tiles come through tensor descriptors, where the head size is a power of two
    loose_keys: Tile | None = None  # with descriptors: the columns and stages of `keys` on the other tiles


@dataclass(frozen=True)
class Table:
    """A dictionary's key is the largest width, key size or head size that its entry serves."""

    norm: dict[int, NormLaunch]
    rotary: Tile
    conv: ConvLaunch
    cross_entropy: Tile
    scan_bf16: dict[int, ScanLaunch]
    scan_fp32: dict[int, ScanLaunch]  # fp16 inputs too: their intermediates need fp32's range
    sparse_bf16: dict[int, SparseLaunch]
    sparse_fp32: dict[int, SparseLaunch]  # fp16 too. One square tile, so that each pass gives a score the same bits
    frame_softmax: Tile


CONSERVATIVE = Table(
    norm={
        128: NormLaunch(Tile(16, 128, 4), Tile(16, 128, 4), 4),
        512: NormLaunch(Tile(4, 512, 4), Tile(4, 512, 4), 4),
        1024: NormLaunch(Tile(2, 1024, 4), Tile(2, 1024, 4), 4),
        2048: NormLaunch(Tile(1, 2048, 4), Tile(1, 2048, 4), 4),
        4096: NormLaunch(Tile(1, 4096, 8), Tile(1, 4096, 8), 2),
        8192: NormLaunch(Tile(1, 8192, 16), Tile(1, 8192, 16), 1),
        32768: NormLaunch(Tile(1, 32768, 16), Tile(1, 32768, 16), 1),
    },
    rotary=Tile(16, 128, 4),
    conv=ConvLaunch(Tile(8, 256, 4), Tile(64, 128, 1, 4)),
    cross_entropy=Tile(1, 4096, 8),
    scan_bf16={
        128: ScanLaunch(64, 4, Tile(64, 128, 4), Tile(64, 128, 4), Tile(64, 128, 4), Tile(32, 64, 4)),
        256: ScanLaunch(32, 4, Tile(32, 256, 4), Tile(32, 256, 4), Tile(32, 256, 4), Tile(32, 64, 4)),
    },
    scan_fp32={
        128: ScanLaunch(32, 4, Tile(32, 128, 4), Tile(32, 128, 4), Tile(32, 128, 4), Tile(32, 32, 4)),
        256: ScanLaunch(16, 4, Tile(16, 256, 4), Tile(16, 256, 4), Tile(16, 256, 4), Tile(32, 64, 4)),
    },
    sparse_bf16={
        128: SparseLaunch(Tile(64, 64, 4, 2), Tile(64, 32, 4, 2), Tile(64, 32, 4, 2)),
        256: SparseLaunch(Tile(32, 32, 4), Tile(32, 32, 4), Tile(32, 32, 8)),
    },
    sparse_fp32={
        128: SparseLaunch(Tile(32, 32, 4), Tile(32, 32, 4), Tile(32, 32, 4)),
        256: SparseLaunch(Tile(16, 16, 4), Tile(16, 16, 4), Tile(16, 16, 4)),
    },
    frame_softmax=Tile(1, 2048, 8),
)

HOPPER = Table(
    norm={
        128: NormLaunch(Tile(16, 128, 4), Tile(32, 128, 8, 3), 2),
        512: NormLaunch(Tile(4, 512, 4), Tile(8, 512, 4, 3), 2),
        1024: NormLaunch(Tile(2, 1024, 4), Tile(4, 1024, 4, 3), 2),
        2048: NormLaunch(Tile(1, 2048, 4), Tile(1, 2048, 4, 3), 4),
        4096: NormLaunch(Tile(1, 4096, 4), Tile(1, 4096, 4, 3), 2),
        8192: NormLaunch(Tile(1, 8192, 8), Tile(1, 8192, 8, 3), 1),
        32768: CONSERVATIVE.norm[32768],
    },
    rotary=Tile(8, 128, 4),
    conv=ConvLaunch(Tile(8, 256, 4), Tile(128, 256, 1, 4)),
    cross_entropy=Tile(1, 8192, 16),
    scan_bf16={
        64: ScanLaunch(64, 4, Tile(64, 64, 4, 2), Tile(64, 64, 4, 2), Tile(64, 64, 4, 2), Tile(32, 64, 4, 2)),
        128: ScanLaunch(
            64, 4, Tile(128, 128, 8, 3), Tile(64, 128, 4, 3), Tile(64, 128, 4, 3), Tile(32, 128, 4, 2), True, 168
        ),
        256: ScanLaunch(
            64, 4, Tile(128, 256, 8, 2), Tile(64, 256, 4, 3), Tile(64, 256, 4, 2), Tile(32, 128, 4, 2), True
        ),
    },
    scan_fp32=CONSERVATIVE.scan_fp32,
    sparse_bf16={
        128: SparseLaunch(Tile(64, 64, 4, 3), Tile(64, 64, 4, 3), Tile(64, 64, 4, 2), True, Tile(64, 32, 4, 3)),
        256: CONSERVATIVE.sparse_bf16[256],
    },
    sparse_fp32=CONSERVATIVE.sparse_fp32,
    frame_softmax=CONSERVATIVE.frame_softmax,
)

TUNED = {(9, 0): HOPPER}


@cache
def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


def table_for(device: torch.device) -> Table:
    return TUNED.get(_capability(device), CONSERVATIVE)


def entry_for(entries: dict[int, Entry], size: int) -> Entry:
    return entries[min(limit for limit in entries if size <= limit)]


def is_tuned(device: torch.device) -> bool:
    return _capability(device) in TUNED


def launch_settings(device: torch.device) -> str:
    """Return every launch setting that the kernels get on `device`, as text."""
    return repr(table_for(device))
