"""Choose launch settings by GPU architecture. There is no autotuning: what the gate checked is what runs.

Each op's `configs.py` has a `TABLE` by architecture, whose tuned entries `benchmarks/tune.py` measures. Every other GPU
gets the conservative entry, which fits the 99 KiB of shared memory of the smallest supported one.
"""

from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

Entry = TypeVar("Entry")

CONSERVATIVE, HOPPER = "conservative", "hopper"
TUNED = {(9, 0): HOPPER}  # by compute capability


class Tile(NamedTuple):
    """The block that one program holds at a time, with its `num_warps` and `num_stages`."""

    rows: int
    columns: int
    warps: int
    stages: int = 1


@cache
def _capability(device: torch.device) -> tuple[int, int]:
    # Under ROCm an AMD card is a "cuda" device too, and an MI200 reports Hopper's (9, 0).
    return torch.cuda.get_device_capability(device) if device.type == "cuda" and not torch.version.hip else (0, 0)


def for_device(table: dict[str, Entry], device: torch.device) -> Entry:
    """Return the table's entry for the device's architecture, or else its conservative one."""
    architecture = TUNED.get(_capability(device))
    return table[architecture if architecture in table else CONSERVATIVE]


def for_size(entries: dict[int, Entry], size: int) -> Entry:
    """Return the smallest entry that serves `size`. A key is the largest size that its entry serves."""
    return entries[min(limit for limit in entries if size <= limit)]


def is_tuned(device: torch.device) -> bool:
    """Return whether launch settings were measured for the device's architecture."""
    return _capability(device) in TUNED


@cache
def launch_tables() -> dict[str, dict[str, Any]]:
    """Return every op's `TABLE`, by the name of its folder."""
    folders = sorted({path.parent.name for path in Path(__file__).parents[1].glob("*/configs.py")} - {"common"})
    return {folder: import_module(f"twinops.fast.{folder}.configs").TABLE for folder in folders}


def launch_settings(device: torch.device) -> str:
    """Return every launch setting that the kernels get on `device`, as text."""
    return "\n".join(f"{folder}: {for_device(table, device)}" for folder, table in launch_tables().items())
