"""Time and memory of a function on a GPU."""

import gc
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

OURS = "twinops"

Run = Callable[[], Any]


class Built(NamedTuple):
    run: Run
    others_bytes: int  # in use, and not the workload's own
    facts: dict[str, float]


@dataclass(frozen=True)
class Measurement:
    kernel_ms: float | None
    wall_ms: float
    peak_mib: float


def kernel_times(run: Run, calls: int) -> dict[str, float]:
    """Return each kernel's milliseconds a call. Unlike wall time, they show a small op's speed on a slow host."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for _ in range(calls):
            run()
        torch.cuda.synchronize()
    times: Counter[str] = Counter()
    for event in profiler.events():
        if event.device_type.name == "CUDA" and not event.is_user_annotation:
            times[event.name] += event.device_time / 1000 / calls
    return dict(times.most_common())


def wall_ms(run: Run, calls: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000 / calls


@cache
def ceilings() -> dict[str, float]:
    """Measure this GPU's rates a second: the bytes that a copy reads and writes, and the FLOPs of a bf16 matmul."""
    source, square = torch.randn(2**28, device="cuda"), torch.randn(8192, 8192, device="cuda").bfloat16()
    target = torch.empty_like(source)
    works = {
        "bytes": (2 * source.nbytes, lambda: target.copy_(source)),
        "flops": (2 * 8192**3, lambda: square @ square),
    }
    rates = {}
    for name, (amount, run) in works.items():
        run()
        rates[name] = amount * 1000 / wall_ms(run, 20)
    return rates


def release_memory() -> int:
    """Free cached memory, and return the bytes that are still in use."""
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated()


def measure(run: Run, calls: int, *, beyond: int, profiled: bool, in_a_row: int = 1) -> Measurement:
    """Time `run`, `in_a_row` calls to a timing, and find its peak memory above the `beyond` bytes of others."""
    run()
    # Before a step's CUDA graph is recorded: its replays allocate nothing.
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        run()
    wall = statistics.median(wall_ms(run, in_a_row) for _ in range(calls))
    peak = (torch.cuda.max_memory_allocated() - beyond) / 2**20
    return Measurement(sum(kernel_times(run, calls // 4).values()) if profiled else None, wall, peak)
